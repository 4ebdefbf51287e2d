"""Averages what each worker's own optimizer does to the weights, in place of the gradients.

A strong codec holds most elements back for many steps. An adaptive optimizer that does not see its
own steps take effect meanwhile repeats them, and overshoots. So each worker computes its gradients
at the agreed weights plus its residual. Between steps, all workers hold the agreed weights.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._log import log
from ..checkpoint.arrays import OWN, Arrays
from ..compression.partition import Array
from ..compression.spec import Spec
from ..runtime.group import Group
from .base import Algorithm, Parameter
from .flat import FlatWeights, Round, dithered, same_everywhere
from .space import Space, Values, span_of

_RESIDUAL = f"{OWN}residual"


class UpdateAveraging(Algorithm):
    """`before_step` and `after_step` go around the optimizer's update, from this worker's own
    gradients. `look_ahead` and `come_back` go around the passes that compute those."""

    def __init__(
        self, group: Group, label: str, parameters: Sequence[Parameter], space: Space
    ) -> None:
        super().__init__(group, label, parameters)
        self._space, self._is_ahead, self._has_warned = space, False, False
        self._specs = {each: self._spec_of(each) for each in parameters}
        self._make_parts()
        group.registry.holders[self._parts[0].full_name] = self

    @property
    def names(self) -> list[str]:
        """Those that have state, apart from the optimizer's."""
        return [part.full_name for part in self._parts if part.keeps_residual]

    def look_ahead(self) -> None:
        if not self._is_ahead:
            self._is_ahead = True
            for part in self._parts:
                part.look_ahead()

    def come_back(self) -> None:
        if self._is_ahead:
            for part in self._parts:
                part.come_back()
            self._is_ahead = False

    def before_step(self) -> None:
        self.come_back()
        self.group.engine.check()
        if self._resumes != self.group.engine.resumes:
            self._make_parts()
        if self._has_loaded:
            self._take_loaded_moments()
        for part in self._parts:
            part.read_agreed()

    def after_step(self) -> None:
        """If this raises, the weights are those from before the step."""
        are_finite = [part.take_update() for part in self._parts]
        if not all(are_finite):
            self._restart_optimizer()
        rounds = [part.send() for part in self._parts]
        for each in rounds:
            assert each.operation is not None
            self.group.engine.wait(each.operation)
        for part, each in zip(self._parts, rounds, strict=True):
            part.apply(each)

    # The workers' optimizers differ, so `save_state` keeps each one's moments.

    def arrays_to_save(self, finish_calls: bool) -> Arrays:
        found: Arrays = {}
        for parameter in self.parameters:
            if not self.group.registry.arrays_under(name := self._moments_name(parameter)):
                moments = parameter.read_optimizer_state()
                found[name] = {OWN + key: values for key, values in moments.items()}
        return {name: arrays for name, arrays in found.items() if arrays}

    def before_load(self, finish_calls: bool) -> None:
        self.come_back()

    def after_load(self) -> None:
        """The script may yet load one worker's optimizer, so the moments wait for the next step."""
        self._has_loaded = True

    def _take_loaded_moments(self) -> None:
        registry, self._has_loaded = self.group.registry, False
        for parameter in self.parameters:
            if saved := registry.arrays_of(self._moments_name(parameter)):
                parameter.load_optimizer_state({k.removeprefix(OWN): x for k, x in saved.items()})
                saved.clear()

    def _moments_name(self, parameter: Parameter) -> str:
        return self.group.full_name(f"{parameter.name}/moments()")

    def _spec_of(self, parameter: Parameter) -> Spec:
        spec = parameter.compression().with_kernel(parameter.name)
        return self.group.engine.catalog.as_applied(spec, parameter.weights().metadata)

    def _make_parts(self) -> None:
        """Tensors with the same settings share their bytes, unless k is a count for each one."""
        alike: dict[tuple[Spec, Parameter | None], list[Parameter]] = {}
        for parameter, spec in self._specs.items():
            is_alone = str(dict(spec.own).get("k", "")).isdecimal() and spec.kept(1) > 0
            alike.setdefault((spec, parameter if is_alone else None), []).append(parameter)
        self._parts = [
            _Part(self.group, self.label, run, replace(spec, server_only=spec.ef), self._space)
            for (spec, _), run in alike.items()
        ]
        self._resumes, self._has_loaded = self.group.engine.resumes, True

    def _restart_optimizer(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "worker %d left out an update that was not finite, and restarted its optimizer",
                self.group.engine.rank,
            )
        for parameter in self.parameters:
            parameter.restart_broken_optimizer()


