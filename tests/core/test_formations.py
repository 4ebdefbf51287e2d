"""The membership of a job whose workers come and go, and its aggregator, under seeded orders.

The workers here are a few lines each, and know only what the scheduler has told them.
"""

import random
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bpscompress as bps
from bpscompress.compression.partition import Partition
from bpscompress.exchange import wire
from bpscompress.exchange.aggregator import Aggregator
from bpscompress.exchange.signature import SUM, Signature
from bpscompress.settings import Cluster
from bpscompress.transport import control
from bpscompress.transport.elastic import ElasticMembership
from bpscompress.transport.link import room
from bpscompress.transport.mail import WINDOW_BYTES, Mail

SEEDS = range(300)
SEATS, LEAST = 4, 2


class Worker:
    def __init__(self, number):
        self.number, self.calls = number, 0
        self.seat, self.size, self.has_state = None, 0, False

    def call(self):
        """As a new process does, or one that has lost the scheduler."""
        self.calls += 1
        self.peer, self.inbox, self.outbox = b"%d.%d" % (self.number, self.calls), deque(), deque()
        self.start, self.feeds, self.has_heard = None, set(), False
        request = {"role": "worker", "launch": str(self.number), "rank": self.seat or 0}
        request |= {"is_late": self.seat is not None, "former_size": self.size}
        self.outbox.append(join(request))

    def read(self):
        match self.inbox.popleft():
            case {"type": "start"} as start:
                self.start, self.seat, self.size = start, start["seat"], start["size"]
                self.has_heard = False
                self.outbox.append({"type": "donor", "is_open": True})
            case {"type": "seated", "seat": seat}:
                self.seat = seat
                self.outbox.append({"type": "apply", "wishes": None})
            case {"type": "feed", "feed": feed}:
                self.feeds.add(feed)
            case {"type": "unfeed", "feed": feed}:
                self.feeds.discard(feed)
            case {"type": "changed" | "interrupt"}:
                self.has_heard = True
            case {"type": "abort", "reason": reason}:
                pytest.fail(reason)

    def regroup_if_due(self):
        if self.start and (self.has_heard or self.feeds):
            asked = {"admits": [*self.feeds], "takes_newcomers": True, "occasion": ""}
            self.outbox.append({"type": "regroup"} | asked)
            self.start = None


def join(request):
    own = {"release": bps.__version__, "host": "h", "pid": 1, "machines": 0, "servers": 0}
    return {"type": "join", "request": own | {"is_served": True} | request}


class World:
    def __init__(self, seed):
        self.random, self.now, self.made = random.Random(seed), 0.0, 0
        self.workers, self.unnoticed = [], []
        self.restart_scheduler()
        for _ in range(SEATS):
            self.add_worker()

    def restart_scheduler(self):
        self.membership = ElasticMembership(Cluster("h", 1, 0, 1, SEATS, is_served=True), LEAST, 30)
        self.formation, self.dropped, self.unnoticed = [], set(), []
        self.deliver(self.membership.tick(self.now))
        self.deliver(self.membership.receive(b"server", join({"role": "server"})))
        for each in self.workers:
            each.call()

    def add_worker(self):
        self.made += 1
        self.workers.append(Worker(self.made))
        self.workers[-1].call()

    def deliver(self, outbox):
        for peer, message in outbox:
            if message["type"] == "start" and peer == b"server":
                self.check_formation([x for x in outbox if x[1]["type"] == "start"][1:])
            if message["type"] == "gone":
                assert message["rank"] not in self.dropped
                self.dropped.add(message["rank"])
            for each in (x for x in self.workers if x.peer == peer):
                if message["type"] == "start" and message["is_afresh"]:
                    assert each.seat is None  # one that was a newcomer has skipped its checkpoint
                each.inbox.append(control.decode(control.encode(message)))

    def check_formation(self, starts):
        # No round of the last formation can still be waiting for anyone.
        assert self.dropped == set(range(len(self.formation)))
        self.formation, self.dropped = [peer for peer, _ in starts], set()
        assert [x["rank"] for _, x in starts] == list(range(len(starts)))
        assert len({x["seat"] for _, x in starts}) == len(starts) >= LEAST
        assert all(x["rank"] == x["seat"] for _, x in starts if x["seat"] < len(starts))

    def turn(self):
        self.now += 0.1
        self.deliver(self.membership.tick(self.now))
        if self.unnoticed and self.random.random() < 0.1:
            self.deliver(self.membership.lose(self.unnoticed.pop(0), "died"))
        worker, choice = self.random.choice(self.workers), self.random.random()
        if choice < 0.45 and worker.inbox:
            worker.read()
        elif choice < 0.9 and worker.outbox:
            self.deliver(self.membership.receive(worker.peer, worker.outbox.popleft()))
        elif choice >= 0.9:
            worker.regroup_if_due()

    def mishap(self):
        worker = self.random.choice(self.workers)
        holders = [each for each in self.workers if each.size and each is not worker]
        match self.random.choice(["kill", "leave", "cut off", "join", "join", "restart"]):
            case "kill" if holders:
                self.workers.remove(worker)
                self.unnoticed.append(worker.peer)
            case "leave" if holders:
                self.workers.remove(worker)
                self.deliver(
                    self.membership.receive(worker.peer, {"type": "leave", "is_early": True})
                )
            case "cut off":
                self.unnoticed.append(worker.peer)
                worker.call()
            case "join":
                self.add_worker()
            case "restart":
                self.restart_scheduler()


