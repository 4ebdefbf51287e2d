"""What a worker sends, and when. The link is the real one of a job of one, with a tap on it."""

import threading
import time
from itertools import chain

import numpy as np
import pytest

from bpscompress.exchange import wire
from bpscompress.exchange.engine import Engine
from bpscompress.exchange.server import Server
from bpscompress.settings import read_settings
from bpscompress.transport.local import LocalWorkerLink
from bpscompress.transport.placement import PlacementRequest, Placer
from jobs import wait_until

PARTITION = 200_000


class Tap(LocalWorkerLink):
    def __init__(self):
        super().__init__()
        self.pushes = []  # for each message, the tensors that it pushes
        self.bytes = 0

    def send(self, server, data):
        self.bytes += len(data)
        if pushed := [e.tensor for e in wire.entries(memoryview(data)) if e.kind == wire.PUSH]:
            self.pushes.append(pushed)
        super().send(server, data)


@pytest.fixture
def stalled():
    """A job whose server does not run until it is started, and whose window is full."""
    variables = {"BPSCOMPRESS_THREADS": "1", "BYTEPS_PARTITION_BYTES": str(4 * PARTITION)}
    settings, link = read_settings("worker", variables), Tap()
    job = Engine(settings, link, on_failure=lambda cause: None)
    server = threading.Thread(target=Server(link.server, settings).run, daemon=True)
    submit(job, "first", 10 * PARTITION)
    wait_until(lambda: len(link.pushes) >= 2)
    yield job, link, server
    job.pipeline.close()


def submit(job, name, size, priority=0):
    array = np.ones(size, "f4")
    operation = job.sum(name, (array.dtype, array.shape), True, priority=priority)
    operation.bind(array)
    job.submit(operation)
    wait_until(lambda: name in job.stats().tensors and job.stats().tensors[name].raw_bytes)


def test_bytes_in_flight_are_bounded_and_a_higher_priority_overtakes(stalled):
    job, link, server = stalled
    submit(job, "low", PARTITION, priority=-1)
    submit(job, "high", PARTITION, priority=1)
    time.sleep(0.1)
    assert link.pushes == [[0], [0]]
    server.start()
    job.pipeline.close()
    assert [*chain(*link.pushes)] == [0] * 2 + [2] + [0] * 8 + [1]


def test_small_tensors_share_a_message_but_not_their_statistics(stalled):
    job, link, server = stalled
    for i in range(1, 30):
        submit(job, f"bias{i}", i)
    server.start()
    job.pipeline.close()
    assert link.pushes[-1] == list(range(1, 30))
    assert [job.stats().tensors[f"bias{i}"].raw_bytes for i in (1, 29)] == [4, 116]
    assert job.stats().sent_bytes == link.bytes


@pytest.mark.parametrize("seconds", [0, 1e-9])
def test_a_poll_returns_when_its_time_is_up(seconds):
    link, polls = LocalWorkerLink(), []

    def keep_polling():
        for _ in range(10_000):
            link.wake()
            polls.extend([link.poll(seconds), link.poll(seconds)])

    thread = threading.Thread(target=keep_polling, daemon=True)
    thread.start()
    thread.join(30)
    assert (len(polls), any(polls)) == (20_000, False)


def test_partitions_are_spread_by_bytes_and_stay_where_they_are():
    placer, loads = Placer(3), np.zeros(3)
    placer.place(PlacementRequest("a large broadcast", [10**9], False))
    for i, costs in enumerate([[100, 100, 40], [5], [100] * 4, [7], [60], [100, 90]]):
        np.add.at(loads, placer.place(PlacementRequest(str(i), costs, True)).servers, costs)
    assert loads.max() - loads.min() <= 100
    before = placer.place(PlacementRequest("1", [5], True))
    after = placer.place(PlacementRequest("1", [100, 100], True))
    assert (after.tensor, after.servers[:1]) == (before.tensor, before.servers)
