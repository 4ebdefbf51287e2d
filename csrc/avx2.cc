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

constexpr bool kShuffles = true;

BPS_INLINE Words choose(Ints condition, Words yes, Words no) {
  return (Words)_mm256_blendv_ps((__m256)no, (__m256)yes, (__m256)condition);
}

// Lane 0 goes by the bit `first`, and the others by those above it.
BPS_INLINE Floats negated_where(uint32_t bits, unsigned first, Floats x) {
  const Words to_the_sign = Words{31, 30, 29, 28, 27, 26, 25, 24} - first;
  return (Floats)((Words)x ^ ((Words{} + bits) << to_the_sign & ~kMagnitudeBits));
}

BPS_INLINE uint32_t lane_bits(Ints condition) { return _mm256_movemask_ps((__m256)condition); }
BPS_INLINE int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

BPS_INLINE uint32_t group_bits(const Ints* group) {
  return lane_bits(group[0]) | lane_bits(group[1]) << 8 | lane_bits(group[2]) << 16 |
         lane_bits(group[3]) << 24;
}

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

BPS_INLINE uint32_t largest_lane(Ints keys) {
  __m128i x = _mm_max_epi32(_mm256_castsi256_si128((__m256i)keys),
                            _mm256_extracti128_si256((__m256i)keys, 1));
  x = _mm_max_epi32(x, _mm_shuffle_epi32(x, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(x, _mm_shuffle_epi32(x, 0xb1)));
}

BPS_INLINE Ints round_even(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

BPS_INLINE __m256i as_bytes(const Ints* group) {
  const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)group[0], (__m256i)group[1]),
                                           _mm256_packs_epi32((__m256i)group[2], (__m256i)group[3]));
  return _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

BPS_INLINE void to_bytes(const Ints* group, uint8_t* out) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), as_bytes(group));
}

BPS_INLINE void to_nibbles(const Ints* group, uint8_t* out) {
  const __m256i low = _mm256_and_si256(as_bytes(group), _mm256_set1_epi8(15));
  const __m256i pairs = _mm256_maddubs_epi16(low, _mm256_set1_epi16(0x1001));
  const __m128i packed =
      _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), packed);
}

BPS_INLINE Ints from_bytes(const uint8_t* in) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(in)));
}

// For each set of lanes, their numbers in order.
struct LaneLists {
  constexpr LaneLists() {
    for (unsigned bits = 0; bits < 256; ++bits) {
      for (unsigned lane = 0, at = 0; lane < 8; ++lane) {
        if (bits >> lane & 1) of[bits][at++] = uint8_t(lane);
      }
    }
  }
  uint8_t of[256][8] = {};
};
constexpr LaneLists kLaneLists;

// Writes the lanes that `bits` names side by side, and may fill the rest of a vector with anything.
BPS_INLINE void write_lanes(void* target, Words x, uint32_t bits) {
  const __m256i order = (__m256i)from_bytes(kLaneLists.of[bits]);
  const __m256i packed = _mm256_permutevar8x32_epi32((__m256i)x, order);
  _mm256_storeu_si256(static_cast<__m256i*>(target), packed);
}

// NumPy aligns its arrays to 16 bytes only.
BPS_INLINE void write_past_cache(float* target, Floats x) {
  if (reinterpret_cast<uintptr_t>(target) % 32 == 0) return _mm256_stream_ps(target, x);
  _mm_stream_ps(target, _mm256_castps256_ps128(x));
  _mm_stream_ps(target + 4, _mm256_extractf128_ps(x, 1));
}

BPS_INLINE void finish_writes() { _mm_sfence(); }

#include "codecs.h"

}  // namespace bps::avx2

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const bps::Kernels bps::kAvx2{std::begin(bps::avx2::kCodecs), std::end(bps::avx2::kCodecs),
                              bps::avx2::materialize};

#endif
