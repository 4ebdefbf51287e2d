"""The `Backward` for Keras on PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial

from ..torch._compat import backward_task, write_count
from ..torch._import import torch
from . import _compat
from ._types import Variable


def is_next() -> bool:
    return not torch.compiler.is_compiling() and _compat.is_in_own_train_step()


def watch(
    loss: object, variables: Sequence[Variable], arrived: Callable[[int, torch.Tensor], None]
) -> Callable[[], None]:
    def hook(index: int, tensor: torch.Tensor) -> None:
        gradient = tensor.grad if backward_task() in own_pass else None
        if gradient is not None and gradient.layout == torch.strided:
            arrived(index, gradient)

    handles = [
        tensor.register_post_accumulate_grad_hook(partial(hook, index))
        for index, variable in enumerate(variables)
        if isinstance(tensor := getattr(variable, "value", None), torch.Tensor)
        and tensor.requires_grad
    ]

    own_pass: set[int] = set()  # if it raises, these hooks stay, and must ignore any other
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        handles.append(loss.register_hook(lambda _: own_pass.add(backward_task())))

    def stop() -> None:
        while handles:
            handles.pop().remove()

    return stop


def mark(gradient: torch.Tensor) -> object:
    return gradient.data_ptr(), gradient.stride(), write_count(gradient)
