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
from .._errors import ConfigError, Error, JobError, PayloadError
from ..frontend.interface import declare_if_set as declare
from ..frontend.interface import init
from ..frontend.interface import refusing as _refusing
from ..frontend.options import Op as _Op
from ..runtime.default import is_initialized, resume, shutdown, suspend
from . import elastic, parallel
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
    grouped_allreduce,
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    synchronize,
)
from ._functions import push_pull_async_inplace as byteps_push_pull
from ._import import torch as _torch
from ._import import uncompiled as _uncompiled
from ._local_steps import LocalSteps
from ._optimizer import DistributedOptimizer
from ._packing import JobState
from ._replicas import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "ConfigError",
    "DistributedOptimizer",
    "Error",
    "HookState",
    "JobError",
    "JobState",
    "LocalSteps",
    "PayloadError",
    "Sum",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "compression_hook",
    "cross_rank",
    "cross_size",
    "declare",
    "elastic",
    "grouped_allreduce",
    "init",
    "is_initialized",
    "load_state",
    "local_rank",
    "local_size",
    "nccl_built",
    "parallel",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "resume",
    "save_state",
    "shutdown",
    "size",
    "stats",
    "suspend",
    "synchronize",
]

Average, Sum, Adasum = _Op

allgather_object = _uncompiled(_api.allgather_object)
barrier = _uncompiled(_api.barrier)
broadcast_object = _uncompiled(_api.broadcast_object)
load_state = _uncompiled(_api.load_state)
save_state = _uncompiled(_api.save_state)
stats = _uncompiled(_api.stats)


def nccl_built() -> bool:
    """Whether this PyTorch has NCCL, for Horovod's scripts.

    Example:
        >>> scale = bps.local_size() if bps.nccl_built() else 1
    """
    return bool(_torch.distributed.is_nccl_available())


__getattr__ = _refusing(__name__)
