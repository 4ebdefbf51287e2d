"""A part of the model that travels under one name, with the arithmetic of its rounds.

A worker's weights are the agreed weights plus its own change. Sending takes nothing out of them.
When the result comes, what this worker sent is replaced by what all have agreed on. So whatever the
codec dropped stays in the weights, where the worker trains on it until a later round sends it.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import accumulate, pairwise
from typing import ParamSpec, TypeVar

import numpy as np

from ..._log import log
from ...compression import _kernels
from ...compression.parse import parse_recorded
from ...compression.partition import Array, Partition
from ...compression.spec import Spec
from ...exchange.encoded import EncodedSum, spans_of
from ...exchange.reductions import server_divides
from ...runtime.group import Group
from ..base import Parameter
from ..space import HOST, Batch, Coded, Space, Values, pieces_of, span_of
from .changes import changes
from .recipe import Outer, Recipe

# What is left at the end is a few steps' change, so this is far more precise than a step.
_LAST_CODEC = parse_recorded("", "quantize bits=8 ef=server")


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _same_everywhere(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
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


class Fragment:
    def __init__(
        self,
        group: Group,
        label: str,
        parameters: Sequence[Parameter],
        spec: Spec,
        recipe: Recipe,
        space: Space = HOST,
    ) -> None:
        self.parameters, self._group, self._spec, self._recipe = parameters, group, spec, recipe
        kinds = [each.weights().metadata for each in parameters]
        self.shapes = [shape for _, shape in kinds]
        ends = [*accumulate(map(math.prod, self.shapes), initial=0)]
        self.spans = [slice(*pair) for pair in pairwise(ends)]
        is_wide = any(dtype == np.float64 for dtype, _ in kinds)
        self._metadata = np.dtype("float64" if is_wide else "float32"), (ends[-1],)
        self.velocity: Values | None = None
        self.residual: Values | None = None  # only with `residual_decay`
        self.round: Round | None = None
        self.count = 0  # of the rounds that were sent

        # Another split of the model must not come upon this one's state on the servers.
        names = [each.name.removeprefix(label) for each in parameters]
        identity = repr([str(spec), str(self._metadata[0]), ends, names])
        self.name = f"{label}/changes({hashlib.sha256(identity.encode()).hexdigest()[:8]})"
        self._full_name = group.full_name(self.name)
        group.engine.declare(self._full_name, spec)
        self._codecs, self._divisor = self._codecs_for(spec)
        self.payload_bytes = sum(each.payload_size for each in self._codecs)
        self.space = space if space.runs(self._codecs[0]) else HOST
        self.agreed = self.space.empty(ends[-1], self._metadata[0])

    def adopt_weights(self) -> None:
        """Starts afresh, with this worker's weights as the agreed ones."""
        for parameter, span in zip(self.parameters, self.spans, strict=True):
            self.agreed[span] = self.space.read(parameter.weights()).reshape(-1)
        self.velocity = self.residual = self.round = None
        self.count = 0

    def write_agreed(self) -> None:
        for parameter, span, shape in zip(self.parameters, self.spans, self.shapes, strict=True):
            self.space.write(parameter.weights(), self.agreed[span].reshape(shape))

    def drop_own_change(self) -> None:
        self.write_agreed()
        self.residual = None
        if self.round:
            self.round.is_void = True

    def zeros(self) -> Values:
        return self.space.xp.zeros_like(self.agreed)

    @_same_everywhere
    def encode(self) -> Array | None:
        """The payloads of this worker's change, or None if that is not finite."""
        payloads, decay = np.empty(self.payload_bytes, np.uint8), self._recipe.residual_decay
        if decay is not None and self.residual is None:
            self.residual = self.zeros()
        is_finite = True
        for batch, change in self._changes(self._codecs, payloads, writes=decay is not None):
            if decay is not None and self.residual is not None:
                residual = self.residual[span_of(batch)]
                residual *= decay
                change += residual
            is_finite &= self._encode(batch, change)
            if decay is not None and is_finite:  # what the codec drops leaves the weights
                residual[...] = change
                self.space.decode(batch, change)
                residual -= change
        return payloads if is_finite else None

    def send(self, payloads: Array, steps: int) -> None:
        """`steps` is the number of steps whose gradients this stands for, in the statistics."""
        self.round = self._start(payloads, self._codecs, self._spec, steps)
        self.count += 1

    def wait(self) -> None:
        if self.round and self.round.operation:
            self._group.engine.wait(self.round.operation)

    @_same_everywhere
    def apply(self, outer: Outer, is_late: bool) -> None:
        """Applies the round's result. It `is_late` if steps were taken since it was sent."""
        self.wait()
        ended, self.round, recipe = self.round, None, self._recipe
        assert ended is not None
        if outer.share and self.velocity is None:
            self.velocity = self.zeros()
        moves = self._results(self._codecs, ended.result, self._divisor)
        changes = self._changes(self._codecs, ended.sent, writes=True)
        for (sent, change), (span, move) in zip(changes, moves, strict=True):
            if outer.share and self.velocity is not None:
                velocity = self.velocity[span]
                velocity *= outer.momentum
                velocity += move
                move += outer.share * velocity
            if outer.lr != 1:
                move *= outer.lr
            agreed = self.agreed[span]
            agreed += move
            if recipe.mix is not None:
                change -= move
                change *= recipe.mix
            elif recipe.residual_decay is not None and not is_late:
                change[...] = 0
            elif not ended.is_void:
                self.space.subtract_decoded(sent, change)

    @_same_everywhere
    def send_rest(self) -> bool:
        """Starts a last round, for all that is left here and on the servers. If that is not finite
        it sends nothing, and returns False."""
        spec = self._spec if self._spec.compressor == "none" else _LAST_CODEC
        codecs, _ = self._codecs_for(spec)
        payloads = np.empty(spans_of(codecs)[-1].stop, np.uint8)
        for batch, change in self._changes(codecs, payloads, writes=False):
            if self.residual is not None:
                change += self.residual[span_of(batch)]
            if not self._encode(batch, change):
                return False
        self.round = self._start(payloads, codecs, spec, 0)
        return True

    @_same_everywhere
    def apply_rest(self) -> None:
        self.wait()
        ended, self.round = self.round, None
        assert ended is not None
        assert ended.operation is not None
        codecs, divisor = self._codecs_for(ended.operation.signature.layout.spec)
        for span, move in self._results(codecs, ended.result, divisor):
            self.agreed[span] += move
        self.write_agreed()

    def _codecs_for(self, spec: Spec) -> tuple[list[Partition], int]:
        """One for each partition, and the divisor that makes their results an average."""
        engine = self._group.engine
        signature = engine.encoded_signature(self._full_name, self._metadata, spec)
        layout = signature.layout
        codecs = [
            Partition(layout, i, engine.catalog.kernels, engine.rank) for i in range(layout.count)
        ]
        return codecs, 1 if server_divides(signature) else self._group.size

    def _start(self, payloads: Array, codecs: list[Partition], spec: Spec, steps: int) -> Round:
        operation = self._group.engine.encoded_sum(self._full_name, self._metadata, spec)
        started = Round(payloads, np.zeros_like(payloads), np.array(False), operation)
        raw_bytes = 4 * len(self.agreed) * steps
        operation.carry(payloads, started.result, started.done, spans_of(codecs), raw_bytes)
        self._group.engine.submit(operation)
        return started

    def _batches(self, codecs: list[Partition], payloads: Array) -> list[Batch]:
        coded = [*map(Coded, codecs, (payloads[span].data for span in spans_of(codecs)))]
        count = max(self.space.batch_size // (codecs[0].size or 1), 1)
        return [coded[first : first + count] for first in range(0, len(coded), count)]

    def _changes(
        self, codecs: list[Partition], payloads: Array, writes: bool
    ) -> Iterator[tuple[Batch, Values]]:
        batches, count = self._batches(codecs, payloads), self.count if writes else None
        return changes(self.space, self.parameters, self.spans, self.agreed, batches, count)

    def _encode(self, batch: Batch, change: Values) -> bool:
        for codec, _ in batch:
            codec.state.round = self.count  # a random codec draws by it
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


def split(parameters: Sequence[Parameter], recipe: Recipe) -> list[list[Parameter]]:
    """Into runs of about equal size. No tensor is cut, so there may be fewer than asked for."""
    sizes = [math.prod(each.weights().metadata[1]) for each in parameters]
    count = recipe.fragments_for(total := sum(sizes))
    runs: dict[int, list[Parameter]] = {}
    for parameter, size, end in zip(parameters, sizes, accumulate(sizes), strict=True):
        runs.setdefault((2 * end - size) * count // (2 * total + 1), []).append(parameter)
    return list(runs.values())
