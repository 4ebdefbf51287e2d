"""Follows backward passes: when each gradient arrives, and when the outermost pass ends."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from .._errors import ConfigError
from ._import import Tensor, torch, uncompiled


def watch(
    param: Tensor,
    after: Callable[[Tensor], None] | None = None,
    before: Callable[[Tensor], None] | None = None,
) -> list[Any]:
    """Has these methods run around each accumulation, for as long as their object lives.
    Returns the hooks' handles."""
    if not (param.is_floating_point() or param.is_complex()):
        return []
    frozen = not param.requires_grad
    param.requires_grad = True  # a hook that is set now fires once it is unfrozen
    try:
        handles = [param.register_post_accumulate_grad_hook(_Hook(after, param))] if after else []
        return [*handles, param.register_hook(_Hook(before, param))] if before else handles
    finally:
        param.requires_grad = not frozen


class _Hook:
    __torch_unserializable__ = True  # a saved model does without it, and PyTorch need not warn

    def __init__(self, method: Callable[[Tensor], None], param: Tensor) -> None:
        self._method, self._param = weakref.WeakMethod(method), weakref.ref(param)

    @uncompiled
    def __call__(self, _: Tensor) -> None:
        if method := self._method():
            method(self._param())


def is_running() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def is_compiled() -> bool:
    """Compiled autograd runs nothing at the end of a pass."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiler, "in_compiled_autograd_region", False))


def at_end_of_task(then: Callable[[], None]) -> None:
    """From inside a pass, which may itself be inside another."""
    torch.autograd.Variable._execution_engine.queue_callback(then)


class PassEnd:
    """Reentrant checkpointing runs passes inside a pass, and only the outermost one counts."""

    def __init__(self) -> None:
        self._task = -1
        self._awaited: object = None

    def await_it(self, then: Callable[[], None]) -> None:
        """From inside a pass. However often it is called there, `then` runs once."""
        if (task := torch._C._current_graph_task_id()) != self._task:
            if is_compiled():
                raise ConfigError(
                    "under compiled autograd, backward() cannot wait for the workers' average. "
                    "Turn torch._dynamo.config.compiled_autograd off, or use DDP's hook with "
                    "optimize_ddp='python_reducer'"
                )
            self._task, self._awaited = task, self._awaited or object()
            self._queue(self._awaited, then, [])

    @uncompiled
    def _queue(self, token: object, then: Callable[[], None], hooks: list[Any], *_: Any) -> None:
        at_end_of_task(partial(self._task_ended, token, then, hooks))

    @uncompiled
    def _task_ended(self, token: object, then: Callable[[], None], hooks: list[Any]) -> None:
        while hooks:
            hooks.pop().remove()
        if token is not self._awaited:
            return
        # The node of an outer pass that ran this one. Only what follows it can reach that pass.
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if following:
            hooks = []
            hooks += [
                n.register_prehook(partial(self._queue, token, then, hooks)) for n in following
            ]
        else:
            self._awaited = None
            then()
