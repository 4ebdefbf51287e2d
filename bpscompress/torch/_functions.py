"""The common functions on tensors, with Horovod's arguments or with BytePS's."""

from ..frontend.collectives import Reduction
from ..frontend.options import Op, read_op
from ..frontend.process_sets import ProcessSet, global_process_set, members, root_in
from ..runtime.default import default_job
from . import _starts
from ._compression import Compression
from ._handles import Handle, result_of
from ._import import Tensor, uncompiled
from ._starts import Cast


def reduction(
    name: str | None,
    op: Op | None,
    average: bool | None,
    before: float,
    after: float,
    process_set: ProcessSet,
) -> Reduction:
    return Reduction(
        members(process_set), read_op(op, average), name, (float(before), float(after))
    )


@uncompiled
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: Cast = Compression.none,
) -> Handle:
    """Starts `allreduce`, and takes its arguments.

    Example:
        >>> handle = bps.allreduce_async(loss.detach(), name="loss")
        >>> mean_loss = bps.synchronize(handle)
    """
    how = reduction(name, op, average, prescale_factor, postscale_factor, process_set)
    return _starts.reduce(tensor, how, compression)


@uncompiled
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: Cast = Compression.none,
) -> Handle:
    """Starts `allreduce_`, and takes its arguments.

    Example:
        >>> bps.synchronize(bps.allreduce_async_(counts, op=bps.Sum))
    """
    how = reduction(name, op, average, prescale_factor, postscale_factor, process_set)
    return _starts.reduce(tensor, how, compression, in_place=True)


@uncompiled
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Cast = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the workers' average, or another reduction, as a new tensor.

    Args:
        tensor: This worker's part. It has the same shape and type on all workers.
        average: False to sum. Pass this or `op`, and not both.
        name: Matches the workers' calls. Calls without a name are matched by their order.
        compression: `Compression.fp16` to send 16 bits. For a codec, `declare` the name.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each worker's tensor.
        postscale_factor: Multiplies the result.
        process_set: The workers that take part.

    Example:
        >>> mean_loss = bps.allreduce(loss.detach(), name="loss")
    """
    how = reduction(name, op, average, prescale_factor, postscale_factor, process_set)
    return result_of(tensor, _starts.reduce(tensor, how, compression))


@uncompiled
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    compression: Cast = Compression.none,
) -> Tensor:
    """As `allreduce`, but in place.

    Example:
        >>> bps.allreduce_(counts, op=bps.Sum)
    """
    how = reduction(name, op, average, prescale_factor, postscale_factor, process_set)
    _starts.reduce(tensor, how, compression, in_place=True).wait()
    return tensor


@uncompiled
def push_pull_async(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Handle:
    """Starts to average or sum into a new tensor, with BytePS's arguments.

    Args:
        tensor: This worker's part. It has the same shape and type on all workers.
        average: False to sum.
        name: Matches the workers' calls. Calls without a name are matched by their order.
        version: Has no effect.
        priority: Calls with a higher one are sent first.
        compression: `Compression.fp16` to send 16 bits. For a codec, `declare` the name.

    Example:
        >>> mean = bps.synchronize(bps.push_pull_async(tensor, name="w"))
    """
    return _starts.reduce(tensor, _pushed(average, name, priority), compression)


@uncompiled
def push_pull_async_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Handle:
    """Starts to average or sum in place. It takes `push_pull_async`'s arguments.

    Example:
        >>> bps.synchronize(bps.push_pull_async_inplace(tensor, name="w"))
    """
    return _starts.reduce(tensor, _pushed(average, name, priority), compression, in_place=True)


@uncompiled
def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Tensor:
    """Returns the average or the sum as a new tensor. It takes `push_pull_async`'s arguments.

    Example:
        >>> mean = bps.push_pull(tensor, name="w")
    """
    return result_of(tensor, push_pull_async(tensor, average, name, version, priority, compression))


@uncompiled
def push_pull_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Cast = Compression.none,
) -> Tensor:
    """Averages or sums in place. It takes `push_pull_async`'s arguments.

    Example:
        >>> bps.push_pull_inplace(tensor, name="w")
    """
    push_pull_async_inplace(tensor, average, name, version, priority, compression).wait()
    return tensor


def _pushed(average: bool, name: str | None, priority: int) -> Reduction:
    return Reduction(default_job(), Op.Average if average else Op.Sum, name, priority=priority)


@uncompiled
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Replaces the tensor with the root's, bit for bit. It takes `broadcast`'s arguments.

    Example:
        >>> bps.broadcast_(seed, root_rank=0)
    """
    group = members(process_set)
    _starts.broadcast(tensor, group, root_in(group, root_rank), name, in_place=True).wait()
    return tensor


@uncompiled
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's tensor as a new one.

    Args:
        tensor: It has the same shape and type on all workers.
        root_rank: The worker whose values count.
        name: Matches the workers' calls. Calls without a name are matched by their order.
        process_set: The workers that take part.

    Example:
        >>> seed = bps.broadcast(seed, root_rank=0)
    """
    group = members(process_set)
    return result_of(tensor, _starts.broadcast(tensor, group, root_in(group, root_rank), name))


@uncompiled
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """All workers' tensors, joined in rank order along the first dimension.

    Args:
        tensor: This worker's part. Only its first dimension may differ between workers.
        name: Matches the workers' calls. Calls without a name are matched by their order.
        process_set: The workers that take part.

    Example:
        >>> all_predictions = bps.allgather(predictions)
    """
    return result_of(tensor, _starts.gather(tensor, members(process_set), name))
