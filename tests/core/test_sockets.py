"""How much one read takes from a socket, and what a stream delivers over lines that break."""

import os
import random

import pytest
import zmq

from bpscompress import JobError, _limits
from bpscompress.transport import sockets
from bpscompress.transport.stream import Stream, cut


@pytest.fixture
def pair():
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.bind("inproc://pair")
        b.connect("inproc://pair")
        yield a, b


def test_a_read_ends_with_the_message_that_fills_its_room_and_loses_none(pair):
    sender, receiver = pair
    for length in (500, 0, 40, 60, 1, 1, 1, 1):
        sockets.send(sender, [bytes(length)])
    assert receiver.poll(10_000)
    reads = [[len(frame) for (frame,) in sockets.receive(receiver, 3, 100)] for _ in range(5)]
    assert reads == [[500], [0, 40, 60], [1, 1, 1], [1], []]


@pytest.mark.parametrize("length", [0, 16_383, 16_384, 16_385, 32_768, 1_000_001])
def test_a_long_message_is_cut_to_fit_and_put_together_again(pair, length):
    (sender, receiver), data = pair, os.urandom(length)
    there = Stream(data=False)
    for message in (data, memoryview(data), b"next"):
        assert all(sockets.send(sender, piece) for piece in cut(message, data=False))
    received = [[frame.buffer for frame in frames] for frames in sockets.receive(receiver)]
    assert max(len(frame) for frames in received for frame in frames) <= 16_384
    wholes = [there.add(frames) for frames in received]
    assert [bytes(each) for each in wholes if each is not None] == [data, data, b"next"]


@pytest.mark.parametrize(
    ("first", "told"),
    [
        ((_limits.CONTROL_MESSAGE_BYTES + 1).to_bytes(8, "little"), "limit.*67,108,864"),
        ((2).to_bytes(8, "little"), "longer"),
        (b"", "receipt"),
    ],
)
def test_pieces_that_do_not_fit_are_refused(first, told):
    with pytest.raises(JobError, match=told):
        Stream(data=False).add([first, b"abc"])


def test_whenever_the_line_breaks_each_message_arrives_once_and_in_order():
    for seed in range(100):
        rng, ends = random.Random(seed), (Stream(data=False), Stream(data=False))
        lines, sent, arrived = [[], []], [[], []], [[], []]  # by the end that sends
        for turn in range(400):
            own = rng.randrange(2) if turn < 200 else turn % 2
            action = rng.choice("sssddddrb") if turn < 200 else "D"
            if action == "s":
                sent[own].append(rng.randbytes(rng.choice([0, 5, 40_000])))
                for piece in cut(sent[own][-1], data=False):
                    ends[own].keep(piece)
                    lines[own].append(piece)
            elif action == "r":
                lines[own].append(ends[own].receipt())
            elif action == "b":
                for each in (0, 1):
                    ends[each].confirm(ends[1 - each].received)
                    lines[each] = list(ends[each].unconfirmed)
            while lines[own] and action in "dD":
                if (whole := ends[1 - own].add([*map(memoryview, lines[own].pop(0))])) is not None:
                    arrived[own].append(bytes(whole))
                action = action.strip("d") or "-"
        assert arrived == sent
        for own in (0, 1):
            ends[own].add([*map(memoryview, ends[1 - own].receipt())])
            assert not ends[own].unconfirmed


@pytest.mark.parametrize("length", [40_000, 393_215, 393_216, 2_000_000])
def test_a_shared_message_arrives_whole_each_time_after_its_maker_is_gone(pair, length):
    sender, receiver = pair
    data = os.urandom(length)
    shared = sockets.framed(memoryview(bytearray(data)))
    assert all(sockets.send(sender, [shared]) for _ in range(3))
    del shared
    assert [receiver.recv() == data for _ in range(3)] == [True] * 3
