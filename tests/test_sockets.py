"""How much one read takes from a socket, and what a shared message delivers."""

import os

import pytest
import zmq

from bpscompress.transport import sockets


@pytest.fixture
def pair():
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://pair")
        b.connect("inproc://pair")
        yield a, b


def test_a_read_ends_with_the_message_that_fills_its_room_and_loses_none(pair):
    sender, receiver = pair
    for length in (500, 0, 40, 60, 1, 1, 1, 1):
        sockets.send(sender, bytes(length))
    assert receiver.poll(10_000)
    reads = [[len(frame) for (frame,) in sockets.receive(receiver, 3, 100)] for _ in range(5)]
    assert reads == [[500], [0, 40, 60], [1, 1, 1], [1], []]


@pytest.mark.parametrize("length", [40_000, 393_215, 393_216, 2_000_000])
def test_a_shared_message_arrives_whole_each_time_after_its_maker_is_gone(pair, length):
    sender, receiver = pair
    data = os.urandom(length)
    shared = sockets.framed(memoryview(bytearray(data)))
    assert all(sockets.send(sender, shared) for _ in range(3))
    del shared
    assert [receiver.recv() == data for _ in range(3)] == [True] * 3
