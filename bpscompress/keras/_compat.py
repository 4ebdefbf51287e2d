"""Every use of Keras's and TensorFlow's private names, and every method that is patched for the
whole process, with the reason that no public hook will do."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from .._errors import Error
from ..compression.partition import Array
from ._import import keras
from ._types import Optimizer, Variable

TESTED_WITH = "Keras 3.16.0 on TensorFlow 2.21.0 and on PyTorch 2.13.0"

# It is called with the object, the method that it stands in for, and that method's arguments.
Replacement = Callable[..., object]


def _get(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        framework = keras.backend.backend()
        version = getattr(sys.modules.get(framework), "__version__", "")
        raise Error(
            f"bpscompress needs {getattr(owner, '__name__', type(owner).__name__)}.{name}, which "
            f"Keras {keras.__version__} on {framework} {version} does not have. It has been run "
            f"with {TESTED_WITH}; install those versions"
        ) from None


def _patch(kind: type, name: str, replacement: Replacement) -> None:
    plain = _get(kind, name)

    @functools.wraps(plain)  # as a function of Keras's, it is left alone by AutoGraph too
    def method(self: object, *arguments: object, **options: object) -> object:
        return replacement(self, functools.partial(plain, self), *arguments, **options)

    setattr(kind, name, method)


# The four patches. Each has to reach an object that no script hands to this package.


def patch_scaler_apply(replacement: Replacement) -> None:
    """A script, or `compile`, puts a loss scaler around the distributed optimizer, which gets no
    reference to it. The scaler looks for an overflow before it calls that optimizer."""
    _patch(keras.optimizers.LossScaleOptimizer, "apply", replacement)


def patch_scale_loss(replacement: Replacement) -> None:
    """A tape never sees the optimizer, and a loss is scaled before the first tape is wrapped."""
    _patch(keras.optimizers.LossScaleOptimizer, "scale_loss", replacement)


def patch_optimizer_loading(replacement: Replacement) -> None:
    """Keras's `load_model` makes a plain optimizer, and fills it before anyone can wrap it."""
    _patch(keras.optimizers.Optimizer, "load_own_variables", replacement)


def patch_ddp(is_distributed: Callable[[Optimizer], bool]) -> None:
    """Where there is a process group, Keras on PyTorch has DDP all-reduce a model's gradients. It
    has no switch for that, and an optimizer does not know its model."""

    def unless_distributed(model: object, plain: Callable[[], None]) -> None:
        if (optimizer := getattr(model, "optimizer", None)) and is_distributed(optimizer):
            object.__setattr__(model, "ddp_model", None)
        else:
            plain()

    is_older = [*map(int, keras.__version__.split(".")[:2])] < [3, 16]  # and may not use DDP
    if not is_older or hasattr(keras.Model, "_initialize_ddp"):
        _patch(keras.Model, "_initialize_ddp", unless_distributed)


@contextmanager
def update_replaced(optimizer: Optimizer, replacement: Replacement) -> Iterator[None]:
    """Only on this optimizer. On PyTorch, SGD does not call the public `update_step`."""
    name = "_backend_update_step"
    optimizer.__dict__[name] = functools.partial(replacement, optimizer, _get(optimizer, name))
    try:
        yield
    finally:
        del optimizer.__dict__[name]


def is_in_own_train_step() -> bool:
    """Whether Keras's own `train_step` has called `scale_loss`. No hook tells of that, and any
    other caller might yet change its gradients in a way that leaves no trace."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("bpscompress."):
        frame = frame.f_back
    return frame is not None and frame.f_code is keras.Model.train_step.__code__


# An optimizer does not show the variables that it was built on.


def trained_variables(optimizer: Optimizer) -> list[Variable]:
    return list(_get(optimizer, "_trainable_variables"))


def positions(optimizer: Optimizer, variables: list[Variable]) -> list[int]:
    """Among those variables. One that is not among them gets Keras's own error."""
    _get(optimizer, "_check_variables_are_known")(variables)
    return list(map(_get(optimizer, "_get_variable_index"), variables))


# An optimizer's config is not enough to copy it, and `learning_rate` hides a schedule.


def lr_or_schedule(optimizer: Optimizer) -> object:
    lr = _get(optimizer, "_learning_rate")
    return float(lr.numpy()) if isinstance(lr, keras.Variable) else lr


def own_variables(optimizer: Optimizer) -> list[Variable]:
    """The list itself, which leaves out the variables of any inner optimizer."""
    variables: list[Variable] = _get(optimizer, "_variables")
    return variables


def track(optimizer: Optimizer, variable: Variable) -> None:
    _get(optimizer, "_track_variable")(variable)


def velocities(optimizer: Optimizer) -> list[Variable]:
    """The momenta that include past learning rates. RMSprop's are known only by their names."""
    if not isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return []
    return [each for each in optimizer.variables if each.name.endswith("_momentum")]


def all_layers(model: object) -> list[keras.Layer]:
    """`model.layers` leaves out those that are inside another layer."""
    return list(_get(model, "_flatten_layers")())


def is_tracing_for_xla(tf: object) -> bool:
    """TensorFlow would itself fail only later, and without naming the setting to change."""
    return _get(_get(tf, "__internal__"), "get_enclosing_xla_context")() is not None


def view_of(tensor: object) -> Array:
    """For a TensorFlow tensor on the CPU this is a view, which `numpy()` would copy."""
    return np.asarray(_get(tensor, "_numpy")())
