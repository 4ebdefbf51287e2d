"""Averages what each worker's own optimizer does to the weights, in place of the gradients.

A strong codec holds most elements back for many steps. An adaptive optimizer that does not see its
own steps take effect meanwhile repeats them, and overshoots. So each worker computes its gradients
at the agreed weights plus its residual. After a step, all workers hold the agreed weights.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .._log import log
from ..checkpoint.arrays import OWN, Arrays
from ..compression.partition import Array
from ..runtime.group import Group
from .base import Algorithm, Parameter, anywhere
from .flat import FlatWeights, Round, dithered, same_everywhere
from .replicas import make_equal
from .space import Values, span_of

_RESIDUAL = f"{OWN}residual"


class UpdateAveraging(Algorithm):
    """`begin_update` and `end_update` go around the optimizer's update from this worker's own
    gradients. `look_ahead` and `come_back` go around the passes that compute those."""

    def __init__(self, group: Group, label: str) -> None:
        super().__init__(group, label)
        self._parts: dict[Parameter, _Part] = {}
        self._resumes, self._has_warned = group.engine.resumes, False
        group.registry.holders[group.full_name(f"{label}/updates()")] = self

    def add(self, parameter: Parameter) -> None:
        self._parts[parameter] = _Part(self.group, parameter)

    def remove(self, parameter: Parameter) -> None:
        self._parts.pop(parameter).come_back()

    def names_of(self, parameter: Parameter) -> dict[str, str]:
        """Those of its state, by a key for each."""
        part = self._parts[parameter]
        return {"changes": part.full_name, "moments": part.moments_name}

    def look_ahead(self, parameters: Iterable[Parameter]) -> None:
        for parameter in parameters:
            self._parts[parameter].look_ahead()

    def come_back(self) -> None:
        for part in self._parts.values():
            part.come_back()

    def begin_update(self, has_gradient: Mapping[Parameter, bool]) -> list[Parameter]:
        """Returns those that some worker is about to update. All workers call this."""
        self.come_back()
        if self._resumes != self.group.engine.resumes:
            self._parts = {each: _Part(self.group, each) for each in self._parts}
            self._resumes = self.group.engine.resumes
        parts = [self._parts[each] for each in has_gradient]
        for part in parts:
            part.take_loaded_moments()
        written = (
            has and x.is_written() for x, has in zip(parts, has_gradient.values(), strict=True)
        )
        used, changed = anywhere(
            self.group, f"{self.label}/updates", has_gradient.values(), written
        )
        self._settle([part for part, flag in zip(parts, changed, strict=True) if flag])
        return [each for each, is_used in zip(has_gradient, used, strict=True) if is_used]

    def end_update(self, parameters: Sequence[Parameter]) -> None:
        """If the exchange fails, the weights are those from before the update."""
        parts, rounds = [self._parts[each] for each in parameters], []
        for part in parts:
            if not part.take_update():
                self._restart_optimizer(part.parameter)
            rounds.append(part.send())
        for each in rounds:
            assert each.operation is not None
            self.group.engine.wait(each.operation)
        for part, each in zip(parts, rounds, strict=True):
            part.apply(each)

    def arrays_to_save(self, finish_calls: bool) -> Arrays:
        """The workers' optimizers differ, and a checkpoint may keep only one's, or even a mix."""
        return self.moments(self._parts)

    def moments(self, parameters: Iterable[Parameter]) -> Arrays:
        """Apart from those that were loaded, which are in the registry until the next step."""
        registry, parts = self.group.registry, map(self._parts.__getitem__, parameters)
        unloaded = (part for part in parts if not registry.has_arrays(part.moments_name))
        found = {part.moments_name: part.parameter.read_optimizer_state() for part in unloaded}
        return {name: arrays for name, arrays in found.items() if arrays}

    def before_load(self, finish_calls: bool) -> None:
        self.come_back()

    def after_load(self) -> None:
        """The script may yet load one worker's optimizer, so the moments wait for the next step."""

    def _settle(self, parts: Sequence["_Part"]) -> None:
        """The script has written to these. What all workers have written alike, as by a load, is
        agreed at once. Anything else is a part of each worker's update."""
        if not parts:
            return
        own = [part.fingerprints() for part in parts]
        everyones = self.group.allgather_object(own, f"{self.label}/written()")
        unequal = {}
        for part, prints in zip(parts, zip(*everyones, strict=True), strict=True):
            weights, agreed = (set(each) for each in zip(*prints, strict=True))
            if len(weights) == 1:
                part.adopt_weights()
            elif len(agreed) > 1 or None in agreed:
                unequal[part] = part.parameter.weights()
        make_equal(self.group, self.label, {f"{x.name}/first()": y for x, y in unequal.items()})
        for part in unequal:
            part.adopt_weights()

    def _restart_optimizer(self, parameter: Parameter) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "worker %d left out an update of %s that was not finite, and restarted its moments",
                self.group.engine.rank,
                parameter.name,
            )
        parameter.restart_broken_optimizer()


