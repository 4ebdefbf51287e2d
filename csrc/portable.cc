// The kernels for any processor: 128-bit vectors, and no intrinsics.
#include "prelude.h"

namespace bps {
namespace portable {

BPS_VECTORS(4)

// Whether `write_lanes` beats a loop over the elements. Without a shuffle it is that loop.
constexpr bool kShuffles = false;

BPS_INLINE Words choose(Ints condition, Words yes, Words no) {
  return (yes & (Words)condition) | (no & ~(Words)condition);
}

// Lane 0 goes by the bit `first`, and the others by those above it.
BPS_INLINE Floats negated_where(uint32_t bits, unsigned first, Floats x) {
  const Words own = Words{1, 2, 4, 8} << first;
  return (Floats)((Words)x ^ ((Words)((bits & own) == own) & ~kMagnitudeBits));
}

BPS_INLINE uint32_t union_of_lanes(Words bits) {
  uint64_t halves[2];
  std::memcpy(halves, &bits, sizeof bits);
  const uint64_t both = halves[0] | halves[1];
  return static_cast<uint32_t>(both | both >> 32);
}

// One bit for each lane of a comparison.
BPS_INLINE uint32_t lane_bits(Ints condition) {
  return union_of_lanes((Words)condition & Words{1, 2, 4, 8});
}

// The same for a group of 32.
BPS_INLINE uint32_t group_bits(const Ints* group) {
  Words bits{};
  for (unsigned v = 0; v < 8; ++v) bits |= (Words)group[v] & Words{1, 2, 4, 8} << 4 * v;
  return union_of_lanes(bits);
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

BPS_INLINE uint32_t largest_lane(Ints keys) {
  return std::max({int32_t{keys[0]}, int32_t{keys[1]}, int32_t{keys[2]}, int32_t{keys[3]}});
}

// For magnitudes below 2^22. Beside 1.5 * 2^23 a float32 has steps of 1, so the addition rounds.
BPS_INLINE Ints round_even(Floats x) { return (Ints)(x + 0x1.8p23f) - 0x4b400000; }

// These two take a group of 32.
BPS_INLINE void to_bytes(const Ints* group, uint8_t* out) {
  int32_t all[32];
  std::memcpy(all, group, sizeof all);
  for (size_t j = 0; j < 32; ++j) out[j] = uint8_t(all[j]);
}

BPS_INLINE void to_nibbles(const Ints* group, uint8_t* out) {
  uint16_t pairs[16];
  to_bytes(group, reinterpret_cast<uint8_t*>(pairs));
  for (size_t j = 0; j < 16; ++j) out[j] = uint8_t((pairs[j] & 15) | (pairs[j] >> 4 & 0xf0));
}

BPS_INLINE Ints from_bytes(const uint8_t* in) {
  return Ints{int8_t(in[0]), int8_t(in[1]), int8_t(in[2]), int8_t(in[3])};
}

// Writes the lanes that `bits` names side by side, and may fill the rest of a vector with anything.
BPS_INLINE void write_lanes(void* target, Words x, uint32_t bits) {
  char* at = static_cast<char*>(target);
  for (size_t lane = 0; lane < kLanes; at += 4 * (bits >> lane++ & 1)) {
    const uint32_t word = x[lane];
    std::memcpy(at, &word, 4);
  }
}

BPS_INLINE void write_past_cache(float* target, Floats x) { std::memcpy(target, &x, sizeof x); }
BPS_INLINE void finish_writes() {}

#include "codecs.h"

}  // namespace portable

const Kernels kPortable{std::begin(portable::kCodecs), std::end(portable::kCodecs),
                        portable::materialize};

}  // namespace bps
