"""Stands in for the extension's `Kernel`, and has driver.cc do the work under QEMU."""

import struct

import numpy as np

from bpscompress.compression._kernels import Kernel

TYPES = ["float32", "float16", "bfloat16", "float64", "integer"]
PARAMETERS = "plain", "k", "key", "scaling", "block", "levels", "natural", "l2"
NOTHING = b""


def as_bytes(buffer):
    return buffer.reshape(-1).view(np.uint8).data if isinstance(buffer, np.ndarray) else buffer


class RemoteKernel:
    def __init__(self, driver, is_neon, codec, values, n, **parameters):
        here = Kernel("portable", codec, values, n, **parameters)
        self.payload_size, self.stamp = here.payload_size, here.stamp
        numbers = is_neon, TYPES.index(values), n, *(parameters.get(x, 0) for x in PARAMETERS)
        settings = [*parameters.get("settings", ()), 0, 0, 0, 0][:4]
        self._driver, self._format = (
            driver,
            struct.pack("<16s11Q4d", codec.encode(), *numbers, *settings),
        )

    def encode(self, data, type, payload, round, scale, divisor, mu, momentum, *rest):
        ratio, residual, owed, sender = rest
        numbers = TYPES.index(type), round, owed, sender, 0, 0, scale, divisor, mu, ratio
        return self._call(b"encode", numbers, [payload, data, momentum, residual], (0, 2, 3))

    def reduce(self, payloads, result, round, divisor, ratio, residual, owed):
        numbers = 0, round, owed, 0, 0, 0, 1, divisor, 0, ratio
        return self._call(b"reduce", numbers, [result, None, None, residual, *payloads], (0, 3))

    def decode(self, payload, data, type, divisor, scale, add, saturate):
        numbers = TYPES.index(type), 0, 0, 0, add, saturate, scale, divisor, 0, 1
        return self._call(b"decode", numbers, [payload, data], (1,))[0]

    def _call(self, action, numbers, buffers, written):
        buffers = [NOTHING if each is None else as_bytes(each) for each in buffers]
        request = struct.pack("8s", action) + self._format
        self._driver.stdin.write(request + struct.pack("<6Q4dQ", *numbers, len(buffers)))
        for each in buffers:
            self._driver.stdin.write(struct.pack("<Q", len(each)) + each)
        self._driver.stdin.flush()
        finite, owed = struct.unpack("<II", self._driver.stdout.read(8))
        for index, each in enumerate(buffers):
            returned = self._driver.stdout.read(len(each))
            if index in written and each is not NOTHING:
                each[:] = returned
        return bool(finite), owed
