"""BytePS's and Horovod's functions for TensorFlow, eagerly or inside `tf.function`."""

from collections.abc import Iterable
from typing import Any

from .. import keras
from .._errors import ConfigError
from ..frontend.options import Op
from ..frontend.process_sets import ProcessSet, global_process_set
from ..keras import _collectives
from ..keras._backend import tensorflow
from ..keras._types import Tensor, Variable
from ..keras.compression import Compression

_backend = tensorflow()


def allreduce(
    tensor: object,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Tensor:
    """Returns the workers' average, or their sum.

    Args:
        tensor: Has the same shape and type on all workers.
        average: False for the sum. Pass either this or `op`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies the value before the sum.
        postscale_factor: Multiplies the result.
        compression: `Compression.fp16` sends the value as float16.
        name: Matches the workers' calls. Calls without one are matched by their order.
        process_set: The workers that take part.
        device_dense, device_sparse, ignore_name_scope: Have no effect.

    Example:
        >>> mean_loss = bps.allreduce(loss, name="loss")
    """
    how = _collectives.reduction(process_set, op, average, name, prescale_factor, postscale_factor)
    return _collectives.reduce(_backend, tensor, how, compression)


def push_pull(
    tensor: object,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    op: Op | None = None,
    enable_async: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """BytePS's name for `allreduce`. `scope` has no effect, and `enable_async` is refused."""
    if enable_async:
        raise ConfigError("enable_async is set, but asynchronous training is not offered")
    return allreduce(tensor, average, compression=compression, op=op, name=name)


def broadcast(
    tensor: object,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    scope: str = "",
) -> Tensor:
    """As `bpscompress.keras.broadcast`, which returns the root's tensor. Scopes have no effect."""
    return _collectives.broadcast(_backend, tensor, root_rank, name or None, process_set)


def allgather(
    tensor: object,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """As `bpscompress.keras.allgather`, which joins all workers' tensors."""
    return _collectives.allgather(_backend, tensor, name, process_set)


def broadcast_variables(
    variables: Iterable[Variable],
    root_rank: int = 0,
    process_set: ProcessSet | str = global_process_set,
    inplace: bool = False,
    *,
    scope: str = "",
) -> None:
    """As `bpscompress.keras.broadcast_variables`. BytePS's `scope` may stand third. Neither it nor
    `inplace` has an effect."""
    among = global_process_set if isinstance(process_set, str) else process_set
    _collectives.broadcast_variables(_backend, variables, root_rank, among)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: object = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Op = Op.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    **options: Any,
) -> Any:
    """`bpscompress.keras.DistributedOptimizer`, with its arguments in TensorFlow's order."""
    return keras.DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        **options,
    )
