"""The calls that bring every worker's bytes to all: arrays, objects and barriers."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from .. import _limits
from .._errors import ConfigError
from ..compression.partition import Array
from ..settings import Settings
from ..transport.link import Bytes, Interrupted
from . import objects, wire
from .members import members_of, prefix_for
from .operations import Broadcast, Operation
from .signature import Signature

Value = TypeVar("Value")

_PIECE_BYTES = 1 << 20


class Gather(Operation):
    """Each partition holds the next stretch of every worker's bytes. Where their lengths are not
    known, a round before that gathers them. The two are one call, so nothing can come between."""

    gathered: Array

    def __init__(
        self,
        signature: Signature,
        own: Array,
        rank: int,
        members: Sequence[int],
        units: int | None,
        unit: int,
    ) -> None:
        """`own` has `units` of `unit` bytes. With None, no worker has anything."""
        super().__init__(signature, 1)
        self._own, self._rank, self._unit = own, rank, unit
        self._members, self._own_units, workers = members, units, len(members)
        self._step = max(signature.partition_bytes // workers, 1024)
        self._lacking: set[int] = set()
        self.continues, self.units = units is not None, [0] * workers
        if self.continues:
            self._prepare(np.array([units], "<i8").view(np.uint8), [8] * workers)
        else:
            self._prepare(own, [0] * workers)

    @property
    def raw_bytes(self) -> int:
        return 0 if self.continues else self._own.nbytes

    def end(self) -> None:
        """A worker that dropped out halfway is left out whole."""
        if self._lacking:
            self.absent, parts = sorted(self._lacking), np.split(self.gathered, self._starts[1:-1])
            self.gathered = np.concatenate([x for i, x in enumerate(parts) if i not in self.absent])
            self.units = [0 if i in self.absent else x for i, x in enumerate(self.units)]

    def end_alone(self) -> bool:
        self.absent = [rank for rank in range(len(self._members)) if rank != self._rank]
        self.units = [
            0 if i in self.absent else self._own_units or 0 for i in range(len(self._members))
        ]
        self.gathered = self._own.copy()
        return True

    def prepare_next_round(self) -> None:
        counts = enumerate(self.gathered.view("<i8"))
        self.units = [0 if rank in self._lacking else int(each) for rank, each in counts]
        shape = sum(self.units), self._unit
        _limits.check_size(self.signature.name, shape, 1, self.signature.partition_bytes)
        self.continues = False
        self._prepare(self._own, [count * self._unit for count in self.units])

    def push_size(self, index: int) -> int:
        return self._share(self._rank, index)

    def cost(self, index: int) -> int:
        return sum(self._share(rank, index) for rank in range(len(self._lengths)))

    def encode(self, index: int, payload: memoryview) -> None:
        payload[:] = self._flat[index * self._step :][: len(payload)].data

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        absent, payload = wire.split_ranks(payload) if flags & wire.PARTIAL else ([], payload)
        self._lacking.update(absent := [*map(self._members.index, absent)])
        for rank in (each for each in range(len(self._lengths)) if each not in absent):
            start, share = self._starts[rank] + index * self._step, self._share(rank, index)
            self.gathered.data[start : start + share] = payload[:share]
            payload = payload[share:]

    def _prepare(self, own: Array, lengths: list[int]) -> None:
        self._lengths, self._starts = lengths, [0, *accumulate(lengths)]
        self.count = max(-(-max(lengths) // self._step), 1)
        self.gathered = np.empty(self._starts[-1], np.uint8)
        self.bind(own)

    def _share(self, rank: int, index: int) -> int:
        return min(max(self._lengths[rank] - index * self._step, 0), self._step)


class Gathers:
    def __init__(self, settings: Settings, trusted: bool, run: Callable[[Operation], None]) -> None:
        """`run` submits an operation, and waits for it."""
        self._rank_info, self._partition_bytes = settings.rank_info, settings.partition_bytes
        self._trusted, self._run = trusted, run

    def of_arrays(self, array: Array, name: str) -> tuple[Gather, Callable[[], Array]]:
        """An operation to submit, and a function that gives its result once it has ended."""
        own, dtype, rest = as_rows(name, array := np.atleast_1d(array))
        signature = Signature(name, "allgather", str(dtype), (-1, *rest), self._partition_bytes)
        made = self._operation(signature, own, len(array), math.prod(rest) * dtype.itemsize)
        return made, lambda: made.gathered.view(dtype).reshape(sum(made.units), *rest)

    def objects(self, value: Value, name: str, root: int | None = None) -> list[Value]:
        """The value of every worker that is still there, in rank order, or the root's alone."""
        call = "allgather_object" if root is None else f"broadcast_object from worker {root}"
        position, size = self.position(name)
        senders = range(size) if root is None else [root]
        signature = Signature(name, call, "object", (), self._partition_bytes)
        data = objects.dumps(value, self._trusted) if position in senders else b""
        done = self._gather(signature, np.frombuffer(data, np.uint8), len(data))
        if root in done.absent:
            raise Interrupted(
                f"{name}: worker {root} has dropped out before it had sent its object"
            )
        bounds = list(pairwise([0, *accumulate(done.units)]))
        return [
            objects.loads(done.gathered[slice(*bounds[rank])].data, self._trusted, rank)
            for rank in senders
            if rank not in done.absent
        ]

    def pass_bytes(self, data: Bytes, sender: int, receiver: int) -> memoryview:
        """Just these two workers call this. Unlike a gather, it sends the sender nothing."""
        name, is_sender = (
            prefix_for(sorted([sender, receiver])) + "bytes()",
            self._rank_info.rank == sender,
        )
        (size,) = self.objects(len(data), name, int(sender > receiver))
        array = np.frombuffer(data, np.uint8) if is_sender else np.empty(size, np.uint8)
        if size:
            signature = Signature(name, "broadcast", "uint8", (size,), _PIECE_BYTES, root=sender)
            operation = Broadcast(signature, size, is_sender, 0)
            operation.bind(array)
            self._run(operation)
        return array.data

    def barrier(self, name: str) -> None:
        signature = Signature(name, "barrier", "object", (), self._partition_bytes)
        self._gather(signature, np.empty(0, np.uint8), None)

    def members(self, name: str) -> Sequence[int]:
        return members_of(name, self._rank_info.size)

    def position(self, name: str) -> tuple[int, int]:
        """This worker's among those that exchange under the name, and their number."""
        members = self.members(name)
        return members.index(self._rank_info.rank), len(members)

    def _gather(self, signature: Signature, own: Array, units: int | None) -> Gather:
        self._run(operation := self._operation(signature, own, units, 1))
        return operation

    def _operation(self, signature: Signature, own: Array, units: int | None, unit: int) -> Gather:
        members = self.members(signature.name)
        return Gather(signature, own, members.index(self._rank_info.rank), members, units, unit)


def as_rows(name: str, array: Array) -> tuple[Array, np.dtype[np.generic], tuple[int, ...]]:
    """Its bytes, its type and the shape of a row."""
    plain_dtype(name, dtype := array.dtype.newbyteorder("="))
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8), dtype, array.shape[1:]


def plain_dtype(name: str, dtype: np.dtype[np.generic]) -> str:
    if dtype.hasobject or not dtype.itemsize:
        raise ConfigError(f"{name}: an array of {dtype} needs broadcast_object or allgather_object")
    return str(dtype)
