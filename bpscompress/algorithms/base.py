"""The seam between algorithms and front ends.

A front end lists a model's tensors as `Parameter`s, and tells an `Algorithm` when a gradient or a
step is ready. The algorithm decides what is exchanged.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import TypeVar

import numpy as np

from ..checkpoint.registry import StateDict
from ..compression.partition import Array
from ..compression.spec import PLAIN, Spec
from ..exchange.catalog import TensorMetadata
from ..exchange.engine import Engine
from ..exchange.operations import Sum
from ..runtime.group import Group
from ..runtime.handle import Handle
from .space import HOST, Space
from .update_rule import UpdateRule

SumFor = Callable[[TensorMetadata], Sum]
Wait = Callable[[], object]


class Tensor(ABC):
    """A framework's tensor, lent to an algorithm."""

    @cached_property
    def metadata(self) -> TensorMetadata:
        """The type and the shape of what `read` returns."""
        values = self.read()
        return values.dtype, values.shape

    @property
    def space(self) -> Space:
        """Where arithmetic on it is fastest."""
        return HOST

    @abstractmethod
    def read(self) -> Array:
        """Its values on the host. This may be a view, so copy what you keep or change."""

    @abstractmethod
    def write(self, values: Array) -> None:
        """Replaces its values with these, which have its shape. They are cast to its type."""

    @abstractmethod
    def start(self, engine: Engine, sum_for: SumFor) -> Wait:
        """Starts a sum over the workers on the tensor itself, wherever it lies. Once the function
        that this returns has been called, the tensor holds the result."""


class Parameter(ABC):
    """A trained tensor, as a front end lends it to an algorithm."""

    name: str  # unique in the group, and the same on all workers

    @abstractmethod
    def weights(self) -> Tensor: ...

    @abstractmethod
    def gradient(self) -> Tensor:
        """If this worker has computed none, the parameter first gets one of zeros."""

    def compression(self) -> Spec:
        """What the user's settings ask for, as they stand now."""
        return PLAIN

    def update_rule(self) -> UpdateRule | None:
        """None where the optimizer is unknown."""
        return None

    def lr(self) -> float | None:
        """The learning rate of the coming update."""
        return None

    def give_up_momentum(self, momentum: float) -> None:  # noqa: B027
        """From now on its gradients bring this momentum, so the optimizer must leave it out."""

    def optimizer_state(self) -> dict[str, Tensor]:
        """The floats that this worker's optimizer remembers for it, such as Adam's moments."""
        return {}

    def read_optimizer_state(self) -> dict[str, Array]:
        return {key: widened(tensor.read()) for key, tensor in self.optimizer_state().items()}

    def restart_broken_optimizer(self) -> None:
        """Zeroes `optimizer_state` unless all of it is finite."""
        state = self.optimizer_state().values()
        if not all(np.isfinite(tensor.read()).all() for tensor in state):
            for tensor in state:
                tensor.write(np.zeros_like(tensor.read()))

    def load_optimizer_state(self, saved: Mapping[str, Array]) -> None:
        """Overwrites those of `optimizer_state` that were saved."""
        for key, tensor in self.optimizer_state().items():
            if key in saved and saved[key].shape == tensor.read().shape:
                tensor.write(saved[key])


Own = TypeVar("Own", bound=Parameter)  # a front end's kind


class Algorithm:
    """A way of keeping the workers' models together. Subclasses override the three events.

    Args:
        group: The workers that train the model.
        label: Tells this model from others in the group. Names that the algorithm makes up should
            begin with it and a slash, as its parameters' names do, so that `state_dict` has them.
        parameters: The model's tensors, in the same order on all workers.
    """

    def __init__(self, group: Group, label: str, parameters: Iterable[Parameter] = ()) -> None:
        self.group, self.label, self.parameters = group, label, list(parameters)

    def gradient_ready(self, parameter: Parameter, gradient: Tensor) -> None:
        """This worker has computed a gradient. Workers may differ in which, and in their order."""

    def before_step(self) -> None:
        """The optimizer is about to apply the gradients as this leaves them."""

    def after_step(self) -> None:
        """The optimizer has updated the weights."""

    def declare(self, name: str, spec: Spec) -> None:
        """Has a name compressed by a parameter's settings. The optimizer keeps its momentum."""
        own = replace(spec.with_kernel(name), mu=None)
        self.group.engine.declare(self.group.full_name(name), own)

    def sent_by_others(self, sent: Container[Parameter]) -> list[Parameter]:
        """The parameters that another worker has `sent`, and this one has not. All call this."""
        (anyone,) = anywhere(self.group, self.label, (each in sent for each in self.parameters))
        return [each for each in compress(self.parameters, anyone) if each not in sent]

    def state(self, parameter: Parameter | None = None) -> StateDict:
        """The arrays that the algorithm remembers for a parameter, or else for the whole model.

        Whatever is put here is saved and loaded by all means of saving. It is empty at first, and
        may be so again after a load. An array whose key begins with "own_" belongs to this worker
        alone, and all others are taken to be the same on every worker if the job changes size.
        """
        name = parameter.name if parameter else self.label
        return self.group.registry.arrays_of(self.group.full_name(name))

    def state_dict(self) -> StateDict:
        """A copy of `state`, and of the residuals and momenta of the algorithm's names."""
        return self.group.registry.state_dict(self.group.full_name(self.label))

    def load_state_dict(self, state_dict: StateDict) -> None:
        self.group.registry.load_state_dict(state_dict, self.group.full_name(self.label))


def anywhere(group: Group, label: str, *flags: Iterable[bool]) -> list[list[bool]]:
    """Which of them are true on any worker, in one round trip."""
    rows, engine = [list(row) for row in flags], group.engine
    counts = np.array([flag for row in rows for flag in row], np.float32)
    name, metadata = group.full_name(f"{label}/present()"), (counts.dtype, counts.shape)
    operation = engine.sum(name, metadata, False, priority=1, announce=False)
    found = iter((Handle(engine, operation, counts).wait() > 0).tolist())
    return [[next(found) for _ in row] for row in rows]


def widened(array: Array) -> Array:
    """Saved state has no floats of 16 bits."""
    return array if array.dtype.itemsize > 2 else array.astype(np.float32)
