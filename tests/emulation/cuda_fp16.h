// Stands in for CUDA's header. For tests alone.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half half) { return half.bits; }

inline float __half2float(__half half) {
  const int exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
  if (exponent == 31 && fraction) return __uint_as_float(0x7fffffff);
  const float size = exponent == 31 ? INFINITY
                     : exponent     ? std::ldexp(float(1024 + fraction), exponent - 25)
                                    : std::ldexp(float(fraction), -24);
  return half.bits >> 15 ? -size : size;
}

inline __half __float2half_rn(float x) {
  if (std::isnan(x)) return {0x7fff};
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::fabs(x) >= 65520) return {uint16_t(sign | 0x7c00)};
  const int exponent = max(x == 0 ? -14 : std::ilogb(x), -14);
  const int steps = int(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent)));
  return {uint16_t(sign | (((exponent + 14) << 10) + steps))};
}
