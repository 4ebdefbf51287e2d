"""An algorithm's arrays as tensors on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from .. import algorithms
from .._log import log
from ..algorithms.space import HOST, Batch, Space
from ..compression import cuda
from ..compression.partition import Array, Partition
from ..device.arrays import DeviceArray
from ._import import Tensor, torch
from ._sharding import local
from ._tensors import TorchTensor, as_array, as_tensor, on_gpu


@dataclass(frozen=True)
class _Resident:
    values: Tensor

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.values.cpu().numpy(), dtype)


@dataclass(frozen=True)
class DeviceSpace(Space):
    """Each operator is a kernel of its own, so no multiplication is fused with an addition."""

    device: torch.device
    xp = torch
    batch_size = 1 << 26  # enough partitions to fill a large GPU

    def empty(self, size: int, dtype: DTypeLike) -> Tensor:
        return torch.empty(size, dtype=getattr(torch, np.dtype(dtype).name), device=self.device)

    def cast(self, values: Tensor, dtype: object) -> Tensor:
        assert isinstance(dtype, torch.dtype)
        return values.to(dtype)

    def from_host(self, array: Array) -> Tensor:
        return as_tensor(array, getattr(torch, array.dtype.name)).to(self.device)

    def to_host(self, values: Tensor) -> Array:
        return as_array("an algorithm's array", values.cpu())

    def stored(self, values: Tensor) -> Array:
        return cast(Array, _Resident(values))

    def restored(self, state: Array) -> Tensor:
        if isinstance(resident := cast(object, state), _Resident):
            return resident.values.to(self.device)
        return self.from_host(state)

    def read(self, tensor: algorithms.Tensor, writable: bool = False) -> Tensor:
        assert isinstance(tensor, TorchTensor)
        return tensor.real().to(self.device).contiguous()

    def write(self, tensor: algorithms.Tensor, values: Tensor) -> None:
        assert isinstance(tensor, TorchTensor)
        tensor.assign(values)

    def runs(self, codec: Partition) -> bool:
        return codec.size > 0 and codec.has_cuda_kernel and cuda.usable(self.device.index)

    def encode(self, batch: Batch, values: Tensor) -> bool:
        whole = _whole_around(batch, values)
        return not cuda.encode([cuda.Encoding(codec, whole, out, None) for codec, out in batch])

    def decode(self, batch: Batch, out: Tensor, divisor: int = 1) -> bool:
        whole = _whole_around(batch, out)
        return not cuda.decode([cuda.Decoding(codec, whole, x, divisor) for codec, x in batch])

    def subtract_decoded(self, batch: Batch, values: Tensor) -> None:
        self.decode(batch, decoded := torch.empty_like(values))
        values -= decoded


def space_for(weights: Sequence[Tensor], offload: bool | None) -> Space:
    """For two float32 copies of these."""
    if offload or not weights or not on_gpu(weights[0]):
        return HOST
    device, needed = weights[0].device, 8 * sum(local(each).numel() for each in weights)
    if offload is None and needed > torch.cuda.get_device_properties(device).total_memory / 4:
        log.info("local steps keep their copies of the weights on the host; see offload=")
        return HOST
    return DeviceSpace(device)


def _whole_around(batch: Batch, values: Tensor) -> DeviceArray:
    """The kernels find a partition by its place in the whole, of which only the batch exists."""
    found = cuda.find("an algorithm's array", values)
    assert found is not None
    found.wait()
    return replace(found, pointer=found.pointer - batch[0].codec.span.start * values.itemsize)
