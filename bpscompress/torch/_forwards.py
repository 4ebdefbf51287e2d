"""Notices a model's next forward pass, for an optimizer, which does not know its model."""

import weakref
from collections.abc import Callable

from ._import import torch, uncompiled


class NextForward:
    """Once it is armed, it watches all modules until `then` returns True for one."""

    def __init__(self, then: Callable[[torch.nn.Module], bool]) -> None:
        self._then = weakref.WeakMethod(then)
        self._disarm: weakref.finalize[[], NextForward] | None = None

    def arm(self) -> None:
        if self._disarm is None:
            own = weakref.ref(self)

            def hook(module: torch.nn.Module, inputs: object) -> None:
                if torch.compiler.is_compiling() or not torch.is_grad_enabled():
                    return
                if (watcher := own()) is not None:
                    watcher._called(module)

            handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)
            self._disarm = weakref.finalize(self, handle.remove)

    @uncompiled
    def _called(self, module: torch.nn.Module) -> None:
        then = self._then()
        if self._disarm and then and not torch.jit.is_tracing() and then(module):
            disarm, self._disarm = self._disarm, None
            disarm()
