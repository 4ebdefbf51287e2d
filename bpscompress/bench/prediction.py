"""How long an exchange takes, from measured speeds. docs/choosing.md describes the model."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ..compression.partition import Layout, Partition
from ..compression.spec import Spec
from ..exchange import wire
from ..exchange.outbound import BATCH_SPAN
from ..exchange.signature import SUM, Signature
from ..exchange.window import message_bytes_at
from .network import burst_bytes
from .shapes import Tensors
from .speeds import KernelSpeeds, Overhead, Transport

_PAYLOAD_SHARE = 1448 / 1514  # of an Ethernet frame that carries TCP
_LOOPS_SHARE = 0.6  # of what a byte costs, since the loop copies and encrypts it
_FORWARD_SHARE = 1 / 3  # of a step's compute time, during which no gradient exists yet


class Setup(NamedTuple):
    link: float | None  # bits a second; None for loopback
    workers: int
    servers: int
    colocated: bool = False
    round_trip: float = 0.0  # seconds


class Cuts(NamedTuple):
    partition_bytes: int
    min_compress_bytes: int


class Prediction(NamedTuple):
    """In seconds."""

    exchange: float  # with a host for each process
    one_host: float  # with all of them on this one, as in `bench exchange`
    step: float
    waiting: float  # the part of the step in which the worker has nothing to do


class Piece(NamedTuple):
    sent: int  # the bytes of its entry
    spanned: int  # of the tensor
    coded: int  # its elements, or 0 if they are only copied


@dataclass
class Load:
    """What one worker exchanges with one server, or with all, in a step."""

    entries: int = 0
    messages: int = 0
    sent: int = 0
    coded: int = 0

    def add(self, piece: Piece, alone: bool) -> None:
        self.entries += 1
        self.messages += alone
        self.sent += piece.sent
        self.coded += piece.coded


class Traffic:
    """A model's partitions under one codec, cut and batched as a job would."""

    def __init__(self, tensors: Tensors, spec: Spec, cuts: Cuts) -> None:
        self._pieces = [
            piece
            for dtype, shape in reversed(tensors.values())
            for piece in _pieces(Signature("", SUM, dtype.name, shape, *cuts, str(spec)))
        ]
        self.largest = max(self._pieces)
        self.sent = sum(piece.sent for piece in self._pieces)
        self._loads: dict[tuple[int, int], tuple[Load, list[Load]]] = {}

    def loads(self, servers: int, message_bytes: int) -> tuple[Load, list[Load]]:
        """The worker's, and each server's."""
        if (key := (servers, message_bytes)) not in self._loads:
            worker, each = Load(), [Load() for _ in range(min(servers, len(self._pieces)))]
            lightest = [(0, server) for server in range(len(each))]
            batches: dict[int, tuple[int, int]] = {}
            for piece in self._pieces:
                cost, server = lightest[0]
                heapq.heapreplace(lightest, (cost + piece.sent + piece.spanned // 16, server))
                for load in (worker, each[server]):
                    load.add(piece, server not in batches)
                sent, spanned = batches.get(server, (0, 0))
                sent, spanned = batches[server] = sent + piece.sent, spanned + piece.spanned
                if sent >= message_bytes or spanned >= BATCH_SPAN:
                    batches.clear()
            self._loads[key] = worker, each
        return self._loads[key]


def _pieces(signature: Signature) -> Iterator[Piece]:
    layout = signature.layout
    whole, rest = divmod(layout.size, layout.step)
    for count, n in ((whole, layout.step), (int(rest > 0 or not whole), rest)):
        alone = Layout("", layout.spec, layout.dtype, n, layout.partition_bytes)
        piece = Piece(_entry_size(alone), n * layout.dtype.itemsize, n * layout.spec.lossy)
        yield from [piece] * count


@cache
def _entry_size(layout: Layout) -> int:
    return wire.HEADER_BYTES + Partition(layout, 0, "portable").payload_size


def predict(
    traffic: Traffic, setup: Setup, kernels: KernelSpeeds, transport: Transport, compute: float
) -> Prediction:
    workers = setup.workers
    rate = setup.link * _PAYLOAD_SHARE / 8 if setup.link else math.inf
    worker, servers = traffic.loads(setup.servers, message_bytes_at(rate))
    summing = max(kernels.server + (workers - 2) * kernels.further, kernels.further)

    # The loop's thread and ZeroMQ's work side by side, so the busier of them counts.
    worker_kernels = worker.coded * kernels.worker / kernels.speed_up
    threads = _threads(worker_kernels, transport.worker, worker, 1)
    for load in servers:
        threads += _threads(
            load.coded * summing / kernels.speed_up, transport.server, load, workers
        )

    if setup.colocated:
        carried = max(worker.sent + (workers - 2) * load.sent for load in servers)
        carried = max(carried, worker.sent * (workers > len(servers)))
    else:
        carried = max(worker.sent, workers * max(load.sent for load in servers))

    # Nothing comes back until the server has one partition from everybody.
    largest = traffic.largest
    first = largest.coded * (kernels.worker + summing) + transport.latency
    gathering = (workers - setup.colocated) * largest.sent
    filling = first + gathering / rate + setup.round_trip
    exchange = _overlapped(carried / rate, max(threads)) + filling

    amounts = worker.entries, worker.messages, worker.sent
    overheads = (each.of(*amounts) for each in (transport.worker, transport.server))
    cores = transport.busy_cores * max(min(workers + setup.servers, transport.cores / 2) / 3, 1)
    shared = (
        worker.coded * (workers * kernels.worker + summing) / kernels.speed_up
        + workers * sum(overheads) / cores
    )
    burst = burst_bytes(setup.link) if setup.link else 0
    on_the_link = max(carried - burst, 0) / rate
    one_host = _overlapped(on_the_link, max(*threads, shared)) + max(gathering - burst, 0) / rate

    step = max(compute + worker_kernels + filling, compute * _FORWARD_SHARE + exchange)
    return Prediction(exchange, one_host + transport.latency, step, step - compute - worker_kernels)


def _threads(kernels: float, overhead: Overhead, load: Load, peers: int) -> list[float]:
    """The seconds of one process's loop, and of ZeroMQ's thread."""
    in_loop = overhead.of(load.entries, load.messages, _LOOPS_SHARE * load.sent)
    return [kernels + peers * in_loop, peers * overhead.of(0, 0, (1 - _LOOPS_SHARE) * load.sent)]


def _overlapped(link: float, processor: float) -> float:
    """The slower of the two, and a fifth more where they are equal: each then stalls the other."""
    return float((link**4 + processor**4) ** 0.25)
