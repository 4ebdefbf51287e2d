"""BytePS's and Horovod's functions on NDArrays."""

from collections.abc import Mapping

from .._errors import ConfigError
from ..compression.partition import Array
from ..frontend.collectives import Reduction, start_allgather
from ..frontend.interface import check_same_names, declare_if_set, name_for
from ..frontend.options import Op, read_op
from ..frontend.process_sets import ProcessSet, global_process_set, members, root_in
from ..runtime.default import default_job
from ..runtime.default import suspend as core_suspend
from . import _engine, _replicas
from ._import import mx
from ._types import GluonParameter, NDArray


def suspend() -> None:
    """Leaves the job as `shutdown` does, but keeps declarations and trainers for `resume`."""
    try:
        core_suspend()
    finally:
        _engine.forget_failures()


def byteps_declare_tensor(name: str, **attributes: object) -> None:
    """Sets how a name is compressed.

    Args:
        name: The name that later calls will use.
        attributes: The settings, as `byteps_*` attributes or by their short keys.

    Example:
        >>> bps.byteps_declare_tensor("w", byteps_compressor_type="onebit")
    """
    declare_if_set(name, **attributes)


def byteps_push_pull(
    tensor: NDArray,
    version: int = 0,
    priority: int = 0,
    name: str | None = None,
    is_average: bool = True,
) -> NDArray:
    """BytePS's `allreduce_`, where `is_average` means `average` and `version` has no effect."""
    return allreduce_(tensor, is_average, name, priority)


def allreduce_(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> NDArray:
    """Averages or sums in place. It returns at once, and later reads wait for the result.

    Args:
        tensor: Has the same shape and type on all workers.
        average: False for the sum.
        name: Matches the workers' calls. Calls without one are matched by their order.
        priority: Of the calls that are ready, those with a higher one are sent first.
        prescale_factor: Multiplies the tensor before the sum.
        postscale_factor: Multiplies the result.
        process_set: The workers that take part.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`, in place of `average`.

    Example:
        >>> bps.allreduce_(loss, name="loss")
    """
    metadata = _engine.metadata_of(name or "allreduce", tensor)
    scales = float(prescale_factor), float(postscale_factor)
    how = Reduction(members(process_set), read_op(op, average), name, scales, priority)
    _engine.start(how.group.engine, how.operation_for(metadata), tensor, metadata)()
    return tensor


def allreduce(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: Op | None = None,
) -> NDArray:
    """As `allreduce_`, but returns a new array and leaves the tensor as it is."""
    copy = copy_of(name or "allreduce", tensor)
    return allreduce_(
        copy, average, name, priority, prescale_factor, postscale_factor, process_set, op
    )


def broadcast_(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Replaces the tensor with the root's, bit for bit.

    Args:
        tensor, name, priority, process_set: As for `allreduce_`.
        root_rank: The worker whose tensor counts.

    Example:
        >>> bps.broadcast_(tensor, root_rank=0)
    """
    root = root_in(group := members(process_set), root_rank)
    metadata = _engine.metadata_of(name or "broadcast", tensor)
    operation = group.engine.broadcast(name_for(name, "broadcast", group), metadata, root, priority)
    _engine.start(group.engine, operation, tensor, metadata)()
    return tensor


def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """As `broadcast_`, but returns a new array and leaves the tensor as it is."""
    return broadcast_(copy_of(name or "broadcast", tensor), root_rank, name, priority, process_set)


def allgather(
    tensor: NDArray,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Waits for all workers' tensors, and returns them joined along the first dimension.

    Args:
        tensor: Its first dimension may differ from worker to worker.
        name: Matches the workers' calls. Calls without one are matched by their order.
        priority: Has no effect.
        process_set: The workers that take part.

    Example:
        >>> all_predictions = bps.allgather(predictions)
    """
    own = _engine.checked(name or "allgather", tensor).asnumpy()
    return like(tensor, start_allgather(members(process_set), own, name).wait()[0])


def like(tensor: NDArray, array: Array) -> NDArray:
    make = mx.np.array if isinstance(tensor, mx.np.ndarray) else mx.nd.array
    result: NDArray = make(array, ctx=tensor.context, dtype=array.dtype)
    return result


def broadcast_parameters(
    params: Mapping[str, NDArray | GluonParameter], root_rank: int = 0, prefix: str | None = None
) -> None:
    """Gives every worker the root's values, from a dict of arrays or a `ParameterDict`.

    A parameter with a deferred shape is broadcast as it is initialised, before its first use.

    Args:
        params: What to overwrite. All workers must have the same keys.
        root_rank: The worker whose values count.
        prefix: Begins the tensors' names, in place of "broadcast".

    Example:
        >>> bps.broadcast_parameters(net.collect_params())
    """
    if not isinstance(params, Mapping | mx.gluon.ParameterDict):
        raise ConfigError(f"expected a dict or a ParameterDict, not {type(params).__name__}")
    job, prefix = default_job(), prefix or "broadcast"
    root = job.engine.checked_root("broadcast_parameters", root_rank)
    named = {f"{prefix}/{key}": value for key, value in params.items()}
    gluons: dict[str, GluonParameter]
    gluons = {name: p for name, p in named.items() if isinstance(p, mx.gluon.Parameter)}
    arrays = {name: _engine.checked(name, x) for name, x in named.items() if name not in gluons}
    for name, array in arrays.items():
        _engine.metadata_of(name, array)

    own = set(named), _replicas.known_shapes(gluons)
    everyone = job.allgather_object(own, f"{prefix}/shapes()")
    check_same_names(job, [names for names, _ in everyone])
    ready = _replicas.catch_up(gluons, [shapes for _, shapes in everyone])
    for name in gluons.keys() - ready.keys():
        _replicas.broadcast_on_init(job, name, gluons[name], root)
    _replicas.broadcast_values(job, ready, root)
    _replicas.broadcast_arrays(job, arrays, root)
    for array in (*arrays.values(), *(param.list_data()[0] for param in ready.values())):
        array.wait_to_read()


def copy_of(name: str, tensor: NDArray) -> NDArray:
    with mx.autograd.pause():
        return _engine.checked(name, tensor).copy()
