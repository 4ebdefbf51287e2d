"""The rest of Horovod's functions on tensors. docs/horovod.md describes them."""

from collections.abc import Sequence

from ..frontend.collectives import names_of_parts
from ..frontend.options import Op, averages
from ..frontend.process_sets import ProcessSet, global_process_set, members, root_in
from . import _starts
from ._compression import Compression
from ._functions import reduction
from ._handles import Handle, all_of, result_of
from ._import import Tensor, torch, uncompiled
from ._starts import Cast
from ._tensors import checked


@uncompiled
def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """`allreduce_async` for a list of tensors. Its handle gives a list."""
    how = op, average, prescale_factor, postscale_factor, process_set
    return all_of(_reduce_each(tensors, name, how, Compression.none))


@uncompiled
def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """`allreduce_async_` for a list of tensors. Its handle gives a list."""
    how = op, average, prescale_factor, postscale_factor, process_set
    return all_of(_reduce_each(tensors, name, how, Compression.none, in_place=True))


@uncompiled
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Cast = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` for a list of tensors, which are all under way at once.

    Example:
        >>> loss, accuracy = bps.grouped_allreduce([loss, accuracy])
    """
    how = op, average, prescale_factor, postscale_factor, process_set
    return [*map(result_of, tensors, _reduce_each(tensors, name, how, compression))]


@uncompiled
def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce_` for a list of tensors, which are all under way at once."""
    how = op, average, prescale_factor, postscale_factor, process_set
    return [each.wait() for each in _reduce_each(tensors, name, how, Compression.none, True)]


@uncompiled
def sparse_allreduce_async(
    tensor: Tensor,
    name: str | None = None,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts to average or sum a sparse tensor, of which only the entries travel.

    Example:
        >>> mean = bps.sparse_allreduce_async(embedding.weight.grad, "embedding", bps.Average)()
    """
    group, is_average = members(process_set), averages(op)
    own = checked(name or "sparse_allreduce", tensor).detach().to_sparse_coo().coalesce()
    parts = {"indices": own.indices().T, "values": own.values()}

    def finish(indices: Tensor, values: Tensor) -> Tensor:
        if is_average and not (values.is_floating_point() or values.is_complex()):
            whole = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True)
            indices, values = (whole := whole.coalesce()).indices().T, whole.values() // group.size
        elif is_average:
            values = values / group.size
        return torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True)

    return Handle(
        [_starts.gather(x, group, name and f"{name}/{k}") for k, x in parts.items()], finish
    )


@uncompiled
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Starts `allgather`. Leave the tensor alone until it has ended."""
    return _starts.gather(tensor, members(process_set), name)


@uncompiled
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """`allgather_async` for a list of tensors. Its handle gives a list."""
    return all_of(
        [allgather_async(*each, process_set) for each in _named(tensors, name, "allgather")]
    )


@uncompiled
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """`allgather` for a list of tensors, which are all under way at once."""
    handles = [allgather_async(*each, process_set) for each in _named(tensors, name, "allgather")]
    return [*map(result_of, tensors, handles)]


@uncompiled
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast`."""
    return _starts.broadcast(tensor, group := members(process_set), root_in(group, root_rank), name)


@uncompiled
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `broadcast_`."""
    group = members(process_set)
    return _starts.broadcast(tensor, group, root_in(group, root_rank), name, in_place=True)


@uncompiled
def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts `alltoall`. Its handle always gives both the rows and their counts."""
    return _starts.alltoall(tensor, splits, members(process_set), name)


@uncompiled
def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends each worker its own run of rows, and returns those that come, in rank order.

    Args:
        tensor: Only its first dimension may differ between workers.
        splits: The number of rows for each worker. By default all get equally many. With it, the
            result is a pair of the rows and the number that have come from each worker.
        name: Matches the workers' calls. Calls without a name are matched by their order.
        process_set: The workers that take part.

    Example:
        >>> tokens, counts = bps.alltoall(tokens, splits=[3, 1])
    """
    rows, counts = result_of(tensor, alltoall_async(tensor, splits, name, process_set))
    return rows if splits is None else (rows, counts)


@uncompiled
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts `reducescatter`."""
    how = reduction(name, op, None, prescale_factor, postscale_factor, process_set)
    return _starts.reduce_and_scatter(tensor, how, Compression.none)


@uncompiled
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Cast = Compression.none,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this worker's share of the rows of the average or the sum. The arguments are those
    of `allreduce`. If the rows do not divide evenly, the first workers get one more.

    Example:
        >>> own_rows = bps.reducescatter(gradient, op=bps.Sum)
    """
    how = reduction(name, op, None, prescale_factor, postscale_factor, process_set)
    return result_of(tensor, _starts.reduce_and_scatter(tensor, how, compression))


@uncompiled
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """`reducescatter_async` for a list of tensors. Its handle gives a list."""
    how = op, None, prescale_factor, postscale_factor, process_set
    return all_of(_scatter_each(tensors, name, how, Compression.none))


@uncompiled
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Cast = Compression.none,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` for a list of tensors, which are all under way at once."""
    how = op, None, prescale_factor, postscale_factor, process_set
    return [*map(result_of, tensors, _scatter_each(tensors, name, how, compression))]


_How = tuple[Op | None, bool | None, float, float, ProcessSet]


def _reduce_each(
    tensors: Sequence[Tensor], name: str | None, how: _How, cast: Cast, in_place: bool = False
) -> list[Handle]:
    named = _named(tensors, name, "allreduce")
    return [_starts.reduce(x, reduction(own, *how), cast, in_place) for x, own in named]


def _scatter_each(
    tensors: Sequence[Tensor], name: str | None, how: _How, cast: Cast
) -> list[Handle]:
    named = _named(tensors, name, "reducescatter")
    return [_starts.reduce_and_scatter(x, reduction(own, *how), cast) for x, own in named]


def _named(
    tensors: Sequence[Tensor], name: str | None, call: str
) -> list[tuple[Tensor, str | None]]:
    names = names_of_parts(name, tensors, call)
    return [(checked(name or call, x), own) for x, own in zip(tensors, names, strict=True)]
