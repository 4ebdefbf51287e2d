"""Loads a back end's module when it is first needed.

Each module is written for its framework's own tensors, and is handed no others. The casts say so.
"""

from typing import cast

from .._errors import ConfigError
from ._import import keras
from ._types import Backend, Backward


def tensorflow() -> Backend:
    from . import _on_tensorflow

    return cast(Backend, _on_tensorflow)


def backend() -> Backend:
    """Keras's own."""
    name = keras.backend.backend()
    if name == "tensorflow":
        return tensorflow()
    if name != "torch":
        raise ConfigError(
            f"gradients cannot be exchanged from Keras's {name} back end; set KERAS_BACKEND to "
            "tensorflow or torch before Keras is imported"
        )
    from . import _on_torch

    return cast(Backend, _on_torch)


def backward() -> Backward | None:
    if keras.backend.backend() != "torch":
        return None
    from . import _torch_backward

    return cast(Backward, _torch_backward)
