"""One call's way through a host with several workers.

Each partition has a carrier among those workers, which alone sends its payload and gets its result.
The others push a bare header. So a server still hears from every worker in every round.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compression import _kernels
from ..compression.dtypes import is_float
from ..compression.partition import Array
from ..compression.spec import PLAIN
from ..compression.state import on_host
from ..transport.link import Bytes
from . import wire
from .encoded import EncodedSum
from .operations import Broadcast, Operation, Sum

_MOMENTUM, _RESIDUAL = 1, 2
_TINY_BYTES = 128  # a plain sum up to this size costs little more than its header


class Part(NamedTuple):
    """What a worker gives a partition's carrier."""

    scale: float
    flags: int  # which of its state comes before its elements
    pieces: Sequence[Bytes]


class Relay:
    """For a broadcast, where only the result is shared."""

    stays_on_host = False  # if so, the carrier makes the result itself

    def __init__(self, operation: Operation, members: Sequence[int], rank: int) -> None:
        self.operation, self.members, self.rank = operation, members, rank
        first = zlib.crc32(operation.signature.name.encode(errors="replace"))
        self.carriers = [members[(first + i) % len(members)] for i in range(operation.count)]
        self.waiting: set[int] = set()  # its own partitions, until the others' parts have come
        self.parts: dict[int, dict[int, Part]] = {}  # by partition, and then by rank
        # Each of the others' partitions needs the result from its carrier, and the server's word.
        self.unanswered = {i for i, carrier in enumerate(self.carriers) if carrier != rank}
        self.half_done: dict[int, memoryview | None] = {}

    def carries(self, index: int) -> bool:
        return self.carriers[index] == self.rank

    def lacks_any_from(self, rank: int) -> bool:
        return any(self.carriers[index] == rank for index in self.unanswered) or any(
            rank not in self.parts.get(index, {}) for index in self.waiting
        )

    def part(self, index: int) -> Part | None:
        """For a partition that another worker carries."""
        return None

    def is_ready(self, index: int) -> bool:
        return True

    def push_size(self, index: int) -> int:
        return self.operation.push_size(index) if self.carries(index) else len(self._stub(index))

    def cost(self, index: int) -> int:
        return self.operation.cost(index) if self.carries(index) else 0

    def encode(self, index: int, payload: memoryview) -> None:
        if self.carries(index):
            self.operation.encode(index, payload)
        else:
            payload[:] = self._stub(index)

    def finish(self, index: int) -> None:
        """Its result has come."""

    def _stub(self, index: int) -> bytes:
        return b""


class CopyRelay(Relay):
    """For payloads that all of the host's workers have made alike. The server repeats one."""

    def _stub(self, index: int) -> bytes:
        return wire.RANK.pack(self.carriers[index])


class SumRelay(Relay):
    """The carrier adds up the workers' elements, and keeps one residual and momentum for all.

    Those are the sums of what each worker would have kept. So a worker that has loaded state for a
    partition that it does not carry just hands it over, to be added.
    """

    def __init__(self, operation: Sum, members: Sequence[int], rank: int) -> None:
        super().__init__(operation, members, rank)
        self._sum, self.stays_on_host = operation, operation.stays_on_host
        operation.uses_device = False
        self.waiting = {*range(operation.count)} - self.unanswered

    def part(self, index: int) -> Part:
        state = self._sum.partitions[index].state.kept
        momentum = None if state.momentum is None else on_host(state.momentum)
        arrays = {_MOMENTUM: momentum, _RESIDUAL: state.settled_residual()}
        held = {flag: x for flag, x in arrays.items() if x is not None and x.any()}
        pieces = [x.view(np.uint8).data for x in (*held.values(), self._sum.elements(index))]
        return Part(self._sum.prescale, sum(held), pieces)

    def is_ready(self, index: int) -> bool:
        """A part of another size never is. The server then says how the workers disagree."""
        parts, partition = self.parts.get(index, {}).values(), self._sum.partitions[index]
        return len(parts) == len(self.members) - 1 and all(
            len(part.pieces[0]) == partition.nbytes + 4 * partition.size * part.flags.bit_count()
            for part in parts
        )

    def cost(self, index: int) -> int:
        return super().cost(index) * len(self.members)

    def encode(self, index: int, payload: memoryview) -> None:
        parts = self.parts.pop(index, {})
        if index in (self._sum.pushed or ()):
            self._sum.encode(index, payload)
        elif self.carries(index):
            with np.errstate(all="ignore"):
                total = _kernels.in_standard_mode(lambda: self._add_up(index, parts))
            self._sum.encode_total(index, payload, total)
        else:
            self._sum.sit_out(index)

    def finish(self, index: int) -> None:
        if not self.carries(index):
            self._sum.partitions[index].state.drop_arrays()

    def _add_up(self, index: int, parts: dict[int, Part]) -> Array:
        """In rank order, so that the sum is the same whoever carries it."""
        own = self._sum.elements(index)
        wide = np.dtype("float64" if own.dtype == np.float64 else "float32")
        terms = {self.rank: (own, self._sum.prescale)}
        for rank, (scale, flags, (data,)) in sorted(parts.items()):
            held: list[Array | None] = []
            for flag in (_MOMENTUM, _RESIDUAL):
                held.append(np.frombuffer(data, np.float32, own.size) if flags & flag else None)
                data = data[4 * own.size :] if flags & flag else data
            if flags:
                self._sum.take_over(index, *held)
            terms[rank] = np.frombuffer(data, own.dtype), scale
        pairs = (terms[rank] for rank in self.members)
        scaled = (x if scale == 1 else x.astype(wide) * wide.type(scale) for x, scale in pairs)
        total: Array = np.add(next(scaled), next(scaled), dtype=wide)
        for term in scaled:
            np.add(total, term, out=total, dtype=wide)
        return total


def relay_for(operation: Operation, members: Sequence[int], rank: int) -> Relay | None:
    """`members` are those on this host. Without a relay each worker pushes for itself."""
    if isinstance(operation, EncodedSum):
        return CopyRelay(operation, members, rank)
    if isinstance(operation, Broadcast) and operation.signature.root not in members:
        return Relay(operation, members, rank)
    if isinstance(operation, Sum) and is_float((layout := operation.signature.layout).dtype):
        is_tiny = layout.spec == PLAIN and layout.size * layout.dtype.itemsize <= _TINY_BYTES
        return (
            None if is_tiny and not operation.stays_on_host else SumRelay(operation, members, rank)
        )
    return None
