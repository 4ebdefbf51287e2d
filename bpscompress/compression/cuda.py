"""Runs partitions on a GPU, many to a launch, where the build and the device allow it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from .._errors import Error
from ..device import driver
from ..device.arrays import DeviceArray
from ..device.protocols import recognise
from .partition import Partition
from .state import State, lr_ratio, on_device
from .user_kernel import UserKernel

if TYPE_CHECKING:
    from ._cuda import DecodeRecord, EncodeRecord, Queue

NOT_BUILT = "this build has no CUDA kernels, which need nvcc at installation"

# The queue's buffers last, so they are bounded: for one launch's payloads, and its elements.
_LAUNCH_PAYLOAD_BYTES, _LAUNCH_ELEMENTS = 1 << 26, 1 << 27

_lock = Lock()
_queues: dict[int, "tuple[Queue, Lock] | str"] = {}  # for each device, or why it has none
_said: set[str] = set()


class Encoding(NamedTuple):
    partition: Partition
    array: DeviceArray  # the whole tensor
    payload: memoryview
    lr: float | None
    scale: float = 1.0
    old: State | None = None  # from `Partition.open_round`

    def record(self) -> "EncodeRecord":
        """Moves the state to the device, and returns what `Partition.encode` gives its kernel."""
        part, array, payload, lr, scale, old = self
        assert not isinstance(part.kernel, UserKernel)
        state, momentum, residual = part.state, 0, 0
        if part.spec.mu is not None:
            state.momentum = on_device(state.momentum, array.device, part.size)
            momentum = state.momentum.pointer
        if part.feeds_back(lr):
            state.residual = on_device(state.residual, array.device, part.size)
            residual = state.residual.pointer
        return (
            part.kernel.address,
            array.pointer + part.span.start * array.dtype.itemsize,
            part.type,
            payload,
            state.round % 2**32,
            scale,
            part.spec.mu or 0.0,
            momentum,
            lr_ratio(state.lr, lr),
            residual,
            state.owed,
            part.sender,
            _pointer(old.momentum) if old else 0,
            _pointer(old.residual) if old else 0,
        )


class Decoding(NamedTuple):
    partition: Partition
    array: DeviceArray
    payload: memoryview
    divisor: float = 1.0
    scale: float = 1.0

    def record(self) -> "DecodeRecord":
        part, array, payload, divisor, scale = self
        assert not isinstance(part.kernel, UserKernel)
        pointer = array.pointer + part.span.start * array.dtype.itemsize
        saturate = part.type == "float16" and part.saturates
        return part.kernel.address, payload, pointer, part.type, divisor, scale, saturate


Item = TypeVar("Item", Encoding, Decoding)


@cache
def built_for() -> str | None:
    """The version of CUDA that the kernels were built with, if they were."""
    try:
        from . import _cuda
    except ImportError:
        return None
    return f"{_cuda.RUNTIME // 1000}.{_cuda.RUNTIME % 1000 // 10}"


def why_off(device: int) -> str | None:
    queue = _queue(device)
    return queue if isinstance(queue, str) else None


def usable(device: int) -> bool:
    """Warns once if the kernels cannot run there."""
    if reason := why_off(device):
        _warn_once(f"arrays on a GPU are copied through the host, since {reason}")
    return not reason


def find(name: str, array: object) -> DeviceArray | None:
    """None for what is not on a GPU. Warns once if it will be slower than it could be."""
    found = None if isinstance(array, np.ndarray) else recognise(name, array)
    if found and found.size and usable(found.device) and not _suits(found):
        _warn_once("arrays on a GPU are copied through the host unless aligned and in C order")
    return found


def takes(array: DeviceArray, partition: Partition) -> bool:
    """Whether a tensor with this partition can stay on its device."""
    return partition.has_cuda_kernel and _suits(array) and not why_off(array.device)


def encode(encodings: Sequence[Encoding]) -> list[Partition]:
    """Returns the partitions that were flagged."""
    flagged = []
    for device, launch in _launches(encodings):
        records = [each.record() for each in launch]
        driver.finish_copies(device)  # of the state, for a tentative round that could not read it
        with _running(device) as queue:
            results = driver.with_room(partial(queue.encode, records))
        for encoding, (finite, owed) in zip(launch, results, strict=True):
            encoding.partition.state.owed = owed
            encoding.partition.state.advance(encoding.lr, finite)
            if not finite:
                flagged.append(encoding.partition)
    return flagged


def decode(decodings: Sequence[Decoding]) -> list[Partition]:
    """Returns the partitions that were flagged. Writes nothing if any payload is damaged."""
    launches, flagged = list(_launches(decodings)), []
    if len(launches) > 1:
        _check(decodings)
    for device, launch in launches:
        records = [each.record() for each in launch]
        try:
            with _running(device) as queue:
                finite = driver.with_room(partial(queue.decode, records))
        except ValueError:
            _check(launch)  # for the tensor's name
            raise
        flagged += [each.partition for each, ok in zip(launch, finite, strict=True) if not ok]
    return flagged


def kernel_seconds(device: int) -> float:
    """The time in kernels since this was last asked, without the copies."""
    with _running(device) as queue:
        seconds, queue.seconds = queue.seconds, 0.0
    return seconds


def _pointer(floats: object) -> int:
    return floats.pointer if isinstance(floats, driver.Memory) else 0


def _suits(array: DeviceArray) -> bool:
    return array.size > 0 and array.contiguous and array.pointer % array.dtype.itemsize == 0


def _check(decodings: Sequence[Decoding]) -> None:
    for decoding in decodings:
        decoding.partition.check(decoding.payload)


def _launches(items: Sequence[Item]) -> Iterator[tuple[int, list[Item]]]:
    for device in {item.array.device for item in items}:
        launch: list[Item] = []
        size = elements = 0
        for item in (item for item in items if item.array.device == device):
            launch.append(item)
            size, elements = size + len(item.payload), elements + item.partition.size
            if size >= _LAUNCH_PAYLOAD_BYTES or elements >= _LAUNCH_ELEMENTS:
                yield device, launch
                launch, size, elements = [], 0, 0
        if launch:
            yield device, launch


def _queue(device: int) -> "tuple[Queue, Lock] | str":
    if device not in _queues:
        with _lock:
            if device not in _queues:
                _queues[device] = _new_queue(device)
    return _queues[device]


def _new_queue(device: int) -> "tuple[Queue, Lock] | str":
    if not (version := built_for()):
        return NOT_BUILT
    from . import _cuda

    try:
        with driver.on(device):
            return _cuda.Queue(), Lock()
    except (Error, RuntimeError) as error:
        return f"the kernels, built with CUDA {version}, cannot run on GPU {device}: {error}"


@contextmanager
def _running(device: int) -> Iterator["Queue"]:
    found = _queue(device)
    assert not isinstance(found, str)
    with found[1], driver.on(device):
        try:
            yield found[0]
        except RuntimeError as error:
            raise Error(f"CUDA: {error} on GPU {device}") from None


def _warn_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        warnings.warn(text, stacklevel=1)
