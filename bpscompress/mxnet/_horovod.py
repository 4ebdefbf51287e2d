"""The rest of Horovod's functions on NDArrays. docs/horovod.md describes them."""

from collections.abc import Sequence

from ..frontend import collectives
from ..frontend.collectives import Reduction, names_of_parts
from ..frontend.options import Op, read_op
from ..frontend.process_sets import ProcessSet, global_process_set, members
from . import _engine
from ._functions import allgather, allreduce, allreduce_, copy_of, like
from ._types import NDArray


def grouped_allreduce_(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> list[NDArray]:
    """`allreduce_` for each of a list of arrays, which are all under way at once."""
    rest = priority, prescale_factor, postscale_factor, process_set, op
    named = zip(names_of_parts(name, tensors, "allreduce"), tensors, strict=True)
    return [allreduce_(x, average, own, *rest) for own, x in named]


def grouped_allreduce(
    tensors: Sequence[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> list[NDArray]:
    """As `grouped_allreduce_`, but returns new arrays."""
    rest = priority, prescale_factor, postscale_factor, process_set, op
    named = zip(names_of_parts(name, tensors, "allreduce"), tensors, strict=True)
    return [allreduce(x, average, own, *rest) for own, x in named]


def grouped_allgather(
    tensors: Sequence[NDArray],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[NDArray]:
    """`allgather` for each of a list of arrays."""
    named = zip(names_of_parts(name, tensors, "allgather"), tensors, strict=True)
    return [allgather(x, own, priority, process_set) for own, x in named]


def alltoall(
    tensor: NDArray,
    splits: NDArray | Sequence[int] | None = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray | tuple[NDArray, NDArray]:
    """As `bpscompress.torch.alltoall`, which sends each worker its own run of rows. It waits."""
    own = _engine.checked(name or "alltoall", tensor).asnumpy()
    given = _engine.checked("splits", splits).asnumpy() if hasattr(splits, "asnumpy") else splits
    rows, counts = collectives.start_alltoall(members(process_set), own, given, name).wait()
    return like(tensor, rows) if splits is None else (like(tensor, rows), like(tensor, counts))


def reducescatter(
    tensor: NDArray,
    op: Op = Op.Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NDArray:
    """As `bpscompress.torch.reducescatter`, which returns this worker's rows of the reduction."""
    whole = copy_of(name or "reducescatter", tensor)
    rows = Reduction(process_set, read_op(op), name).own_rows(whole.shape)
    allreduce_(whole, None, name, priority, prescale_factor, postscale_factor, process_set, op)
    return like(tensor, whole.asnumpy()[rows])


def grouped_reducescatter(
    tensors: Sequence[NDArray],
    op: Op = Op.Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[NDArray]:
    """`reducescatter` for each of a list of arrays."""
    rest = priority, process_set, prescale_factor, postscale_factor
    named = zip(names_of_parts(name, tensors, "reducescatter"), tensors, strict=True)
    return [reducescatter(x, op, own, *rest) for own, x in named]
