"""Measures, on this host, what a prediction needs: kernels, and the cost of moving payloads."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

import bpscompress as bps

from .._errors import ConfigError
from ..compression.partition import Layout, Partition, choose_kernels
from ..compression.spec import Spec
from ..settings import PARTITION_BYTES, read_compute, usable_cores
from .cluster import calling, cluster, pid_of, report
from .shapes import Tensors
from .steps import PushPull
from .timing import medians, seconds

_MOST_ELEMENTS = 16 * PARTITION_BYTES // 4  # with its residual, more than most caches hold
_LINK_TO_SPARE = 25e9
_ROUNDS, _MORE_TERMS = 5, 4
# How many tensors, and their elements. Those of "messages" go one after another, so each is alone.
_LOADS = {"nothing": (1, 1), "entries": (200, 16), "messages": (32, 16), "bytes": (32, 256_000)}
_STEPS = 21


class KernelSpeeds(NamedTuple):
    """Seconds for each element, on one thread."""

    worker: float  # encoding and decoding
    server: float  # for two workers
    further: float  # what each further worker adds to that
    speed_up: float  # from all the threads that this host has to give


class Overhead(NamedTuple):
    """Processor seconds for one worker's traffic, both ways."""

    entry: float
    message: float
    byte: float

    def of(self, entries: float, messages: float, size: float) -> float:
        return entries * self.entry + messages * self.message + size * self.byte


class Transport(NamedTuple):
    worker: Overhead
    server: Overhead
    latency: float  # of an exchange with nothing in it
    busy_cores: float  # how many three processes kept busy
    cores: int


def measure_kernels(spec: Spec, elements: int) -> KernelSpeeds:
    size = min(max(elements, 16384), _MOST_ELEMENTS)
    compute = read_compute()
    layout = Layout("", spec, np.dtype("float32"), size, PARTITION_BYTES)
    kernels, indices = choose_kernels(compute.kernels), range(layout.count)
    workers, servers = (
        [Partition(layout, i, kernels, rank) for i in indices] for rank in (0, None)
    )
    payloads = [np.ones((3, part.payload_size), np.uint8) for part in workers]
    pool = np.resize(np.random.default_rng(0).standard_normal(1_000_003, np.float32), size + 4096)
    array, turn = np.ones(size, np.float32), 0

    def push(i: int) -> None:
        payload = payloads[i][turn % 2].data
        workers[i].encode(array[workers[i].span], payload, None)

    def pull(i: int) -> None:
        workers[i].decode(payloads[i][2].data, array[workers[i].span], divisor=2)

    def reduce(i: int, terms: int = 2) -> None:
        pushes = [payloads[i][term % 2].data for term in range(terms)]
        servers[i].reduce(pushes, payloads[i][2].data, None, 1)

    def per_element(
        work: Callable[[int], None], spread: Callable[..., Iterable[None]] = map
    ) -> float:
        return seconds(lambda: list(spread(work, indices))) / size

    rounds = []
    with ThreadPoolExecutor(compute.threads) as threads:
        for turn in range(_ROUNDS + 2):
            array[:] = pool[turn * 67 :][:size]
            if turn < 2:  # until both pushes exist
                per_element(push)
                continue
            alone = {work.__name__: per_element(work) for work in (push, reduce, pull)}
            many = per_element(partial(reduce, terms=2 + _MORE_TERMS))
            array[:] = pool[turn * 67 + 31 :][:size]
            together = sum(per_element(work, threads.map) for work in (push, reduce, pull))
            rounds.append(alone | {"many": many, "speed_up": sum(alone.values()) / together})
    encode, server, decode, many, speed_up = medians(rounds).values()
    further = max(many - server, 0) / _MORE_TERMS
    return KernelSpeeds(encode + decode, server, further, max(speed_up, 1))


def measure_arithmetic(elements: int) -> float:
    """Seconds for each weight: what a round of local steps does on a worker, beside its codec."""
    size, span = min(max(elements, 16384), _MOST_ELEMENTS), PARTITION_BYTES // 4
    state, room = np.ones((3, size), np.float32), np.ones((2, span), np.float32)

    def one_round() -> None:
        for start in range(0, size, span):
            weights, agreed, velocity = state[:, start : start + span]
            change, move = room[:, : len(weights)]
            for _ in ("to send it", "to apply the result"):
                np.subtract(weights, agreed, out=change)
            velocity *= 0.5
            velocity += move
            move += 0.01 * velocity
            agreed += move
            np.add(agreed, change, out=weights)

    return float(np.median([seconds(one_round) for _ in range(_ROUNDS)])) / size


def measure_transport(encrypted: bool, loopback: bool) -> Transport:
    """Runs a short job, with loads that tell the three overheads apart."""
    records: dict[str, dict[str, float]] = {}
    with ExitStack() as stack:
        # A network device costs more than loopback, so the job gets one where it can.
        try:
            link = None if loopback else _LINK_TO_SPARE
            hosts = stack.enter_context(cluster(link, 2, 1, encrypted=encrypted))
        except ConfigError:
            hosts = stack.enter_context(
                cluster(None, 2, 1, encrypted=encrypted, shares_memory=False)
            )
        hosts.run(calling(_time_loads, _STEPS), records.update)

    def overhead(role: str, workers: int) -> Overhead:
        def each(load: str) -> float:
            return records[load][role] / workers / _LOADS[load][0]

        entry = each("entries")
        message = max(each("messages") - entry, 0)
        byte = max(each("bytes") - entry - message, 0) / (4 * _LOADS["bytes"][1])
        return Overhead(entry, message, byte)

    busy = [records[load] for load in ("entries", "bytes")]
    worked = sum(2 * record["worker"] + record["server"] for record in busy)
    latency, cores = records["nothing"]["wall"], worked / sum(record["wall"] for record in busy)
    return Transport(overhead("worker", 1), overhead("server", 2), latency, cores, usable_cores())


def _time_loads(rounds: int) -> None:
    """Runs on each worker of that job."""
    clocks = {"wall": time.CLOCK_MONOTONIC, "worker": time.CLOCK_PROCESS_CPUTIME_ID}
    clocks["server"] = ~pid_of("server 0") << 3 | 2  # what clock_getcpuclockid gives on Linux
    systems = {}
    for load, (count, size) in _LOADS.items():
        names = [str(number) for number in range(count)]
        tensors: Tensors = dict.fromkeys(names, (np.dtype("float32"), (size,)))
        systems[load] = PushPull(tensors, "none", f"{load}/")
        for name in names:
            systems[load].load(name, np.zeros(size, np.float32))
    # The loads take turns, so that a slow second on this host cannot decide any one of them.
    steps: dict[str, list[dict[str, float]]] = {load: [] for load in _LOADS}
    for _ in range(rounds):
        for load, system in systems.items():
            bps.barrier()
            before = {role: time.clock_gettime(clock) for role, clock in clocks.items()}
            if load == "messages":
                for name in map(str, range(_LOADS[load][0])):
                    bps.push_pull(system.average(name), f"{load}/{name}")
            else:
                system.exchange()
            steps[load].append(
                {key: time.clock_gettime(clocks[key]) - before[key] for key in clocks}
            )
    if bps.rank() == 0:
        report(**{load: medians(each[2:]) for load, each in steps.items()})
