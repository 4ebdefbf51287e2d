"""BytePS's and Horovod's functions on NDArrays."""

from collections.abc import Mapping
from typing import Any

from .. import _api
from .._errors import ConfigError
from .._lifecycle import current
from .._lifecycle import init as core_init
from . import _engine
from ._engine import NDArray
from ._import import mx

# Calls without a name take turns with this many names, so that they leave nothing behind.
_UNNAMED = 64


def init(lazy: bool = True, *, backend: str | None = None) -> None:
    """Joins the job. BytePS's `lazy` makes no difference."""
    core_init(lazy if isinstance(lazy, str) else backend)


def byteps_declare_tensor(name: str, **attributes: Any) -> None:
    """Sets how a name is compressed, by `byteps_*` attributes or by their short keys."""
    if attributes:
        _api.declare(name, **attributes)
    else:
        current().check()


def byteps_push_pull(
    tensor: NDArray,
    version: int = 0,
    priority: int = 0,
    name: str | None = None,
    is_average: bool = True,
) -> NDArray:
    """Averages or sums in place. Returns at once; later reads of the tensor wait for the result."""
    job = current()
    form = _engine.form_of(name or "push_pull", tensor)
    operation = job.sum(_named(name, "push_pull"), form, is_average, None, priority)
    _engine.run(job, [(operation, tensor, form)])
    return tensor


def allreduce_(
    tensor: NDArray, average: bool = True, name: str | None = None, priority: int = 0
) -> NDArray:
    """Averages or sums in place."""
    return byteps_push_pull(tensor, 0, priority, name, average)


def allreduce(
    tensor: NDArray, average: bool = True, name: str | None = None, priority: int = 0
) -> NDArray:
    """Returns the average or the sum as a new array."""
    return allreduce_(_copy(name or "allreduce", tensor), average, name, priority)


def broadcast_(
    tensor: NDArray, root_rank: int, name: str | None = None, priority: int = 0
) -> NDArray:
    """Replaces the tensor with the root's, bit for bit."""
    _broadcast({_named(name, "broadcast"): tensor}, root_rank, priority)
    return tensor


def broadcast(
    tensor: NDArray, root_rank: int, name: str | None = None, priority: int = 0
) -> NDArray:
    """Returns the root's tensor as a new array."""
    return broadcast_(_copy(name or "broadcast", tensor), root_rank, name, priority)


def allgather(tensor: NDArray, name: str | None = None, priority: int = 0) -> NDArray:
    """All workers' tensors, joined along the first dimension. This call waits for them."""
    name = name or "allgather()"
    gathered = _api.allgather(_copy(name, tensor).asnumpy(), name)
    make = mx.np.array if isinstance(tensor, mx.np.ndarray) else mx.nd.array
    return make(gathered, ctx=tensor.context, dtype=gathered.dtype)


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Gives every worker the root's values, from a dict of arrays or a `ParameterDict`.

    A parameter with a deferred shape is broadcast as it is initialised, before its first use.
    """
    if not isinstance(params, Mapping | mx.gluon.ParameterDict):
        raise ConfigError(f"expected a dict or a ParameterDict, not {type(params).__name__}")
    current().checked_root("broadcast_parameters", root_rank)
    arrays = {}
    for key, value in params.items():
        name = f"{prefix or 'broadcast'}/{key}"
        if not isinstance(value, mx.gluon.Parameter):
            arrays[name] = value
        elif value._deferred_init:
            _broadcast_when_initialised(value, name, root_rank)
        else:
            arrays |= _values(value, name)
    _broadcast(arrays, root_rank)
    for array in arrays.values():
        array.wait_to_read()


def _values(param: Any, name: str) -> dict[str, NDArray]:
    return {f"{name}#{i}" if i else name: value for i, value in enumerate(param.list_data())}


def _broadcast_when_initialised(param: Any, name: str, root_rank: int) -> None:
    def initialise(*arguments: Any, **options: Any) -> None:
        del param._init_impl
        param._init_impl(*arguments, **options)
        _broadcast(_values(param, name), root_rank)

    param._init_impl = initialise


def _broadcast(arrays: dict[str, NDArray], root_rank: int, priority: int = 0) -> None:
    job, work = current(), []
    for name, array in arrays.items():
        form = _engine.form_of(name, array)
        work.append((job.broadcast(name, form, root_rank, priority), array, form))
    _engine.run(job, work)


def _named(name: str | None, call: str) -> str:
    return f"{call}({current().next_number(call) % _UNNAMED})" if name is None else name


def _copy(name: str, tensor: NDArray) -> NDArray:
    if not isinstance(tensor, mx.nd.NDArray):
        raise ConfigError(f"{name}: expected an NDArray, not {type(tensor).__name__}")
    with mx.autograd.pause():
        return tensor.copy()
