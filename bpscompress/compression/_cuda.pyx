# cython: language_level=3
"""Drops the GIL and calls the CUDA kernels. cuda.py makes the records."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cython.operator cimport dereference
from libc.stdint cimport uint8_t, uint32_t, uintptr_t
from libcpp cimport bool
from libcpp.vector cimport vector

from ._native cimport Bytes, Format, Input, Output, Type, payload_size


cdef extern from "cuda/queue.h" namespace "bps::cuda" nogil:
    cdef cppclass Encoding:
        Format format
        Input input
        uint32_t round, owed
        uint8_t* payload
        bool finite

    cdef cppclass Decoding:
        Format format
        Bytes payload
        Output output
        bool finite

    cdef cppclass NativeQueue "bps::cuda::Queue":
        NativeQueue() except +
        void encode(vector[Encoding]&) except +
        void decode(vector[Decoding]&) except +
        double kernel_seconds() except +

    int runtime_version()


RUNTIME = runtime_version()

cdef dict TYPES = {
    "float32": <int>Type.float32, "float16": <int>Type.float16, "bfloat16": <int>Type.bfloat16
}


cdef Bytes bytes_of(object payload, int flags) except *:
    """Of a memoryview, which keeps them where they are."""
    cdef Py_buffer view
    PyObject_GetBuffer(payload, &view, flags)
    cdef Bytes found = Bytes(<uint8_t*>view.buf, view.len)
    PyBuffer_Release(&view)
    return found


cdef class Queue:
    """Its calls raise RuntimeError for an error of CUDA's, MemoryError if there is no room, and
    ValueError for a damaged payload."""

    cdef NativeQueue* queue
    cdef public double seconds  # in kernels

    def __cinit__(self):
        with nogil:
            self.queue = new NativeQueue()

    def close(self):
        """With its device current. At exit none is, and freeing would take memory on device 0."""
        del self.queue
        self.queue = NULL

    def encode(self, list records):
        """Returns for each whether x was finite, and what is now owed to the residual."""
        cdef vector[Encoding] encodings = vector[Encoding](len(records))
        cdef uintptr_t format, data, momentum, residual, old_momentum, old_residual
        cdef Encoding* e
        cdef Bytes room
        cdef size_t i
        for i in range(encodings.size()):
            e = &encodings[i]
            (format, data, type, payload, e.round, e.input.scale, e.input.mu, momentum,
             e.input.ratio, residual, e.owed, e.input.sender, old_momentum,
             old_residual) = records[i]
            e.format = dereference(<Format*>format)
            e.input.data, e.input.type = <void*>data, <Type><int>TYPES[type]
            e.input.momentum, e.input.residual = <float*>momentum, <float*>residual
            e.input.old_momentum, e.input.old_residual = <float*>old_momentum, <float*>old_residual
            room = bytes_of(payload, PyBUF_WRITABLE)
            if room.size != payload_size(e.format):
                raise BufferError(f"expected {payload_size(e.format)} bytes, not {room.size}")
            e.payload = <uint8_t*>room.data
        with nogil:
            self.queue.encode(encodings)
        self.seconds += self.queue.kernel_seconds()
        return [(encodings[i].finite, encodings[i].owed) for i in range(encodings.size())]

    def decode(self, list records):
        """Returns for each whether its payload was free of the flag."""
        cdef vector[Decoding] decodings = vector[Decoding](len(records))
        cdef uintptr_t format, data
        cdef Decoding* d
        cdef size_t i
        for i in range(decodings.size()):
            d = &decodings[i]
            (format, payload, data, type, d.output.divisor, d.output.scale,
             d.output.saturate) = records[i]
            d.format, d.payload = dereference(<Format*>format), bytes_of(payload, PyBUF_SIMPLE)
            d.output.data, d.output.type = <void*>data, <Type><int>TYPES[type]
        with nogil:
            self.queue.decode(decodings)
        self.seconds += self.queue.kernel_seconds()
        return [decodings[i].finite for i in range(decodings.size())]
