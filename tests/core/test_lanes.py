"""Messages between the processes of one host: whole, in order, and never changed while in use."""

import os
import random
import re
import socket
import struct
from pathlib import Path

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.transport import arena, forks, pool
from bpscompress.transport.mesh import Side

SIZES = [0, 1, 15, 16, 17, 32_767, 32_768, 65_520, 65_537, 300_000]


@pytest.fixture
def sides(monkeypatch):
    """Two that are joined by a lane, with arenas of 1 MB."""
    monkeypatch.setattr(arena, "_ARENA_BYTES", 1 << 20)
    here, there = (Side(pool.Pool(1 << 20)) for _ in range(2))
    there.lanes.listen()
    here.by_rank[0] = here.lanes.dial(there.lanes.address)
    (there.by_rank[0],) = there.lanes.accept()
    there.by_rank[0].trust()
    yield here, there
    here.lanes.close()
    there.lanes.close()


def carried(sender, receiver, message):
    sender.by_rank[0].send(message)
    while not (arrived := receiver.poll(0.01)):
        sender.poll(0)
    return arrived[0].data


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_in_order_and_stay_as_they_were_however_long_they_are_held(sides, seed):
    rng, due, held, in_place = random.Random(seed), ([], []), [], 0
    for turn in range(2000):
        own, action = rng.randrange(2), rng.choice("sspppdd" if turn < 1000 else "p")
        if action == "s":
            due[1 - own].append(message := rng.randbytes(rng.choice(SIZES)))
            if rng.randrange(2):
                (message := sides[own].lanes.allocate(len(message)))[:] = due[1 - own][-1]
            sides[own].by_rank[0].send(message)
        elif action == "p":
            for _, data in sides[own].poll(0):
                in_place += data.readonly and isinstance(data.obj, np.ndarray)
                held.append((data[1:], due[own].pop(0)[1:]))
        elif held:
            view, sent = held.pop(rng.randrange(len(held)))
            assert view == sent
    assert due == ([], [])
    assert all(view == sent for view, sent in held)
    assert in_place > 10


def test_a_block_is_used_again_only_once_its_maker_and_its_reader_have_let_go(sides):
    here, there = sides

    def address_of_next():
        return np.frombuffer(here.lanes.allocate(100_000), np.uint8).ctypes.data

    first, message = address_of_next(), here.lanes.allocate(100_000)
    part = carried(here, there, message)[5:9]
    message[5] = 77
    assert part[0] == 77  # so nothing was copied
    del message
    if (child := os.fork()) == 0:
        del part
        os._exit(0)
    os.waitpid(child, 0)
    assert address_of_next() != first
    del part
    assert address_of_next() == first


def test_what_was_sent_before_one_end_closed_is_still_read(sides):
    here, there = sides
    here.by_rank[0].send(b"x" * 100_000)
    here.by_rank[0].send(b"last words")
    here.lanes.close()
    arrived = []
    while not there.by_rank[0].is_closed:
        arrived += (bytes(data) for _, data in there.poll(0))
    assert (arrived, there.by_rank[0].is_closed) == ([b"x" * 100_000, b"last words"], True)
    there.by_rank[0].send(b"too late")


@pytest.mark.parametrize("header", [(1 << 20, 0, 0), (1, 0, 64), (1 << 40, 0, -1)])
def test_a_header_that_makes_no_sense_is_refused(sides, header):
    here, there = sides
    os.write(here.by_rank[0].fd, struct.pack("<QIi", *header))
    with pytest.raises(bps.JobError, match=r"outside|limit"):
        there.poll(10)


def test_another_user_gets_no_descriptor(sides, monkeypatch):
    here, there = sides
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect("\0" + there.lanes.address)
        assert there.lanes.accept() == []
        assert socket.recv_fds(caller, 1, 1)[:2] == (b"", [])
    assert here.lanes.dial(there.lanes.address) is None


@pytest.mark.parametrize("header", [(1000, 0, -1), (1, 0, 0), None])
def test_a_caller_that_is_not_known_gets_no_descriptor_and_cannot_stop_the_job(sides, header):
    _, there = sides
    with socket.socket(socket.AF_UNIX) as caller, open(os.devnull) as no_arena:
        caller.connect("\0" + there.lanes.address)
        (lane,), own = there.lanes.accept(), arena.Arena()
        socket.send_fds(caller, [b"\1"], [own.fd if header else no_arena.fileno()])
        caller.sendall(struct.pack("<QIi", *header) if header else b"")
        assert (lane.read(), lane.is_closed) == ([], True)
        assert socket.recv_fds(caller, 1, 1)[:2] == (b"", [])


def test_a_server_stops_listening_for_lanes_once_all_have_come(run):
    def work():
        bps.barrier()
        rows = [row.split() for row in Path("/proc/net/unix").read_text().splitlines()]
        bps.barrier()  # so that no lane had closed by then
        guarded = {each.removeprefix("ipc://") for each in forks._endpoints if "lane" in each}
        return [row[3] for row in rows if row[-1] in guarded]

    for flags in run(work, BPSCOMPRESS_SHARED_MEMORY=1):
        assert flags == ["00000000"] * 2  # a listener's are others


def test_a_system_that_will_not_take_pages_back_stops_nothing(monkeypatch):
    monkeypatch.setattr(arena.Arena, "_FORGET", -1)
    (shared := arena.Arena()).allocate(100_000)
    shared.trim(wholly=True)
    assert shared.lend(shared.allocate(100_000)) == (0, 0)


def test_an_arena_gives_back_the_pages_that_it_has_stopped_using(monkeypatch):
    monkeypatch.setattr(pool, "_TRIM_SECONDS", 0)
    shared = arena.Arena()
    small, large = shared.allocate(100_000), shared.allocate(8_000_000)
    small[:], large[:] = b"s" * 100_000, b"l" * 8_000_000
    del large
    megabytes = []
    for _ in range(2):
        shared.trim()
        megabytes.append(round(os.fstat(shared.fd).st_blocks * 512 / 1e6))
    assert (megabytes, small) == ([8, 0], b"s" * 100_000)


@pytest.mark.parametrize("setting", ["", "0"])
def test_a_job_on_one_host_shares_memory_unless_told_not_to_and_then_lets_go(backend, setting):
    def work():
        def arenas():
            maps = Path("/proc/self/maps").read_text()
            return len({*re.findall(r"(\d+) +/memfd:bpscompress", maps)})

        values = np.arange(12_000_000, dtype="f4") % 1000  # more than an arena holds
        assert (bps.push_pull(values * (1 + bps.rank()), "w", False) == 3 * values).all()
        during = arenas()
        bps.barrier()  # or the other might leave, and close its lanes, before they are counted
        bps.shutdown()
        return during, arenas()

    for during, after in backend(work, 2, BPSCOMPRESS_SHARED_MEMORY=setting):
        assert (during >= 3, after) == (not setting, 0)
