"""What this package uses of MXNet's objects, which have no annotations of their own."""

from collections.abc import Mapping, Sequence
from ctypes import c_void_p
from typing import Protocol

from numpy.typing import DTypeLike

from ..compression.partition import Array
from ..device.arrays import MXNetArray

Index = int | str  # how an optimizer knows a parameter


class NDArray(MXNetArray, Protocol):
    dtype: DTypeLike
    handle: c_void_p
    shape: tuple[int, ...]
    size: int
    stype: str
    writable: bool

    def __iadd__(self, other: "NDArray") -> "NDArray": ...
    def __setitem__(self, key: slice, value: float) -> None: ...
    def as_in_context(self, context: object) -> "NDArray": ...
    def as_nd_ndarray(self) -> "NDArray": ...
    def asnumpy(self) -> Array: ...
    def astype(self, dtype: DTypeLike, copy: bool) -> "NDArray": ...
    def copy(self) -> "NDArray": ...
    def copyto(self, array_or_context: object) -> "NDArray": ...
    def tostype(self, stype: str) -> "NDArray": ...
    def wait_to_read(self) -> None: ...


class GluonParameter(Protocol):
    dtype: DTypeLike
    grad_req: str
    lr_mult: float
    name: str
    shape: tuple[int, ...]

    def list_ctx(self) -> Sequence[object]: ...
    def list_data(self) -> Sequence[NDArray]: ...
    def list_grad(self) -> Sequence[NDArray]: ...
    def zero_grad(self) -> None: ...


class Optimizer(Protocol):
    aggregate_num: int
    begin_num_update: int
    clip_gradient: float | None
    idx2name: Mapping[Index, str]
    num_update: int
    param_dict: Mapping[Index, GluonParameter]
    rescale_grad: float

    def create_state(self, index: Index, weight: NDArray) -> object: ...
    def create_state_multi_precision(self, index: Index, weight: NDArray) -> object: ...
    def update(self, *arguments: object) -> None: ...
    def update_multi_precision(self, *arguments: object) -> None: ...
