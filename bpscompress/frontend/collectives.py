"""Horovod's calls on arrays. A front end adds its type of tensor, and its way to differentiate."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from .. import _limits
from .._errors import ConfigError
from ..compression.dtypes import check_dtype
from ..compression.partition import Array
from ..exchange.catalog import TensorMetadata
from ..exchange.collectives import Fold, ScaledIntegerSum, Scatter
from ..exchange.gathers import as_rows
from ..exchange.operations import Operation
from ..exchange.signature import ALLTOALL, FOLDS, Signature
from ..runtime.group import Group
from .interface import name_for, name_of_gradient
from .options import Op
from .process_sets import ProcessSet, members

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A call whose result has a size that only its end tells."""

    def __init__(self, group: Group, operation: Operation, result: Callable[[], Result]) -> None:
        self._engine, self._operation, self._result = group.engine, operation, result
        self._engine.check()
        self._engine.submit(operation)

    def done(self) -> bool:
        return self._operation.future.done

    def wait(self) -> Result:
        self._engine.wait(self._operation)
        return self._result()


@dataclass(frozen=True)
class Reduction:
    among: Group | ProcessSet  # a set is looked up late, since a traced graph may outlast its job
    op: Op
    name: str | None
    scales: tuple[float, float] = (1.0, 1.0)
    priority: int = 0

    @property
    def group(self) -> Group:
        return members(self.among) if isinstance(self.among, ProcessSet) else self.among

    @property
    def is_linear(self) -> bool:
        return self.op in (Op.Average, Op.Sum)

    def operation_for(self, metadata: TensorMetadata) -> Operation:
        """One that works in place. Without a name, each call of this takes the next."""
        engine, (dtype, shape), scales = self.group.engine, metadata, self.scales
        check_dtype(self.name or "allreduce", dtype)
        is_scaled_integer = dtype.kind in "iu" and scales != (1, 1)
        if is_scaled_integer and not self.is_linear:
            raise ConfigError(
                f"{self.op.name} of {dtype} cannot be scaled; cast it to a float type"
            )
        name, average = name_for(self.name, "allreduce", self.group), self.op is Op.Average
        if not self.is_linear:
            signature = _signature(self.group, name, FOLDS[self.op.name], dtype.name, shape)
            _limits.check_size(name, shape, dtype.itemsize, signature.partition_bytes)
            return Fold(signature, dtype.itemsize, self.priority, scales)
        if not is_scaled_integer:
            return engine.sum(name, metadata, average, None, self.priority, *scales)
        wide = engine.sum(name, (np.dtype(np.int64), shape), False, None, self.priority)
        operation = ScaledIntegerSum(
            wide.signature, wide.partitions, self.group.size, None, self.priority, 1.0, 1.0
        )
        operation.factors = scales[0], scales[1] / (self.group.size if average else 1)
        return operation

    def of(self, array: Array) -> Array:
        """Waits for the result, which is a new array."""
        result = np.array(array, order="C")
        operation = self.operation_for((result.dtype, result.shape))
        self.group.engine.start(operation, result)
        self.group.engine.wait(operation)
        return result

    def for_gradients(self) -> "Reduction":
        """Of a linear one."""
        return replace(self, name=name_of_gradient(self.name))

    def gradient(self, own: Array, upstream: Array) -> Array:
        """For one that is not linear. Workers that tie for the least or the greatest share it."""

        def over_all(op: Op, array: Array) -> Array:
            return Reduction(self.among, op, name_of_gradient(self.name)).of(array)

        x = own.astype(np.float64) * self.scales[0]
        total = over_all(Op.Sum, upstream.astype(np.float64)) * math.prod(self.scales)
        if self.op is Op.Product:
            is_zero, factor = x == 0, np.where(x == 0, 1, x)
            zeros = over_all(Op.Sum, is_zero.astype(np.float64))
            share = over_all(Op.Product, factor) / factor * (zeros == is_zero)
        else:
            has_won = (x == over_all(self.op, x)).astype(np.float64)
            share = has_won / np.maximum(over_all(Op.Sum, has_won), 1)
        return np.asarray(total * share).astype(own.dtype)

    def own_rows(self, shape: Sequence[int]) -> slice:
        """Those that `reducescatter` leaves this worker. The first workers get any odd ones."""
        if not self.is_linear:
            raise ConfigError(f"reducescatter takes op=Average or op=Sum, not {self.op.name}")
        if not len(shape):
            raise ConfigError("reducescatter splits the first dimension, so it takes no scalar")
        (each, rest), rank = divmod(shape[0], self.group.size), self.group.rank
        return slice(rank * each + min(rank, rest), (rank + 1) * each + min(rank + 1, rest))

    @property
    def scatter_factor(self) -> float:
        """What Horovod multiplies the gathered gradients of a `reducescatter` by."""
        return math.prod(self.scales) * (self.group.size if self.op is Op.Sum else 1)


def start_allgather(group: Group, array: Array, name: str | None) -> Pending[tuple[Array, slice]]:
    """It gives the members' arrays, joined, and the rows that are this worker's."""
    operation, joined = group.engine.gather(array, name_for(name, "allgather", group))

    def result() -> tuple[Array, slice]:
        first = sum(operation.units[: group.rank])
        return joined(), slice(first, first + operation.units[group.rank])

    return Pending(group, operation, result)


def start_alltoall(
    group: Group, array: Array, splits: object, name: str | None
) -> Pending[tuple[Array, Array]]:
    """It gives the rows that this worker gets, and how many have come from each member."""
    label = name or "alltoall"
    if not array.ndim:
        raise ConfigError(f"{label} splits the first dimension, so it takes no scalar")
    rows = _checked_splits(label, splits, len(array), group.size)
    own, dtype, rest = as_rows(label, array)
    name = name_for(name, "alltoall", group)
    signature = _signature(group, name, ALLTOALL, str(dtype), (-1, *rest))
    operation = Scatter(signature, own, rows, math.prod(rest) * dtype.itemsize)

    def result() -> tuple[Array, Array]:
        received = operation.received.view(dtype).reshape(sum(operation.rows), *rest)
        return received, np.array(operation.rows, np.int32)

    return Pending(group, operation, result)


def names_of_parts(name: str | None, tensors: object, call: str) -> list[str | None]:
    """For a call on a list of tensors."""
    if not isinstance(tensors, list | tuple):
        raise ConfigError(f"grouped_{call} takes a list of tensors; for one, use {call}")
    return [name and f"{name}/{index}" for index in range(len(tensors))]


def _signature(group: Group, name: str, call: str, dtype: str, shape: tuple[int, ...]) -> Signature:
    group.engine.check()
    return Signature(group.engine.admit(name), call, dtype, shape, group.engine.partition_bytes)


def _checked_splits(label: str, splits: Any, rows: int, workers: int) -> list[int]:
    try:
        counts = [] if splits is None else [*map(operator.index, splits)]
    except TypeError:
        raise ConfigError(f"{label}: splits must be whole numbers, not {splits!r}") from None
    if not counts:
        if rows % workers:
            raise ConfigError(
                f"{label}: {rows} rows cannot be split equally among {workers} workers; pass splits"
            )
        return [rows // workers] * workers
    if len(counts) != workers or min(counts) < 0 or sum(counts) != rows:
        raise ConfigError(
            f"{label}: splits must have a count from 0 for each of {workers} workers, and add up "
            f"to the {rows} rows, unlike {counts}"
        )
    return counts
