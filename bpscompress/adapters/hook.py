"""DDP's hook, on a model that a framework has wrapped."""

import hashlib
from collections.abc import Sequence

from .._errors import ConfigError
from ..compression.parse import Params
from ..frontend.options import general_keys
from ..runtime.job import Job
from ..torch._ddp import NO_HOOK, HookState, compression_hook, live_state_of
from ..torch._import import DDP, Optimizer


class Hook(HookState):
    def __init__(self, ddp: DDP, settings: Params, optimizers: Sequence[Optimizer]) -> None:
        self._label = _label_for(ddp, settings, optimizers)
        super().__init__(ddp, settings, optimizers[0] if len(optimizers) == 1 else None)
        self.made_for = settings, list(optimizers)

    @property
    def waited(self) -> float:
        return self._buckets.gradients.waited


def hook_of(job: Job, ddp: DDP, settings: Params, optimizers: Sequence[Optimizer]) -> Hook:
    """It starts without residuals. A DDP model keeps its hook for good, so a second training gets
    the first one's."""
    state = live_state_of(ddp)
    if state is not NO_HOOK and not isinstance(state, Hook):
        raise ConfigError("this DDP model has a communication hook already; leave that one out")
    if isinstance(state, Hook) and state.made_for != (settings, list(optimizers)):
        raise ConfigError(
            "this DDP model has trained with another optimizer or other settings, and DDP cannot "
            "replace its hook. Make a new trainer"
        )
    job.registry.load_state_dict({}, _label_for(ddp, settings, optimizers))
    if not isinstance(state, Hook):
        ddp.register_comm_hook(state := Hook(ddp, settings, optimizers), compression_hook)
    return state


def _label_for(ddp: DDP, settings: Params, optimizers: Sequence[Optimizer]) -> str:
    """A number would depend on what the process has trained before, and a checkpoint would then not
    be found. A name keeps its size and its codec for the whole job, so those are in the label."""
    facts = (
        [(name, [*x.shape], x.dtype, x.requires_grad) for name, x in ddp.named_parameters()],
        sorted((key, str(value)) for key, value in general_keys(settings).items()),
        [(type(each).__name__, each.defaults.get("momentum")) for each in optimizers],
    )
    return f"model({hashlib.sha256(repr(facts).encode()).hexdigest()[:8]})"
