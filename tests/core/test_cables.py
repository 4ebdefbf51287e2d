"""Messages between ranks that share no memory: they arrive whole and in order, or not at all."""

import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Barrier

import pytest

import bpscompress as bps
from bpscompress.transport.cables import Seals
from bpscompress.transport.mesh import Mesh
from bpscompress.transport.pool import Pool
from bpscompress.transport.sealing import Seal
from proxy import Proxy

SIZES = [0, 1, 7, 8, 24, 32_768, 65_535, 65_536, 300_000, 2**20, 2**20 + 1]
SECRET = "a phrase of some length"
with_and_without_a_secret = pytest.mark.parametrize("secret", [None, SECRET])


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def meshes(stack):
    """Those of two ranks, which have yet to connect."""
    return two_meshes(stack, timeout=60)


def two_meshes(stack, timeout):
    meshes = (Mesh(Pool(1 << 22), False, "127.0.0.1", timeout) for _ in range(2))
    return [stack.enter_context(closing(each)) for each in meshes]


@pytest.fixture
def relay(stack, meshes):
    """It lies between rank 0's worker and rank 1's server."""
    relay = stack.enter_context(Proxy(meshes[1].contact.outlet.port))
    redirect(meshes[1], port=relay.port)
    return relay


def redirect(mesh, **changes):
    mesh.contact = mesh.contact._replace(outlet=mesh.contact.outlet._replace(**changes))


def connect(meshes, secret=None):
    votes, meeting = [None] * 2, Barrier(2, timeout=30)

    def join(rank):
        def all_agree(own):
            votes[rank] = own
            meeting.wait()
            agreed = all(votes)
            meeting.wait()
            return agreed

        seals = secret and Seals(*(Seal(secret, b"job", way, rank, "ab") for way in ("to", "fro")))
        return meshes[rank].connect(rank, [each.contact for each in meshes], seals, all_agree)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(join, range(2)))


def arrivals(sender, receiver, count):
    found, deadline = [], time.monotonic() + 30
    while len(found) < count and time.monotonic() < deadline:
        found += (bytes(message.data) for message in receiver.poll(0.001))
        assert sender.poll(0) == []
    return found


@with_and_without_a_secret
@pytest.mark.parametrize("seed", range(2))
def test_messages_arrive_in_order_both_ways_and_are_counted(meshes, secret, seed):
    assert connect(meshes, secret) == [True] * 2
    rng, sides = random.Random(seed), (meshes[0].worker, meshes[1].server)
    sent, arrived = ([], []), ([], [])
    for _ in range(60):  # more than the system's buffers hold
        own = rng.randrange(2)
        sent[own].append(rng.randbytes(rng.choice(SIZES)))
        sides[own].send(1 - own, sent[own][-1])
    deadline = time.monotonic() + 30
    while [*map(len, arrived)] != [*map(len, sent)] and time.monotonic() < deadline:
        for own, side in enumerate(sides):
            arrived[1 - own].extend(message.data for message in side.poll(0.001))
    assert arrived == sent
    assert sides[0].sent[1] == sides[1].received[0] == len(sent[0])


@with_and_without_a_secret
def test_a_message_that_comes_in_any_pieces_wakes_its_reader_when_it_is_whole(
    meshes, relay, secret
):
    assert all(connect(meshes, secret))
    sender, receiver, held = meshes[0].worker, meshes[1].server, bytearray()

    def hold_back_three_bytes(data, _):
        held.extend(data)
        passed, held[:] = bytes(held[:-3]), held[-3:]
        return passed

    relay.edit, messages = hold_back_three_bytes, [bytes([n % 251]) * n for n in SIZES]
    sender.send(1, messages[0])
    for earlier, later in zip(messages, [*messages[1:], b""], strict=True):
        assert receiver.poll(0.005) == []
        sender.send(1, later)
        assert arrivals(sender, receiver, 1) == [earlier]


@pytest.mark.parametrize("place", [0, 7, 8, 23, 24, 123, 124, 139])
def test_a_bit_that_is_changed_anywhere_is_found(meshes, relay, place):
    assert all(connect(meshes, SECRET))
    relay.edit = lambda data, _: data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
    meshes[0].worker.send(1, bytes(100))
    with pytest.raises(bps.JobError, match="from a to b was altered"):
        arrivals(meshes[0].worker, meshes[1].server, 1)


def test_a_message_that_is_repeated_opens_only_once(meshes, relay):
    assert all(connect(meshes, SECRET))
    relay.edit = lambda data, _: data * 2
    meshes[0].worker.send(1, b"once")
    with pytest.raises(bps.JobError, match="repeated"):
        arrivals(meshes[0].worker, meshes[1].server, 2)


def test_a_length_past_the_limit_is_refused(meshes, relay):
    assert all(connect(meshes))
    relay.edit = lambda *_: struct.pack("<Q", 1 << 50)
    meshes[0].worker.send(1, b"")
    with pytest.raises(bps.JobError, match="past the limit"):
        arrivals(meshes[0].worker, meshes[1].server, 1)


def test_both_ends_hear_of_a_reset_once(meshes, relay):
    assert all(connect(meshes))
    relay.reset()
    for side, other in ((meshes[0].worker, 1), (meshes[1].server, 0)):
        side.on_close = (closed := []).append
        side.send(other, b"too late")
        assert side.poll(30) == side.poll(0) == []
        assert closed == [other]


def test_strangers_take_no_ranks_place_and_the_port_closes_after_the_join(stack, meshes):
    address = meshes[1].contact.outlet[:2]
    strangers = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(4)]
    for stranger, words in zip(strangers, [b"", b"x", bytes(36), bytes(5000)], strict=True):
        stranger.sendall(words)
    assert all(connect(meshes))
    meshes[0].worker.send(1, b"hello")
    assert arrivals(meshes[0].worker, meshes[1].server, 1) == [b"hello"]
    assert [each.recv(1) for each in strangers[:3]] == [b""] * 3
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_if_one_rank_cannot_reach_another_none_uses_the_mesh(meshes, relay):
    relay.stop()
    assert connect(meshes) == [False] * 2
    assert f"could not reach worker 1 at 127.0.0.1, port {relay.port}" in meshes[0].obstacle


def test_a_listener_does_not_wait_for_ever(stack):
    meshes = two_meshes(stack, timeout=2)
    redirect(meshes[1], token="0" * 32)
    assert connect(meshes) == [False] * 2
    assert meshes[1].obstacle == "got no connection from worker 0"
