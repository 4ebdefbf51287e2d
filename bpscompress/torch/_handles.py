"""Calls that are under way, and their place in autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._errors import ConfigError
from ._import import Tensor, torch, uncompiled

Backward = Callable[[Tensor], Tensor]


class Work(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> Any: ...


class Handle:
    """For `poll` and `synchronize`. Calling it is the same as the latter."""

    def __init__(
        self,
        works: Sequence[Work],
        finish: Callable[..., Any],
        backward: Backward | None = None,
    ) -> None:
        """`finish` takes what each work gives."""
        self._works, self._finish, self.backward = works, finish, backward
        self._result: Any = None

    def done(self) -> bool:
        return all(each.done() for each in self._works)

    def wait(self) -> Any:
        if self._result is None:
            self._result = self._finish(*(each.wait() for each in self._works))
        return self._result

    __call__ = wait


def all_of(handles: Sequence[Handle]) -> Handle:
    return Handle(handles, lambda *results: list(results))


@uncompiled
def poll(handle: Handle) -> bool:
    """Whether `synchronize` would return or raise at once.

    Args:
        handle: What an asynchronous call returned.

    Example:
        >>> is_done = bps.poll(handle)
    """
    return _checked(handle).done()


@uncompiled
def synchronize(handle: Handle) -> Any:
    """Waits for an asynchronous call, and returns its result.

    Args:
        handle: What that call returned.

    Example:
        >>> mean = bps.synchronize(bps.allreduce_async(tensor))
    """
    return _checked(handle).wait()


def _checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise ConfigError(f"expected what an asynchronous call returned, not {handle!r}")
    return handle


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, handle: Handle) -> Any:
        context.backward_of = handle.backward
        return handle.wait()

    @staticmethod
    @uncompiled
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, None]:
        return context.backward_of(gradient), None


def result_of(tensor: Tensor, handle: Handle) -> Tensor:
    """Waits for a call on that tensor. Autograd can follow the result back to it."""
    apply: Callable[..., Tensor] = _Collective.apply
    is_wanted = tensor.requires_grad and torch.is_grad_enabled()
    result: Tensor = apply(tensor, handle) if is_wanted else handle.wait()
    return result
