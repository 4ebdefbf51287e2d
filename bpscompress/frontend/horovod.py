"""Those of Horovod's functions that take no tensor, and so are the same in every front end."""

import importlib.util
import os
from typing import Any

from .._errors import Error
from ..runtime.default import default_job
from ..runtime.group import Value
from ..runtime.standby import stand_by
from .options import Op
from .process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    members,
    remove_process_set,
    root_in,
)

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "ccl_built",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "is_homogeneous",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "remove_process_set",
    "rocm_built",
    "start_timeline",
    "stop_timeline",
]

Average, Sum, Adasum, Min, Max, Product = Op
HorovodInternalError = Error


def join(device: int = -1) -> int:
    """Says that this worker has no more batches, and waits until none has.

    Meanwhile it adds zeros to the others' sums and averages, but takes no optimizer step.

    Args:
        device: Has no effect.

    Returns:
        The rank that joined last, whose weights are the latest.

    Example:
        >>> bps.broadcast_parameters(model.state_dict(), root_rank=bps.join())
    """
    return stand_by(default_job().engine)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every worker of the process set has called it."""
    members(process_set).barrier()


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """As `bpscompress.broadcast_object`, within a process set. `root_rank` counts in the job."""
    return (group := members(process_set)).broadcast_object(obj, root_in(group, root_rank), name)


def allgather_object(
    obj: Value, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Value]:
    """As `bpscompress.allgather_object`, within a process set."""
    return members(process_set).allgather_object(obj, name)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 trace its sums and averages, until `stop_timeline` or the job's end.

    Args:
        file_path: For the trace, which Chrome and Perfetto can show.
        mark_cycles: Has no effect.

    Example:
        >>> bps.start_timeline("timeline.json")
    """
    if (job := default_job()).rank == 0:
        job.engine.pipeline.start_timeline(file_path)


def stop_timeline() -> None:
    """Writes the file that `start_timeline` has named."""
    default_job().engine.pipeline.stop_timeline()


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of workers."""
    return default_job().engine.rank_info.is_even


def gloo_built() -> bool:
    """Whether a job could exchange over Gloo, which comes with PyTorch."""
    return importlib.util.find_spec("torch") is not None


def gloo_enabled() -> bool:
    """Whether this job exchanges over Gloo, as it does under `torchrun`."""
    return default_job().engine.backend == "torch"


def cuda_built() -> bool:
    """Whether bpscompress was built with its CUDA kernels."""
    return importlib.util.find_spec("bpscompress.compression._cuda") is not None


def mpi_built() -> bool:
    """False, since bpscompress does not use MPI, even under `mpirun`."""
    return False


def nccl_built() -> bool:
    """False, since bpscompress does not use NCCL."""
    return False


def rocm_built() -> bool:
    """False, since bpscompress has no kernels for ROCm, and uses neither DDL nor oneCCL."""
    return False


mpi_enabled = mpi_threads_supported = mpi_built
ddl_built = ccl_built = rocm_built
