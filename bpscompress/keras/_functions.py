"""BytePS's and Horovod's functions for Keras. They take tensors, arrays, numbers and lists."""

import sys
from collections.abc import Iterable

from ..frontend import interface
from ..frontend.options import Op
from ..frontend.process_sets import ProcessSet, global_process_set
from . import _collectives
from ._backend import backend
from ._import import keras
from ._types import Tensor, Variable
from .compression import Compression


def init(
    lazy: object = True,
    *,
    backend: str | None = None,
    comm: object = None,
    process_sets: object = None,
) -> None:
    """Joins the job that the launcher describes, or starts a job of one.

    Args:
        lazy: BytePS's argument, which makes no difference.
        backend: "ps" to insist on servers, or "torch" to exchange over `torch.distributed`.
        comm, process_sets: Horovod's arguments, which docs/horovod.md describes.

    Example:
        >>> bps.init()
    """
    dist = sys.modules.get("torch.distributed") if keras.backend.backend() == "torch" else None
    had_group = dist and dist.is_initialized()
    interface.init(lazy, backend=backend, comm=comm, process_sets=process_sets)
    # With a default group, Keras makes collective calls of its own, even to predict.
    if dist and dist.is_initialized() and not had_group:
        dist.destroy_process_group()


def allreduce(
    value: object,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Op | None = None,
    compression: object = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the workers' average, or their sum, as a tensor.

    Args:
        value: Has the same shape and type on all workers.
        name: Matches the workers' calls. Calls without one are matched by their order.
        average: False for the sum. Pass either this or `op`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies the value before the sum.
        postscale_factor: Multiplies the result.
        compression: `Compression.fp16` sends the value as float16.
        process_set: The workers that take part.

    Example:
        >>> mean_loss = bps.allreduce(loss, name="loss")
    """
    how = _collectives.reduction(process_set, op, average, name, prescale_factor, postscale_factor)
    return _collectives.reduce(backend(), value, how, compression)


def reducescatter(
    value: object,
    name: str | None = None,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns this worker's share of the rows that `allreduce` would, with the same arguments."""
    how = _collectives.reduction(process_set, op, None, name, 1, 1)
    return _collectives.reduce(backend(), value, how, Compression.none, scatters=True)


def push_pull(value: object, name: str | None = None, average: bool = True) -> Tensor:
    """BytePS's name for `allreduce`, with the first three of its arguments."""
    return allreduce(value, name, average)


def broadcast(
    value: object,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's value as a tensor, bit for bit.

    Args:
        value, name, process_set: As for `allreduce`.
        root_rank: The worker whose value counts.

    Example:
        >>> epoch = bps.broadcast(epoch, root_rank=0)
    """
    return _collectives.broadcast(backend(), value, root_rank, name, process_set)


def allgather(
    value: object, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Returns all workers' values, joined along the first dimension.

    Args:
        value: Its first dimension may differ from worker to worker.
        name: Matches the workers' calls. Calls without one are matched by their order.
        process_set: The workers that take part.

    Example:
        >>> all_predictions = bps.allgather(predictions)
    """
    return _collectives.allgather(backend(), value, name, process_set)


def broadcast_variables(
    variables: Iterable[Variable], root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> None:
    """Gives every worker the root's values.

    Args:
        variables: They are matched by their order.
        root_rank: The worker whose values count.
        process_set: The workers that take part.

    Example:
        >>> bps.broadcast_variables([*model.weights, *optimizer.variables])
    """
    _collectives.broadcast_variables(backend(), variables, root_rank, process_set)
