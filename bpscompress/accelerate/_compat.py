"""All that this adapter uses of Accelerate's private parts. It was run on Accelerate 1.16."""

from ..adapters.saving import Stateful
from ._import import Accelerator


def schedulers_of(accelerator: Accelerator) -> list[Stateful]:
    """Those that `save_state` covers, which it does not list publicly. Without the list, a run with
    a loss scaler would resume with rank 0's schedule on all workers."""
    return list(getattr(accelerator, "_schedulers", ()))
