"""A part of the model that travels under one name, with the arithmetic of its rounds.

A worker's weights are the agreed weights plus its own change. Sending takes nothing out of them.
When the result comes, what this worker sent is replaced by what all have agreed on. So whatever the
codec dropped stays in the weights, where the worker trains on it until a later round sends it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ...compression.parse import parse_recorded
from ...compression.partition import Array, Partition
from ...compression.spec import Spec
from ...exchange.encoded import spans_of
from ...runtime.group import Group
from ..base import Parameter
from ..flat import FlatWeights, Round, same_everywhere
from ..space import HOST, Batch, Space, Values, pieces_of, span_of
from .changes import changes
from .recipe import Outer, Recipe

# What is left at the end is a few steps' change, so this is far more precise than a step.
_LAST_CODEC = parse_recorded("", "quantize bits=8 ef=server")


class Fragment(FlatWeights):
    def __init__(
        self,
        group: Group,
        label: str,
        parameters: Sequence[Parameter],
        spec: Spec,
        recipe: Recipe,
        space: Space = HOST,
    ) -> None:
        super().__init__(group, label, parameters, spec, space)
        self._recipe = recipe
        self.velocity: Values | None = None
        self.residual: Values | None = None  # only with `residual_decay`
        self.round: Round | None = None
        self.count = 0  # of the rounds that were sent

    @property
    def applied(self) -> int:
        """The number of rounds that are in the agreed weights."""
        return self.count - bool(self.round)

    def adopt_weights(self) -> None:
        """Starts afresh, with this worker's weights as the agreed ones."""
        self.read_agreed()
        self.velocity = self.residual = self.round = None
        self.count = 0

    def drop_own_change(self) -> None:
        self.write_agreed()
        self.residual = None
        if self.round:
            self.round.is_void = True

    @same_everywhere
    def is_finite(self) -> bool:
        changes = self._changes(self._codecs, np.empty(self.payload_bytes, np.uint8), writes=False)
        return all(self._is_finite(change) for _, change in changes)

    @same_everywhere
    def average_on_host(self) -> None:
        """Gives the workers on this host the same weights and residual. It waits for all."""
        unused = np.empty(self.payload_bytes, np.uint8)
        if self._recipe.residual_decay is not None and self.residual is None:
            self.residual = self.zeros()
        for batch, change in self._changes(self._codecs, unused, writes=True):
            # A neighbour in another space has other batches.
            for (codec, _), piece in pieces_of(batch, change):
                self._average_on_host(piece)
                if self.residual is not None:  # a load or a fault leaves each with another
                    self._average_on_host(self.residual[codec.span])

    @same_everywhere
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
            is_finite &= self._encode(batch, change, self.count)
            if decay is not None and is_finite:  # what the codec drops leaves the weights
                residual[...] = change
                self.space.decode(batch, change)
                residual -= change
        return payloads if is_finite else None

    def send(self, payloads: Array, steps: int, weight: float = 0) -> None:
        self.round = self._start(payloads, self._codecs, self._spec, steps, weight)
        self.count += 1

    def wait(self) -> None:
        if self.round and self.round.operation:
            self._group.engine.wait(self.round.operation)

    @same_everywhere
    def apply(self, outer: Outer, is_late: bool) -> None:
        """Applies the round's result. It `is_late` if steps were taken since it was sent."""
        self.wait()
        ended, self.round, recipe = self.round, None, self._recipe
        assert ended is not None
        moves = self._moves(ended.result, outer, self.divisor)
        changes = self._changes(self._codecs, ended.sent, writes=True)
        for (sent, change), move in zip(changes, moves, strict=True):
            if recipe.mix is not None:
                change -= move
                change *= recipe.mix
            elif recipe.residual_decay is not None and not is_late:
                change[...] = 0
            elif not ended.is_void:
                self.space.subtract_decoded(sent, change)

    @same_everywhere
    def send_rest(self) -> bool:
        """Starts a last round, for all that is left here and on the servers. If that is not finite
        it sends nothing, and returns False."""
        if (payloads := self._encode_rest()) is not None:
            self.round = self._start(
                payloads, self._codecs_for(self._last_spec), self._last_spec, 0
            )
            self.round.is_last, self.count = True, self.count + 1
        return payloads is not None

    @same_everywhere
    def apply_rest(self) -> None:
        self.wait()
        ended, self.round, codecs = self.round, None, self._codecs_for(self._last_spec)
        assert ended is not None
        for span, move in self._results(codecs, ended.result, self._divisor_for(codecs)):
            self.agreed[span] += move
        self.residual = None
        self.write_agreed()

    @same_everywhere
    def share_change_of(self, rank: int, workers: int) -> None:
        """That one of so many workers is leaving. The others take its change into their own, so
        that their average is what that of all was."""
        codecs = self._codecs_for(self._last_spec)
        payloads = self._encode_rest() if rank == self._group.rank else None
        name = f"{self.name}/handed_in()"
        if self._group.broadcast_object(payloads is None, rank, f"{name}/lost()"):
            return
        if payloads is None:
            payloads = np.empty(spans_of(codecs)[-1].stop, np.uint8)
        theirs = self._results(codecs, self._group.broadcast(payloads, name, rank), 1)
        own = self._changes(codecs, payloads, writes=True)
        for (_, change), (span, handed_in) in zip(own, theirs, strict=True):
            change += (handed_in - change) / workers
            if self.residual is not None:
                self.residual[span] *= 1 - 1 / workers

    def common_arrays(self) -> dict[str, Array]:
        """Those that are the same on all workers."""
        found = {"agreed": self.agreed, "velocity": self.velocity}
        return {key: self.space.to_host(x) for key, x in found.items() if x is not None}

    def checksum(self) -> int:
        """Of the agreed weights' bits. It costs one pass over them."""
        integers = self.space.xp.int32
        return int(self.agreed.view(integers).sum(dtype=integers))

    @same_everywhere
    def take_over(self, common: Mapping[str, Any], keeps_change: bool) -> None:
        """Another worker's `common_arrays`, with its "count" of applied rounds."""
        agreed, last = self.space.from_host(common["agreed"]), self.round
        has_arrived = last is not None and not last.is_void and common["count"] >= self.count
        keeps_change &= not (last is not None and has_arrived and last.is_last)
        sent = last.sent if last and has_arrived else np.empty(self.payload_bytes, np.uint8)
        for batch, change in self._changes(self._codecs, sent, writes=True) if keeps_change else ():
            self.agreed[span_of(batch)] = agreed[span_of(batch)]
            if has_arrived:
                self.space.subtract_decoded(batch, change)
        self.agreed[...], self.round, self.count = agreed, None, common["count"]
        self.velocity = self.space.from_host(common["velocity"]) if "velocity" in common else None
        if not keeps_change:
            self.drop_own_change()

    @same_everywhere
    def follow(self, result: Array, outer: Outer, divisor: int) -> None:
        """Applies a round that this worker has had no part in."""
        for _ in self._moves(result, outer, divisor):
            pass
        self.count += 1
        self.write_agreed()

    def drop_round(self, reminds_servers: bool) -> None:
        """The weights still hold all that was sent. A server whose count differs then drops its
        residual, which would have some of that, and random codecs draw by the count."""
        self.count, self.round = self.applied, None
        if reminds_servers:
            with self._group.engine.own_state({self.full_name}, tentative_too=True) as catalog:
                catalog.set_round(self.full_name, self.count)

    @property
    def _last_spec(self) -> Spec:
        return self._spec if self._spec.compressor == "none" else _LAST_CODEC

    def _encode_rest(self) -> Array | None:
        codecs = self._codecs_for(self._last_spec)
        payloads = np.empty(spans_of(codecs)[-1].stop, np.uint8)
        for batch, change in self._changes(codecs, payloads, writes=False):
            if self.residual is not None:
                change += self.residual[span_of(batch)]
            if not self._encode(batch, change, self.count):
                return None
        return payloads

    def _moves(self, result: Array, outer: Outer, divisor: int) -> Iterator[Values]:
        """Moves the agreed weights by the outer optimizer, and yields each batch's move."""
        if outer.share and self.velocity is None:
            self.velocity = self.zeros()
        for span, move in self._results(self._codecs, result, divisor):
            if outer.share and self.velocity is not None:
                velocity = self.velocity[span]
                velocity *= outer.momentum
                velocity += move
                move += outer.share * velocity
            if outer.lr != 1:
                move *= outer.lr
            agreed = self.agreed[span]
            agreed += move
            yield move

    def _changes(
        self, codecs: list[Partition], payloads: Array, writes: bool
    ) -> Iterator[tuple[Batch, Values]]:
        batches, count = self._batches(codecs, payloads), self.count if writes else None
        return changes(self.space, self.parameters, self.spans, self.agreed, batches, count)


def split(parameters: Sequence[Parameter], recipe: Recipe) -> list[list[Parameter]]:
    """Into runs of about equal size. No tensor is cut, so there may be fewer than asked for."""
    sizes = [math.prod(each.weights().metadata[1]) for each in parameters]
    count = recipe.fragments_for(total := sum(sizes))
    runs: dict[int, list[Parameter]] = {}
    for parameter, size, end in zip(parameters, sizes, accumulate(sizes), strict=True):
        runs.setdefault((2 * end - size) * count // (2 * total + 1), []).append(parameter)
    return list(runs.values())
