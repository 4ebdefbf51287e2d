"""Compression for a script that trains with Hugging Face's Accelerate."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ._import import Accelerator  # isort: split

from .._errors import ConfigError
from .._log import log
from ..adapters.method import Every, Method
from ..adapters.saving import Folder
from ..adapters.training import Training
from ..adapters.votes import stop_together
from ..adapters.wrapping import wrap
from ..compression.parse import Params
from ..torch._import import Optimizer, torch
from . import _compat
from ._lending import Lending
from ._setting_up import describe_the_job, job_of, unwrapped

__all__ = ["Attachment", "attach"]

_MARK = "_bps_attachment"
_REMEDY = (
    "Import bpscompress.accelerate before you make the Accelerator. Without a GPU, give it cpu=True"
)


def attach(
    accelerator: Accelerator,
    model: torch.nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    compression_params: Params = None,
    every: Every = None,
) -> "Attachment":
    """Compresses what the workers exchange. Call it between `prepare` and `load_state`.

    With neither of the last two arguments, Adam and its kin take local steps, and other optimizers
    get "int4" on their gradients.

    Args:
        accelerator: The `Accelerator`.
        model: The model that `prepare` returned.
        optimizer: The optimizer that `prepare` returned, or a list of them.
        compression_params: The codec for each step's gradients, such as "int4". With `every`, it
            is the codec of the local steps.
        every: Takes local steps, with so many in a round, or "auto".

    Example:
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        >>> bpscompress.accelerate.attach(accelerator, model, optimizer)
    """
    if not isinstance(accelerator, Accelerator):
        raise ConfigError(f"expected an Accelerator, not {type(accelerator).__name__}")
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if hasattr(accelerator, _MARK):
        raise ConfigError("attach() has been called for this Accelerator already")
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    method = Method(compression_params, every)
    attachment = Attachment(accelerator, method, model, [unwrapped(each) for each in given])
    setattr(accelerator, _MARK, attachment)
    return attachment


class Attachment:
    """What `attach` returns. Most scripts need none of its methods."""

    def __init__(
        self,
        accelerator: Accelerator,
        method: Method,
        model: torch.nn.Module,
        optimizers: list[Optimizer],
    ) -> None:
        self._accelerator, job = accelerator, job_of(accelerator, _REMEDY)
        self._earlier_error = sys.exc_info()[1]  # all of this may run in an `except` block
        if job.rank == 0 and any(each.state for each in optimizers):
            log.warning(
                "the optimizer has state already. If load_state() gave it that, call attach() "
                "first, or the checkpoint's state of bpscompress is left out"
            )
        inner = accelerator.unwrap_model(model, keep_torch_compile=False)
        self._lending = Lending(model, inner, optimizers)
        try:
            self._training = Training(job, method, model, optimizers)
        except BaseException:
            self._lending.close()
            raise
        if self._training.is_local:
            self._lending.training = self._training
        else:
            self._lending.close()
        accelerator.register_save_state_pre_hook(self._save)
        wrap(accelerator, "load_state", self._load_state)
        wrap(accelerator, "backward", self._backward)
        wrap(accelerator, "log", self._log)
        wrap(accelerator, "end_training", self._end_training)

    def agreed(self) -> AbstractContextManager[None]:
        """Lends the model the agreed weights, whatever its mode. One worker may call it alone.

        Example:
            >>> with attachment.agreed():
            ...     norm = model.lm_head.weight.norm()
        """
        self._lending.take_back()
        return self._training.agreed()

    def finish(self) -> None:
        """Ends local steps, and exchanges what is left. `end_training` calls this.

        Example:
            >>> attachment.finish()
            >>> accelerator.unwrap_model(model).save_pretrained("model")
        """
        self._lending.close()
        self._training.finish()

    def _save(self, models: object, weights: object, folder: Folder) -> None:
        accelerator = self._accelerator
        self._training.save(folder, accelerator.scaler, *_compat.schedulers_of(accelerator))

    def _load_state(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Accelerate's only hook, which names the folder, runs before it has loaded its part."""
        accelerator, folders = self._accelerator, list[Folder]()
        with accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
            plain(*args, **kwargs)
        self._lending.take_back()
        self._training.load(folders[0], accelerator.scaler, *_compat.schedulers_of(accelerator))

    def _backward(self, plain: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        plain(*args, **kwargs)
        self._lending.is_in_pass = False

    def _log(
        self, plain: Callable[..., None], values: Mapping[str, object], *args: Any, **kwargs: Any
    ) -> None:
        plain({**values, **self._training.figures()}, *args, **kwargs)

    def _end_training(self, plain: Callable[[], None]) -> None:
        if (error := sys.exc_info()[1]) is None or error is self._earlier_error:
            self.finish()
        elif self._training.is_running:  # in a `finally`, where the others may never come
            self._lending.close()
            self._training.abandon(error)
            stop_together(self._training.job, error)
        plain()


describe_the_job()