class _Part(FlatWeights):
    """One parameter."""

    def __init__(self, group: Group, parameter: Parameter) -> None:
        weights, spec = parameter.weights(), parameter.compression()
        spec = group.engine.catalog.as_applied(spec, weights.metadata)
        own = replace(spec, server_only=spec.ef)
        if spec.compressor != "none" and not spec.ef:  # it has passed its own threshold
            own = replace(own, min_bytes=0)
        super().__init__(group, parameter.name, [parameter], own, weights.space)
        self.parameter, self._dtype = parameter, weights.metadata[0]
        self.moments_name = group.full_name(f"{parameter.name}/moments()")
        self._has_agreed = False
        self._lent: tuple[Values, Values] | None = None  # the weights from before, and the residual
        self._payloads: Array = np.empty(0, np.uint8)

    def is_written(self) -> bool:
        return not self._has_agreed or bool((self._read() != self.agreed).any())

    def fingerprints(self) -> tuple[tuple[int, int], tuple[int, int] | None]:
        """Of the weights, and of the agreed ones."""
        own = self.space.cast(self._read(), self.agreed.dtype)
        return self._print_of(own), self._print_of(self.agreed) if self._has_agreed else None

    def adopt_weights(self) -> None:
        self.read_agreed()
        self._has_agreed = True

    def take_loaded_moments(self) -> None:
        if saved := self._group.registry.arrays_of(self.moments_name):
            self.parameter.load_optimizer_state(saved)
            saved.clear()

    def look_ahead(self) -> None:
        if self._lent is None and (residual := self._residual()) is not None:
            before = self._read() * 1 if self.is_written() else self.agreed
            self._lent = before, residual
            self._write(before + residual)

    def come_back(self) -> None:
        """What the script has written meanwhile stays, and takes the residual's place."""
        if self._lent is not None:
            (before, residual), own, space = self._lent, self._read(), self.space
            is_written = own != space.cast(before + residual, own.dtype)
            if is_written.any():
                residual[is_written] = 0
                before = space.xp.where(is_written, space.cast(own, before.dtype), before)
            self._write(before)
            self._lent = None

    @same_everywhere
    def take_update(self) -> bool:
        """Moves it out of the weights, and encodes it. One that is not finite becomes zeros."""
        total = self._read() - self.agreed
        if (residual := self._residual()) is not None:
            total += residual
        self.write_agreed()
        is_finite = True
        if self.has_neighbours:
            if not (is_finite := self._is_finite(total)):
                total[...] = 0
            self._average_on_host(total)
        if not self._encode_all(total):
            is_finite, total[...] = False, 0
            self._encode_all(total)
        if self._spec.ef:
            for batch in self._batches(self._codecs, self._payloads):
                self.space.subtract_decoded(batch, total[span_of(batch)])
            self._group.registry.arrays_of(self.full_name)[_RESIDUAL] = self.space.stored(total)
        return is_finite

    def send(self) -> Round:
        return self._start(self._payloads, self._codecs, self._spec, 1)

    @same_everywhere
    def apply(self, ended: Round) -> None:
        for span, move in self._results(self._codecs, ended.result, self.divisor):
            agreed = self.agreed[span]
            agreed += move
        if self._dtype.itemsize > 2:
            self.write_agreed()
            return
        noise = zlib.crc32(ended.result[:4096].data)  # the same on all workers, with no state
        exact, dtype = self.agreed * 1, getattr(self.space.xp, self._dtype.name, None)
        self._write(dithered(self.space, self.agreed, dtype, noise))
        self.read_agreed()
        if (residual := self._residual()) is not None:  # what the rounding took is sent again
            residual += exact - self.agreed

    def _read(self) -> Values:
        return self.space.read(self.parameter.weights()).reshape(-1)

    def _write(self, values: Values) -> None:
        self.space.write(self.parameter.weights(), values.reshape(self.shapes[0]))

    def _print_of(self, values: Values) -> tuple[int, int]:
        """The squares wrap around, so that differences in the last digits do not cancel."""
        bits = values.view(self.space.xp.int32)
        return int(bits.sum()), int((bits * bits).sum())

    def _residual(self) -> Values | None:
        state = self._group.registry.arrays_of(self.full_name)
        if _RESIDUAL not in state or not self._spec.ef:
            return None
        residual = self.space.restored(state[_RESIDUAL])
        state[_RESIDUAL] = self.space.stored(residual)  # a loaded one is still on the host
        return residual

    def _encode_all(self, total: Values) -> bool:
        counted = self._group.engine.catalog.state_of(self.full_name)
        round = counted[1][0].round if counted else 0  # which follows the servers'
        self._payloads = np.empty(self.payload_bytes, np.uint8)
        batches = self._batches(self._codecs, self._payloads)
        return all(self._encode(batch, total[span_of(batch)], round) for batch in batches)
