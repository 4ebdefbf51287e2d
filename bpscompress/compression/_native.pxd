"""What csrc/ declares, for both extensions."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libcpp cimport bool


cdef extern from "payload.h" namespace "bps" nogil:
    const size_t kMostSettings

    cdef enum class Type(uint8_t):
        float32, float16, bfloat16, float64, integer

    cdef enum class KernelSet:
        portable, avx2, neon

    cdef struct Format:
        Type values
        bool plain, scaling, natural, l2
        size_t n, k, block, user_bytes
        uint64_t key
        uint32_t levels
        double* settings  # an array of kMostSettings

    cdef struct Bytes:
        const uint8_t* data
        size_t size

    cdef struct Label:
        uint32_t round
        bool finite

    cdef cppclass Input:
        const void* data
        Type type
        double scale, divisor
        float mu, ratio
        float* momentum
        float* residual
        float* owed
        uint32_t sender
        const float* old_momentum
        const float* old_residual

    cdef cppclass Output:
        void* data
        Type type
        double divisor, scale
        bool add, saturate

    size_t width(Type)
    bool supported(KernelSet)
    void choose_codec(Format&, KernelSet, const char*) except +
    size_t payload_size(const Format&)
    bool encode(const Format&, const Input&, uint32_t, uint8_t*) except +
    bool reduce(const Format&, const Bytes*, size_t, const Input&, uint32_t, uint8_t*) except +
    void stamp(const Format&, uint32_t, bool, uint8_t*)
    Label check(const Format&, const uint8_t*, size_t) except +
    bool decode(const Format&, const uint8_t*, size_t, const Output&) except +
