"""The `Backend` for TensorFlow, whose tensors reach the exchange as arrays on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import SupportsFloat, TypeVar, cast

import numpy as np

from .. import _api
from .._errors import ConfigError
from ..algorithms.base import SumFor
from ..compression.partition import Array
from ..exchange.engine import Engine
from ..frontend import collectives
from ..frontend.collectives import Reduction
from ..frontend.interface import name_for, name_of_gradient
from ..frontend.options import Op
from ..frontend.process_sets import ProcessSet, members, root_in
from ..runtime.handle import Handle
from . import _compat
from ._results import Results
from ._types import Function, Variable

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    raise ImportError(
        f'bpscompress.tensorflow needs {error.name}; install the extra: pip install ".[keras]"'
    ) from error

Value = TypeVar("Value")
_Arrays = Sequence[Array | None]


def check_usable() -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ConfigError(
            "TensorFlow 1's graphs and sessions are not supported; use tf.function, and call "
            "neither disable_eager_execution() nor disable_v2_behavior()"
        )
    if not tf.executing_eagerly() and _compat.is_tracing_for_xla(tf):
        raise ConfigError(
            "XLA cannot compile an exchange; pass jit_compile=False to model.compile() or "
            "tf.function(). On a host with a GPU, Keras turns it on unless told so"
        )
    if tf.distribute.has_strategy():
        raise ConfigError(
            "a tf.distribute strategy cannot be used inside a job; start one worker for each device"
        )


def uncompiled(function: Function) -> Function:
    plain: Function = tf.autograph.experimental.do_not_convert(function)
    return plain


def dense(value: object) -> tuple[tf.Tensor, bool]:
    if isinstance(value, tf.Tensor):
        return value, False
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(value)), True
    try:
        return tf.convert_to_tensor(value), isinstance(value, tf.IndexedSlices)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"expected a tensor, an array or numbers: {error}") from None


def exchange(
    function: Callable[[_Arrays, list[float], bool], _Arrays | None],
    gradients: Sequence[tf.Tensor | None],
    numbers: Sequence[SupportsFloat],
    then: Callable[[list[tf.Tensor | None]], None],
    always: bool,
) -> None:
    if tf.executing_eagerly():
        arrays = [None if each is None else _compat.view_of(each) for each in gradients]
        if (results := function(arrays, [float(each) for each in numbers], False)) is not None:
            then([None if each is None else _as_tensor(each) for each in results])
        return
    present, count = [each is not None for each in gradients], len(numbers)
    tensors = [each for each in gradients if each is not None]
    shapes = [each.shape for each in tensors]

    def spread(values: Sequence[Value]) -> list[Value | None]:
        rest = iter(values)
        return [next(rest) if each else None for each in present]

    def run(*arrays: Array) -> list[object]:
        given = [np.asarray(each) for each in arrays[count:]]
        results = function(spread(given), [float(each) for each in arrays[:count]], True)
        if results is None:
            return [False, *(np.empty(0, each.dtype) for each in given)]
        return [True, *(each for each in results if each is not None)]

    inputs = [*(tf.cast(each, tf.float64) for each in numbers), *tensors]
    ended, *outputs = _call_in_order(run, inputs, tensors)

    def finish() -> None:
        then(spread([*map(tf.ensure_shape, outputs, shapes)]))

    if always:
        finish()
    else:
        tf.cond(tf.ensure_shape(ended, ()), finish, lambda: None)


def zeros(shape: tuple[int, ...], dtype: str) -> Array:
    return np.zeros(shape, tf.as_dtype(dtype).as_numpy_dtype)


def from_host(array: Array, dtype: str) -> Array:
    return array.astype(tf.as_dtype(dtype).as_numpy_dtype, copy=False)


def is_finite(result: Array) -> bool:
    return bool(np.isfinite(result).all())


def start(
    engine: Engine, name: str, tensor: Array | tf.Tensor, sum_for: SumFor, results: Results
) -> Callable[[], Array]:
    return results.start(engine, np.asarray(tensor), sum_for)


def assign(variables: Sequence[Variable], function: Callable[[list[Array]], list[Array]]) -> None:
    values = _on_host(function, [dense(variable)[0] for variable in variables])
    for variable, value in zip(variables, values, strict=True):
        value.set_shape(variable.shape)  # a graph has lost it
        variable.assign(value)


def _on_host(
    function: Callable[[list[Array]], list[Array]], tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    check_usable()
    if tf.executing_eagerly():
        return [*map(_as_tensor, function([*map(_compat.view_of, tensors)]))]

    def run(*arrays: Array) -> list[object]:
        return [True, *function([*map(np.asarray, arrays)])]

    return _call_in_order(run, tensors, tensors)[1:]


def allreduce(tensor: tf.Tensor, how: Reduction) -> tf.Tensor:
    if tensor.dtype.is_complex and how.is_linear:
        parts = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])
        return tf.complex(*tf.unstack(allreduce(parts, how)))

    def forward(array: Array) -> Array:
        if not (how.is_linear and tensor.dtype.is_floating):
            return how.of(array)
        return Results().start(how.group.engine, array, cast(SumFor, how.operation_for))()

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        if how.is_linear:
            return allreduce(gradient, how.for_gradients())
        found = _on_host(lambda both: [how.gradient(*both), both[1]], [tensor, gradient])
        return tf.ensure_shape(found[0], tensor.shape)

    return _differentiable(tensor, tensor.shape, forward, backward)


def reducescatter(tensor: tf.Tensor, how: Reduction) -> tf.Tensor:
    def forward(array: Array) -> Array:
        rows = how.own_rows(array.shape)
        return how.of(array)[rows]

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        assert isinstance(how.among, ProcessSet)
        return allgather(gradient * how.scatter_factor, how.among, name_of_gradient(how.name))

    return _differentiable(tensor, _any_rows(tensor), forward, backward)


def broadcast(tensor: tf.Tensor, among: ProcessSet, root_rank: int, name: str | None) -> tf.Tensor:
    def forward(array: Array) -> Array:
        root, copy = root_in(group := members(among), root_rank), array.copy()
        own = name_for(name, "broadcast", group)
        operation = group.engine.broadcast(own, (copy.dtype, copy.shape), root)
        return Handle(group.engine, operation, copy).wait()

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        mean = allreduce(gradient, Reduction(among, Op.Average, name_of_gradient(name)))
        return mean if _api.rank() == root_rank else tf.zeros_like(mean)

    return _differentiable(tensor, tensor.shape, forward, backward)


def allgather(tensor: tf.Tensor, among: ProcessSet, name: str | None) -> tf.Tensor:
    def forward(array: Array) -> Array:
        return collectives.start_allgather(members(among), array, name).wait()[0]

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        own = tf.shape(tensor)[0] if tensor.shape.rank != 0 else tf.constant(1)
        lengths = allgather(own, among, name and f"{name}/lengths()")
        first = tf.reduce_sum(lengths[: members(among).rank])
        mean = allreduce(gradient, Reduction(among, Op.Average, name_of_gradient(name)))
        return tf.reshape(mean[first : first + own], tf.shape(tensor))

    return _differentiable(tensor, _any_rows(tensor), forward, backward)


def alltoall(
    tensor: tf.Tensor, splits: object, among: ProcessSet, name: str | None
) -> tuple[tf.Tensor, tf.Tensor]:
    if not (given := dense(np.empty(0, "i4") if splits is None else splits)[0]).dtype.is_integer:
        raise ConfigError(f"alltoall: splits must be whole numbers, not {given.dtype.name}")

    def forward(both: list[Array]) -> list[Array]:
        return [*collectives.start_alltoall(members(among), both[0], both[1], name).wait()]

    def call(x: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable[..., tf.Tensor]]:
        rows, counts = _on_host(forward, [x, tf.cast(given, tf.int32)])

        def backward(gradient: tf.Tensor, _: object) -> tf.Tensor:
            return alltoall(dense(gradient)[0], counts, among, name_of_gradient(name))[0]

        return (tf.ensure_shape(rows, _any_rows(x)), tf.ensure_shape(counts, [None])), backward

    rows, counts = tf.custom_gradient(call)(tensor) if tensor.dtype.is_floating else call(tensor)[0]
    return rows, counts


def number(read: Callable[[], int]) -> tf.Tensor:
    (found,) = _on_host(lambda _: [np.array(read(), np.int32)], [tf.constant(0)])
    return tf.ensure_shape(found, ())


def _any_rows(tensor: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape([None]).concatenate(tensor.shape[1:])


def _call_in_order(
    run: Callable[..., list[object]], inputs: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Has a graph call `run`, which returns a flag and arrays of those tensors' types.

    Calls are matched by their order, but branches and nested functions keep theirs only where they
    share a variable.
    """
    with tf.control_dependencies([_sequence_number().assign_add(1, read_value=False)]):
        outputs = tf.numpy_function(run, inputs, [tf.bool, *(each.dtype for each in like)])
    with tf.control_dependencies(outputs := tf.nest.flatten(outputs)):
        _sequence_number().assign_add(1, read_value=False)
    return list(outputs)


@functools.cache
def _sequence_number() -> tf.Variable:
    with tf.init_scope(), tf.device("/cpu:0"):
        return tf.Variable(0, False, dtype=tf.int64)


def _differentiable(
    tensor: tf.Tensor,
    shape: tf.TensorShape,
    forward: Callable[[Array], Array],
    backward: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    def call(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        (result,) = _on_host(lambda arrays: [forward(arrays[0])], [x])
        return tf.ensure_shape(result, shape), lambda gradient: backward(dense(gradient)[0])

    return tf.custom_gradient(call)(tensor) if tensor.dtype.is_floating else call(tensor)[0]


def _as_tensor(array: Array) -> tf.Tensor:
    if array.dtype.kind == "f" and array.size and not array.ctypes.data % 64:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.convert_to_tensor(array)
