"""The aggregator and the membership without sockets, under seeded orders and mishaps."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bpscompress as bps
from bpscompress.compression.partition import Partition
from bpscompress.exchange import wire
from bpscompress.exchange.aggregator import Aggregator
from bpscompress.exchange.signature import SUM, Signature
from bpscompress.settings import Cluster
from bpscompress.transport.link import room
from bpscompress.transport.membership import Membership
from reference import Exchange, gradient

SEEDS = range(150)
SIZE, STEP, TURNS = 50, 20, 3
TENSORS = {
    "none": {},
    "topk k=3 ef=vanilla": {"compressor": "topk", "k": 3, "ef": "vanilla"},
    "randomk k=4 ef=vanilla": {"compressor": "randomk", "k": 4, "ef": "vanilla"},
}


class Rounds:
    """Workers that push whatever they may next, in a random order."""

    def __init__(self, seed):
        self.random, self.results = random.Random(seed), {}
        self.workers = self.random.randint(2, 4)
        labels = [f"worker {rank}" for rank in range(self.workers)]
        self.aggregator = Aggregator(labels, "portable", None)
        self.partitions, self.ready, self.sent = {}, [], []
        for tensor, spec in enumerate(TENSORS):
            signature = Signature(spec, SUM, "float32", (SIZE,), 4 * STEP, 0, spec)
            define = wire.header(wire.DEFINE, len(signature.encoded), tensor) + signature.encoded
            for rank in range(self.workers):
                self.deliver(rank, define * self.random.randint(1, 2))
                for index in range(signature.layout.count):
                    partition = Partition(signature.layout, index, "portable", rank)
                    self.partitions[rank, tensor, index] = partition
                    self.ready.append((rank, tensor, index, 0))

    def push_one(self):
        rank, tensor, index, turn = self.ready.pop(self.random.randrange(len(self.ready)))
        partition = self.partitions[rank, tensor, index]
        payload = room(partition.payload_size)
        partition.encode(gradient(SIZE, rank, tensor, turn)[partition.span], payload, None)
        message = wire.header(wire.PUSH, len(payload), tensor, index, turn) + payload
        self.sent.append((rank, message))
        self.deliver(rank, message)

    def deliver(self, rank, message):
        for finished in self.aggregator.receive(rank, memoryview(message), 0.0):
            key = tensor, index, turn = finished.tensor, finished.index, finished.sequence
            assert key not in self.results
            partition = self.partitions[0, tensor, index]
            self.results[key] = np.empty(partition.size, "f4")
            partition.decode(finished.reduce()[wire.HEADER.size :], self.results[key])
            if turn + 1 < TURNS:
                self.ready += [(each, tensor, index, turn + 1) for each in range(self.workers)]

    def assert_results_are_right(self):
        for tensor, (name, params) in enumerate(TENSORS.items()):
            reference = Exchange(params, self.workers, SIZE, STEP, name)
            for turn in range(TURNS):
                gradients = [gradient(SIZE, rank, tensor, turn) for rank in range(self.workers)]
                expected = reference.push_pull(gradients, None, False)
                for index in range(3):
                    if (got := self.results.get((tensor, index, turn))) is not None:
                        assert_array_equal(got, expected[index * STEP :][:STEP])


def test_any_order_of_arrival_and_of_leaving_gives_the_same_bits():
    for seed in SEEDS:
        rounds = Rounds(seed)
        while rounds.ready:
            rounds.push_one()
            if sum(rank == rounds.sent[-1][0] for rank, _ in rounds.sent) == 9 * TURNS:
                rounds.aggregator.leave(rounds.sent[-1][0])
        assert len(rounds.results) == 9 * TURNS
        assert rounds.aggregator.longest_wait(1.0)[0] == 0
        rounds.assert_results_are_right()


def test_a_push_that_comes_twice_is_never_counted_twice():
    for seed in SEEDS:
        rounds = Rounds(seed)
        for _ in range(rounds.random.randint(1, 9 * TURNS * rounds.workers)):
            rounds.push_one()
        rank, message = rounds.random.choice(rounds.sent)
        with pytest.raises(bps.JobError, match=f"^worker {rank} pushed"):
            rounds.deliver(rank, message)
        rounds.assert_results_are_right()


def test_a_worker_that_leaves_early_is_named_and_no_round_ends_without_it():
    def go_on_without(rank):
        rounds.aggregator.leave(rank)
        while any(ready[0] != rank for ready in rounds.ready):
            rounds.ready = [ready for ready in rounds.ready if ready[0] != rank]
            rounds.push_one()

    for seed in SEEDS:
        rounds = Rounds(seed)
        for _ in range(rounds.random.randrange(9 * TURNS)):
            rounds.push_one()
        rank = rounds.random.randrange(rounds.workers)
        with pytest.raises(bps.JobError, match=f"^worker {rank} left"):
            go_on_without(rank)
        rounds.assert_results_are_right()


def join(role, cluster, pid, **details):
    counts = {"machines": cluster.machines, "servers": cluster.servers, "workers": cluster.workers}
    request = {"role": role, "release": bps.__version__, "host": "h", "pid": pid}
    return {"type": "join", "request": request | counts | details}


class Gathering:
    """A job's members in a random order. With `launched`, the hosts are uneven and not counted."""

    def __init__(self, seed, launched):
        self.random = rng = random.Random(seed)
        hosts = [rng.randint(1, 3) if launched else 2 for _ in range(rng.randint(1, 4))]
        self.places = [(host, i) for host, count in enumerate(hosts) for i in range(count)]
        self.servers = len(hosts) if launched else rng.randint(1, 3)
        cluster = Cluster("h", 1, len(hosts), self.servers)
        if launched:
            rng.shuffle(self.places)
            cluster = Cluster("h", 1, 0, 0, len(self.places))
        self.joins = {
            b"w%d" % rank: join(
                "worker", cluster, rank, host=f"h{host}", rank=rank, local_rank=i,
                local_size=hosts[host],
            )
            for rank, (host, i) in enumerate(self.places)
        }  # fmt: skip
        self.workers = list(self.joins)
        self.joins |= {b"s%d" % i: join("server", cluster, 100 + i) for i in range(self.servers)}
        self.membership, self.heard = Membership(cluster), {}
        self.events = [(peer, self.joins[peer]) for peer in self.shuffled(self.joins)]
        self.joining = len(self.events)
        self.events += [(peer, {"type": "leave"}) for peer in self.shuffled(self.workers)]

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def play(self, events):
        """A message of None is the loss of that peer."""
        for peer, message in events:
            member = self.membership
            for to, answer in (
                member.receive(peer, message) if message else member.lose(peer, "died")
            ):
                self.heard.setdefault(to, []).append(answer)

    def of_type(self, peer, kind):
        return [message for message in self.heard.get(peer, []) if message["type"] == kind]


