"""Compression for Hugging Face's `Trainer`."""

from ._import import Trainer  # isort: split

from .._errors import ConfigError
from ..adapters.method import Every, Method
from ..compression.parse import Params
from ._trainer import Adapter

__all__ = ["attach"]

_MARK = "_bps_adapter"


def attach(trainer: Trainer, compression_params: Params = None, every: Every = None) -> None:
    """Compresses what the workers exchange in each later call of `trainer.train()`.

    With neither of the last two arguments, Adam and its kin take local steps, and other optimizers
    get "int4" on their gradients.

    Args:
        trainer: The `Trainer`, or an object of a subclass.
        compression_params: The codec for each step's gradients, such as "int4". With `every`, it
            is the codec of the local steps.
        every: Takes local steps, with so many in a round, or "auto".

    Example:
        >>> bpscompress.transformers.attach(trainer)
        >>> trainer.train()
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"expected a transformers.Trainer, not {type(trainer).__name__}")
    if hasattr(trainer, _MARK):
        raise ConfigError("attach() has been called for this Trainer already")
    if trainer.is_in_train:
        raise ConfigError("this Trainer is training already; call attach() before train()")
    setattr(trainer, _MARK, Adapter(trainer, Method(compression_params, every)))
