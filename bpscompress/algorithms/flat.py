"""Several tensors that travel as one flat array, whose payloads the algorithm makes and reads."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import accumulate, pairwise
from typing import ParamSpec, TypeVar

import numpy as np

from .._log import log
from ..compression import _kernels
from ..compression.partition import Array, Partition
from ..compression.spec import Spec
from ..exchange.encoded import EncodedSum, spans_of
from ..runtime.group import Group
from .base import Parameter
from .space import HOST, Batch, Coded, Space, Values, pieces_of, span_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def same_everywhere(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The agreed weights must not depend on whether a worker's thread flushes denormal numbers."""

    @wraps(method)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with np.errstate(all="ignore"):
            return _kernels.in_standard_mode(lambda: method(*args, **kwargs))

    return run


@dataclass
class Round:
    sent: Array  # this worker's payloads
    result: Array
    done: Array  # whether the result has come
    operation: EncodedSum | None = None  # None for a round from a checkpoint
    is_void: bool = False  # what was sent is no longer in the weights
    is_last: bool = False  # it has all that was left, under another codec


class FlatWeights:
    """`agreed` has the weights that all workers have in common, in float32 or float64."""

    def __init__(
        self, group: Group, label: str, parameters: Sequence[Parameter], spec: Spec, space: Space
    ) -> None:
        self.parameters, self._group, self._spec = parameters, group, spec
        kinds = [each.weights().metadata for each in parameters]
        self.shapes = [shape for _, shape in kinds]
        ends = [*accumulate(map(math.prod, self.shapes), initial=0)]
        self.spans = [slice(*pair) for pair in pairwise(ends)]
        is_wide = any(dtype == np.float64 for dtype, _ in kinds)
        self._metadata = np.dtype("float64" if is_wide else "float32"), (ends[-1],)

        # Another split of the model must not come upon this one's state on the servers.
        names = [each.name.removeprefix(label) for each in parameters]
        identity = repr([str(spec), str(self._metadata[0]), ends, names])
        self.name = f"{label}/changes({hashlib.sha256(identity.encode()).hexdigest()[:8]})"
        self.full_name = group.full_name(self.name)
        group.engine.declare(self.full_name, spec)
        self._neighbours = group.engine.neighbours(self.full_name)
        self._codecs = self._codecs_for(spec)
        self.payload_bytes = sum(each.payload_size for each in self._codecs)
        self.space = space if space.runs(self._codecs[0]) else HOST
        self.agreed = self.space.empty(ends[-1], self._metadata[0])

    def parts(self) -> Iterator[tuple[Parameter, slice, tuple[int, ...]]]:
        return zip(self.parameters, self.spans, self.shapes, strict=True)

    def zeros(self) -> Values:
        return self.space.xp.zeros_like(self.agreed)

    def read_agreed(self) -> None:
        for parameter, span, _ in self.parts():
            self.agreed[span] = self.space.read(parameter.weights()).reshape(-1)

    def write_agreed(self) -> None:
        for parameter, span, shape in self.parts():
            self.space.write(parameter.weights(), self.agreed[span].reshape(shape))

    @property
    def divisor(self) -> int:
        """That which makes a result an average."""
        return self._divisor_for(self._codecs)

    @property
    def has_neighbours(self) -> bool:
        """If so, one payload stands for all workers on this host, so theirs must be the same."""
        return len(self._neighbours) > 1

    def _average_on_host(self, change: Values) -> None:
        on_host = self.space.to_host(change)
        self._group.engine.average_on_host(self.full_name, on_host)
        if self.space is not HOST:
            change[...] = self.space.from_host(on_host)

    def _codecs_for(self, spec: Spec) -> list[Partition]:
        """One for each partition."""
        engine = self._group.engine
        signature = engine.encoded_signature(self.full_name, self._metadata, spec)
        layout = signature.layout
        sender = self._neighbours[0]  # so that a random codec draws alike for all of them
        return [Partition(layout, i, engine.catalog.kernels, sender) for i in range(layout.count)]

    def _divisor_for(self, codecs: list[Partition]) -> int:
        """Without a codec the server has divided already."""
        return 1 if codecs[0].spec.compressor == "none" else self._group.size

    def _start(
        self, payloads: Array, codecs: list[Partition], spec: Spec, steps: int, weight: float = 0
    ) -> Round:
        """`steps` is the number of steps whose gradients this stands for, in the statistics."""
        operation = self._group.engine.encoded_sum(self.full_name, self._metadata, spec)
        started = Round(payloads, np.zeros_like(payloads), np.array(False), operation)
        operation.weight, raw_bytes = weight, 4 * len(self.agreed) * steps
        operation.carry(payloads, started.result, started.done, spans_of(codecs), raw_bytes)
        self._group.engine.submit(operation)
        return started

    def _batches(self, codecs: list[Partition], payloads: Array) -> list[Batch]:
        coded = [*map(Coded, codecs, (payloads[span].data for span in spans_of(codecs)))]
        count = max(self.space.batch_size // (codecs[0].size or 1), 1)
        return [coded[first : first + count] for first in range(0, len(coded), count)]

    def _encode(self, batch: Batch, change: Values, round: int) -> bool:
        """Returns False if the change is not finite. A random codec draws by the `round`."""
        for codec, _ in batch:
            codec.state.round = round
        return self.space.encode(batch, change) and (self._spec.lossy or self._is_finite(change))

    def _results(
        self, codecs: list[Partition], payloads: Array, divisor: int
    ) -> Iterator[tuple[slice, Values]]:
        batches = self._batches(codecs, payloads)
        room = self.space.xp.empty_like(self.agreed[span_of(batches[0])])
        for batch in batches:
            span = span_of(batch)
            out = room[: span.stop - span.start]
            is_sound = self.space.decode(batch, out, divisor) and self._spec.lossy
            for _, piece in () if is_sound else pieces_of(batch, out):
                if not self._is_finite(piece):
                    log.warning("the sum of the workers' changes overflowed, and was left out")
                    piece[...] = 0
            yield span, out

    def _is_finite(self, values: Values) -> bool:
        return bool(self.space.xp.isfinite(values).all())


def dithered(space: Space, values: Values, dtype: object, count: int) -> Values:
    """Rounded to that type of 16 bits, up or down as the count decides, and so right on average.
    Rounding to the nearest would lose every small move. This may change `values`."""
    dropped = 13 if dtype == space.xp.float16 else 16
    bits = space.cast(values, space.xp.float32).view(space.xp.int32)
    bits += count * 0x9E3779B9 % 2**32 >> 32 - dropped  # by the golden ratio
    bits &= -(2**dropped)
    return bits.view(space.xp.float32)
