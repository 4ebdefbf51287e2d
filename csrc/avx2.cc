// The kernels for AVX2. Only this file's namespace uses it, so one build runs on any x86-64.
#ifdef __x86_64__

#include <immintrin.h>

#include "prelude.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c,bmi,bmi2,popcnt"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c,bmi,bmi2,popcnt")
#endif

namespace bps::avx2 {

BPS_VECTORS(8)

BPS_INLINE Words choose(Ints condition, Words yes, Words no) {
  return (Words)_mm256_blendv_ps((__m256)no, (__m256)yes, (__m256)condition);
}

BPS_INLINE uint32_t lane_bits(Ints condition) { return _mm256_movemask_ps((__m256)condition); }
BPS_INLINE int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

BPS_INLINE Doubles widen_low(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
BPS_INLINE Doubles widen_high(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }

BPS_INLINE Floats narrow(Doubles low, Doubles high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

BPS_INLINE Shorts low_halves(Words x) {
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
}

BPS_INLINE Words extend(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }

BPS_INLINE Shorts to_float16(Floats x) {
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

BPS_INLINE Floats from_float16(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }

#include "codecs.h"

}  // namespace bps::avx2

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const bps::Kernels bps::kAvx2{bps::avx2::encode, bps::avx2::decode};

#endif
