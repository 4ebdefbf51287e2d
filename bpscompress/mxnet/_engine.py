"""Runs operations on NDArrays as part of MXNet's engine.

The engine starts an operation when its array has been computed, and holds back whatever reads
the array until the result is in it. So an exchange overlaps the rest of the backward pass.
MXNet's Python API cannot add such an operation, so this calls its C library. That has been run
with MXNet 1.9.1. Any other release, or a build that lacks a symbol, waits for each array instead.
"""

import atexit
import ctypes
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_void_p
from functools import partial
from threading import Lock
from types import SimpleNamespace
from typing import cast

import numpy as np

from .._errors import ConfigError, Error, JobError, MismatchError
from ..compression import cuda
from ..compression.partition import Array
from ..device.arrays import DeviceArray, gpu_of_ndarray
from ..exchange.catalog import TensorMetadata
from ..exchange.engine import Engine
from ..exchange.operations import Operation, Sum
from ..runtime.default import default_job, is_initialized
from ..runtime.process import leave_first_at_exit
from ._import import mx
from ._types import NDArray

_LIB = mx.base._LIB
_REORDER = "_ZNK5mxnet7NDArray20Reorder2DefaultAsyncEv"  # NDArray::Reorder2DefaultAsync()
_NEW_ERROR = "_ZNSt13runtime_errorC1EPKc"  # std::runtime_error::runtime_error(const char*)
_DELETE_ERROR = "_ZNSt13runtime_errorD1Ev"
_GET_ENGINE = "_ZN5mxnet6Engine3GetEv"
_LIST_ERROR = (  # ThreadedEngine::AddToGlobalExceptions(const shared_ptr<exception_ptr>&)
    "_ZN5mxnet6engine14ThreadedEngine21AddToGlobalExceptions"
    "ERKSt10shared_ptrINSt15__exception_ptr13exception_ptrEE"
)
_ALLOCATE, _FREE = "_Znwm", "_ZdlPv"  # operator new and operator delete
_SYMBOLS = _REORDER, _NEW_ERROR, _DELETE_ERROR, _GET_ENGINE, _LIST_ERROR, _ALLOCATE, _FREE
_ERROR_LIST_BYTES = 2**24  # for a million errors. Only the pages that are used take memory
_CPU = (ctypes.c_int32 * 2)(1, 0)
_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)

USES_ENGINE = (
    mx.__version__.startswith("1.9.")
    and os.environ.get("MXNET_ENGINE_TYPE") != "NaiveEngine"
    and all(hasattr(_LIB, symbol) for symbol in _SYMBOLS)
)

_sequence_numbers = itertools.count(1)
# By sequence number, until a callback has returned.
_pushed: dict[int, tuple[Engine, Operation, NDArray, TensorMetadata]] = {}
_started: set[int] = set()
_reporting = Lock()  # MXNet has no lock for its list of errors


def checked(name: str, array: object) -> NDArray:
    if not isinstance(array, mx.nd.NDArray):
        raise ConfigError(f"{name}: expected an NDArray, not {type(array).__name__}")
    return cast(NDArray, array)


def metadata_of(name: str, array: NDArray) -> TensorMetadata:
    if not checked(name, array).writable:
        raise ConfigError(f"{name}: the array is read-only, and the result is written in place")
    return np.dtype(array.dtype), array.shape


def start(
    engine: Engine, operation: Operation, array: NDArray, metadata: TensorMetadata
) -> Callable[[], None]:
    """Once the function that this returns has been called, reads of the array see its result."""
    dense = _within_reach(operation, array)
    if USES_ENGINE:
        _push(engine, operation, dense, metadata)
    else:
        dense.wait_to_read()
        operation.bind(_view(dense, _waiting_pointer(dense), metadata))
        engine.submit(operation)

    def finish() -> None:
        if not USES_ENGINE:
            engine.wait(operation)
        if dense is not array:
            with mx.autograd.pause():
                dense.copyto(array)

    return finish


def _within_reach(operation: Operation, array: NDArray) -> NDArray:
    """The array itself, or a copy that is dense, and on the host unless CUDA kernels take it."""
    gpu = gpu_of_ndarray(array)
    stays = gpu is None or (
        isinstance(operation, Sum) and operation.has_cuda_kernel and cuda.usable(gpu)
    )
    if array.stype == "default" and stays:
        return array
    with mx.autograd.pause():
        dense = array if array.stype == "default" else array.tostype("default")
        return dense if stays else dense.copyto(mx.cpu())


def _push(engine: Engine, operation: Operation, array: NDArray, metadata: TensorMetadata) -> None:
    engine.submit(
        operation
    )  # its position in the queue follows the program, not the engine's order
    number = next(_sequence_numbers)
    _pushed[number] = engine, operation, array, metadata
    # An earlier operator may leave the array in one of MKL-DNN's blocked layouts.
    if gpu_of_ndarray(array) is None:
        getattr(_LIB, _REORDER)(array.handle)
    mx.base.check_call(
        _LIB.MXEnginePushAsyncND(
            _START, c_void_p(number), _DISCARD, _CPU, None, 0, byref(array.handle), 1,
            None, 0, b"bpscompress", ctypes.c_bool(False),
        )
    )  # fmt: skip


def _start(_context: int, completion: int, number: int) -> None:
    """Runs on one of the engine's threads, once the array is ours."""
    engine, operation, array, metadata = _pushed[number]
    _started.add(number)
    # The completion lives on the engine's stack, as three words: callback, engine, parameter.
    words = tuple((c_void_p * 3).from_address(completion))
    try:
        if not operation.future.done:
            engine.pipeline.release(operation, _view(array, _current_pointer(array), metadata))
    except Exception as error:
        engine.pipeline.abort(f"cannot read {operation.signature.name!r}: {error}")
    # Last, since a failure may complete it at any moment, and then the array is no longer ours.
    operation.future.then(partial(_complete, words, array))
    del _pushed[number]


