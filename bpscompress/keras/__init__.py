"""BytePS's and Horovod's interface for Keras 3: `import bpscompress.keras as bps`."""

from .._api import (
    cross_rank,
    cross_size,
    load_state,
    local_rank,
    local_size,
    rank,
    save_state,
    size,
    stats,
)
from .._errors import ConfigError, Error, JobError, MismatchError, PayloadError
from ..frontend import horovod as _shared
from ..frontend.horovod import *  # noqa: F403
from ..frontend.interface import declare_if_set as declare
from ..frontend.interface import refusing as _refusing
from ..runtime.default import is_initialized, resume, shutdown, suspend
from . import callbacks, compression
from ._functions import (
    allgather,
    allreduce,
    broadcast,
    broadcast_variables,
    init,
    push_pull,
    reducescatter,
)
from ._optimizer import DistributedOptimizer, load_model
from ._tape import DistributedGradientTape
from .compression import Compression

__all__ = [
    "Compression",
    "ConfigError",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Error",
    "JobError",
    "MismatchError",
    "PayloadError",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_variables",
    "callbacks",
    "compression",
    "cross_rank",
    "cross_size",
    "declare",
    "init",
    "is_initialized",
    "load_model",
    "load_state",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "reducescatter",
    "resume",
    "save_state",
    "shutdown",
    "size",
    "stats",
    "suspend",
]
__all__ += _shared.__all__

__getattr__ = _refusing(__name__)
