"""The rest of Horovod's functions for TensorFlow. docs/horovod.md describes them.

The arguments for devices and name scopes have no effect.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import _api
from ..frontend import horovod
from ..frontend.collectives import names_of_parts
from ..frontend.options import Op
from ..frontend.process_sets import ProcessSet, global_process_set, with_id
from ..keras import _collectives, _on_tensorflow
from ..keras._backend import tensorflow
from ..keras._types import Tensor, Variable
from ..keras.compression import Compression
from ._functions import allgather, allreduce

_backend = tensorflow()


def grouped_allreduce(
    tensors: Sequence[object],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Tensor]:
    """`allreduce` for each of a list of tensors."""
    how = average, "", "", compression, op, prescale_factor, postscale_factor
    named = zip(names_of_parts(name, tensors, "allreduce"), tensors, strict=True)
    return [allreduce(x, *how, own, process_set) for own, x in named]


def grouped_allgather(
    tensors: Sequence[object],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allgather` for each of a list of tensors."""
    named = zip(names_of_parts(name, tensors, "allgather"), tensors, strict=True)
    return [allgather(x, own, process_set=process_set) for own, x in named]


def reducescatter(
    tensor: object,
    device_dense: str = "",
    compression: object = Compression.none,
    op: Op = Op.Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """As `bpscompress.keras.reducescatter`, which returns this worker's rows of the reduction."""
    how = _collectives.reduction(process_set, op, None, name, prescale_factor, postscale_factor)
    return _collectives.reduce(_backend, tensor, how, compression, scatters=True)


def grouped_reducescatter(
    tensors: Sequence[object],
    device_dense: str = "",
    compression: object = Compression.none,
    op: Op = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` for each of a list of tensors."""
    rest = process_set, False, prescale_factor, postscale_factor
    named = zip(names_of_parts(None, tensors, "reducescatter"), tensors, strict=True)
    return [reducescatter(x, "", compression, op, own, *rest) for own, x in named]


def alltoall(
    tensor: object,
    splits: object = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `bpscompress.torch.alltoall`, which sends each worker its own run of rows."""
    call = _backend.uncompiled(_on_tensorflow.alltoall)
    both: tuple[Tensor, Tensor] = call(_backend.dense(tensor)[0], splits, process_set, name)
    return both[0] if splits is None else both


def broadcast_(
    variables: Sequence[Variable],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Variable]:
    """`broadcast_variables`, which also returns them."""
    _collectives.broadcast_variables(_backend, variables, root_rank, process_set)
    return list(variables)


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Returns `broadcast_object` with these arguments."""
    return partial(
        horovod.broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def join() -> Tensor:
    """As `bpscompress.torch.join`, which waits until no worker has batches left."""
    return _number(horovod.join)


def rank_op(name: str | None = None) -> Tensor:
    """`rank()` as a tensor, which a graph reads anew in each step."""
    return _number(_api.rank)


def local_rank_op(name: str | None = None) -> Tensor:
    """Likewise `local_rank()`."""
    return _number(_api.local_rank)


def local_size_op(name: str | None = None) -> Tensor:
    """Likewise `local_size()`."""
    return _number(_api.local_size)


def size_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Likewise the size of a process set."""
    return _number(lambda: len(with_id(process_set_id).ranks))


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Likewise 1 if this worker is in that process set, and otherwise 0."""
    return _number(lambda: with_id(process_set_id).included())


def _number(read: Callable[[], int]) -> Tensor:
    number: Tensor = _backend.uncompiled(_on_tensorflow.number)(read)
    return number
