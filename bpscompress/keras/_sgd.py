"""What the exchange needs from an optimizer: its rule, and an update without its momentum."""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager

from ..algorithms import UpdateRule
from . import _compat
from ._import import keras
from ._types import Optimizer, Tensor, Variable


def update_rule(optimizer: Optimizer) -> UpdateRule:
    kind = type(optimizer)
    if not issubclass(kind, keras.optimizers.SGD) or (
        getattr(kind, "update_step", None) is not keras.optimizers.SGD.update_step
    ):
        return UpdateRule.of_class(kind)
    if optimizer.gradient_accumulation_steps:
        return UpdateRule("SGD with gradient_accumulation_steps")
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return UpdateRule("SGD", float(optimizer.momentum), not clips)


def momentum_left_out(optimizer: Optimizer, ids: Container[int]) -> AbstractContextManager[None]:
    """The results for the variables with these ids bring their momentum with them."""
    momentum = optimizer.momentum

    def update(
        sgd: Optimizer,
        plain: Callable[[list[Tensor], list[Variable], object], None],
        gradients: list[Tensor],
        variables: list[Variable],
        lr: object,
    ) -> None:
        try:
            for is_taken in (False, True):
                if own := [i for i, x in enumerate(variables) if (id(x) in ids) == is_taken]:
                    sgd.momentum = 0.0 if is_taken else momentum
                    plain([gradients[i] for i in own], [variables[i] for i in own], lr)
        finally:
            sgd.momentum = momentum

    return _compat.update_replaced(optimizer, update)