def _discard(number: int) -> None:
    """Runs when the engine is done with an operation, even one that it skipped because the array's
    own computation failed. Peers must then neither wait for it nor apply what the array holds."""
    if (unstarted := _pushed.get(number)) and number not in _started:
        engine, operation, _, _ = unstarted
        name = operation.signature.name
        if not operation.future.done:  # as one that was withdrawn is
            engine.pipeline.abort(f"could not compute {name!r}: an operator failed")
        del _pushed[number]
    _started.discard(number)


_START = _Callback(_start)
_DISCARD = ctypes.CFUNCTYPE(None, c_void_p)(_discard)


def _complete(words: tuple[int, int, int], _kept_alive: NDArray, error: Error | None) -> None:
    callback, engine, parameter = words
    if error is None:
        _Callback(callback)(engine, parameter, None)
        return
    text = f"bpscompress.{type(error).__name__}: {error}"
    native = ctypes.create_string_buffer(64)
    getattr(_LIB, _NEW_ERROR)(native, text.encode(errors="backslashreplace"))
    with _reporting:
        _Callback(callback)(engine, parameter, ctypes.addressof(native))
    getattr(_LIB, _DELETE_ERROR)(native)


def _reserve_room_for_errors() -> None:
    """The engine lists each error in a `std::vector`, which every operation on a failed array
    searches, with no lock. If the vector moves meanwhile, the search misses and appends too, which
    corrupts the heap. A failed job adds an error for each array, so the vector must never move."""
    get_engine = ctypes.CFUNCTYPE(c_void_p)((_GET_ENGINE, _LIB))
    # As for the library's own calls, an allocator that was preloaded comes first.
    heap = process if hasattr(process := ctypes.CDLL(None), _ALLOCATE) else _LIB
    allocate = ctypes.CFUNCTYPE(c_void_p, ctypes.c_size_t)((_ALLOCATE, heap))
    free = ctypes.CFUNCTYPE(None, c_void_p)((_FREE, heap))
    # Adding an empty entry to a blank stand-in for the engine shows where the vector is.
    blank = (ctypes.c_size_t * 512)()
    getattr(_LIB, _LIST_ERROR)(blank, (c_void_p * 2)())
    index = next(index for index, word in enumerate(blank) if word)
    free(blank[index])

    vector = (ctypes.c_size_t * 3).from_address(get_engine() + index * ctypes.sizeof(c_void_p))
    begin, end, limit = vector
    if limit - begin < _ERROR_LIST_BYTES:
        room = allocate(_ERROR_LIST_BYTES)
        ctypes.memmove(room, begin, end - begin)
        vector[:] = [room, room + end - begin, room + _ERROR_LIST_BYTES]
        free(begin)


def _current_pointer(array: NDArray) -> int:
    """Unlike MXNDArrayGetData, DLPack never waits on the engine, as an operation must not."""
    tensor = c_void_p()
    mx.base.check_call(_LIB.MXNDArrayToDLPack(array.handle, byref(tensor)))
    assert tensor.value is not None
    pointer = c_void_p.from_address(tensor.value).value
    mx.base.check_call(_LIB.MXNDArrayCallDLPackDeleter(tensor))
    return pointer or 0


def _waiting_pointer(array: NDArray) -> int:
    pointer = c_void_p()
    mx.base.check_call(_LIB.MXNDArrayGetData(array.handle, byref(pointer)))
    _LIB.MXNDArrayWaitToWrite(array.handle)
    return pointer.value or 0


def _view(array: NDArray, pointer: int, metadata: TensorMetadata) -> Array | DeviceArray:
    dtype, shape = metadata
    if 0 in shape:
        return np.empty(shape, dtype)
    if (gpu := gpu_of_ndarray(array)) is not None:
        # An operator waits for its stream before the engine counts it as done.
        return DeviceArray(pointer, gpu, dtype, shape, owner=array)
    interface = {"version": 3, "data": (pointer, False), "typestr": dtype.str, "shape": shape}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _raised_by_a_read(kind: type[Error], text: str) -> Error:
    reason = text.partition(": ")[2]
    if is_initialized():
        (engine := default_job().engine).failure_raised |= kind is JobError
        engine.pipeline.disputes.unread.discard(reason)
    return kind(reason)


def _settle_before_fork() -> None:
    """MXNet's own fork handler waits for the engine while it holds the GIL, which we need."""
    job = default_job() if is_initialized() else None
    raised = job is not None and job.engine.failure_raised
    try:
        with suppress(JobError):  # the job keeps its failure, and the next call raises it
            mx.nd.waitall()
    finally:
        if job is not None:
            job.engine.failure_raised = raised
        deadline = time.monotonic() + 1
        while _pushed and time.monotonic() < deadline:
            time.sleep(0.001)


def forget_failures() -> None:
    """A failure marks many arrays, and a later read or MXNet's exit would raise it again."""
    with suppress(Error):
        mx.nd.waitall()


if USES_ENGINE:
    _reserve_room_for_errors()  # now, before operations that could fail are under way
for _kind in (Error, JobError, MismatchError):
    mx.base.error_types[f"bpscompress.{_kind.__name__}"] = partial(_raised_by_a_read, _kind)
os.register_at_fork(before=_settle_before_fork)
atexit.register(forget_failures)
leave_first_at_exit()