class _Part(FlatWeights):
    """`agreed` is read afresh each time, so that whatever the script writes between steps stays."""

    _lent: Values | None = None  # the residual that is in the weights
    _payloads: Array

    @property
    def keeps_residual(self) -> bool:
        return self._spec.ef

    def look_ahead(self) -> None:
        if (residual := self._residual()) is not None:
            self.read_agreed()
            self._lent = residual
            for parameter, span, shape in self.parts():
                ahead = self.agreed[span] + residual[span]
                self.space.write(parameter.weights(), ahead.reshape(shape))

    def come_back(self) -> None:
        """Elements that the script has written meanwhile, as by a load, stay as they are."""
        if (residual := self._lent) is None:
            return
        space = self.space
        for parameter, span, shape in self.parts():
            own, agreed = space.read(parameter.weights()), self.agreed[span].reshape(shape)
            is_written = own != space.cast(agreed + residual[span].reshape(shape), own.dtype)
            back = space.xp.where(is_written, space.cast(own, agreed.dtype), agreed)
            space.write(parameter.weights(), back)
        self._lent = None

    @same_everywhere
    def take_update(self) -> bool:
        """Moves it out of the weights, and encodes it. One that is not finite becomes zeros."""
        total = self.zeros() if (residual := self._residual()) is None else residual
        for parameter, span, _ in self.parts():
            own = total[span]
            own += self.space.read(parameter.weights()).reshape(-1) - self.agreed[span]
        self.write_agreed()
        if not (is_finite := self._encode_all(total)):
            total[...] = 0
            self._encode_all(total)
        if self.keeps_residual:
            for batch in self._batches(self._codecs, self._payloads):
                self.space.subtract_decoded(batch, total[span_of(batch)])
            self._group.registry.arrays_of(self.full_name)[_RESIDUAL] = self.space.stored(total)
        return is_finite

    def send(self) -> Round:
        return self._start(self._payloads, self._codecs, self._spec, 1)

    @same_everywhere
    def apply(self, ended: Round) -> None:
        for span, move in self._results(self._codecs, ended.result, self._divisor):
            agreed = self.agreed[span]
            agreed += move
        noise = zlib.crc32(ended.result[:4096].data)  # the same on all workers, with no state
        space, residual = self.space, self._residual()
        for parameter, span, shape in self.parts():
            weights, agreed = parameter.weights(), self.agreed[span]
            if (dtype := weights.metadata[0]).itemsize == 2:
                exact = agreed
                agreed = dithered(space, exact * 1, getattr(space.xp, dtype.name, None), noise)
                if residual is not None:  # what the rounding took is sent again
                    residual[span] += exact - agreed
            space.write(weights, agreed.reshape(shape))

    def _residual(self) -> Values | None:
        state = self._group.registry.arrays_of(self.full_name)
        return self.space.restored(state[_RESIDUAL]) if _RESIDUAL in state else None

    def _encode_all(self, total: Values) -> bool:
        counted = self._group.engine.catalog.state_of(self.full_name)
        round = counted[1][0].round if counted else 0  # which follows the servers'
        self._payloads = np.empty(self.payload_bytes, np.uint8)
        batches = self._batches(self._codecs, self._payloads)
        return all(self._encode(batch, total[span_of(batch)], round) for batch in batches)
