"""A model's gradients on their way: names, settings, rates and scales. The optimizer and DDP's hook
decide when each goes."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakMethod

from .._errors import ConfigError
from .._front import succession
from .._front.accumulation import Accumulation
from .._front.options import spec_for
from .._front.round import Round, anywhere
from .._lifecycle import current
from ..compression.parse import layered
from ..compression.spec import Spec
from ..exchange.job import Job
from . import _sgd
from ._import import Tensor, torch
from ._tensors import InPlace, Ready


@dataclass(eq=False)
class Entry:
    param: Tensor
    name: str
    group: _sgd.Group | None = None
    of_group: Any = None  # its settings, which outlast the loading of a group that has none
    spec: Spec | None = None  # fixed at its first exchange


class TensorRound(Round):
    def __init__(self, job: Job, accumulation: Accumulation, loss_scale: float) -> None:
        super().__init__(job, accumulation, loss_scale)
        self.under_way: dict[Entry, InPlace] = {}


class Gradients:
    def __init__(
        self,
        named: Sequence[tuple[str, Tensor]],
        keys: dict[str, Any],
        optimizer: Callable[[], Any],
        grad_scaler: Any,
        accumulation: Accumulation,
    ) -> None:
        """`optimizer` returns one, or None."""
        if grad_scaler is not None and not hasattr(grad_scaler, "get_scale"):
            raise ConfigError(f"grad_scaler must be a GradScaler, not {type(grad_scaler).__name__}")
        self.job = job = current()
        self._keys, self._optimizer, self._scaler = keys, optimizer, grad_scaler
        self.accumulation = accumulation
        self._is_sgd = _sgd.is_sgd(optimizer())
        self.entries = {param: Entry(param, name) for name, param in named}
        self.moved: dict[Tensor, float] = {}  # the momenta that went in front of the codec
        self.round: TensorRound | None = None
        self._warned: set[str] = set()

        self._find_groups()
        for entry in self.entries.values():
            self._foresee(entry)  # fails before a number is used up
        identity = "torch", *(name for name, _ in named)
        self.claim = succession.claim(job, identity, lambda: str(job.next_number("wrapper")))
        for entry in self.entries.values():
            entry.name = f"{self.claim.names}/{entry.name}"
        self._declare()
        job.before_loading.append(WeakMethod(self._declare))

    def add(self, name: str, param: Tensor) -> Entry:
        entry = self.entries[param] = Entry(param, f"{self.claim.names}/{name}")
        return entry

    def loss_scale(self) -> float:
        return float(self._scaler.get_scale()) if self._scaler is not None else 1.0

    def begin(self) -> TensorRound:
        if self.round is None:
            self._find_groups()
            self.round = TensorRound(self.job, self.accumulation, self.loss_scale())
        return self.round

    def spec_of(self, entry: Entry) -> Spec:
        if entry.spec is None:
            entry.spec = self._read_spec(entry)
            self.job.declare(entry.name, entry.spec, revise=True)
            if entry.spec.mu is not None and entry.group is not None:
                self.moved[entry.param] = entry.group["momentum"]
                # Its fused step would unscale the gradients, but these never get there.
                self._optimizer()._step_supports_amp_scaling = False
            self.begin().news[entry.name] = None
        return entry.spec

    def start(self, entry: Entry, gradient: Tensor | Ready, weight: float = 1.0) -> None:
        """Has `gradient` become the workers' average, or sum, of `weight` times theirs."""
        now, name = self.round or self.begin(), entry.name
        rate = self._rate(entry, entry.spec or self.spec_of(entry))
        now.under_way[entry] = InPlace(self.job, name, gradient, now.summing(name, weight, rate))

    def exchange(self, name: str, tensor: Tensor, weight: float) -> InPlace:
        return InPlace(self.job, name, tensor, self.begin().summing(name, weight, None))

    def anywhere(self, *flags: Iterable[bool]) -> list[list[bool]]:
        return anywhere(self.job, self.claim.names, *flags)

    def finish(self) -> TensorRound:
        now, self.round = self.begin(), None
        now.announce()
        for work in now.under_way.values():
            work.wait()
        return now

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=4)

    def dense(self, gradient: Tensor, asked: bool = False) -> Tensor:
        if gradient.layout == torch.strided:
            return gradient
        if not asked:
            self.warn_once(
                "sparse gradients are made dense; give them top-k to keep the traffic low. "
                "sparse_as_dense=True turns this warning off for an optimizer"
            )
        return gradient.to_dense()

    def _rate(self, entry: Entry, spec: Spec) -> float | None:
        """Only where the update is the rate times the result. Near a rate of zero the rescaled
        residual is huge, and an optimizer with a memory would replay it at the full rate."""
        if (group := entry.group) is None or not self._is_sgd:
            return None
        if spec.mu is not None:
            _sgd.check_momentum_unchanged(entry.name, group, self.moved[entry.param])
        elif group["momentum"]:
            return None
        return float(group["lr"])

    def _find_groups(self) -> None:
        """Loading a state dict replaces them."""
        for group in getattr(self._optimizer(), "param_groups", ()):
            for entry in filter(None, map(self.entries.get, group["params"])):
                entry.group = group
                entry.of_group = group.get("compression_params", entry.of_group)

    def _read_spec(self, entry: Entry) -> Spec:
        name, group = entry.name, entry.group
        take = partial(_sgd.momentum_to_take, name, self._optimizer(), group) if group else None
        return spec_for(name, layered(name, self._keys, entry.of_group), entry.param, take)

    def _foresee(self, entry: Entry) -> Spec | None:
        """None where it is too early to tell: a schedule may have yet to set the optimizer up."""
        try:
            return self._read_spec(entry)
        except ConfigError as error:
            group = entry.group
            early = not entry.param.requires_grad or (self._is_sgd and group and not group["lr"])
            if early and "takes over" in str(error):
                return None
            raise

    def _declare(self) -> None:
        """What is known so far of the parameters that have not been exchanged."""
        self._find_groups()
        for param, entry in self.entries.items():
            if entry.spec is None and not self.claim.passed_on and (spec := self._foresee(entry)):
                size = param.numel()
                self.job.declare(
                    entry.name, spec, revise=True, size=size * (1 + param.is_complex())
                )
