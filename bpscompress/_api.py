"""The job's functions, for NumPy arrays."""

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._errors import ConfigError
from ._lifecycle import current
from ._limits import check_name
from .compression.parse import parse_spec
from .compression.partition import Array
from .exchange import checkpoints
from .exchange.catalog import Form
from .exchange.job import Job
from .exchange.operations import Operation
from .exchange.stats import Stats


def rank() -> int:
    """This worker's number, from 0."""
    return current().place.rank


def size() -> int:
    """The number of workers."""
    return current().place.size


def local_rank() -> int:
    """This worker's number on its machine."""
    return current().place.local_rank


def local_size() -> int:
    """The number of workers on each machine."""
    return current().place.local_size


def cross_rank() -> int:
    """This machine's number."""
    return current().place.machine


def cross_size() -> int:
    """The number of machines."""
    return current().place.machines


def declare(name: str, **params: Any) -> None:
    """Sets how a name is compressed. Names that are not declared travel uncompressed."""
    spec = parse_spec(check_name(name), params)
    current().declare(name, spec)


class Handle:
    """An exchange under way. Leave its array alone until it is done."""

    def __init__(self, job: Job, operation: Operation, array: Array) -> None:
        self._job, self._operation, self._array = job, operation, array
        operation.bind(np.asarray(array))
        job.submit(operation)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._operation.outcome.done

    def wait(self) -> Array:
        """Returns the array, which now holds the result."""
        self._job.wait(self._operation)
        return self._array


def push_pull_async(
    array: Array, name: str, average: bool = True, lr: float | None = None, priority: int = 0
) -> Handle:
    """Starts `push_pull`, and returns at once."""
    job = current()
    return Handle(job, job.sum(name, _writable(name, array), average, lr, priority), array)


def push_pull(
    array: Array, name: str, average: bool = True, lr: float | None = None, priority: int = 0
) -> Array:
    """Replaces `array` with its average or sum over all workers, and returns it.

    Pass `lr` only if the update is `lr * result`: error feedback then follows a changing rate.
    A higher `priority` is sent first.
    """
    return push_pull_async(array, name, average, lr, priority).wait()


def broadcast(array: Array, name: str, root_rank: int = 0) -> Array:
    """Replaces `array` with the root's, bit for bit, and returns it."""
    job = current()
    return Handle(job, job.broadcast(name, _writable(name, array), root_rank), array).wait()


def allgather(array: ArrayLike, name: str) -> Array:
    """All workers' arrays in rank order, joined along the first dimension, which may differ."""
    return current().allgather(np.asarray(array), name)


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Returns a copy of the root's object."""
    job, name = current(), name or "broadcast_object()"
    return job.gather_objects(obj, name, job.checked_root(name, root_rank))[0]


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns every worker's object, in rank order."""
    return current().gather_objects(obj, name or "allgather_object()")


def barrier() -> None:
    """Returns once every worker has called it."""
    current().barrier()


def stats() -> Stats:
    """This worker's traffic since `init`, in total and for each name."""
    return current().stats()


def save_state(folder: str | os.PathLike[str]) -> None:
    """Saves residuals, momenta, rounds and rates, of all workers and servers.

    Every worker calls this, and only rank 0 writes. A checkpoint that the folder held stays whole
    until the new one is.
    """
    checkpoints.save(current(), folder)


def load_state(folder: str | os.PathLike[str]) -> None:
    """Replaces all that `save_state` covers. Every worker calls this, and only rank 0 reads."""
    checkpoints.load(current(), folder)


def _writable(name: str, array: Any) -> Form:
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise ConfigError(
            f"{name}: the result is written in place, so this needs a NumPy array, "
            f"not {type(array).__name__}"
        )
    if not array.flags.writeable:
        raise ConfigError(f"{name}: the array is read-only, and the result is written in place")
    if not array.flags.c_contiguous and any(
        stride == 0 and length > 1
        for stride, length in zip(array.strides, array.shape, strict=True)
    ):
        raise ConfigError(f"{name}: the array's elements share memory; pass a copy")
    return array.dtype.newbyteorder("="), array.shape
