"""BytePS's and Horovod's interface for PyTorch: `import bpscompress.torch as bps`."""

from .. import _api
from .._api import (
    cross_rank,
    cross_size,
    local_rank,
    local_size,
    rank,
    size,
)
from .._errors import ConfigError, Error, JobError, MismatchError, PayloadError
from ..frontend import horovod as _shared
from ..frontend.horovod import *  # noqa: F403
from ..frontend.interface import declare_if_set as declare
from ..frontend.interface import init
from ..frontend.interface import refusing as _refusing
from ..runtime.default import is_initialized, resume, shutdown, suspend
from . import elastic, parallel
from ._batch_norm import SyncBatchNorm
from ._compression import Compression
from ._ddp import HookState, compression_hook
from ._functions import (
    allgather,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    broadcast,
    broadcast_,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
)
from ._functions import push_pull_async_inplace as byteps_push_pull
from ._handles import poll, synchronize
from ._horovod import (
    allgather_async,
    alltoall,
    alltoall_async,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
    sparse_allreduce_async,
)
from ._import import torch as _torch
from ._import import uncompiled as _uncompiled
from ._local_steps import LocalSteps
from ._optimizer import DistributedOptimizer
from ._packing import JobState
from ._replicas import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "Compression",
    "ConfigError",
    "DistributedOptimizer",
    "Error",
    "HookState",
    "JobError",
    "JobState",
    "LocalSteps",
    "MismatchError",
    "PayloadError",
    "SyncBatchNorm",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "compression_hook",
    "cross_rank",
    "cross_size",
    "declare",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_initialized",
    "join",
    "load_state",
    "local_rank",
    "local_size",
    "parallel",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "resume",
    "save_state",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "stats",
    "suspend",
    "synchronize",
]
__all__ += _shared.__all__

allgather_object = _uncompiled(_shared.allgather_object)
barrier = _uncompiled(_shared.barrier)
broadcast_object = _uncompiled(_shared.broadcast_object)
join = _uncompiled(_shared.join)
load_state = _uncompiled(_api.load_state)
save_state = _uncompiled(_api.save_state)
stats = _uncompiled(_api.stats)


def nccl_built() -> bool:  # type: ignore[no-redef]
    """Whether this PyTorch has NCCL, for Horovod's scripts.

    Example:
        >>> scale = bps.local_size() if bps.nccl_built() else 1
    """
    return bool(_torch.distributed.is_nccl_available())


__getattr__ = _refusing(__name__)
