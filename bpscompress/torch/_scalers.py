"""Learns which `GradScaler` a backward pass runs under.

The scale must be known before the first gradient is compressed, and PyTorch has no hook for it. So
the scaler's class is patched, in ways that change nothing for other optimizers.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ._backward import at_end_of_task
from ._import import Tensor, torch, uncompiled

Listener = Callable[[Any, Any], None]


class _Pass:
    """Autograd alone holds it, so it also goes when the pass raises."""

    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler

    def __call__(self) -> None:
        _running.clear()


_running: weakref.WeakSet[_Pass] = weakref.WeakSet()


def of_this_pass() -> Any:
    return next((each.scaler for each in _running), None)


@functools.cache
def watch(kind: Any, before_judging: Listener) -> None:
    """`before_judging` gets the scaler and an optimizer, before the scaler looks for overflows."""
    if issubclass(kind, torch.amp.GradScaler) and "scale" in vars(kind):
        kind.scale = _marking(kind.scale)
    for method in {"unscale_", "step"} & vars(kind).keys():
        setattr(kind, method, _announcing(getattr(kind, method), before_judging))


def _marking(plain: Any) -> Any:
    @uncompiled
    @functools.wraps(plain)
    def scale(scaler: Any, outputs: Any) -> Any:
        scaled = plain(scaler, outputs)
        return scaled if scaled is outputs else _marked(scaler, scaled)

    return scale


def _marked(scaler: Any, loss: Any) -> Any:
    if isinstance(loss, Iterator):
        return (_marked(scaler, each) for each in loss)
    if isinstance(loss, list | tuple):
        return type(loss)(_marked(scaler, each) for each in loss)
    if isinstance(loss, Tensor) and loss.requires_grad:
        loss.register_hook(functools.partial(_pass_begins, scaler))
    return loss


@uncompiled
def _pass_begins(scaler: Any, _: Tensor) -> None:
    _running.clear()
    _running.add(running := _Pass(scaler))
    at_end_of_task(running)


def _announcing(plain: Any, listener: Listener) -> Any:
    listener = uncompiled(listener)

    @functools.wraps(plain)
    def method(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if not any(map(callable, (*arguments, options.get("closure")))):
            listener(scaler, optimizer)
        return plain(scaler, optimizer, *arguments, **options)

    return method
