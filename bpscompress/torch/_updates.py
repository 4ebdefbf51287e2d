"""Where a codec's gradients would ruin Adam, each worker keeps its gradients, and the optimizer's
updates are exchanged when it has stepped."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping

from .._errors import ConfigError
from .._log import counted, listed, log
from ..algorithms import UpdateAveraging, UpdateRule
from ..algorithms.base import anywhere
from ..compression.spec import Spec
from ..frontend.adam import ALTERNATIVES, needs_updates
from ..runtime.job import Job
from ._import import Optimizer, RemovableHandle, Tensor, torch, uncompiled
from ._parameters import OptimizerView, TorchParameter, find_groups, params_of
from ._samples import fingerprint
from ._space import space_for
from ._tensors import TorchTensor

_PATIENCE = 10  # steps without a forward pass that we could see

# For each job, its resumes, and how often since then gradients have stayed with their workers.
_own_rounds: weakref.WeakKeyDictionary[Job, tuple[int, int]] = weakref.WeakKeyDictionary()


def own_rounds(job: Job) -> int:
    resumes, count = _own_rounds.get(job, (0, 0))
    return count if resumes == job.engine.resumes else 0


class Updates:
    """Those of one model. `is_ours` tells whether a parameter's exchange is still up to it."""

    def __init__(
        self,
        job: Job,
        label: str,
        parameters: Mapping[Tensor, TorchParameter],
        is_ours: Callable[[Tensor], bool],
    ) -> None:
        self._job, self._label, self._parameters, self._is_ours = job, label, parameters, is_ours
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # that have been found
        self._algorithms: dict[Tensor, UpdateAveraging] = {}
        self._views: dict[UpdateAveraging, OptimizerView] = {}
        self._judged: weakref.WeakKeyDictionary[Optimizer, set[Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        self._checked_at: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._stepping: set[UpdateAveraging] = set()
        self._modules: weakref.WeakKeyDictionary[torch.nn.Module, bool] = (
            weakref.WeakKeyDictionary()
        )
        self._awaiting_forward: RemovableHandle | None = None
        self._unseen = 0

    def __bool__(self) -> bool:
        return bool(self._algorithms)

    def __contains__(self, param: Tensor) -> bool:
        return param in self._algorithms

    def found(self) -> list[Optimizer]:
        """The `optimizers`, in the same order on all workers."""
        places = {param: place for place, param in enumerate(self._parameters)}
        return sorted(self.optimizers, key=lambda x: [places.get(p, -1) for p in params_of(x)])

    def consider(self, optimizer: Optimizer, for_good: bool = True) -> None:
        """Takes over all of the optimizer's parameters if one of them needs that. Clipping would
        otherwise scale the averaged gradients by each worker's own norm."""
        self.optimizers.add(optimizer)
        judged, params = self._judged.setdefault(optimizer, set()), params_of(optimizer)
        own = (x for x in params if x not in judged and x in self._parameters and x.requires_grad)
        if not (new := [self._parameters[param] for param in own]):
            return
        rule = UpdateRule.of_class(type(optimizer))
        specs = {each: spec for each in new if (spec := each.compression_so_far())}
        catalog = self._job.engine.catalog
        applied = (
            x if x.exchange == "updates" else catalog.as_applied(x, each.weights().metadata)
            for each, x in specs.items()
        )
        if any(map(self.__contains__, params)) or any(needs_updates(x, rule) for x in applied):
            self._take_over(optimizer, {k: x for k, x in specs.items() if k.tensor not in self})
        if for_good:
            judged.update(each.tensor for each in new)

    def remove(self, param: Tensor) -> None:
        if algorithm := self._algorithms.pop(param, None):
            algorithm.come_back()

    def names(self, params: Iterable[Tensor]) -> dict[str, str]:
        """Of the state that goes with these, under keys that do not depend on the model's label."""
        names = (name for each in self._of(params) for name in each.names)
        return {name.removeprefix(self._label): name for name in names}

    def passes_ended(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """As in an average, an overflow on one worker shows on all, so that all skip the step."""
        self.come_back()
        self._await_forward()
        _own_rounds[self._job] = self._job.engine.resumes, own_rounds(self._job) + 1
        own = {x: gradients[x] for x in self._algorithms if x in gradients}
        sums = [_real(each).sum(dtype=torch.float32) for each in own.values()]
        flags = (not total.isfinite() for total in sums)
        (overflowed,) = anywhere(self._job, f"{self._label}/overflow", flags)
        for gradient, has_overflowed in zip(own.values(), overflowed, strict=True):
            if has_overflowed:
                gradient.detach().fill_(torch.nan)

    def come_back(self) -> None:
        for algorithm in self._of(self._algorithms):
            algorithm.come_back()

    def before_step(self, optimizer: Optimizer) -> None:
        self.consider(optimizer)
        self._check_same_averages(optimizer)
        for algorithm in self._of(params_of(optimizer)):
            self._views[algorithm].get = weakref.ref(optimizer)
            algorithm.before_step()
            self._stepping.add(algorithm)

    def _check_same_averages(self, optimizer: Optimizer) -> None:
        """For gradients that were averaged, in a step in which others stayed with their workers."""
        rounds = own_rounds(self._job)
        if not rounds or rounds == self._checked_at.get(optimizer):
            return
        self._checked_at[optimizer] = rounds
        averaged = (x for x in params_of(optimizer) if x in self._parameters and x not in self)
        if prints := tuple(fingerprint(x.grad) for x in averaged if x.grad is not None):
            everyones = self._job.allgather_object(hash(prints), f"{self._label}/averages()")
            if len(set(everyones)) > 1:
                raise ConfigError(
                    "this optimizer's gradients were averaged, but now differ between the workers. "
                    "They were probably clipped together with those of an optimizer that exchanges "
                    "its updates; add exchange=updates to this one's settings"
                )

    def after_step(self, optimizer: Optimizer) -> None:
        for algorithm in self._of(params_of(optimizer)) if self._stepping else ():
            if algorithm in self._stepping:
                self._stepping.remove(algorithm)
                algorithm.after_step()
                self._await_forward()
                self._unseen += 1
        if self._unseen >= _PATIENCE * len(self._views) > 0:
            self._unseen = -(2**62)
            warnings.warn(
                "this model's forward pass calls no module, or is inside a compiled function, so "
                "it cannot be lent this worker's residual, and training suffers. Compile the "
                "module itself, or use bps.LocalSteps",
                stacklevel=1,
            )

    def _of(self, params: Iterable[Tensor]) -> list[UpdateAveraging]:
        return list(dict.fromkeys(self._algorithms[x] for x in params if x in self._algorithms))

    def _take_over(self, optimizer: Optimizer, specs: Mapping[TorchParameter, Spec]) -> None:
        if any(type(each).__name__ == "ZeroRedundancyOptimizer" for each in self.optimizers):
            raise ConfigError(
                f"this codec's gradients would ruin {type(optimizer).__name__}, and under "
                f"ZeroRedundancyOptimizer no worker has all updates to send instead. Leave "
                f"ZeRO out. {ALTERNATIVES}"
            )
        view = OptimizerView(weakref.ref(optimizer), None)
        own = {x.tensor: _Weights(x, view, spec) for x, spec in specs.items() if spec.suits_updates}
        if not own:
            return
        find_groups(optimizer, own)
        space = space_for(list(own), offload=False)
        algorithm = UpdateAveraging(self._job, self._label, list(own.values()), space)
        self._algorithms |= dict.fromkeys(own, algorithm)
        self._views[algorithm] = view
        self._modules.clear()
        self._await_forward()
        if self._job.rank == 0:
            codecs = listed(dict.fromkeys(str(x) for x in specs.values() if x.lossy), 3)
            log.info(
                "%s: %s on the updates of %s, in place of their gradients",
                type(optimizer).__name__,
                codecs or "no codec",
                counted(len(own), "tensor"),
            )

    def _await_forward(self) -> None:
        """An optimizer does not know its model, so this watches all modules, until one of the
        model's is called."""
        if self._awaiting_forward is None:
            register = torch.nn.modules.module.register_module_forward_pre_hook
            self._awaiting_forward = handle = register(_ForwardHook(weakref.ref(self)))
            self._finalizer = weakref.finalize(self, handle.remove)

    @uncompiled
    def _before_forward(self, module: torch.nn.Module) -> None:
        if module not in self._modules:
            self._modules[module] = any(param in self for param in module.parameters())
        if self._modules[module] and self._awaiting_forward:
            self._awaiting_forward, self._unseen = None, min(self._unseen, 0)
            self._finalizer()
            for algorithm in self._of(filter(self._is_ours, self._algorithms)):
                algorithm.look_ahead()


class _ForwardHook:
    def __init__(self, updates: weakref.ref[Updates]) -> None:
        self._updates = updates

    def __call__(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if (updates := self._updates()) is not None:
            updates._before_forward(module)


class _Weights(TorchParameter):
    def __init__(self, parameter: TorchParameter, view: OptimizerView, spec: Spec) -> None:
        super().__init__(parameter.name, parameter.tensor, view)
        self._spec = spec

    def weights(self) -> TorchTensor:
        """Autograd is not to notice, since a graph may have saved the weights already."""
        return TorchTensor(self.name, self.tensor.data)

    def compression(self) -> Spec:
        return self._spec


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
