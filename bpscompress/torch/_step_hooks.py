"""Watches all optimizers and scalers for what they do with exchanged gradients. DDP's hook need
not be given its optimizer, and a script may have several."""

import functools
from collections.abc import Callable

from .._errors import ConfigError
from . import _compat, _scalers, _state_dicts
from ._import import GradScaler, Optimizer, uncompiled
from ._owners import owners_of
from ._pending import PendingResults

Args = tuple[object, ...]  # a step's, with the optimizer first
Kwargs = dict[str, object]


class ExchangingOptimizer(Optimizer):
    """One that exchanges its gradients itself, as `DistributedOptimizer` does."""

    synchronize: Callable[[], None]


def watch(grad_scaler: GradScaler | None) -> None:
    _watch_optimizers()
    for kind in (GradScaler, *type(grad_scaler).__mro__):
        _compat.hook_scaler(kind, _scalers.mark, _before_unscale)


def when_gradients_are_there(
    then: Callable[[], None], args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    """For a step's pre-hook to return. `then` runs now, or each time that a closure has run."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        then()
        return None

    def evaluate(*args: object, **kwargs: object) -> object:
        loss = closure(*args, **kwargs)
        uncompiled(then)()
        return loss

    if len(args) > 1:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, kwargs | {"closure": evaluate}


def applying(optimizer: Optimizer) -> None:
    """The optimizer is about to update its parameters, unless a scaler has told it not to."""
    PendingResults.steps += 1
    if _compat.skips_for_overflow(optimizer):
        return
    for gradients, parameters in owners_of(optimizer).items():
        if gradients.optimizer is not optimizer:
            for parameter in (each for each in parameters if each.tensor.grad is not None):
                if parameter.tensor in gradients.taken_momenta:
                    raise ConfigError(
                        f"{parameter.name}: momentum='nesterov' has put one optimizer's momentum "
                        "into this gradient, and now another optimizer steps with it. Step only "
                        "the first, or set the parameter's byteps_momentum_type = 'none'"
                    )
                parameter.is_shared = True
        gradients.applying(optimizer, parameters)


def applied(optimizer: Optimizer) -> None:
    for gradients in owners_of(optimizer):
        with gradients.waiting():
            gradients.updates.after_step(optimizer)


@functools.cache
def _watch_optimizers() -> None:
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@uncompiled
def _before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if isinstance(optimizer, ExchangingOptimizer):
        return None  # it has yet to exchange, and calls `applying` itself when it has
    if not owners_of(optimizer):
        PendingResults.steps += 1
        return None
    _state_dicts.connect(optimizer)
    if _compat.in_dummy_step(optimizer):
        return None
    return when_gradients_are_there(lambda: applying(optimizer), args, kwargs)


@uncompiled
def _after_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    if not isinstance(optimizer, ExchangingOptimizer):
        applied(optimizer)


def _before_unscale(scaler: GradScaler, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        return
    PendingResults.steps += 1  # even if the scaler skips it
    for gradients in owners_of(optimizer):
        gradients.check_scaler(scaler)
    # After too few passes, a scaler would judge this worker's gradients, and skip a step alone.
    if isinstance(optimizer, ExchangingOptimizer):
        optimizer.synchronize()
