"""A parameter and its arrays, as they are lent to an algorithm."""

from collections.abc import Iterable, Mapping, Sequence

from .._errors import ConfigError
from ..algorithms import GradientAveraging, Parameter, Tensor, UpdateRule
from ..algorithms.base import SumFor, Wait
from ..compression.partition import Array
from ..compression.spec import Spec
from ..exchange.engine import Engine
from ..frontend.adam import refuse_updates
from ..frontend.options import spec_for
from . import _engine, _freshness, _momentum, _replicas
from ._import import mx
from ._types import GluonParameter, Index, NDArray, Optimizer


class MxTensor(Tensor):
    """One array for each of this worker's devices.

    They are equal, unless they `are_parts` of a gradient, which is their sum. A result goes to all.
    """

    def __init__(self, name: str, arrays: Sequence[NDArray], are_parts: bool = False) -> None:
        self._arrays, self.metadata = arrays, _engine.metadata_of(name, arrays[0])
        self._other_parts = arrays[1:] if are_parts else ()

    def read(self) -> Array:
        values = self._arrays[0].asnumpy()
        for part in self._other_parts:
            values += part.asnumpy()
        return values

    def write(self, values: Array) -> None:
        source, self._other_parts = mx.nd.array(values, dtype=self.metadata[0]), ()
        with mx.autograd.pause():
            for array in self._arrays:
                source.copyto(array.as_nd_ndarray())

    def start(self, engine: Engine, sum_for: SumFor) -> Wait:
        """MXNet holds back whatever reads the array, so the function need not block."""
        first, operation = self._arrays[0], sum_for(self.metadata)
        for part in self._other_parts:
            first += part.as_in_context(first.context)
        self._other_parts = ()
        finish = _engine.start(engine, operation, first, self.metadata)

        def wait() -> None:
            finish()
            _replicas.copy_first(self._arrays)

        return wait


class MxParameter(Parameter):
    """A Gluon parameter, or under the Module API just a name, whose arrays come with each update.

    Its `byteps_*` attributes win over the general `settings`. Errors in them name it by `label`.
    """

    exchanges_gradients = True

    def __init__(
        self,
        name: str,
        param: GluonParameter | None,
        settings: Mapping[str, object],
        rule: UpdateRule,
        label: str | None = None,
    ) -> None:
        self.name, self._param, self._settings, self.rule = name, param, settings, rule
        self._label = label or (param.name if param else name)
        self.next_lr: float | None = None

    def weights(self) -> MxTensor:
        return MxTensor(self.name, self._gluon().list_data())

    def gradient(self) -> MxTensor:
        _freshness.zero_if_stale(self._gluon())
        return self.gradient_as_it_is()

    def gradient_as_it_is(self) -> MxTensor:
        """Even a stale one, which the script may have written by hand."""
        return MxTensor(self.name, self._gluon().list_grad(), are_parts=True)

    def compression(self) -> Spec:
        spec = spec_for(self._label, self._settings, self._param, self.rule, safe_defaults=False)
        if self.exchanges_gradients:
            local_steps = "use DistributedTrainer(..., every=1), and call its finish() at the end"
            refuse_updates(self._label, spec, self.rule, local_steps)
        return spec

    def update_rule(self) -> UpdateRule:
        return self.rule

    def lr(self) -> float | None:
        return self.next_lr

    def _gluon(self) -> GluonParameter:
        if self._param is None:
            raise ConfigError(f"{self.name}: the Module API shows its arrays only in update()")
        return self._param


def prepare_step(
    averaging: GradientAveraging,
    optimizer: Optimizer,
    by_index: Mapping[Index, MxParameter],
    gradients: Iterable[MxTensor],
    average: bool,
) -> None:
    """Reads the optimizer and checks every gradient. If this raises, nothing has been sent."""
    averaging.abandon()
    rule, has_momentum = _momentum.update_rule(optimizer), False
    for parameter in by_index.values():
        parameter.rule = rule
        has_momentum |= averaging.spec_of(parameter).mu is not None
    if rule.follows_lr(has_momentum):
        lrs = _momentum.next_lrs(optimizer, [*by_index])
        for parameter, lr in zip(by_index.values(), lrs, strict=True):
            parameter.next_lr = lr
    for parameter, gradient in zip(by_index.values(), gradients, strict=True):
        averaging.check(parameter, gradient.metadata, average)
