"""What the exchange needs from an optimizer: its momentum, and whether it follows the rate."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from .._errors import ConfigError
from ._import import keras


def _obstacle(optimizer: Any) -> str | None:
    """Why its update is not SGD's on the result alone, if it is not."""
    kind = type(optimizer)
    if not isinstance(optimizer, keras.optimizers.SGD) or (
        kind.update_step is not keras.optimizers.SGD.update_step
    ):
        return str(kind.__name__)
    return "SGD with gradient_accumulation_steps" if optimizer.gradient_accumulation_steps else None


def momentum_to_take(optimizer: Any, name: str) -> float:
    if what := _obstacle(optimizer) or (not optimizer.momentum and "SGD without momentum"):
        raise ConfigError(
            f"{name}: momentum='nesterov' takes over the momentum of SGD, "
            f"but the optimizer is {what}"
        )
    return float(optimizer.momentum)


def follows_rate(optimizer: Any, moved: bool) -> bool:
    """Whether the update is the rate times the result. Near a rate of zero the rescaled residual is
    huge: an optimizer with a memory would replay it at the full rate, and clipping drop it."""
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return not _obstacle(optimizer) and not clips and (moved or not optimizer.momentum)


@contextmanager
def momentum_left_out(optimizer: Any, moved: Container[Any]) -> Iterator[None]:
    """The results for the variables with these keys bring their momentum with them."""
    plain, momentum = optimizer._backend_update_step, optimizer.momentum

    def update(gradients: list[Any], variables: list[Any], rate: Any) -> None:
        for is_moved in (False, True):
            own = [
                i for i, x in enumerate(variables) if (optimizer._var_key(x) in moved) == is_moved
            ]
            optimizer.momentum = 0.0 if is_moved else momentum
            if own:
                plain([gradients[i] for i in own], [variables[i] for i in own], rate)

    vars(optimizer)["_backend_update_step"] = update
    try:
        yield
    finally:
        del vars(optimizer)["_backend_update_step"]
        optimizer.momentum = momentum
