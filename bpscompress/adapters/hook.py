"""DDP's hook, on a model that a framework has wrapped."""

from collections.abc import Sequence

from .._errors import ConfigError
from ..compression.parse import Params
from ..torch._ddp import NO_HOOK, HookState, compression_hook, live_state_of
from ..torch._import import DDP, Optimizer


class Hook(HookState):
    def __init__(self, ddp: DDP, settings: Params, optimizers: Sequence[Optimizer]) -> None:
        super().__init__(ddp, settings, optimizers[0] if len(optimizers) == 1 else None)
        self.made_for = settings, list(optimizers)

    @property
    def waited(self) -> float:
        return 0.0


def hook_of(ddp: DDP, settings: Params, optimizers: Sequence[Optimizer]) -> Hook:
    """A DDP model keeps its hook for good, so a second training gets the first one's."""
    state = live_state_of(ddp)
    if state is NO_HOOK:
        ddp.register_comm_hook(state := Hook(ddp, settings, optimizers), compression_hook)
    if not isinstance(state, Hook):
        raise ConfigError("this DDP model has a communication hook already; leave that one out")
    if state.made_for != (settings, list(optimizers)):
        raise ConfigError(
            "this DDP model has trained with another optimizer or other settings, and DDP cannot "
            "replace its hook. Make a new trainer"
        )
    return state
