"""Local steps for `model.fit`."""

from contextlib import ExitStack

from .._errors import ConfigError
from ..algorithms import Parameter, Recipe, Tensor
from ..algorithms.local.keeper import Moments
from ..compression.parse import Params
from ..frontend.local import LocalRun, settings_for_changes
from ..runtime.default import default_job
from ..runtime.parcels import Parcel
from . import _compat, _sgd
from ._backend import backend
from ._functions import init
from ._import import keras
from ._parameter import KerasParameter
from ._types import Optimizer, Variable
from ._wrapper import exchanger_in, inner_of


class LocalStepsCallback(keras.callbacks.Callback):
    """Has each worker run its own optimizer, and exchanges the changes in the weights.

    Put it first in the list. Validation and the callbacks after it then see the weights that all
    workers agree on. When `fit` returns, all workers hold the same weights.

    Args:
        every: The number of batches in a round, or "auto".
        compression_params: The codec for the changes, in place of the default.
        **options: The further settings of `bpscompress.torch.LocalSteps`, which names the papers.

    Example:
        >>> model.compile(keras.optimizers.AdamW(), loss)
        >>> model.fit(x, y, callbacks=[bps.callbacks.LocalStepsCallback()])
    """

    def __init__(
        self,
        every: int | str | None = None,
        compression_params: Params = None,
        **options: float | None,
    ) -> None:
        super().__init__()
        self._recipe = Recipe.of(every, options)
        self._settings = settings_for_changes(compression_params)
        self._run: LocalRun | None = None
        self._lending = ExitStack()

    def on_train_begin(self, logs: object = None) -> None:
        if exchanger_in(self.model.optimizer):
            raise ConfigError(
                "the model's DistributedOptimizer exchanges gradients in every step, which local "
                "steps would not stop. Compile the model with a plain optimizer"
            )
        init()
        if self._run:  # an exception has ended the last call of `fit`
            self._run.abandon()
        self._run, self._lending = None, ExitStack()

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._lending.close()
        # Other callbacks may load weights as training begins, so this is the first chance.
        if self._run or all(layer.built for layer in _compat.all_layers(self.model)):
            self._started().before_step(0)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self._started().after_step(0)

    def on_test_begin(self, logs: object = None) -> None:
        if self._run:
            self._lending.enter_context(self._run.agreed(keeps_writes=True))

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.on_test_begin()

    def on_train_end(self, logs: object = None) -> None:
        self._lending.close()
        self._started().finish()
        self._run = None

    def _started(self) -> LocalRun:
        if self._run is None:
            model, optimizer = self.model, inner_of(self.model.optimizer)
            layers = _compat.all_layers(model)
            fixed = {id(x) for each in layers if not each.trainable for x in each.weights}
            trained, buffers, frozen = list[Parameter](), list[Parameter](), list[Parameter]()
            for position, variable in enumerate(model.weights):
                is_first = variable.trainable and not trained
                parameter = _Parameter(variable, optimizer if is_first else None)
                parameter.name = f"{position}/{variable.name}"
                parameter.configure(self._settings, _sgd.update_rule(optimizer))
                others = frozen if id(variable) in fixed else buffers
                (trained if variable.trainable else others).append(parameter)
            # A compiled step has its schedule built in.
            run = LocalRun(default_job(), self._recipe, slows_steps=False)
            run.start([trained], buffers, frozen, optimizers=_Moments(model, trained))
            self._run = run
        return self._run


class _Moments(Moments):
    """For a newcomer, whose optimizer may not have been built yet."""

    def __init__(self, model: keras.Model, trained: list[Parameter]) -> None:
        super().__init__(trained)
        self._trained, self._count = model, inner_of(model.optimizer).variables[0]

    def write_state(self, state: Parcel) -> None:
        if not self._trained.optimizer.built:
            self._trained.optimizer.build(self._trained.trainable_variables)
        super().write_state(state)

    def read_schedule(self) -> object:
        return int(self._count)

    def write_schedule(self, schedule: int) -> None:
        self._count.assign(schedule)


class _Parameter(KerasParameter):
    """Keras does not say which of an optimizer's variables serve which weight, so the first weight
    is given the `optimizer`, and stands for all."""

    def __init__(self, variable: Variable, optimizer: Optimizer | None) -> None:
        super().__init__(variable, backend())
        self._optimizer = optimizer

    def optimizer_state(self) -> dict[str, Tensor]:
        variables = self._optimizer.variables if self._optimizer else ()
        moments = (x for x in variables if len(x.shape) and "float" in str(x.dtype))
        return {str(i): KerasParameter(x, self.backend).weights() for i, x in enumerate(moments)}