def test_whatever_happens_in_whatever_order_all_living_workers_end_in_one_formation():
    for seed in SEEDS:
        world = World(seed)
        while not any(each.size for each in world.workers):
            world.turn()
        for _ in range(world.random.randint(1, 8)):
            world.mishap()
            for _ in range(world.random.choice([0, 3, 20, 100])):
                world.turn()
        while len(world.workers) < LEAST:
            world.add_worker()
        for _ in range(5000):
            world.turn()
            is_quiet = not any(x.inbox or x.outbox or x.has_heard or x.feeds for x in world.workers)
            if is_quiet and not world.unnoticed and all(each.start for each in world.workers):
                break
        assert sorted(world.formation) == sorted(each.peer for each in world.workers), seed
        assert (world.dropped, world.membership.missing()) == (set(), "")
        for each in world.workers:
            assert not world.membership.finished
            world.deliver(world.membership.receive(each.peer, {"type": "leave"}))
        assert (world.membership.finished, world.membership.failure) == (True, None)


@pytest.mark.parametrize("spec", ["none", "topk k=100%"])
def test_each_round_averages_those_that_pushed_before_they_dropped_out(spec):
    for seed in SEEDS:
        rng, signature = random.Random(seed), Signature("w", SUM, "float32", (6,), 8, 0, spec, True)
        aggregator = Aggregator([f"worker {rank}" for rank in range(4)], "portable", None, True)
        values, weights = np.float32([1, 10, 100, 1000]), rng.choice([[0] * 4, [3, 1, 4, 1]])
        events = [(rank, index) for rank in range(4) for index in range(3)]
        events += [(rank, None) for rank in rng.sample(range(4), rng.randrange(4))]
        rng.shuffle(events)
        gone, pushed, ended = set(), [[], [], []], []
        for rank, index in (each for each in events if each[0] not in gone):
            if index is None:
                gone.add(rank)
                ended += aggregator.leave(rank)
                continue
            partition = Partition(signature.layout, index, "portable", rank)
            payload = room(partition.payload_size)
            partition.encode(np.full(2, values[rank]), payload, None)
            message = wire.header(wire.DEFINE, len(signature.encoded)) + signature.encoded
            message += wire.header(wire.PUSH, len(payload), 0, index, lr=weights[rank]) + payload
            pushed[index].append(rank)
            ended += aggregator.receive(rank, memoryview(message), 0.0)
        assert sorted(each.index for each in ended) == [0, 1, 2]
        for each in ended:
            result, ranks = np.empty(2, "f4"), pushed[each.index]
            partition = Partition(signature.layout, each.index, "portable")
            partition.decode(each.reduce()[wire.HEADER_BYTES :], result, 1 if spec == "none" else 4)
            shares = [weights[rank] or 1 for rank in ranks]
            assert_allclose(result, np.average(values[ranks], weights=shares), 1e-6)


def test_letters_arrive_whole_and_no_more_than_a_window_is_under_way():
    sender, reader, rng = Mail(), Mail(), random.Random(0)
    letters = [rng.randbytes(size) for size in (0, 1, 262_144, 9_000_000, 5)]
    sender.post(7, 1, letters)
    while parts := list(sender.parts()):
        assert sum(len(each["body"]) for each in parts) < WINDOW_BYTES + 262_144
        for answer in (x for part in parts for x in reader.hear(part | {"from": 3})):
            assert not list(sender.hear(answer | {"from": 7}))
    assert (list(reader.arrived), sender.backlog(7, 1)) == ([(1, each) for each in letters], 0)
