"""BytePS's and Horovod's interface for MXNet: `import bpscompress.mxnet as bps`."""

from .._api import (
    cross_rank,
    cross_size,
    declare,
    load_state,
    local_rank,
    local_size,
    push_pull,
    push_pull_async,
    rank,
    save_state,
    size,
    stats,
)
from .._errors import ConfigError, Error, JobError, MismatchError, PayloadError
from ..frontend import horovod as _shared
from ..frontend.horovod import *  # noqa: F403
from ..frontend.interface import init
from ..frontend.interface import refusing as _refusing
from ..runtime.default import is_initialized, resume, shutdown
from ._compression import Compression
from ._functions import (
    allgather,
    allreduce,
    allreduce_,
    broadcast,
    broadcast_,
    broadcast_parameters,
    byteps_declare_tensor,
    byteps_push_pull,
    suspend,
)
from ._horovod import (
    alltoall,
    grouped_allgather,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_reducescatter,
    reducescatter,
)
from ._optimizer import DistributedOptimizer
from ._trainer import DistributedTrainer

__all__ = [
    "Compression",
    "ConfigError",
    "DistributedOptimizer",
    "DistributedTrainer",
    "Error",
    "JobError",
    "MismatchError",
    "PayloadError",
    "allgather",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_parameters",
    "byteps_declare_tensor",
    "byteps_push_pull",
    "cross_rank",
    "cross_size",
    "declare",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
    "init",
    "is_initialized",
    "load_state",
    "local_rank",
    "local_size",
    "push_pull",
    "push_pull_async",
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
