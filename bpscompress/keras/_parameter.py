"""A variable and its gradient, as they are lent to an algorithm."""

import weakref
from collections.abc import Mapping

import numpy as np

from .. import algorithms
from .._errors import ConfigError
from ..algorithms import Parameter, UpdateRule
from ..algorithms.base import SumFor, Wait
from ..compression.partition import Array
from ..compression.spec import PLAIN, Spec
from ..exchange.engine import Engine
from ..frontend.options import spec_for
from ._import import keras
from ._results import Results
from ._types import Backend, Tensor, Variable


class KerasParameter(Parameter):
    """Keras keeps no gradient with a variable, so each step lends one and takes the result back.

    A graph is traced before it runs, so this also keeps what the trace has found.
    """

    def __init__(self, variable: Variable, backend: Backend) -> None:
        self.path: str = getattr(variable, "path", None) or variable.name.removesuffix(":0")
        self.name = self.path  # until the workers have agreed on one
        self.shape = tuple(variable.shape)
        self.dtype = str(getattr(variable.dtype, "name", variable.dtype))
        self.position = 0  # among an optimizer's variables
        self.backend, self.results, self._variable = backend, Results(), weakref.ref(variable)
        self._settings: Mapping[str, object] | None = None
        self._spec = PLAIN
        self._rule: UpdateRule | None = None
        self._taken_momentum: float | None = None
        self._lr: float | None = None
        self._gradient: KerasTensor | None = None

    @property
    def variable(self) -> Variable | None:
        return self._variable()

    def configure(self, settings: Mapping[str, object], rule: UpdateRule | None) -> None:
        """The variable's attributes are read again only if the general settings have changed."""
        self._rule = rule
        if settings != self._settings:
            if getattr(variable := self._variable(), "overwrite_with_gradient", False):
                raise ConfigError(
                    f"{self.path} is overwritten with its gradient, as in float8 training, "
                    "which is not offered; use another dtype policy"
                )
            self._spec, self._settings = spec_for(self.path, settings, variable, rule), settings
        # A graph fixes its update while it is traced, before the algorithm could check this.
        if rule and self._spec.mu is not None:
            self._taken_momentum = self._taken_momentum or rule.momentum
            rule.check_momentum(self.path, self._taken_momentum)

    def lend(self, gradient: Tensor | None, lr: float | None = None) -> None:
        self._gradient, self._lr = None if gradient is None else KerasTensor(self, gradient), lr

    def take_result(self) -> Tensor | None:
        """The gradient as the algorithm has left it."""
        gradient, self._gradient = self._gradient, None
        return gradient.get() if gradient else None

    def weights(self) -> "KerasTensor":
        variable = self._variable()
        assert variable is not None
        return _Weights(self, variable)

    def gradient(self) -> "KerasTensor":
        if self._gradient is None:
            self._gradient = KerasTensor(self, self.backend.zeros(self.shape, self.dtype))
        return self._gradient

    def compression(self) -> Spec:
        return self._spec

    def update_rule(self) -> UpdateRule | None:
        return self._rule

    def lr(self) -> float | None:
        return self._lr


class KerasTensor(algorithms.Tensor):
    """A gradient is not ours to overwrite, so a result takes its place as another tensor."""

    def __init__(self, parameter: KerasParameter, tensor: Tensor) -> None:
        self._parameter, self._tensor = parameter, tensor

    def get(self) -> Tensor:
        return self._tensor

    def set(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def read(self) -> Array:
        return np.asarray(keras.ops.convert_to_numpy(self.get()))

    def write(self, values: Array) -> None:
        self.set(self._parameter.backend.from_host(values.copy(), self._parameter.dtype))

    def start(self, engine: Engine, sum_for: SumFor) -> Wait:
        own = self._parameter
        wait = own.backend.start(engine, own.name, self.get(), sum_for, own.results)
        return lambda: self.set(wait())


class _Weights(KerasTensor):
    def __init__(self, parameter: KerasParameter, variable: Variable) -> None:
        self._parameter, self._variable = parameter, variable

    def get(self) -> Tensor:
        return self._parameter.backend.dense(self._variable)[0]

    def set(self, tensor: Tensor) -> None:
        self._variable.assign(tensor)
