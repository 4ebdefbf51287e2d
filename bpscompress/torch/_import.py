"""Imports PyTorch, or says how to get it."""

from collections.abc import Callable
from typing import Any, TypeVar

__all__ = ["Tensor", "torch", "uncompiled"]

try:
    import torch
    from torch import Tensor
except ModuleNotFoundError as error:
    raise ImportError(
        f'bpscompress.torch needs {error.name}; install the extra: pip install ".[torch]"'
    ) from error

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Keeps `torch.compile` out of a function and of all that it calls. Every way into this
    package from a training step needs it: the compiler cannot follow locks and threads."""
    plain: Function = torch.compiler.disable(function)
    return plain
