"""Tensors as the core's arrays, and operations that run on them in place."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from .. import algorithms
from .._errors import ConfigError
from ..algorithms.base import SumFor, Wait
from ..algorithms.space import HOST, Space
from ..compression import cuda
from ..compression.partition import Array
from ..device.arrays import bfloat16
from ..exchange.catalog import TensorMetadata
from ..exchange.engine import Engine
from ..exchange.operations import Operation
from ._import import Tensor, torch
from ._sharding import is_sharded, local, refuse_other_sharding


def checked(name: str, tensor: object, may_be_sharded: bool = False) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise ConfigError(f"{name}: expected a tensor, not {type(tensor).__name__}")
    refuse_other_sharding(name, tensor)
    if is_sharded(tensor) and not may_be_sharded:
        raise ConfigError(
            f"{name} is a DTensor, as under FSDP2. Only LocalSteps, DistributedOptimizer and "
            "broadcast_parameters take those; elsewhere pass its to_local() or full_tensor()"
        )
    return tensor


def as_array(name: str, tensor: Tensor) -> Array:
    """A view, for a tensor on the CPU."""
    try:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy()).view(bfloat16())
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{name}: cannot exchange this tensor: {error}") from None


def as_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array.view("i2") if dtype == torch.bfloat16 else array).view(dtype)


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is None


class StagedTensor:
    """A tensor, and the array that an operation works on in its place."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.tensor = checked(name, tensor, may_be_sharded=True)
        if tensor.layout != torch.strided:
            raise ConfigError(f"{name}: a sparse tensor cannot hold a result; call to_dense()")
        own = local(tensor) if tensor.requires_grad or is_sharded(tensor) else tensor
        own = self._target = torch.view_as_real(own) if own.dtype.is_complex else own
        if not own.is_contiguous() and any(
            stride == 0 and length > 1
            for stride, length in zip(own.stride(), own.shape, strict=True)
        ):
            raise ConfigError(f"{name}: the tensor's elements share memory; pass a clone()")
        found = None
        if on_gpu(own):
            found = cuda.find(name, own := own.contiguous())
        elif not own.is_cpu:
            own = own.cpu()
        self._worked_on, self.array = own, found or as_array(name, own)

    def copy_back(self) -> None:
        if self._worked_on is not self._target:
            self._target.copy_(self._worked_on)
            self._worked_on = self._target


class TorchTensor(algorithms.Tensor):
    """A tensor that is lent to an algorithm."""

    def __init__(self, name: str, tensor: Tensor | StagedTensor) -> None:
        self._name, self._given = name, tensor
        self.tensor = tensor.tensor if isinstance(tensor, StagedTensor) else tensor

    @cached_property
    def metadata(self) -> TensorMetadata:
        own = self.real()
        return as_array(self._name, own.new_empty(0, device="cpu")).dtype, tuple(own.shape)

    @property
    def space(self) -> Space:
        from ._space import DeviceSpace  # which lends these tensors in turn

        return HOST if self.tensor.is_cpu else DeviceSpace(self.tensor.device)

    def read(self) -> Array:
        return as_array(self._name, self.real().cpu())

    def write(self, values: Array) -> None:
        is_bfloat16 = values.dtype.name == "bfloat16"
        self.assign(as_tensor(values, torch.bfloat16) if is_bfloat16 else torch.from_numpy(values))

    def assign(self, values: Tensor) -> None:
        own = self.real()
        if values.data_ptr() != own.data_ptr():  # which it is for a view that was read
            own.copy_(values)

    def start(self, engine: Engine, sum_for: SumFor) -> Wait:
        return InPlace(engine, self._name, self._given, sum_for).wait

    def real(self) -> Tensor:
        own = local(self.tensor)
        return torch.view_as_real(own) if own.is_complex() else own


class InPlace:
    """An operation under way on a tensor, which is to be left alone until `wait` returns."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        tensor: Tensor | StagedTensor,
        operation_for: Callable[[TensorMetadata], Operation],
    ) -> None:
        self._engine = engine
        self._staged = tensor if isinstance(tensor, StagedTensor) else StagedTensor(name, tensor)
        self.tensor, array = self._staged.tensor, self._staged.array
        self._operation = operation_for((array.dtype, array.shape))
        engine.start(self._operation, array)

    def done(self) -> bool:
        return self._operation.future.done

    def wait(self) -> Tensor:
        self._engine.wait(self._operation)
        self._staged.copy_back()
        return self.tensor
