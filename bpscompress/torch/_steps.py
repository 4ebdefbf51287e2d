"""Watches all optimizers and scalers for what they do with exchanged gradients. DDP's hook need
not be given its optimizer, and a script may have several."""

import functools
from collections.abc import Callable
from typing import Any

from .._errors import ConfigError
from . import _scalers, _sgd, _state_dicts
from ._gradients import Gradients, owners_of, params_of
from ._import import torch, uncompiled
from ._instances import instances_of
from ._pending import Pending


def watch(grad_scaler: Any) -> None:
    _watch_optimizers()
    for kind in (torch.amp.GradScaler, *type(grad_scaler).__mro__):
        _scalers.watch(kind, _before_judging)


def find_optimizers(gradients: Gradients) -> None:
    """For the state that they have loaded. It is needed before their first step."""
    found = [each for each in instances_of(torch.optim.Optimizer) if "param_groups" in vars(each)]
    seen: list[Any] = []
    # One may have another inside, for a share of its parameters and with a copy of its groups.
    for optimizer in sorted(found, key=lambda each: -len(params_of(each))):
        if gradients in owners_of(optimizer):
            packed = _state_dicts.carry(optimizer)
            if packed and not any(packed is each for each in seen):
                seen.append(packed)
                _state_dicts.into_optimizer(optimizer, packed)


def applying(optimizer: Any) -> None:
    """The optimizer is about to update its parameters, unless a scaler has told it not to."""
    Pending.steps += 1
    if (overflow := getattr(optimizer, "found_inf", None)) is not None and overflow:
        return
    for gradients, entries in owners_of(optimizer).items():
        if gradients.optimizer is not optimizer:
            for entry in (entry for entry in entries if entry.param.grad is not None):
                if entry.param in gradients.moved:
                    raise ConfigError(
                        f"{entry.name}: momentum='nesterov' has put one optimizer's momentum into "
                        "this gradient, and now another optimizer steps with it. Step only the "
                        "first, or set the parameter's byteps_momentum_type = 'none'"
                    )
                entry.shared = True
        gradients.applying(optimizer, entries)


@functools.cache
def _watch_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_before_step)


@uncompiled
def _before_step(optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if _sgd.is_wrapper(optimizer):
        return None  # it has yet to exchange, and says so itself when it has
    if not owners_of(optimizer):
        Pending.steps += 1
        return None
    if packed := _state_dicts.carry(optimizer):
        _state_dicts.into_optimizer(optimizer, packed)
    if callable(closure := options.get("closure")):
        return arguments, options | {"closure": _then_applying(optimizer, closure)}
    if len(arguments) > 1 and callable(arguments[1]):
        return (optimizer, _then_applying(optimizer, arguments[1]), *arguments[2:]), options
    applying(optimizer)
    return None


def _then_applying(optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(*arguments: Any, **options: Any) -> Any:
        loss = closure(*arguments, **options)
        uncompiled(applying)(optimizer)
        return loss

    return evaluate


def _before_judging(scaler: Any, optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return
    Pending.steps += 1  # even if the scaler skips it
    for gradients in owners_of(optimizer):
        gradients.check_scaler(scaler)
    # After too few passes, a scaler would judge this worker's gradients, and skip a step alone.
    if _sgd.is_wrapper(optimizer):
        optimizer.synchronize()
