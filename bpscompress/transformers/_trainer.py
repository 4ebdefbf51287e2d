"""Follows a `Trainer` through its training."""

import numbers
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ..accelerate._import import DistributedDataParallelKwargs
from ..accelerate._setting_up import job_of, unwrapped
from ..adapters.joining import refuse_sharding
from ..adapters.method import Method
from ..adapters.replicas import WITHOUT_BROADCAST, ddp_in, make_models_equal
from ..adapters.training import Training
from ..adapters.votes import stop_together
from ..adapters.wrapping import wrap
from . import _compat
from ._import import Trainer, TrainerCallback, get_last_checkpoint

Plain = Callable[..., Any]

_REMEDY = (
    "Import bpscompress.transformers before you make the TrainingArguments. Without a GPU, give "
    "them use_cpu=True"
)
_DECISIONS = (
    "should_log",
    "should_evaluate",
    "should_save",
    "should_epoch_stop",
    "should_training_stop",
)


class _WithoutBroadcast(DistributedDataParallelKwargs):
    def to_kwargs(self) -> dict[str, object]:
        return {**super().to_kwargs(), **WITHOUT_BROADCAST}


class Adapter(TrainerCallback):
    def __init__(self, trainer: Trainer, method: Method) -> None:
        if trainer.args.fsdp:
            raise refuse_sharding("Trainer's FSDP mode")
        if any(hasattr(param, "device_mesh") for param in trainer.model.parameters()):
            raise refuse_sharding("A model of DTensors")
        self._trainer, self._method = trainer, method
        self._job = job_of(trainer.accelerator, _REMEDY)
        self._training: Training
        self._checkpoint: str | None = None
        self._is_training = False
        self._wraps, self._averages_tokens = ExitStack(), False
        accelerator = trainer.accelerator
        given = vars(accelerator.ddp_handler) if accelerator.ddp_handler else {}
        accelerator.ddp_handler = _WithoutBroadcast(**given)
        wrap(trainer, "train", self._train)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        self._abandon(RuntimeError("auto_find_batch_size has started the training again"))
        optimizers = [unwrapped(trainer.optimizer)]
        self._training = Training(self._job, self._method, trainer.model_wrapped, optimizers)
        self._is_training = True
        if self._checkpoint:
            self._training.load(self._checkpoint, *self._stateful())
        arounds: dict[str, Plain] = dict.fromkeys(
            ["evaluate", "predict", "save_model"], self._agreed
        )
        arounds |= {
            "log": self._log,
            _compat.AFTER_STEP: self._after_step,
            _compat.EVALUATE: self._evaluate,
            _compat.SAVE_OPTIMIZER: self._save,
            _compat.END: self._end,
        }
        for name, around in arounds.items():
            self._wraps.callback(wrap(trainer, name, around))
        # Each worker's loss is its own mean, so counting all workers' tokens would only cost a
        # round trip in every step.
        self._averages_tokens = trainer.args.average_tokens_across_devices
        if self._training.is_local:
            self._wraps.enter_context(self._averaging_tokens(False))

    def _train(
        self, plain: Plain, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        self._checkpoint = resume_from_checkpoint or None
        if resume_from_checkpoint is True:
            self._checkpoint = get_last_checkpoint(trainer.args.output_dir)
        if self._job.size > 1 and ddp_in(trainer.model_wrapped) is None:
            _compat.undo_preparation(trainer)
        trainer.add_callback(self)  # last, since the others may still change the model
        try:
            return plain(resume_from_checkpoint, *args, **kwargs)
        except BaseException as error:
            self._abandon(error)
            stop_together(self._job, error)
            raise
        finally:
            self._is_training = False
            self._wraps.close()
            trainer.remove_callback(self)

    def _abandon(self, error: BaseException) -> None:
        if self._is_training:
            self._wraps.close()
            self._training.abandon(error)

    def _agreed(self, plain: Plain, *args: Any, **kwargs: Any) -> Any:
        with self._training.agreed(), self._averaging_tokens(self._averages_tokens):
            return plain(*args, **kwargs)

    def _log(self, plain: Plain, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs |= self._training.figures()
        plain(logs, *args, **kwargs)

    def _after_step(self, plain: Plain, *args: Any, **kwargs: Any) -> None:
        training = self._training
        self._decide(partial(training.votes.soon, lag=training.lag))
        control = self._trainer.control
        if control.should_evaluate or control.should_save:
            self._agreed(plain, *args, **kwargs)
        elif control.should_log:
            plain(*args, **kwargs)
        else:
            plain(*args, **kwargs)  # a subclass may do more
            return
        self._decide(training.votes.now)

    def _evaluate(self, plain: Plain, *args: Any, **kwargs: Any) -> dict[str, Any]:
        metrics: dict[str, Any] = plain(*args, **kwargs)
        own = {key: float(x) for key, x in metrics.items() if isinstance(x, numbers.Real)}
        self._decide(self._training.votes.now)
        return metrics | dict(self._job.broadcast_object(own, 0, "metrics()"))

    def _save(self, plain: Plain, folder: str) -> None:
        plain(folder)
        self._training.save(folder, *self._stateful())

    def _end(self, plain: Plain, *args: Any, **kwargs: Any) -> Any:
        self._training.finish()
        result = plain(*args, **kwargs)
        if self._trainer.args.load_best_model_at_end:  # which only rank 0's host may have
            make_models_equal(self._job, self._trainer.model_wrapped)
        return result

    def _decide(self, vote: Callable[[list[bool]], list[bool]]) -> None:
        control = self._trainer.control
        decided = vote([getattr(control, name) for name in _DECISIONS])
        vars(control).update(zip(_DECISIONS, decided, strict=True))

    def _stateful(self) -> tuple[Any, Any]:
        return self._trainer.accelerator.scaler, self._trainer.lr_scheduler

    @contextmanager
    def _averaging_tokens(self, averages: bool) -> Iterator[None]:
        args = self._trainer.args
        before, args.average_tokens_across_devices = args.average_tokens_across_devices, averages
        try:
            yield
        finally:
            args.average_tokens_across_devices = before
