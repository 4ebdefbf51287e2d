"""Gradient compression for parameter-server training.

The public names are those in `__all__`, here and in the front ends: `bpscompress.mxnet`, `.torch`,
`.keras` and `.tensorflow`.
"""

from ._api import (
    allgather,
    allgather_object,
    barrier,
    broadcast,
    broadcast_object,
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
from ._errors import ConfigError, Error, JobError, MismatchError, PayloadError
from ._version import __version__
from .compression.codec import Codec, register_codec
from .compression.compressor import Compressor
from .compression.conformance import check_codec
from .launch.functions import run
from .runtime.default import default_job, init, is_initialized, resume, shutdown, suspend
from .runtime.group import Group
from .runtime.job import Job

__all__ = [
    "Codec",
    "Compressor",
    "ConfigError",
    "Error",
    "Group",
    "Job",
    "JobError",
    "MismatchError",
    "PayloadError",
    "__version__",
    "allgather",
    "allgather_object",
    "barrier",
    "broadcast",
    "broadcast_object",
    "check_codec",
    "cross_rank",
    "cross_size",
    "declare",
    "default_job",
    "init",
    "is_initialized",
    "load_state",
    "local_rank",
    "local_size",
    "push_pull",
    "push_pull_async",
    "rank",
    "register_codec",
    "resume",
    "run",
    "save_state",
    "shutdown",
    "size",
    "stats",
    "suspend",
]