@pytest.mark.parametrize("launched", [False, True])
def test_a_job_starts_when_all_have_joined_and_ends_when_all_have_left(launched):
    for seed in SEEDS:
        job = Gathering(seed, launched)
        for number, event in enumerate(job.events):
            assert job.membership.running == (number >= job.joining)
            assert not job.membership.finished
            job.play([(b"junk", {"type": "leave"}), (b"junk", None), event])
        assert (job.membership.finished, job.membership.failure) == (True, None)
        assert all(len(job.of_type(p, "start") + job.of_type(p, "stop")) == 2 for p in job.joins)
        starts = [job.of_type(peer, "start")[0] for peer in job.workers]
        assert all(start["servers"] == starts[0]["servers"] for start in starts)
        assert len(starts[0]["servers"]) == job.servers
        in_order = [host for host, i in job.places if i == 0]
        assert [start["machine"] for start in starts] == [in_order.index(h) for h, _ in job.places]


@pytest.mark.parametrize("launched", [False, True])
def test_the_first_loss_is_the_cause_that_everybody_hears(launched):
    for seed in SEEDS:
        job = Gathering(seed, launched)
        at = job.random.randrange(1, len(job.events))
        job.play(job.events[:at])
        victim, *others = job.shuffled(job.membership.members)
        late = [peer for peer, message in job.events[at:] if message["type"] == "join"]
        noise = [
            (peer, job.random.choice([None, {"type": "fail", "reason": "x"}])) for peer in others
        ]
        job.play([(victim, None), *job.shuffled([*job.events[at:], *noise, (victim, None)])])
        assert f"pid {job.joins[victim]['request']['pid']}) died" in job.membership.failure
        assert not job.membership.finished
        for peer in others + late:
            assert {m["reason"] for m in job.of_type(peer, "abort")} == {job.membership.failure}
            assert not job.of_type(peer, "stop")


@pytest.mark.parametrize("launched", [False, True])
def test_a_twin_fails_a_job_that_is_forming_but_not_one_that_runs(launched):
    for seed in SEEDS:
        job = Gathering(seed, launched)
        at = job.random.randrange(len(job.events))
        twin = b"twin", job.joins[job.random.choice(job.workers)]
        job.play([*job.events[:at], twin, *job.events[at:]])
        if at >= job.joining:
            assert (job.membership.finished, job.membership.failure) == (True, None)
            assert job.heard[b"twin"][0]["type"] == ("abort" if at == job.joining else "later")
        elif not job.of_type(b"twin", "start"):  # else it was the original that came too late
            assert "two workers" in job.membership.failure
            assert not job.membership.running
