// The kernels for any processor: 128-bit vectors, and no intrinsics.
#include "prelude.h"

namespace bps {
namespace portable {

BPS_VECTORS(4)

BPS_INLINE Words choose(Ints condition, Words yes, Words no) {
  return (yes & (Words)condition) | (no & ~(Words)condition);
}

// One bit for each lane of a comparison.
BPS_INLINE uint32_t lane_bits(Ints condition) {
  const Ints bits = condition & Ints{1, 2, 4, 8};
  uint64_t halves[2];
  std::memcpy(halves, &bits, sizeof bits);
  const uint64_t both = halves[0] | halves[1];
  return static_cast<uint32_t>(both | both >> 32);
}

BPS_INLINE int count_bits(uint32_t bits) {
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  return ((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

BPS_INLINE Doubles widen_low(Floats x) { return Doubles{x[0], x[1]}; }
BPS_INLINE Doubles widen_high(Floats x) { return Doubles{x[2], x[3]}; }

BPS_INLINE Floats narrow(Doubles low, Doubles high) {
  return Floats{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
}

BPS_INLINE Shorts low_halves(Words x) { return __builtin_convertvector(x, Shorts); }
BPS_INLINE Words extend(Shorts x) { return __builtin_convertvector(x, Words); }

// Rounds to nearest, ties to even.
BPS_INLINE Shorts to_float16(Floats x) {
  const Words size = (Words)x & kMagnitudeBits;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 0.5 a float32 has steps of 2^-24, as subnormal float16 has, so the addition rounds.
  const Words subnormal = (Words)((Floats)size + 0.5f) - (126u << 23);
  Words half = choose((Ints)size < (113 << 23), subnormal, normal);
  half = choose((Ints)size >= (143 << 23), Words{} + 0x7c00, half);
  half = choose((Ints)size > int32_t{kInfinityBits}, (size >> 13 & 0x3ff) | 0x7e00, half);
  return low_halves(half | ((Words)x >> 16 & 0x8000));
}

BPS_INLINE Floats from_float16(Shorts x) {
  const Words half = extend(x);
  const Ints size = (Ints)(half & 0x7fff);
  const Words moved = (Words)size << 13;
  const Words subnormal = (Words)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  Words bits = choose(size < 0x400, subnormal, moved + (112u << 23));
  bits = choose(size >= 0x7c00, moved | kInfinityBits, bits);
  return (Floats)(bits | (half & 0x8000) << 16);
}

#include "codecs.h"

}  // namespace portable

const Kernels kPortable{portable::encode, portable::decode};

}  // namespace bps
