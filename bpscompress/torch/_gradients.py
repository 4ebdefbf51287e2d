"""A model's gradients on their way through `GradientAveraging`, with their loss scale.

`Passes` decides when each one goes for an optimizer, and `Buckets` does so for DDP's hook.
"""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import ref

from .._errors import ConfigError
from ..algorithms import GradientAveraging, MomentumUnavailable
from ..frontend.accumulation import Accumulation
from ..frontend.options import with_threshold
from ..runtime.default import default_job, is_initialized
from ..settings import RankInfo
from . import _scalers
from ._groups import AnyGroup, check_shards, group_of
from ._import import GradScaler, Optimizer, Tensor, torch
from ._owners import active_owner_of
from ._parameters import OptimizerView, TorchParameter, find_groups, name_in_job, trained_bytes
from ._pending import PendingResults
from ._tensors import InPlace, StagedTensor, TorchTensor
from ._updates import Updates

if TYPE_CHECKING:
    from ._passes import Passes


@dataclass
class StepExchange:
    """The exchange of one step's gradients."""

    loss_scale: float
    under_way: dict[TorchParameter, Tensor] = field(default_factory=dict)


class Gradients:
    def __init__(
        self,
        named: Sequence[tuple[str, Tensor]],
        settings: dict[str, object],
        optimizer: Callable[[], Optimizer | None],
        grad_scaler: GradScaler | None,
        accumulation: Accumulation,
        group: AnyGroup,
        label: str = "",
    ) -> None:
        if grad_scaler is not None and not hasattr(grad_scaler, "get_scale"):
            raise ConfigError(f"grad_scaler must be a GradScaler, not {type(grad_scaler).__name__}")
        self.job, self.accumulation = default_job(), accumulation
        self.group = group_of(self.job, group)
        check_shards(self.group, named)
        sizes = trained_bytes(param for _, param in named)
        self._view = OptimizerView(optimizer, with_threshold(settings, self.job.engine, sizes))
        self.taken_momenta = self._view.taken_momenta
        self._reservation, self.parameters = name_in_job(self.job, named, self._view, label)
        self.label: str = self._reservation.names
        self.averaging = GradientAveraging(self.group, self.label)
        self.pending = PendingResults(self.averaging)
        own = ref(self)
        self.updates = Updates(
            self.group, self.label, self.parameters, lambda param: active_owner_of(param) is own()
        )

        self.passes: ref[Passes] | None = None  # if these are a `DistributedOptimizer`'s
        self.current: StepExchange | None = None
        self.waited = 0.0  # seconds
        self.exchanged = False  # since the last step, and with no further pass
        self.last_stepper: ref[Optimizer] | None = None
        self._scaler, self._was_given_scaler = grad_scaler, grad_scaler is not None
        self._has_seen_pass = self._has_warned = False
        self._declare()
        self.job.registry.before_loading.add(self._declare)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._view.get()

    @property
    def is_active(self) -> bool:
        return is_initialized() and default_job() is self.job

    @property
    def rank_info(self) -> RankInfo:
        """Within the group."""
        own = self.job.engine.rank_info
        return own if self.group is self.job else RankInfo(self.group.rank, self.group.size)

    def name_of(self, param: Tensor) -> str:
        """In the job."""
        return self.group.full_name(self.parameters[param].name)

    def add(self, name: str, param: Tensor) -> TorchParameter:
        self.parameters[param] = TorchParameter(f"{self.label}/{name}", param, self._view)
        return self.parameters[param]

    def remove(self, param: Tensor) -> None:
        self.pending.drop([param])
        self.updates.remove(param)
        self.taken_momenta.pop(param, None)
        del self.parameters[param]

    def compresses(self) -> bool:
        """Whether the settings ask for anything that has state, now or in a later step."""
        specs = (each.compression() for each in self.parameters.values())
        try:
            return any(spec.lossy or spec.mu is not None for spec in specs)
        except MomentumUnavailable:
            return True

    def coming_momenta(self) -> dict[Tensor, float]:
        """`taken_momenta` as it will be once every parameter has been exchanged."""
        momenta = dict(self.taken_momenta)
        for parameter in self._unexchanged():
            spec, rule = parameter.compression_so_far(), parameter.update_rule()
            if spec and spec.mu is not None and rule and rule.momentum:
                momenta[parameter.tensor] = rule.momentum
        return momenta

    def note_scaler(self) -> None:
        """From inside a backward pass."""
        if not self._was_given_scaler:
            self._scaler, self._has_seen_pass = _scalers.of_this_pass(), True

    def check_scaler(self, scaler: GradScaler) -> None:
        """That scaler is about to divide these gradients by its scale."""
        if self._was_given_scaler or scaler is self._scaler or not scaler.is_enabled():
            return
        if self._has_seen_pass and self.pending.has_state:
            raise ConfigError(
                "these gradients come from a loss that did not go through this GradScaler's "
                "scale(), so their scale was unknown when they were compressed. Pass the scaler as "
                "grad_scaler= to DistributedOptimizer or HookState"
            )
        self._scaler = scaler

    def applying(self, optimizer: Optimizer, parameters: Iterable[TorchParameter]) -> None:
        self.last_stepper = ref(optimizer)
        self.pending.apply(parameter.tensor for parameter in parameters)
        self.exchanged = self._has_seen_pass = False
        self.updates.before_step(optimizer)

    def consider_updates(self, for_good: bool = True) -> None:
        if self.optimizer:
            self.updates.optimizers.add(self.optimizer)
        for optimizer in self.updates.found():
            self.updates.consider(optimizer, for_good)

    def abandon_step(self) -> None:
        """Forgets a step whose exchange has been interrupted on all workers."""
        self.current = None
        self.averaging.abandon()
        self.updates.abandon()
        if passes := self.passes and self.passes():
            passes.discard()
        for param in self.parameters:
            param.grad = None

    def begin(self) -> StepExchange:
        if self.current is None:
            self.job.engine.check()
            find_groups(self.optimizer, self.parameters)
            self.consider_updates()
            self.averaging.abandon()
            scale = 1.0 if self._scaler is None else float(self._scaler.get_scale())
            self.current = StepExchange(scale)
        return self.current

    def start(
        self, parameter: TorchParameter, gradient: Tensor | StagedTensor, weight: float = 1.0
    ) -> None:
        """Has `gradient` become the workers' average, or sum, of `weight` times theirs."""
        step, lent = self.current or self.begin(), TorchTensor(parameter.name, gradient)
        if parameter.tensor not in self.updates:
            scaling = self.accumulation.scaling(weight, step.loss_scale)
            self.averaging.gradient_ready(parameter, lent, scaling, tentative=True)
        else:  # it stays this worker's own, in the units of the result
            if (factor := weight * (1 if self.accumulation.average else self.group.size)) != 1:
                lent.real().mul_(factor)
            self.averaging.under_way[parameter] = lambda: None
        step.under_way[parameter] = lent.tensor

    def start_late_part(self, parameter: TorchParameter, part: Tensor, weight: float) -> InPlace:
        """For what a pass has added to a gradient after it was sent."""
        name = self.group.full_name(f"{parameter.name}/late()")
        scaling = self.accumulation.scaling(weight, self.begin().loss_scale)
        sum_for = self.averaging.sum_for(name, scaling, tentative=True)
        return InPlace(self.job.engine, name, part, sum_for)

    def finish(self) -> StepExchange:
        step, self.current = self.begin(), None
        with self.waiting():
            self.averaging.wait()
            if own := {k.tensor: x for k, x in step.under_way.items() if k.tensor in self.updates}:
                self.updates.passes_ended(own)
        for parameter, result in step.under_way.items():
            self.pending.add(parameter, result, is_own=parameter.tensor in own)
        self.exchanged |= bool(step.under_way)
        return step

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.waited += time.monotonic() - began

    def dense(self, gradient: Tensor, asked: bool = False) -> Tensor:
        if gradient.layout == torch.strided:
            return gradient
        if not asked and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "sparse gradients are made dense; give them top-k to keep the traffic low. "
                "sparse_as_dense=True turns this warning off for an optimizer",
                stacklevel=3,
            )
        return gradient.to_dense()

    def _unexchanged(self) -> list[TorchParameter]:
        find_groups(self.optimizer, self.parameters)
        return [each for each in self.parameters.values() if not self.averaging.is_declared(each)]

    def _declare(self) -> None:
        """Tells the engine what is known so far, so that it can check state that is loaded."""
        for parameter in self._unexchanged():
            if not self._reservation.passed_on and (spec := parameter.compression_so_far()):
                size = parameter.weights().real().numel()
                name = self.group.full_name(parameter.name)
                self.job.engine.declare(name, spec, revise=True, size=size)
