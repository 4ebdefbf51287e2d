"""Arrays on a GPU, real or emulated, that need no framework."""

import ctypes
import os
from ctypes import c_size_t, c_void_p

import numpy as np
import pytest

import bpscompress as bps
from bpscompress.compression import cuda
from bpscompress.device import driver

EMULATED = "EMULATED_CUDA" in os.environ


def _devices():
    try:
        return len(driver.device_names())
    except bps.Error:
        return 0


DEVICES = _devices()
LIBCUDA = ctypes.CDLL("libcuda.so.1") if DEVICES else None

needs_a_device = [
    pytest.mark.cuda,
    pytest.mark.skipif(not DEVICES, reason="there is no GPU; test_cuda_build.py emulates one"),
]
needs_a_real_device = pytest.mark.skipif(EMULATED, reason="there is no real GPU")
needs_two_devices = pytest.mark.skipif(DEVICES < 2, reason="there is no second GPU")
needs_the_emulated_device = pytest.mark.skipif(
    not EMULATED, reason="only the emulated device counts calls and fails on demand"
)


def libcuda(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*map(c_void_p, arguments)) == 0, name


def hold_up(device, stream, seconds):
    pause = ctypes.cast(ctypes.CDLL(None).usleep, c_void_p).value
    with driver.on(device):
        libcuda("cuLaunchHostFunc", stream, pause, int(seconds * 1e6))


def counts(*names):
    LIBCUDA.emulation_count.restype = c_size_t
    return np.array([LIBCUDA.emulation_count(name.encode()) for name in names])


def fail_next(name, status, times=1):
    for _ in range(times):
        LIBCUDA.emulation_fail(name.encode(), status)


def forget_queues():
    """A new queue's buffers are no larger than they must be, so an overrun shows."""
    for device in list(cuda._queues):
        with driver.on(device):
            if not isinstance(queue := cuda._queues.pop(device), str):
                queue[0].close()


class Array:
    """A copy of `host`, whose view by `view` is offered through `__cuda_array_interface__`.
    `offset` bytes lie before it."""

    def __init__(self, host, offset=0, device=0, view=lambda array: array):
        host = np.asarray(host, order="C")
        self.bytes = np.concatenate([np.full(offset, 0xAB, "u1"), host.reshape(-1).view("u1")])
        self.seen = view(np.ndarray(host.shape, host.dtype, self.bytes, offset))
        self.memory, self.device = driver.Memory(device, self.bytes.size, self.bytes), device
        self.offset, self.stream, self.read_only = offset, None, False

    @property
    def pointer(self):
        start = self.seen.ctypes.data - self.bytes.ctypes.data
        return self.memory.pointer + start if self.seen.size else 0

    @property
    def __cuda_array_interface__(self):
        return self.seen.__array_interface__ | {
            "data": (self.pointer, self.read_only),
            "stream": self.stream,
        }

    def get(self):
        self.bytes[:] = self.memory.to_host()
        assert (self.bytes[: self.offset] == 0xAB).all()
        return self.seen.copy()

    def produce_later(self, values, seconds):
        """Queues a pause on a stream of the array's own, and then the writing of these values."""
        self.source = Array(values, device=self.device)
        with driver.on(self.device):
            self.stream = driver.made("cuStreamCreate", 1)
            hold_up(self.device, self.stream, seconds)
            copy = self.pointer, self.source.pointer, values.nbytes, self.stream
            libcuda("cuMemcpyDtoDAsync_v2", *copy)
        return self


class Packed(Array):
    """The same through DLPack. NumPy writes the capsule, and this points it at the device."""

    __cuda_array_interface__ = None

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None):
        if self.stream:
            with driver.on(self.device):
                event = driver.made("cuEventCreate", 2)
                libcuda("cuEventRecord", event, self.stream)
                libcuda("cuStreamWaitEvent", stream, event, 0)
        is_bfloat16 = self.seen.dtype.name == "bfloat16"
        capsule = (self.seen.view("u2") if is_bfloat16 else self.seen).__dlpack__()
        content = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = content(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_uint64 * 2).from_address(tensor)[:] = self.pointer, 2 | self.device << 32
        if is_bfloat16:
            ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule


class Twins:
    """A `Compressor` that works on the device, and checks each byte against one on the CPU."""

    def __init__(self, size, dtype="float32", **arguments):
        forget_queues()
        assert cuda.why_off(0) is None
        self.ours, self.cpu = (bps.Compressor(size, dtype, **arguments) for _ in range(2))

    def compress(self, x, lr=None, offset=0):
        on_device = Packed(x, offset)
        payload = self.ours.compress(on_device, lr)
        assert payload == self.cpu.compress(x, lr)
        assert on_device.get().tobytes() == x.tobytes()
        return payload

    def decompress(self, payload, out=None, offset=0):
        expected = self.cpu.decompress(payload)
        offset += 0 if out is None else out.ctypes.data % 16
        on_device = Packed(np.full_like(expected, 7), offset)
        assert self.ours.decompress(payload, on_device) is on_device
        result = on_device.get()
        assert result.tobytes() == expected.tobytes()
        if out is not None:
            out[:] = result
        return result
