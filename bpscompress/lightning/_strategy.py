"""Lightning's DDP strategy, with a compressed exchange."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from ._import import Callback, DDPStrategy, LightningModule, Trainer  # isort: split

from .._errors import ConfigError
from ..adapters import saving
from ..adapters.joining import join, place_among_servers
from ..adapters.method import Every, Method
from ..adapters.replicas import WITHOUT_BROADCAST, make_models_equal
from ..adapters.training import Training
from ..adapters.votes import Votes, stop_together
from ..compression.parse import Params
from ..runtime.default import default_job, is_initialized
from ..torch import _process_group
from ..torch._import import Tensor, dist, torch
from . import _compat
from ._environment import JobEnvironment

_KEY = "bpscompress"
_REMEDY = "Give the Trainer the devices and num_nodes that the launcher has started"
_OTHER_EXCHANGES = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class CompressedStrategy(DDPStrategy):
    """Trains as `DDPStrategy` does, and compresses what the workers exchange.

    With neither of the first two arguments, Adam and its kin take local steps, and other optimizers
    get "int4" on their gradients.

    Args:
        compression_params: The codec for each step's gradients, such as "int4". With `every`, it
            is the codec of the local steps.
        every: Takes local steps, with so many in a round, or "auto".
        **options: Those of `DDPStrategy`, such as `find_unused_parameters`.

    Example:
        >>> trainer = Trainer(strategy=bpscompress.lightning.CompressedStrategy())
    """

    model: torch.nn.Module | None
    parallel_devices: list[torch.device] | None

    def __init__(self, compression_params: Params = None, every: Every = None, **options: Any):
        self._method = Method(compression_params, every)
        for name in (each for each in _OTHER_EXCHANGES if options.get(each) is not None):
            raise ConfigError(f"CompressedStrategy has an exchange of its own, so leave {name} out")
        if place := place_among_servers():
            options.setdefault("cluster_environment", JobEnvironment(place))
        super().__init__(**WITHOUT_BROADCAST | options)
        self._training: Training | None = None
        self._loaded: Mapping[str, object] | None = None  # from a checkpoint, until training starts
        self._watching, self._validating = ExitStack(), ExitStack()

    def agreed(self) -> AbstractContextManager[None]:
        """Lends the model the agreed weights, as in validation. One worker may call it alone.

        Example:
            >>> with self.trainer.strategy.agreed():
            ...     self.model.save_pretrained("model")
        """
        return self._training.agreed() if self._training else nullcontext()

    def set_world_ranks(self) -> None:
        if isinstance(environment := self.cluster_environment, JobEnvironment):
            self.num_nodes = environment.place.machines
            self.parallel_devices = environment.devices(self.parallel_devices or [])
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        if isinstance(self.cluster_environment, JobEnvironment) and not dist.is_initialized():
            _process_group.make_the_default(self.cluster_environment.place)
        super().setup_distributed()
        join("Lightning", self.global_rank, self.world_size, _REMEDY)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        assert self.model is not None
        if trainer.state.fn == "fit":
            super().setup(trainer)
            if self._method.for_optimizers(self.optimizers).every is not None:
                self.model = self.lightning_module  # DDP would only hold a copy of the gradients
            self._sigterm = _compat.Sigterm(trainer, self._watching)
            trainer.callbacks.insert(0, first := _First(self))
            self._watching.callback(trainer.callbacks.remove, first)
        else:  # as in the base class, which would broadcast the whole model
            self.accelerator.setup(trainer)
            self.precision_plugin.convert_module(self.model)
            self.model_to_device()
            self.setup_precision_plugin()
        make_models_equal(default_job(), self._module)

    def on_train_start(self) -> None:
        assert self.model is not None
        job, trainer = default_job(), self._module.trainer
        self._training = training = Training(job, self._method, self.model, self.optimizers)
        loaded, self._loaded = self._loaded, None
        if loaded is not None and _KEY not in loaded:
            saving.report_no_state(job)
        elif loaded is not None:
            with saving.unpacked(job, loaded[_KEY]) as folder:
                training.load(folder, self._scaler)
        self._watching.enter_context(_compat.watch_loops(trainer, self._after_batch, self._decide))

    def on_validation_end(self) -> None:
        self._validating.close()
        self._decide()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with self.agreed():
            state: dict[str, Any] = super().lightning_module_state_dict()
            return copy.deepcopy(state) if self._training and self._training.is_local else state

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._training and "optimizer_states" in checkpoint:
            checkpoint[_KEY] = files = dict[str, Tensor]()
            with saving.packed_into(self._training.job, files) as folder:
                self._training.save(folder, self._scaler)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._loaded = {_KEY: checkpoint[_KEY]} if _KEY in checkpoint else {}

    def teardown(self) -> None:
        self._validating.close()
        self._watching.close()
        self._loaded = None
        if self._training:
            self._training.abandon(RuntimeError("fit() has ended early"))
        super().teardown()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _scaler(self) -> saving.Stateful | None:
        return getattr(self.precision_plugin, "scaler", None)

    def _after_batch(self) -> None:
        if self._training:
            lag = self._training.lag * self._module.trainer.accumulate_grad_batches
            self._vote(partial(Votes.soon, lag=lag))

    def _decide(self) -> None:
        self._vote(Votes.now)

    def _vote(self, vote: Callable[[Votes, list[bool]], list[bool]]) -> None:
        if self._training and self._training.is_running:
            trainer = self._module.trainer
            wishes = [trainer.should_stop, self._sigterm.has_come]
            trainer.should_stop, is_terminated = vote(self._training.votes, wishes)
            if is_terminated:
                self._sigterm.pass_on()


class _First(Callback):
    """For what must come before the other callbacks, since a strategy's hooks come after them."""

    def __init__(self, strategy: CompressedStrategy) -> None:
        self._strategy = strategy

    def on_validation_start(self, *_: object) -> None:
        self._strategy._validating.enter_context(self._strategy.agreed())

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if (training := self._strategy._training) and not trainer.barebones:
            figures = {name: float(value) for name, value in training.figures().items()}
            module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, *_: object) -> None:
        if training := self._strategy._training:
            training.finish()

    def on_exception(self, trainer: Trainer, module: object, exception: BaseException) -> None:
        if is_initialized():
            stop_together(default_job(), exception)
