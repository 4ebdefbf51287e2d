"""A distributed optimizer's class, and its `apply`: first the exchange, then Keras's own."""

import functools
from collections.abc import Iterable
from contextlib import nullcontext
from typing import NoReturn, SupportsFloat

from .._errors import ConfigError
from . import _compat, _loss_scale, _saved, _sgd
from ._backend import backend, backward
from ._gradients import Gradients, Options
from ._import import keras
from ._names import Names
from ._types import Apply, Optimizer, OptionalTensors, Tensor, Variable
from ._worker_state import WorkerState

_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def inner_of(optimizer: Optimizer) -> Optimizer:
    """The one that updates, inside any loss scaling."""
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def exchanger_in(optimizer: Optimizer) -> "Exchanger | None":
    """None unless the optimizer is distributed, or is a loss scaler around one that is."""
    for each in optimizer, inner_of(optimizer):
        if isinstance(each, _Wrapper):
            return _exchanger_of(each)
    return None


def _exchanger_of(wrapper: Optimizer) -> "Exchanger":
    """Made on first use, since `from_config` makes instances too."""
    if "_bps" not in vars(wrapper):
        assert isinstance(wrapper, _Wrapper)
        wrapper.__dict__["_bps"] = Exchanger(inner_of(wrapper), wrapper._bps_options)
    exchanger: Exchanger = vars(wrapper)["_bps"]
    return exchanger


class Exchanger:
    """A wrapper's state and work. It has no variable, so a plain optimizer can load the file."""

    def __init__(self, inner: Optimizer, options: Options) -> None:
        names = Names()
        self.gradients = Gradients(backend(), names, options, _sgd.update_rule(inner), backward())
        self.state = self.gradients.state = WorkerState(inner, names, self.gradients.passes)
        self._is_updating = False  # with gradients that have been exchanged
        if loaded := _saved.state_of(inner):
            self.state.load(loaded)
        _saved.attach(inner, self.state)

    def apply(
        self,
        outer: Optimizer,
        plain: Apply,
        grads: Iterable[Tensor | None],
        given: Iterable[Variable] | None,
    ) -> None:
        """`outer` is the wrapper, or a loss scaler around it, and `plain` its `apply` in Keras."""
        gradients, inner = list(grads), inner_of(outer)
        variables = _compat.trained_variables(outer) if given is None else list(given)
        if self._is_updating or not gradients:
            plain(gradients, variables)
            return
        if len(gradients) != len(variables):
            raise ConfigError(
                f"{len(gradients)} gradients came with {len(variables)} variables; pass the "
                "variables, or build the optimizer on them first"
            )
        if not outer.built:
            with keras.name_scope(outer.name):
                outer.build(variables)
            outer.built = True
        positions, rule = _compat.positions(inner, variables), _sgd.update_rule(inner)
        self.state.check_fit()
        parameters, taken = self.gradients.parameters(variables, rule), set()
        for parameter, variable, position in zip(parameters, variables, positions, strict=True):
            parameter.position = position
            if parameter.compression().mu is not None:
                taken.add(id(variable))

        def update(results: OptionalTensors) -> None:
            self._is_updating = True
            try:
                with _sgd.momentum_left_out(inner, taken) if taken else nullcontext():
                    plain(results, variables)
            finally:
                self._is_updating = False

        self.gradients.exchange(
            parameters, gradients, update, *_scale_and_lr(outer), skips_overflows=outer is not inner
        )


def _scale_and_lr(outer: Optimizer) -> tuple[SupportsFloat, SupportsFloat | None]:
    follows_lr = _sgd.update_rule(inner := inner_of(outer)).follows_lr(momentum_is_taken=True)
    return outer.scale_loss(1.0), inner.learning_rate if follows_lr else None


class _Wrapper:
    _bps_options: Options

    @property
    def backward_passes_per_step(self) -> int:
        """This worker's."""
        return self._bps_options.accumulation.own_passes(self._bps_options.rank_info)

    def stateless_apply(self, *_: object, **__: object) -> NoReturn:
        raise ConfigError("an exchange has state, so call apply() in place of stateless_apply()")


def subclass(kind: type[keras.optimizers.Optimizer], options: Options) -> type:
    def apply(
        self: Optimizer, grads: OptionalTensors, trainable_variables: list[Variable] | None = None
    ) -> None:
        plain = functools.partial(kind.apply, self)
        _exchanger_of(self).apply(self, plain, grads, trainable_variables)

    def scale_loss(self: Optimizer, loss: object) -> object:
        if passes and not isinstance(loss, float) and passes.is_next():
            _exchanger_of(self).gradients.before_backward(loss, *_scale_and_lr(self))
        return kind.scale_loss(self, loss)

    passes = backward()
    # A saved model names the class. Those for PyTorch alone would not load on other back ends.
    known = next(each for each in kind.__mro__ if ".backend.torch." not in each.__module__)
    members = {
        "__module__": known.__module__,
        "_bps_options": options,
        "apply": backend().uncompiled(apply),
        **({"scale_loss": scale_loss} if passes else {}),
    }
    made = type(kind.__name__, (_Wrapper, kind), members)
    package, registered, name = keras.saving.get_registered_name(kind).rpartition(">")
    if registered:
        keras.saving.register_keras_serializable(package, name)(made)
        keras.saving.register_keras_serializable(package, name)(kind)  # which is the one to load
    return made


def become(optimizer: Optimizer, kind: type) -> Exchanger:
    """Turns an optimizer into a wrapper of that class."""
    _patch_keras()
    object.__setattr__(optimizer, "__class__", kind)
    return _exchanger_of(optimizer)


@functools.cache
def _patch_keras() -> None:
    @backend().uncompiled
    def exchange(
        scaler: Optimizer, plain: Apply, grads: OptionalTensors, variables: list[Variable] | None
    ) -> None:
        _exchanger_of(scaler.inner_optimizer).apply(scaler, plain, grads, variables)

    def apply(
        scaler: Optimizer,
        plain: Apply,
        grads: OptionalTensors,
        trainable_variables: Iterable[Variable] | None = None,
    ) -> None:
        """The exchange comes before the scaler's check, or one worker alone could skip a step."""
        inner = scaler.inner_optimizer
        variables = None if trainable_variables is None else list(trainable_variables)
        if any(isinstance(part, _Wrapper) for part in getattr(inner, "optimizers", ())):
            raise ConfigError(
                "under loss scaling, a MultiOptimizer's parts would skip steps on one worker "
                "alone; wrap the MultiOptimizer itself"
            )
        if _ON_TENSORFLOW:
            _loss_scale.check_tapes_knew(scaler, variables)
        if isinstance(inner, _Wrapper):
            exchange(scaler, plain, grads, variables)
        else:
            plain(grads, variables)

    _compat.patch_scaler_apply(apply)
    if _ON_TENSORFLOW:
        _compat.patch_scale_loss(_loss_scale.scale_and_mark)
    else:
        _compat.patch_ddp(lambda optimizer: exchanger_in(optimizer) is not None)


if _ON_TENSORFLOW:  # a tape needs the patches before it is made
    _patch_keras()
