"""Where a codec's gradients would ruin Adam, each worker keeps its gradients, and the optimizer's
updates are exchanged when it has stepped."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from weakref import WeakKeyDictionary

from .._errors import ConfigError
from .._log import counted, listed, log
from ..algorithms import UpdateAveraging, UpdateRule
from ..algorithms.base import anywhere
from ..checkpoint.arrays import Arrays
from ..compression.spec import Spec
from ..frontend.adam import ALTERNATIVES, needs_updates
from ..runtime.group import Group
from ._forwards import NextForward
from ._import import Optimizer, Tensor, torch
from ._parameters import OptimizerView, TorchParameter, find_groups, params_of
from ._samples import fingerprint
from ._sharding import local, reshard_before_forward
from ._tensors import TorchTensor

_PATIENCE = 10  # steps without a forward pass that we could see

# For each group, the resumes, and how often since then gradients have stayed with their workers.
_own_rounds: WeakKeyDictionary[Group, tuple[int, int]] = WeakKeyDictionary()


def own_rounds(group: Group) -> int:
    resumes, count = _own_rounds.get(group, (0, 0))
    return count if resumes == group.engine.resumes else 0


class _Weights(TorchParameter):
    def __init__(self, parameter: TorchParameter, view: OptimizerView, spec: Spec) -> None:
        super().__init__(parameter.name, parameter.tensor, view)
        self._spec, self.view = spec, view

    def weights(self) -> TorchTensor:
        """Autograd is not to notice, since a graph may have saved the weights already."""
        return TorchTensor(self.name, self.tensor.data)

    def compression(self) -> Spec:
        return self._spec


class Updates:
    """Those of one model. `is_ours` tells whether a parameter's exchange is still up to it."""

    def __init__(
        self,
        group: Group,
        label: str,
        parameters: Mapping[Tensor, TorchParameter],
        is_ours: Callable[[Tensor], bool],
    ) -> None:
        self._group, self._label, self._parameters, self._is_ours = (
            group,
            label,
            parameters,
            is_ours,
        )
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # that have been found
        self._averaging = UpdateAveraging(group, label)
        self._own: dict[Tensor, _Weights] = {}
        self._judged = WeakKeyDictionary[Optimizer, set[Tensor]]()
        self._checked_at = WeakKeyDictionary[Optimizer, int]()
        self._stepping: dict[Tensor, _Weights] = {}
        self._forward, self._unseen = NextForward(self._before_forward), 0

    def __bool__(self) -> bool:
        return bool(self._own)

    def __contains__(self, param: Tensor) -> bool:
        return param in self._own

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
        catalog = self._group.engine.catalog
        applied = (
            x if x.exchange == "updates" else catalog.as_applied(x, each.weights().metadata)
            for each, x in specs.items()
        )
        if any(map(self.__contains__, params)) or any(needs_updates(x, rule) for x in applied):
            self._take_over(optimizer, {k: x for k, x in specs.items() if k.tensor not in self})
        if for_good:
            judged.update(each.tensor for each in new)

    def remove(self, param: Tensor) -> None:
        if param in self:
            self._averaging.remove(self._own.pop(param))

    def names(self, params: Mapping[str, Tensor]) -> dict[str, str]:
        """Of the state that goes with these, under keys that begin with theirs."""
        own = ((key, self._own[param]) for key, param in params.items() if param in self)
        names = ((key, self._averaging.names_of(weights)) for key, weights in own)
        return {f"{key}/{kind}()": name for key, both in names for kind, name in both.items()}

    def moments(self, params: Iterable[Tensor]) -> Arrays:
        return self._averaging.moments(self._of(params))

    def passes_ended(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """As in an average, an overflow on one worker shows on all, so that all skip the step."""
        self.come_back()
        self._forward.arm()
        _own_rounds[self._group] = self._group.engine.resumes, own_rounds(self._group) + 1
        own = [_real(gradients[param]) for param in self._parameters if param in gradients]
        sums = [each.sum(dtype=torch.float32) for each in own]
        flags = (not total.isfinite() for total in sums)
        (overflowed,) = anywhere(self._group, f"{self._label}/overflow", flags)
        for gradient in compress(own, overflowed):
            gradient.fill_(torch.nan)

    def come_back(self) -> None:
        self._averaging.come_back()

    def abandon(self) -> None:
        self._stepping = {}
        self.come_back()
        self._forward.arm()

    def before_step(self, optimizer: Optimizer) -> None:
        self.consider(optimizer)
        self._check_same_averages(optimizer)
        if own := self._of(params_of(optimizer)) if self else []:
            for weights in own:
                weights.view.get = weakref.ref(optimizer)
            used = set(self._averaging.begin_update({x: x.tensor.grad is not None for x in own}))
            self._stepping |= {weights.tensor: weights for weights in own if weights in used}

    def after_step(self, optimizer: Optimizer) -> None:
        params = params_of(optimizer) if self._stepping else ()
        if not (stepped := [self._stepping.pop(x) for x in params if x in self._stepping]):
            return
        self._averaging.end_update(stepped)
        self._forward.arm()
        self._unseen += 1
        if self._unseen == _PATIENCE:
            warnings.warn(
                "this model's forward pass calls no module outside compiled code, so it cannot be "
                "lent this worker's residual, and training suffers. Compile it only as in "
                "model = torch.compile(model), or use bps.LocalSteps",
                stacklevel=1,
            )

    def _check_same_averages(self, optimizer: Optimizer) -> None:
        """For gradients that were averaged, in a step in which others stayed with their workers."""
        rounds = own_rounds(self._group)
        if not rounds or rounds == self._checked_at.get(optimizer):
            return
        self._checked_at[optimizer] = rounds
        averaged = (x for x in params_of(optimizer) if x in self._parameters and x not in self)
        if prints := tuple(fingerprint(x.grad) for x in averaged if x.grad is not None):
            everyones = self._group.allgather_object(hash(prints), f"{self._label}/averages()")
            if len(set(everyones)) > 1:
                raise ConfigError(
                    "this optimizer's gradients were averaged, but now differ between the workers. "
                    "They were probably clipped together with those of an optimizer that exchanges "
                    "its updates; add exchange=updates to this one's settings"
                )

    def _of(self, params: Iterable[Tensor]) -> list[_Weights]:
        return [self._own[param] for param in params if param in self]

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
        for weights in own.values():
            self._averaging.add(weights)
        self._own |= own
        self._forward.arm()
        if self._group.engine.rank == 0:
            codecs = listed(dict.fromkeys(str(x) for x in specs.values() if x.lossy), 3)
            log.info(
                "%s: %s on the updates of %s, in place of their gradients",
                type(optimizer).__name__,
                codecs or "no codec",
                counted(len(own), "tensor"),
            )

    def _before_forward(self, module: torch.nn.Module) -> bool:
        reshard_before_forward(module)  # whole weights are other tensors than the optimizer's
        if not any(param.requires_grad and param in self for param in module.parameters()):
            return False
        trained = (param for param in self._own if param.requires_grad and self._is_ours(param))
        self._averaging.look_ahead(self._of(trained))
        self._unseen = 0
        return True


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(local(tensor)) if tensor.is_complex() else local(tensor)
