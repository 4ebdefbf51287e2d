"""A trainer's gradients in the job: their names and settings, their exchange, and their state."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from weakref import WeakSet

import numpy as np

from .._errors import JobError
from ..algorithms import GradientAveraging, Scaling
from ..checkpoint import worker_state
from ..compression.partition import Array
from ..frontend import reservations
from ..runtime.group import Group
from ..runtime.handle import Handle
from ..runtime.job import Job
from . import _freshness, _momentum
from ._parameter import MxParameter, prepare_step
from ._types import GluonParameter, Index, Optimizer
from ._weight_watch import WeightWatch

_live: WeakSet["Gradients"] = WeakSet()


def of_all_trainers(group: Group) -> list["Gradients"]:
    return [each for each in _live if each.group is group and not each.reservation.passed_on]


class Gradients:
    """Parameters go by their index in the trainer."""

    def __init__(
        self,
        job: Job,
        group: Group,
        params: Sequence[GluonParameter],
        optimizer: Optimizer,
        settings: Mapping[str, object],
        predivide: float,
        prefix: str | None,
    ) -> None:
        self.job, self.params, self.optimizer, self._predivide = job, params, optimizer, predivide
        rule = _momentum.update_rule(optimizer)
        self._parameters = [MxParameter(param.name, param, settings, rule) for param in params]
        for index in self.trained():
            self._parameters[index].compression()  # fails before a trainer's number is used up
        identity = prefix, *(param.name for param in params)
        self.reservation = reservations.reserve(
            job, identity, lambda: _choose_names(job, params, prefix)
        )
        self.label, self.names, self.value_names = self.reservation.names
        for parameter, name in zip(self._parameters, self.names, strict=True):
            parameter.name = name
        self.group, self._full_names = group, [*map(group.full_name, self.names)]
        self._averaging = GradientAveraging(group, self.label)
        self.fixed: set[int] = set()  # those whose settings can no longer change
        self._stateful: set[int] = set()  # those of them that have a codec, residual or momentum
        self.taken_momenta: dict[int, float] = {}  # applied in front of the codec
        self.from_other_weights = False  # than the root's, as another trainer has found
        self._watch = WeightWatch(group, {})
        self._declare(revise=self.reservation.inherited)
        job.registry.before_loading.add(self._declare)
        job.registry.before_saving.add(self._keep_applied)
        _live.add(self)

    @property
    def units(self) -> dict[str, float]:
        """Residuals and momenta need one unit, whether step() or allreduce_grads() feeds them, and
        the latter does not know the batch size. The exchange carries `unit` times the mean
        gradient. `momentums_batch` is the batch sizes behind the momentum, weighted as it is."""
        return {"unit": 1.0} | {key: float(x) for key, x in self._averaging.state().items()}

    def set_units(self, units: Mapping[str, float]) -> None:
        self._averaging.state().update({key: np.array(float(x)) for key, x in units.items()})

    def unit(self, key: str = "unit") -> float:
        """Without state no unit is saved, so none may change how a sum is rounded."""
        return self.units.get(key, 1.0) if self._stateful else 1.0

    def trained(self) -> list[int]:
        return [index for index, param in enumerate(self.params) if param.grad_req != "null"]

    def at(self, indices: Sequence[int]) -> list[GluonParameter]:
        return [self.params[index] for index in indices]

    def largest_mu(self) -> float:
        return max(self.taken_momenta.values(), default=0.0)

    def sum(self, what: str, *numbers: float) -> list[float]:
        """Over the workers. This waits for them."""
        array = np.array(numbers, np.float64)
        name, metadata = self.group.full_name(f"{self.label}/{what}()"), (array.dtype, array.shape)
        operation = self.job.engine.sum(name, metadata, False, priority=1, announce=False)
        return list(Handle(self.job.engine, operation, array).wait().tolist())

    def fresh_anywhere(self) -> list[int]:
        """The gradients that some worker has computed. The others contribute zeros to them."""
        self._averaging.abandon()
        fresh = map(_freshness.is_fresh, self.params)
        wanted = set(self._averaging.missing(self._parameters, fresh)[0])
        indices = [index for index, each in enumerate(self._parameters) if each in wanted]
        for param in self.at(indices):
            _freshness.zero_if_stale(param)
        return indices

    def fix_settings(self, indices: Sequence[int]) -> None:
        """Reads them a last time: a parameter may have been unfrozen, or given attributes since."""
        for index in (index for index in indices if index not in self.fixed):
            self._parameters[index].rule = _momentum.update_rule(self.optimizer)
            spec = self._averaging.spec_of(self._parameters[index])
            self.fixed.add(index)
            if spec.mu is not None:
                self.taken_momenta[index] = spec.mu
            # A codec may draw its random numbers from the round's number.
            if spec.ef or spec.mu is not None or spec.compressor != "none":
                self._stateful.add(index)

    def exchange(
        self, indices: Sequence[int], before: float, after: float, tentative: bool
    ) -> None:
        """Leaves `after` times the workers' mean of `before` times the gradient."""
        self.job.engine.check()
        parameters, predivide = self._parameters, self._predivide
        gradients = {index: parameters[index].gradient_as_it_is() for index in indices}
        chosen: dict[Index, MxParameter] = {index: parameters[index] for index in indices}
        prepare_step(self._averaging, self.optimizer, chosen, gradients.values(), average=False)
        self._watch.keep_changed_anywhere(f"{self.label}/applied")
        scaling = Scaling(False, before / (self.group.size * predivide), after * predivide)
        for index in reversed(indices):  # as the backward pass has them ready
            self._averaging.gradient_ready(
                parameters[index],
                gradients[index],
                scaling,
                priority=-index,
                tentative=tentative and index in self._stateful,
            )
        self._averaging.wait()

    def watch_weights(self, indices: Sequence[int]) -> None:
        stateful = (index for index in indices if index in self._stateful)
        self._watch = WeightWatch(
            self.group, {self._full_names[i]: self.params[i] for i in stateful}
        )

    def conclude(self, indices: Sequence[int], keep: bool) -> None:
        """The trainer has applied these results, or skipped them."""
        self._watch.forget(self._full_names[index] for index in indices)
        if keep:
            self._averaging.keep(self._parameters[index] for index in indices)

    def save(self) -> Array | None:
        with suppress(JobError):  # what a failed job leaves is saved as it is
            self._keep_applied()
            for index in self.fixed:  # a round that has been kept may still be under way
                self.params[index].list_data()[0].wait_to_read()
        with_units = bool(self._stateful) or not self.fixed
        return self.job.registry.save(self._names_by_index(with_units))

    def load(self, saved: Array | None) -> None:
        self._declare()
        self.job.registry.load(self._names_by_index(with_units=saved is not None), saved)

    def broadcast_momentum(self, root: int) -> None:
        is_root, own = self.group.rank == root, None
        if is_root:
            saved = self.save()
            own = None if saved is None else worker_state.for_others(saved), self.units
        saved, units = self.group.broadcast_object(own, root, f"{self.label}/momentum()")
        if not is_root:
            self.load(saved)
            self._averaging.state().clear()
            self.set_units(units)

    def _keep_applied(self) -> None:
        if not self.reservation.passed_on:
            self._watch.keep_changed_here()

    def _names_by_index(self, with_units: bool) -> Mapping[str, str]:
        """Gluon's own states go by index too."""
        names = {str(index): name for index, name in enumerate(self._full_names)}
        return names | {"": self.group.full_name(self.label)} if with_units else names

    def _declare(self, revise: bool = True) -> None:
        """What is known so far of the parameters that have not been exchanged."""
        rule = _momentum.update_rule(self.optimizer)
        for index in self.trained():
            if index not in self.fixed and not self.reservation.passed_on:
                size = math.prod(max(length, 0) for length in self.params[index].shape or [0])
                parameter = self._parameters[index]
                parameter.rule = rule
                spec = parameter.compression()
                self.job.engine.declare(self._full_names[index], spec, revise=revise, size=size)


def _choose_names(
    job: Job, params: Sequence[GluonParameter], prefix: str | None
) -> tuple[str, list[str], list[str]]:
    """A trainer's label, and the names of its gradients and of its parameters' values."""
    if prefix:
        repeat = job.engine.next_number(f"prefix {prefix}")
        label = f"{prefix}#{repeat}" if repeat else prefix
    else:
        label = str(job.engine.next_number("wrapper"))
        if job.engine.next_number("trainer") == 0:
            indices = range(len(params))
            return label, [f"gradient_{i}" for i in indices], [f"parameter_{i}" for i in indices]
    uses = Counter(param.name for param in params)
    names = [
        f"{label}/{param.name}" + (f"#{index}" if uses[param.name] > 1 else "")
        for index, param in enumerate(params)
    ]
    return label, names, [f"{name}/value" for name in names]
