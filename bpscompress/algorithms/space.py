"""Where an algorithm's own arrays lie, and where its arithmetic runs."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..compression.partition import Array, Partition

if TYPE_CHECKING:
    from .base import Tensor

Values = Any  # a NumPy array, or a framework's tensor with the same operators


class Coded(NamedTuple):
    """A partition, and the room for its payload."""

    codec: Partition
    payload: memoryview


Batch = Sequence[Coded]  # partitions that follow each other, and are worked on together


def span_of(batch: Batch) -> slice:
    return slice(batch[0].codec.span.start, batch[-1].codec.span.stop)


def pieces_of(batch: Batch, values: Values) -> Iterator[tuple[Coded, Values]]:
    """`values` are those of the whole batch."""
    first = batch[0].codec.span.start
    for each in batch:
        yield each, values[each.codec.span.start - first : each.codec.span.stop - first]


class Space:
    """This one is the host. A front end may offer one on its device, which must round alike."""

    xp: ModuleType = np  # for the functions that NumPy and the framework spell alike
    batch_size = 1  # elements. On the host a single partition stays in the cache

    def empty(self, size: int, dtype: DTypeLike) -> Values:
        return np.empty(size, dtype)

    def cast(self, values: Values, dtype: object) -> Values:
        """To one of `xp`'s types. They are not copied if they have it."""
        return values.astype(dtype, copy=False)

    def from_host(self, array: Array) -> Values:
        return array

    def to_host(self, values: Values) -> Array:
        return np.asarray(values)

    def stored(self, values: Values) -> Array:
        """As state for the registry, which copies it to the host only to save it."""
        return self.to_host(values)

    def restored(self, state: Array) -> Values:
        return self.from_host(np.asarray(state))

    def read(self, tensor: "Tensor", writable: bool = False) -> Values:
        """In C order. It may be a view, so whoever changes it must also `write` it."""
        return np.require(tensor.read(), None, ["C", "W"] if writable else ["C"])

    def write(self, tensor: "Tensor", values: Values) -> None:
        tensor.write(values)

    def runs(self, codec: Partition) -> bool:
        return True

    def encode(self, batch: Batch, values: Values) -> bool:
        """Returns False if a lossy codec found that they are not finite."""
        pieces = pieces_of(batch, values)
        return all(codec.encode(x, payload, None) for (codec, payload), x in pieces)

    def decode(self, batch: Batch, out: Values, divisor: int = 1) -> bool:
        """Returns False if a payload was flagged, and so gave NaN."""
        pieces = pieces_of(batch, out)
        are_finite = [codec.decode(payload, x, divisor) for (codec, payload), x in pieces]
        return all(are_finite)

    def subtract_decoded(self, batch: Batch, values: Values) -> None:
        for (codec, payload), x in pieces_of(batch, values):
            if x.dtype == np.float32:
                codec.decode(payload, x, scale=-1.0, add=True)
            else:
                codec.decode(payload, decoded := np.empty_like(x))
                x -= decoded


HOST = Space()
