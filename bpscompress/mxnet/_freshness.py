"""Gluon's mark on a weight that says whether backward has written its gradient since the update."""

from collections.abc import Sequence

from ._replicas import Parameter


def is_fresh(param: Parameter) -> bool:
    if param.grad_req == "null" or param._deferred_init:
        return False
    return any(value._fresh_grad for value in param.list_data())


def mark(params: Sequence[Parameter], indices: Sequence[int], fresh: bool) -> None:
    for index in indices:
        for value in params[index].list_data():
            value._fresh_grad = fresh


def zero_stale(params: Sequence[Parameter], indices: Sequence[int]) -> None:
    """Gradients that backward has not written become zeros, and count as fresh."""
    for param in (params[index] for index in indices):
        for value, grad in zip(param.list_data(), param.list_grad(), strict=True):
            if not value._fresh_grad:
                grad[:] = 0
                value._fresh_grad = True


def check(params: Sequence[Parameter], indices: Sequence[int]) -> None:
    for param in (params[index] for index in indices):
        if not all(value._fresh_grad for value in param.list_data()):
            raise UserWarning(  # as Gluon does, but before anything is sent
                f"Gradient of Parameter `{param.name}` has not been updated by backward since "
                "the last step. If the model skips it on purpose, pass ignore_stale_grad=True "
                "on every worker"
            )
