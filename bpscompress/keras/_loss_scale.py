"""How a tape, which knows no optimizer, learns a `LossScaleOptimizer`'s scale: the scaled loss
carries it. Where it does not arrive, the scaler stops before it applies anything."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import ConfigError
from ._backend import tensorflow
from ._import import keras

_moments = itertools.count(1)  # the order of calls, whether they run or are traced


def scale_of(targets: Sequence[Any]) -> Any:
    """None unless each of them is what `scale_loss` returned, on one scaler."""
    marks = [getattr(target, "_bps_scale", (None, None)) for target in targets]
    return marks[0][1] if len({scaler for scaler, _ in marks}) == 1 else None


def note_exchange(variables: Iterable[Any], scale: Any) -> None:
    """Of variables that have a residual or a momentum."""
    moment = next(_moments) if scale is None else 0
    for variable in variables:
        vars(_inside(variable))["_bps_unscaled_at"] = moment


def _inside(variable: Any) -> Any:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _watch_scalers() -> None:
    """From the start, since a loss is scaled before the first tape is wrapped."""
    kind, as_it_is = keras.optimizers.LossScaleOptimizer, tensorflow().as_it_is
    plain_scale_loss, plain_apply = kind.scale_loss, kind.apply

    @as_it_is
    @functools.wraps(plain_scale_loss)
    def scale_loss(self: Any, loss: Any) -> Any:
        scaled = plain_scale_loss(self, loss)
        vars(self)["_bps_scaled_at"] = next(_moments)
        if hasattr(scaled, "__dict__"):
            scaled._bps_scale = id(self), plain_scale_loss(self, 1.0)
        return scaled

    @as_it_is
    @functools.wraps(plain_apply)
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> None:
        given = None if trainable_variables is None else list(trainable_variables)
        scaled_at = vars(self).get("_bps_scaled_at", 0)
        for variable in given or self._trainable_variables:
            if getattr(_inside(variable), "_bps_unscaled_at", 0) > scaled_at:
                raise ConfigError(
                    f"{getattr(variable, 'path', variable.name)}: its DistributedGradientTape did "
                    "not learn the loss scale, which must stay out of the residuals. Write "
                    "tape.gradient(scaled, ...), where scaled = optimizer.scale_loss(loss) is the "
                    "last thing done to the loss, or wrap the optimizer in place of the tape"
                )
        plain_apply(self, grads, given)

    kind.scale_loss, kind.apply = scale_loss, apply


if keras.backend.backend() == "tensorflow":
    _watch_scalers()
