"""The operations that only Horovod's calls need: other reductions than sums, and all-to-all."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from .. import _limits
from .._errors import Error
from ..compression.partition import Array
from ..transport.link import Interrupted
from . import wire
from .operations import Operation, Sum
from .signature import Signature


class Fold(Operation):
    """The least, the greatest or the product of each element. The server does it, uncompressed."""

    _needs_copy = True  # a product that turns out not to fit must leave the array as it was

    def __init__(
        self, signature: Signature, itemsize: int, priority: int, scales: tuple[float, float]
    ) -> None:
        self._size, self._itemsize = int(np.prod(signature.shape)), itemsize
        self._step = max(signature.partition_bytes // itemsize, 1)
        self._scales, self._overflowed = scales, False
        super().__init__(signature, max(-(-self._size // self._step), 1), priority)

    def begin(self) -> None:
        super().begin()
        self._scale(self._scales[0])

    def push_size(self, index: int) -> int:
        return self.cost(index)

    def cost(self, index: int) -> int:
        return min(self._step, self._size - index * self._step) * self._itemsize

    def encode(self, index: int, payload: memoryview) -> None:
        payload[:] = self._bytes(index)

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        self._bytes(index)[:] = payload
        self._overflowed |= bool(flags & wire.OVERFLOW)

    def end(self) -> None:
        if self._overflowed:
            raise _too_large(self.signature.name, "product", self.signature.dtype)
        self._scale(self._scales[1])
        super().end()

    def end_alone(self) -> bool:
        self.begin()
        self.end()
        return True

    def _bytes(self, index: int) -> memoryview:
        return self._flat[index * self._step :][: self._step].view(np.uint8).data

    def _scale(self, factor: float) -> None:
        if factor != 1:
            self._flat[...] = self._flat.astype(np.float64) * factor


class ScaledIntegerSum(Sum):
    """As in Horovod, each scaling rounds toward zero. The sum itself has 64 bits."""

    factors = 1.0, 1.0

    def begin(self) -> None:
        self.uses_device = False
        super().begin()
        self._narrow, scaled = self._flat, self._flat.astype(np.float64) * self.factors[0]
        # One that does not fit leaves a sum that all workers can see is too large.
        limit = 2.0**62 / self._workers
        self._flat = np.where(np.abs(scaled) < limit, scaled, 2.0**62).astype(np.int64)

    def end(self) -> None:
        limits, total = np.iinfo(self._narrow.dtype.name), self._flat.astype(np.float64)
        result = np.trunc(total * self.factors[1])
        is_sound = np.abs(total) < 2.0**62 / self._workers
        if (
            self._overflowed
            or not (is_sound & (result >= limits.min) & (result <= limits.max)).all()
        ):
            raise _too_large(self.signature.name, "scaled sum", self._narrow.dtype.name)
        self._flat = result.astype(self._narrow.dtype)
        super().end()


class Scatter(Operation):
    """Sends each member its own rows. A push has a stretch for each, and the server sorts them.

    A first round tells each member how many rows it gets from each, and the longest run of all.
    """

    received: Array
    continues = True

    def __init__(self, signature: Signature, own: Array, rows: Sequence[int], unit: int) -> None:
        """`own` has so many `rows` of `unit` bytes for each member in turn."""
        super().__init__(signature, 1)
        self._own, self._unit, self._sent_rows = own, unit, rows
        self._step = max(signature.partition_bytes // len(rows), 1024)
        self._has_lost_any = False
        self.rows = [0] * len(rows)  # from each member
        counts = np.array([(each, max(rows), sum(rows)) for each in rows], "<i8")
        self._prepare(counts.reshape(-1).view(np.uint8), [24] * len(rows), [24] * len(rows))

    @property
    def raw_bytes(self) -> int:
        return 0 if self.continues else self._own.nbytes

    def prepare_next_round(self) -> None:
        self.end()
        self.rows, longest, totals = self.received.view("<i8").reshape(-1, 3).T.tolist()
        shape, step = (sum(totals), self._unit), self.signature.partition_bytes
        _limits.check_size(self.signature.name, shape, 1, step)  # which all members find alike
        self.continues, self.count = False, max(-(-max(longest) * self._unit // self._step), 1)
        sent, due = ([each * self._unit for each in rows] for rows in (self._sent_rows, self.rows))
        self._prepare(self._own, sent, due)

    def end(self) -> None:
        if self._has_lost_any:
            raise Interrupted(f"{self.signature.name}: a worker has dropped out of this alltoall")

    def push_size(self, index: int) -> int:
        return sum(wire.RANK.size + len(each) for each in self._stretches(self._sent, index))

    def cost(self, index: int) -> int:
        return self.push_size(index)

    def encode(self, index: int, payload: memoryview) -> None:
        stretches = self._stretches(self._sent, index)
        payload[:] = b"".join([*(wire.RANK.pack(len(each)) for each in stretches), *stretches])

    def decode(self, index: int, payload: memoryview, flags: int) -> None:
        self._has_lost_any |= bool(flags & wire.PARTIAL)
        for stretch in () if flags & wire.PARTIAL else self._stretches(self._due, index):
            stretch[:], payload = payload[: len(stretch)], payload[len(stretch) :]

    def _prepare(self, own: Array, sent: Sequence[int], due: Sequence[int]) -> None:
        self.received = np.empty(sum(due), np.uint8)
        self._sent, self._due = (
            np.split(array, [*accumulate(lengths)][:-1])
            for array, lengths in ((own, sent), (self.received, due))
        )
        self.bind(own)

    def _stretches(self, runs: Sequence[Array], index: int) -> list[memoryview]:
        return [each[index * self._step :][: self._step].data for each in runs]


def _too_large(name: str, what: str, dtype: str) -> Error:
    return Error(
        f"{name}: the {what} does not fit {dtype}, so the array is unchanged; use a wider type"
    )
