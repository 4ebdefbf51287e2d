"""The Gluon trainer with local steps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from .._errors import ConfigError
from ..algorithms import Recipe, Tensor
from ..algorithms.local.keeper import Moments
from ..compression.parse import Params, with_safe_defaults
from ..frontend.local import LocalRun, settings_for_changes
from ..runtime.default import default_job
from ..runtime.parcels import Parcel
from . import _compat, _momentum, _replicas
from ._import import mx
from ._optimizer import DistributedOptimizer
from ._parameter import MxParameter, MxTensor
from ._types import GluonParameter, NDArray, Optimizer


class LocalTrainer(mx.gluon.Trainer):
    """What `DistributedTrainer` returns if it is given `every`.

    Each worker runs its own optimizer, and the workers exchange the changes in their weights.
    """

    def __init__(
        self,
        params: list[GluonParameter],
        optimizer: Optimizer | str,
        optimizer_params: Mapping[str, object] | None,
        compression_params: Params,
        recipe: Recipe,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise ConfigError("local steps need a plain optimizer, not a DistributedOptimizer")
        self._settings = with_safe_defaults(settings_for_changes(compression_params))
        self._job, self._recipe = default_job(), recipe
        self._given = sorted(params, key=lambda param: param.name)
        self._run: LocalRun | None = None
        self._has_stepped = False
        super().__init__(
            self._given, optimizer, dict(optimizer_params or {}), "device", update_on_kvstore=False
        )
        if not any(map(_replicas.is_deferred, self._given)):
            self._started()

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Updates this worker's weights, and sends or applies whatever is due."""
        with self._as_step():
            super().step(batch_size, ignore_stale_grad)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The same after `allreduce_grads`, which adds up only this worker's own devices."""
        with self._as_step():
            super().update(batch_size, ignore_stale_grad)

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Lends the parameters the values that all workers agree on. One may call it alone."""
        with self._run.agreed() if self._run else nullcontext():
            yield

    def finish(self) -> None:
        """Exchanges what is left, so that all workers hold the same weights. All call this."""
        self._started().finish()
        self._run, self._has_stepped = None, False

    @contextmanager
    def _as_step(self) -> Iterator[None]:
        run = self._started()
        if not self._has_stepped:  # the script may have loaded weights since it made the trainer
            run.before_write()
            run.after_write()
            self._has_stepped = True
        run.before_step(0)
        rate, factors = run.inner_rate(0), [param.lr_mult for param in self._given]
        try:
            for param in self._given:
                param.lr_mult *= rate
            yield
        finally:
            for param, factor in zip(self._given, factors, strict=True):
                param.lr_mult = factor
        run.after_step(0)

    def _started(self) -> LocalRun:
        if self._run is None:
            trained, buffers, frozen = list[MxParameter](), list[MxParameter](), list[MxParameter]()
            for index, param in enumerate(self._given):
                if _replicas.is_deferred(param):
                    raise ConfigError(f"{param.name} has no shape yet; run one forward pass first")
                others = frozen if _compat.is_differentiable(param) else buffers
                kind = others if param.grad_req == "null" else trained
                kind.append(_Parameter(self, index, param, self._settings))
            run = LocalRun(self._job, self._recipe)
            run.start([trained], buffers, frozen, optimizers=_Moments(self, self._given, trained))
            self._run = run
        return self._run


class _Moments(Moments):
    """For a newcomer. Gluon makes an optimizer's state only in its first update."""

    def __init__(
        self, trainer: LocalTrainer, params: list[GluonParameter], trained: list[MxParameter]
    ) -> None:
        super().__init__(trained)
        self._trainer, self._given = trainer, params

    def write_state(self, state: Parcel) -> None:
        create = self._trainer.optimizer.create_state_multi_precision
        for device, updater in enumerate(_compat.updaters_of(self._trainer)):
            for index, param in enumerate(self._given):
                if param.grad_req != "null" and index not in updater.states:
                    updater.states[index] = create(index, param.list_data()[device])
                    updater.states_synced[index] = True
        super().write_state(state)

    def read_schedule(self) -> object:
        return self._trainer.optimizer.num_update

    def write_schedule(self, schedule: int) -> None:
        optimizer = self._trainer.optimizer
        optimizer.num_update = schedule
        _compat.set_update_counts(optimizer, dict.fromkeys(range(len(self._given)), schedule))


class _Parameter(MxParameter):
    exchanges_gradients = False

    def __init__(
        self,
        trainer: LocalTrainer,
        index: int,
        param: GluonParameter,
        settings: Mapping[str, object],
    ) -> None:
        super().__init__(param.name, param, settings, _momentum.update_rule(trainer.optimizer))
        self._trainer, self._index = trainer, index
        if trainer.optimizer.multi_precision and self.weights().metadata[0].itemsize == 2:
            raise ConfigError(
                f"{self.name}: multi_precision overwrites the weights from a copy, which would "
                "undo the other workers' changes. Keep the weights in float32, and use AMP"
            )

    def optimizer_state(self) -> dict[str, Tensor]:
        on_each_device = _compat.updaters_of(self._trainer)
        copies = zip(*(_arrays_in(x.states.get(self._index)) for x in on_each_device), strict=True)
        return {str(i): MxTensor(self.name, arrays) for i, arrays in enumerate(copies)}


def _arrays_in(state: object) -> list[NDArray]:
    if isinstance(state, tuple | list):
        return [array for each in state for array in _arrays_in(each)]
    return [state] if isinstance(state, mx.nd.NDArray) else []
