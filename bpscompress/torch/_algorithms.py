"""Runs any `Algorithm` on a model, through its optimizer's public step hooks."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from .._errors import ConfigError
from ..algorithms import Algorithm, Parameter
from ..compression.parse import Params
from ..frontend.options import general_keys
from ..runtime.default import default_job
from ..runtime.group import Group
from . import _compat, _sgd, _state_dicts
from ._groups import check_shards
from ._import import Optimizer, Tensor, torch, uncompiled
from ._owners import any_exchanged
from ._parameters import OptimizerView, check_optimizer, find_groups, name_in_job, params_of
from ._step_hooks import Args, Kwargs, when_gradients_are_there

Kind = TypeVar("Kind", bound=Algorithm)


def attach(
    make_algorithm: Callable[[Group, str, Sequence[Parameter]], Kind],
    model: torch.nn.Module,
    optimizer: Optimizer,
    compression_params: Params = None,
) -> "Attachment[Kind]":
    """From now on the optimizer's steps drive an algorithm, whose state is in its state dict.

    The algorithm gets the gradients when `step()` begins. So the script may accumulate, clip or
    discard them freely, but it sees only its own, and their exchange does not overlap with the
    backward pass. Every worker must step as often as the others, which a `GradScaler` would upset.

    Args:
        make_algorithm: Takes the job, a label and the parameters, and returns the algorithm.
        model: Gives the parameters their names. All workers must start from the same weights.
        optimizer: A plain optimizer. The algorithm gets those parameters that it has.
        compression_params: The settings that the parameters offer to the algorithm.

    Example:
        >>> attachment = attach(partial(LowRank, rank=4), model, optimizer)
        >>> train(model, optimizer)
        >>> attachment.detach()
    """
    check_optimizer(optimizer)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"expected a torch.nn.Module, not {type(model).__name__}")
    params = set(params_of(optimizer))
    named = [(name, param) for name, param in model.named_parameters() if param in params]
    if len(named) < len(params):
        raise ConfigError(
            f"the model lacks {len(params) - len(named)} of the optimizer's parameters"
        )
    if optimizer in _state_dicts.attached:
        raise ConfigError("this optimizer has an algorithm already; detach that one first")
    if any_exchanged(params, by_hooks_too=True):
        raise ConfigError(
            "a DistributedOptimizer or a HookState already exchanges this model's gradients"
        )
    return Attachment(make_algorithm, named, optimizer, general_keys(compression_params))


class Attachment(Generic[Kind]):
    """An algorithm at work. Its optimizer keeps it alive."""

    def __init__(
        self,
        make_algorithm: Callable[[Group, str, Sequence[Parameter]], Kind],
        named: Sequence[tuple[str, Tensor]],
        optimizer: Optimizer,
        settings: Params,
    ) -> None:
        check_shards(job := default_job(), named)
        self._view = OptimizerView(weakref.ref(optimizer), settings)
        reservation, self._parameters = name_in_job(job, named, self._view)
        self.algorithm = make_algorithm(job, reservation.names, [*self._parameters.values()])
        self._hidden: dict[Tensor, Tensor] = {}
        self._is_dummy_step = False
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        _state_dicts.attached[optimizer] = self.algorithm
        _state_dicts.connect(optimizer)

    def detach(self) -> None:
        """The optimizer is a plain one again. A momentum that was taken over starts from zero."""
        if self._hooks and (optimizer := self._view.get()):
            del _state_dicts.attached[optimizer]
        while self._hooks:
            self._hooks.pop().remove()

    @uncompiled
    def _before_step(
        self, optimizer: Optimizer, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        if len(params_of(optimizer)) != len(self._parameters):
            raise ConfigError(
                "the optimizer's parameters have changed since its algorithm was attached; "
                "detach it, and attach a new one"
            )
        self._is_dummy_step = _compat.in_dummy_step(optimizer)
        return when_gradients_are_there(lambda: self._hand_over(optimizer), args, kwargs)

    def _hand_over(self, optimizer: Optimizer) -> None:
        if not self._is_dummy_step:
            find_groups(optimizer, self._parameters)
            for param, parameter in self._parameters.items():
                if param.grad is not None:
                    self.algorithm.gradient_ready(parameter, parameter.gradient())
            self.algorithm.before_step()
        self._hidden = _sgd.update_without_momentum(optimizer, self._view.taken_momenta)

    @uncompiled
    def _after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        _sgd.put_back(self._hidden)
        if not self._is_dummy_step:
            self.algorithm.after_step()
