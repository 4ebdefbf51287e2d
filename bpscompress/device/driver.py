"""What is needed of libcuda: contexts, memory, copies and events."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .._errors import Error

DEFAULT_STREAM = 1
NOT_READY = 600

_started = threading.local()  # by device: whether this thread has copies under way

Result = TypeVar("Result")

_NON_BLOCKING, _OUT_OF_MEMORY = 1, 2
_DEVICE_OF_POINTER = 9
_ARGUMENTS: dict[str, list[type["ctypes._CData"]]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, c_void_p],
    "cuDeviceGetCount": [c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemsetD8Async": [c_uint64, ctypes.c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventSynchronize": [c_void_p],
}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Error("CUDA: no NVIDIA driver is installed (libcuda.so.1)") from None
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    _require(library, "cuInit", library.cuInit(0))
    return library


def _require(library: ctypes.CDLL, name: str, status: int) -> None:
    if status:
        text = c_char_p()
        library.cuGetErrorString(status, byref(text))
        raise Error(f"CUDA: {(text.value or b'unknown error').decode()} ({status}), in {name}")


def call(name: str, *arguments: object, or_else: int = 0) -> bool:
    """Returns False for the status `or_else`, and raises `Error` for any other but success."""
    library = _library()
    status = getattr(library, name)(*arguments)
    if status != or_else:
        _require(library, name, status)
    return not status


def made(name: str, *arguments: object, kind: type[c_uint64 | c_int] = c_uint64) -> int:
    """What a call gives back through its first argument."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value


def device_names() -> list[str]:
    names, room = [], ctypes.create_string_buffer(256)
    for device in range(made("cuDeviceGetCount", kind=c_int)):
        call("cuDeviceGetName", room, len(room), made("cuDeviceGet", device, kind=c_int))
        names.append(room.value.decode())
    return names


def device_of(pointer: int) -> int:
    return made("cuPointerGetAttribute", _DEVICE_OF_POINTER, pointer, kind=c_int)


@functools.cache
def _context(device: int) -> int:
    """The one that all frameworks share."""
    return made("cuDevicePrimaryCtxRetain", made("cuDeviceGet", device, kind=c_int))


@contextmanager
def on(device: int) -> Iterator[None]:
    """Leaves the thread as it was. Going back with cudaSetDevice would instead take memory on
    device 0 for every thread that had never chosen one."""
    call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        made("cuCtxPopCurrent_v2")


@functools.cache
def stream(device: int, _purpose: str) -> int:
    """It waits for no other stream unless it is told to."""
    with on(device):
        return made("cuStreamCreate", _NON_BLOCKING)


def _copy(device: int, name: str, *arguments: int) -> None:
    with on(device):
        call(name, *arguments, copies := stream(device, "copies"))
        call("cuStreamSynchronize", copies)


def finish_copies(device: int) -> None:
    """Waits for those that this thread has started, if there are any."""
    if vars(_started).pop(str(device), False):
        with on(device):
            call("cuStreamSynchronize", stream(device, "copies"))


def download(device: int, pointer: int, size: int) -> NDArray[np.uint8]:
    data = np.empty(size, np.uint8)
    if size:
        _copy(device, "cuMemcpyDtoHAsync_v2", data.ctypes.data, pointer, size)
    return data


def upload(device: int, pointer: int, data: NDArray[np.generic]) -> None:
    data = np.ascontiguousarray(data)
    if data.size:
        _copy(device, "cuMemcpyHtoDAsync_v2", pointer, data.ctypes.data, data.nbytes)


def with_room(allocating: Callable[[], Result]) -> Result:
    """If that raises `MemoryError`, the frameworks give up the memory that they hold in reserve,
    and it gets another try."""
    try:
        return allocating()
    except MemoryError:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
    try:
        return allocating()
    except MemoryError:
        raise Error("CUDA: out of memory, for the compression state or its buffers") from None


def _allocated(size: int) -> int:
    pointer = c_uint64()
    if not call("cuMemAlloc_v2", byref(pointer), size, or_else=_OUT_OF_MEMORY):
        raise MemoryError
    return pointer.value


class Memory:
    """Bytes on a device: a copy of `data`, or zeros."""

    pointer = 0

    def __init__(self, device: int, size: int, data: NDArray[np.generic] | None = None) -> None:
        self.device, self.size, self._pid = device, size, os.getpid()
        if not size:
            return
        with on(device):
            self.pointer = with_room(functools.partial(_allocated, size))
        if data is None:
            self.clear()
        else:
            upload(device, self.pointer, data)

    def clear(self) -> "Memory":
        if self.size:
            _copy(self.device, "cuMemsetD8Async", self.pointer, 0, self.size)
        return self

    def start_copy_of(self, source: "Memory") -> None:
        """Other copies see the result at once, and kernels after `finish_copies`."""
        if self.size:
            with on(self.device):
                copies = stream(self.device, "copies")
                call("cuMemcpyDtoDAsync_v2", self.pointer, source.pointer, self.size, copies)
            setattr(_started, str(self.device), True)

    def to_host(self) -> NDArray[np.uint8]:
        return download(self.device, self.pointer, self.size)

    def __reduce__(self) -> tuple[type["Memory"], tuple[int, int, NDArray[np.uint8]]]:
        """A copy must not free this memory too."""
        return Memory, (self.device, self.size, self.to_host())

    def __del__(self) -> None:
        # At exit the driver, or this module's names, may have gone first.
        with suppress(Exception):
            if self.pointer and self._pid == os.getpid():
                with on(self.device):
                    call("cuMemFree_v2", self.pointer)
