"""A `DistributedOptimizer` whose model is also in DistributedDataParallel, as a training framework
makes it. DDP would average every gradient again, uncompressed, so its hook does the exchange."""

import functools
import weakref
from typing import Any

from .._errors import ConfigError
from .._log import listed
from ._buckets import Buckets, named_in
from ._ddp import (
    NO_HOOK,
    OnBehalf,
    check_suits_the_hook,
    compression_hook,
    guard_copies,
    live_state_of,
)
from ._import import torch, uncompiled
from ._instances import instances_of
from ._rounds import rounds_of

_DDP = torch.nn.parallel.DistributedDataParallel
_REMEDY = (
    "Use a plain optimizer, and call model.register_comm_hook(bps.HookState(model, ...), "
    "bps.compression_hook) on the DDP model; or keep DistributedOptimizer, and leave DDP out"
)

_waiting: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # with their hooks


def watch() -> None:
    """Looks at the DDP models that there are, and at those that are built later."""
    _watch_new_models()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for ddp in instances_of(_DDP):
            _await_forward(ddp, "module", vars(ddp).get("_modules", {}).get("module"))


@functools.cache
def _watch_new_models() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_await_forward)


@uncompiled
def _await_forward(parent: Any, name: str, module: Any) -> None:
    """A DDP model that is never called exchanges nothing, so only its forward pass decides."""
    is_ddp = isinstance(parent, _DDP) and name == "module" and module is not None
    if is_ddp and parent not in _waiting and any(map(rounds_of, module.parameters())):
        _waiting[parent] = parent.register_forward_pre_hook(_hand_over, prepend=True)


@uncompiled
def _hand_over(ddp: Any, _: Any) -> None:
    if not torch.is_grad_enabled():
        return
    named = named_in(ddp)
    if owners := {rounds for _, param in named if (rounds := rounds_of(param))}:
        _check(ddp, owners, [n for n, p in named if p.requires_grad and not rounds_of(p)])
        (rounds,) = owners
        state = OnBehalf(Buckets(ddp, rounds.gradients))
        if (earlier := live_state_of(ddp)) is NO_HOOK:
            ddp.register_comm_hook(state, compression_hook)
            guard_copies(ddp)
        else:
            vars(earlier).update(vars(state))
        rounds.leave_passes_to_ddp()
    if hook := _waiting.pop(ddp, None):
        hook.remove()


def _check(ddp: Any, owners: set[Any], others: list[str]) -> None:
    state, accumulation = live_state_of(ddp), next(iter(owners)).gradients.accumulation
    if state is not NO_HOOK and not isinstance(state, OnBehalf):
        why = "it has a communication hook already"
    elif len(owners) > 1:
        why = "its parameters belong to several of them"
    elif others:
        why = f"that optimizer lacks {listed(others, 3)}"
    elif accumulation.average_passes or accumulation.global_batch or not accumulation.average:
        why = "DDP has no op=Sum, average_aggregated_gradients or global_batch_count_per_step"
    else:
        check_suits_the_hook(ddp)
        return
    raise ConfigError(
        "this model is in DistributedDataParallel and has a DistributedOptimizer, and the two "
        f"cannot share one exchange, because {why}. {_REMEDY}"
    )
