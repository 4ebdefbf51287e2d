"""Under local steps, gives the agreed weights to whatever evaluates or saves the model.

Accelerate does not know when a script evaluates, so this goes by the model's mode. The hooks are
plain functions that look the model up, so that it can still be copied and pickled.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

from ..adapters.training import Training
from ..torch._import import Optimizer, Tensor, torch, uncompiled

Module = torch.nn.Module

_by_module: dict[Module, "Lending"] = {}


class Lending:
    """It is made before the training starts, so that its hooks run before those of local steps."""

    def __init__(self, prepared: Module, model: Module, optimizers: list[Optimizer]) -> None:
        self.training: Training | None = None
        self.is_in_pass = False  # between a forward and a backward pass, the weights must stay
        self._lent: ExitStack | None = None
        self._hooks = hooks = ExitStack()
        for module in {prepared, *model.modules()}:
            _by_module[module] = self
            hooks.callback(_by_module.pop, module, None)
            hooks.enter_context(module.register_load_state_dict_pre_hook(_before_load))
        hooks.enter_context(prepared.register_forward_pre_hook(_before_forward))
        hooks.enter_context(model.register_state_dict_post_hook(_after_state_dict))
        vars(model)["train"] = partial(_train, model)
        hooks.callback(vars(model).pop, "train")
        for each in optimizers:
            hooks.enter_context(each.register_step_pre_hook(self._before_step))

    def lend(self) -> None:
        if self.training and self._lent is None and not self.is_in_pass:
            self._lent = ExitStack()
            self._lent.enter_context(self.training.agreed())

    def take_back(self) -> None:
        lent, self._lent = self._lent, None
        if lent:
            lent.close()

    def close(self) -> None:
        self.take_back()
        self._hooks.close()

    @uncompiled
    def _before_step(self, *_: object) -> None:
        self.take_back()
        self.is_in_pass = False


def _train(model: Module, mode: bool = True) -> Module:
    if lending := _by_module.get(model):
        lending.take_back() if mode else lending.lend()
    return type(model).train(model, mode)


@uncompiled
def _before_forward(model: Module, _: object) -> None:
    if (lending := _by_module.get(model)) is None:
        return
    if torch.is_grad_enabled():
        lending.take_back()
        lending.is_in_pass = True
    elif not model.training:
        lending.lend()


def _before_load(module: Module, *_: object) -> None:
    if lending := _by_module.get(module):
        lending.take_back()


def _after_state_dict(model: Module, state_dict: dict[str, Any], prefix: str, _: object) -> None:
    """Puts in copies of the agreed weights. Tensors that were tied stay tied."""
    if (lending := _by_module.get(model)) is None or lending.training is None:
        return
    frozen = {param.data_ptr() for param in model.parameters() if not param.requires_grad}
    copies: dict[object, Tensor] = {}
    with lending.training.agreed():
        for key, x in state_dict.items():
            # With `keep_vars` the caller wants the parameters themselves.
            if key.startswith(prefix) and type(x) is Tensor and x.data_ptr() not in frozen:
                if (place := (x.data_ptr(), x.shape, x.stride())) not in copies:
                    copies[place] = x.clone()
                state_dict[key] = copies[place]
