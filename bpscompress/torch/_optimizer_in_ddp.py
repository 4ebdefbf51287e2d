"""A `DistributedOptimizer` whose model is also in DistributedDataParallel, as a training framework
makes it. DDP would average every gradient again, uncompressed, so its hook does the exchange."""

import functools
import weakref

from .._errors import ConfigError
from .._log import listed
from . import _compat
from ._buckets import Buckets, named_in
from ._ddp import (
    NO_HOOK,
    REMEDY,
    OptimizerHookState,
    check_suits_the_hook,
    compression_hook,
    guard_copies,
    live_state_of,
)
from ._groups import group_of
from ._import import DDP, RemovableHandle, torch, uncompiled
from ._owners import passes_of
from ._passes import Passes

_waiting: weakref.WeakKeyDictionary[DDP, RemovableHandle] = weakref.WeakKeyDictionary()


def watch() -> None:
    """Looks at the DDP models that there are, and at those that are built later."""
    _watch_new_models()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for ddp in _compat.instances_of(DDP):
            _await_forward(ddp, "module", getattr(ddp, "module", None))


@functools.cache
def _watch_new_models() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_await_forward)


@uncompiled
def _await_forward(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    """A DDP model that is never called exchanges nothing, so only its forward pass decides."""
    if not isinstance(parent, DDP) or name != "module" or module is None:
        return
    if parent not in _waiting and any(map(passes_of, module.parameters())):
        _waiting[parent] = parent.register_forward_pre_hook(_hand_over, prepend=True)


@uncompiled
def _hand_over(ddp: DDP, _: object) -> None:
    if not torch.is_grad_enabled():
        return
    named = named_in(ddp)
    if owners := {passes for _, param in named if (passes := passes_of(param))}:
        _check(ddp, owners, [n for n, p in named if p.requires_grad and not passes_of(p)])
        (passes,) = owners
        state = OptimizerHookState(Buckets(ddp, passes.gradients))
        if (earlier := live_state_of(ddp)) is NO_HOOK:
            ddp.register_comm_hook(state, compression_hook)
            guard_copies(ddp)
        else:
            vars(earlier).update(vars(state))
        passes.leave_to_ddp()
    if hook := _waiting.pop(ddp, None):
        hook.remove()


def _check(ddp: DDP, owners: set[Passes], others: list[str]) -> None:
    state, gradients = live_state_of(ddp), next(iter(owners)).gradients
    accumulation = gradients.accumulation
    if state is not NO_HOOK and not isinstance(state, OptimizerHookState):
        why = "it has a communication hook already"
    elif len(owners) > 1:
        why = "its parameters belong to several of them"
    elif others:
        why = f"that optimizer lacks {listed(others, 3)}"
    elif group_of(gradients.job, ddp.process_group) is not gradients.group:
        why = "DDP's process group is not the optimizer's group"
    elif accumulation.average_passes or accumulation.global_batch or not accumulation.average:
        why = "DDP has no op=Sum, average_aggregated_gradients or global_batch_count_per_step"
    else:
        check_suits_the_hook(ddp)
        return
    raise ConfigError(
        "this model is in DistributedDataParallel and has a DistributedOptimizer, and the two "
        f"cannot share one exchange, because {why}. {REMEDY}"
    )
