// Single values: their keys, and their 16-bit forms. group.h and dense.h give the reasons.
#pragma once

#include <cuda_fp16.h>

#include "task.cuh"

namespace bps::cuda {

constexpr uint32_t kNan = 0x7fc00000;

BPS_DEVICE uint32_t key_of(float x) { return __float_as_uint(x) & kMagnitudeBits; }
BPS_DEVICE uint32_t finite_key_of(float x) { return key_of(x) < kInfinityBits ? key_of(x) : 0; }
BPS_DEVICE float with_one_nan(float x) {
  return key_of(x) > kInfinityBits ? __uint_as_float(kNan) : x;
}

BPS_DEVICE float widen(uint32_t half, Type type) {
  return type == Type::float16 ? __half2float(__ushort_as_half(uint16_t(half)))
                               : __uint_as_float(half << 16);
}

BPS_DEVICE uint32_t narrow(float x, Type type) {
  if (type == Type::float16) {
    return key_of(x) > kInfinityBits ? 0x7e00 : __half_as_ushort(__float2half_rn(x));
  }
  const uint32_t bits = __float_as_uint(x);
  return (key_of(x) >= 0x7f7f0000 ? bits : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

BPS_DEVICE float read(const void* data, Type type, size_t i) {
  return type == Type::float32 ? static_cast<const float*>(data)[i]
                               : widen(static_cast<const uint16_t*>(data)[i], type);
}

BPS_DEVICE void write(void* data, Type type, size_t i, float x) {
  if (type == Type::float32) {
    static_cast<float*>(data)[i] = x;
  } else {
    static_cast<uint16_t*>(data)[i] = uint16_t(narrow(x, type));
  }
}

// The exponent of float16 values whose largest finite key is this.
BPS_DEVICE int exponent_for(uint32_t key) {
  if (key == 0) return 0;
  return (key >> 23 ? int(key >> 23) - 127 : 31 - __clz(key) - 149) - 14;
}

// How values travel: as float32, as bfloat16, or as float16 with an exponent.
class Wire {
 public:
  BPS_DEVICE Wire(Type type, uint32_t word)
      : type_(type), exponent_(type == Type::float16 ? int(word) : 0) {}

  // What to write, in that type.
  BPS_DEVICE float outgoing(float x) const {
    x = with_one_nan(times_two_to(x, -exponent_));
    const bool too_large =
        exponent_ == kMaxExponent && key_of(x) > 0x46ffe000 && key_of(x) < 0x47000000;
    return too_large ? __uint_as_float(__float_as_uint(x) & ~0x1fffu) : x;
  }

  BPS_DEVICE float incoming(float x) const { return times_two_to(x, exponent_); }

  // What the receiver will not get of x.
  BPS_DEVICE float lost(float x) const {
    return x - (type_ == Type::float32 ? x : incoming(widen(narrow(outgoing(x), type_), type_)));
  }

 private:
  static BPS_DEVICE float times_two_to(float x, int power) {
    return x * __uint_as_float(uint32_t(127 + power / 2) << 23) *
           __uint_as_float(uint32_t(127 + power - power / 2) << 23);
  }

  Type type_;
  int exponent_;
};

}  // namespace bps::cuda
