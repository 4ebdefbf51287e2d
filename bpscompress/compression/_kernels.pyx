# cython: language_level=3
"""Checks buffers, drops the GIL and calls the kernels."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AsString, PyByteArray_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from libcpp cimport bool
from libcpp.vector cimport vector

from ._native cimport (
    Bytes, Format, Input, KernelSet, Label, Output, Type,
    check, choose_codec, decode, encode, kMostSettings, payload_size, reduce, stamp, supported, width,
)


cdef extern from "float_mode.h" namespace "bps":
    cdef cppclass StandardFloatMode:
        pass


cdef extern from "pages.h" namespace "bps" nogil:
    void prefer_huge_pages(void*, size_t)


cdef dict SETS = {
    "avx2": <int>KernelSet.avx2,
    "neon": <int>KernelSet.neon,
    "portable": <int>KernelSet.portable,
}
cdef dict TYPES = {
    "float32": <int>Type.float32,
    "float16": <int>Type.float16,
    "bfloat16": <int>Type.bfloat16,
    "float64": <int>Type.float64,
    "integer": <int>Type.integer,
}

# Below this many elements, getting the GIL back would take longer than the kernel does.
cdef size_t LONG_CALL = 16384


def available():
    """The kernel sets that this processor can run, the best first."""
    return [name for name, number in SETS.items() if supported(<KernelSet><int>number)]


def uncleared(Py_ssize_t size):
    """A bytearray to be written whole. Clearing it first would cost as much as some kernels."""
    made = PyByteArray_FromStringAndSize(NULL, size)
    prefer_huge_pages(PyByteArray_AsString(made), size)
    return made


def in_standard_mode(function, *arguments):
    """Calls `function` with denormals kept, as the kernels run."""
    cdef StandardFloatMode* mode = new StandardFloatMode()
    try:
        return function(*arguments)
    finally:
        del mode


cdef class Buffer:
    cdef Py_buffer view
    cdef bint held

    def __dealloc__(self):
        if self.held:
            PyBuffer_Release(&self.view)


cdef Buffer borrow(object owner, int flags, Py_ssize_t size):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    PyObject_GetBuffer(owner, &buffer.view, flags)
    buffer.held = True
    if size >= 0 and buffer.view.len != size:
        raise BufferError(f"expected {size} bytes, not {buffer.view.len}")
    return buffer


cdef Buffer borrow_state(object owner, size_t n):
    cdef Buffer buffer = borrow(owner, PyBUF_WRITABLE, 4 * n)
    if <uintptr_t>buffer.view.buf % 4:
        raise BufferError("momentum and residual must be aligned")
    return buffer


cdef class Kernel:
    """One partition's codec. Holds no state, so threads may share it."""

    cdef Format format  # starts as zeros
    cdef bint is_users  # it can then only stamp and check
    cdef readonly size_t payload_size

    def __cinit__(self, str kernels, str codec, str values, size_t n, *, bint plain=False,
                  size_t k=0, uint64_t key=0, bint scaling=False, size_t block=0,
                  uint32_t levels=0, bint natural=False, bint l2=False, settings=(),
                  size_t user_bytes=0):
        if kernels not in available():
            raise ValueError(f"this processor cannot run the {kernels} kernels")
        if <size_t>len(settings) > kMostSettings:
            raise ValueError(f"{codec} has more than {kMostSettings} settings of its own")
        cdef Format* f = &self.format
        f.values, f.plain, f.n, f.key = <Type><int>TYPES[values], plain, n, key
        f.k, f.block, f.levels, f.user_bytes = k, block, levels, user_bytes
        f.scaling, f.natural, f.l2 = scaling, natural, l2
        for i, number in enumerate(settings):
            f.settings[i] = number
        choose_codec(self.format, <KernelSet><int>SETS[kernels], codec.encode())
        self.is_users = codec == "user"
        self.payload_size = payload_size(self.format)

    @property
    def address(self):
        """Of its Format, for the CUDA extension. It holds while this object lives."""
        return <uintptr_t>&self.format

    cdef Type array_type(self, str name) except *:
        cdef Type type = <Type><int>TYPES[name], values = self.format.values
        cdef bint exact = values == Type.float64 or values == Type.integer
        if ((exact or type == Type.integer) and type != values) or self.is_users:
            raise TypeError(f"this kernel cannot take {name}")
        return type

    def encode(self, data, str type, payload, uint32_t round, double scale, double divisor,
               float mu, momentum, float ratio, residual, uint32_t owed_bits, uint32_t sender,
               old_momentum=None, old_residual=None):
        """Returns whether x was finite, and what is now owed to the residual.

        That crosses as a float32's bits: out here a conversion might flush a denormal.
        """
        cdef float owed
        memcpy(&owed, &owed_bits, 4)
        cdef size_t n = self.format.n
        cdef Input source
        cdef Buffer m, e, old_m, old_e
        cdef bool finite
        source.type = self.array_type(type)
        cdef Buffer x = borrow(data, PyBUF_SIMPLE, n * width(source.type))
        cdef Buffer out = borrow(payload, PyBUF_WRITABLE, self.payload_size)
        source.data, source.scale, source.divisor = x.view.buf, scale, divisor
        source.mu, source.ratio, source.owed, source.sender = mu, ratio, &owed, sender
        if momentum is not None:
            m = borrow_state(momentum, n)
            source.momentum = <float*>m.view.buf
            if old_momentum is not None:
                old_m = borrow_state(old_momentum, n)
                source.old_momentum = <float*>old_m.view.buf
        if residual is not None:
            e = borrow_state(residual, n)
            source.residual = <float*>e.view.buf
            if old_residual is not None:
                old_e = borrow_state(old_residual, n)
                source.old_residual = <float*>old_e.view.buf
        if n < LONG_CALL:
            finite = encode(self.format, source, round, <uint8_t*>out.view.buf)
        else:
            with nogil:
                finite = encode(self.format, source, round, <uint8_t*>out.view.buf)
        memcpy(&owed_bits, &owed, 4)
        return finite, owed_bits

    def reduce(self, payloads, result, uint32_t round, double divisor, float ratio, residual,
               uint32_t owed_bits):
        """As `encode`, for the sum of the payloads. Raises ValueError for a damaged one."""
        cdef float owed
        memcpy(&owed, &owed_bits, 4)
        cdef Input source
        cdef Buffer p, e
        cdef bool finite
        cdef vector[Bytes] terms
        source.data, source.type = NULL, self.array_type("float32")
        source.divisor, source.ratio, source.owed = divisor, ratio, &owed
        cdef list held = [borrow(payload, PyBUF_SIMPLE, -1) for payload in payloads]
        if not held:
            raise TypeError("there is nothing to sum")
        for p in held:
            terms.push_back(Bytes(<uint8_t*>p.view.buf, p.view.len))
        cdef Buffer out = borrow(result, PyBUF_WRITABLE, self.payload_size)
        cdef uint8_t* target = <uint8_t*>out.view.buf
        if residual is not None:
            e = borrow_state(residual, self.format.n)
            source.residual = <float*>e.view.buf
        if self.format.n * terms.size() < LONG_CALL:
            finite = reduce(self.format, &terms[0], terms.size(), source, round, target)
        else:
            with nogil:
                finite = reduce(self.format, &terms[0], terms.size(), source, round, target)
        memcpy(&owed_bits, &owed, 4)
        return finite, owed_bits

    def stamp(self, payload, uint32_t round, bint finite):
        cdef Buffer p = borrow(payload, PyBUF_WRITABLE, self.payload_size)
        stamp(self.format, round, finite, <uint8_t*>p.view.buf)

    def check(self, payload):
        """Returns its round, and False if it is flagged. Raises ValueError where `decode` would."""
        cdef Buffer p = borrow(payload, PyBUF_SIMPLE, -1)
        cdef Label label
        with nogil:
            label = check(self.format, <uint8_t*>p.view.buf, p.view.len)
        return label.round, label.finite

    def decode(self, payload, data, str type, double divisor, double scale, bint add,
               bint saturate):
        """Returns False for a flagged payload, and raises ValueError for a damaged one."""
        cdef Output sink
        cdef bool finite
        sink.type = self.array_type(type)
        if add and sink.type != (Type.float64 if self.format.values == Type.float64
                                 else Type.float32):
            raise TypeError(f"cannot sum in {type}")
        cdef Buffer p = borrow(payload, PyBUF_SIMPLE, -1)
        cdef Buffer out = borrow(data, PyBUF_WRITABLE, self.format.n * width(sink.type))
        sink.data, sink.divisor, sink.scale, sink.add = out.view.buf, divisor, scale, add
        sink.saturate = saturate
        if self.format.n < LONG_CALL:
            finite = decode(self.format, <uint8_t*>p.view.buf, p.view.len, sink)
        else:
            with nogil:
                finite = decode(self.format, <uint8_t*>p.view.buf, p.view.len, sink)
        return finite
