// The kernels for NEON, which every 64-bit Arm processor has.
#ifdef __aarch64__

#include <arm_neon.h>

#include "prelude.h"

namespace bps::neon {

BPS_VECTORS(4)

constexpr bool kShuffles = true;

BPS_INLINE Words choose(Ints condition, Words yes, Words no) {
  return (Words)vbslq_u32((uint32x4_t)condition, (uint32x4_t)yes, (uint32x4_t)no);
}

// Lane 0 goes by the bit `first`, and the others by those above it.
BPS_INLINE Floats negated_where(uint32_t bits, unsigned first, Floats x) {
  const Words to_the_sign = Words{31, 30, 29, 28} - first;
  return (Floats)((Words)x ^ ((Words{} + bits) << to_the_sign & ~kMagnitudeBits));
}

BPS_INLINE uint32_t lane_bits(Ints condition) {
  return vaddvq_u32((uint32x4_t)((Words)condition & Words{1, 2, 4, 8}));
}

BPS_INLINE int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

// The low byte of each lane of four vectors.
BPS_INLINE uint8x16_t as_bytes(const Ints* four) {
  const uint16x8_t low = vuzp1q_u16((uint16x8_t)four[0], (uint16x8_t)four[1]);
  const uint16x8_t high = vuzp1q_u16((uint16x8_t)four[2], (uint16x8_t)four[3]);
  return vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high);
}

BPS_INLINE uint32_t group_bits(const Ints* group) {
  const uint8x16_t places = (uint8x16_t)vdupq_n_u64(0x8040201008040201);
  uint8x16_t sums = vpaddq_u8(as_bytes(group) & places, as_bytes(group + 4) & places);
  sums = vpaddq_u8(sums, sums);
  return vgetq_lane_u32((uint32x4_t)vpaddq_u8(sums, sums), 0);
}

BPS_INLINE Doubles widen_low(Floats x) { return vcvt_f64_f32(vget_low_f32(x)); }
BPS_INLINE Doubles widen_high(Floats x) { return vcvt_high_f64_f32(x); }

BPS_INLINE Floats narrow(Doubles low, Doubles high) {
  return vcvt_high_f32_f64(vcvt_f32_f64(low), high);
}

BPS_INLINE Shorts low_halves(Words x) { return (Shorts)vmovn_u32((uint32x4_t)x); }
BPS_INLINE Words extend(Shorts x) { return (Words)vmovl_u16((uint16x4_t)x); }
BPS_INLINE Shorts to_float16(Floats x) { return (Shorts)vcvt_f16_f32(x); }
BPS_INLINE Floats from_float16(Shorts x) { return vcvt_f32_f16((float16x4_t)x); }
BPS_INLINE uint32_t largest_lane(Ints keys) { return vmaxvq_s32((int32x4_t)keys); }
BPS_INLINE Ints round_even(Floats x) { return (Ints)vcvtnq_s32_f32(x); }

BPS_INLINE void to_bytes(const Ints* group, uint8_t* out) {
  vst1q_u8(out, as_bytes(group));
  vst1q_u8(out + 16, as_bytes(group + 4));
}

BPS_INLINE void to_nibbles(const Ints* group, uint8_t* out) {
  const uint8x16_t first = as_bytes(group), second = as_bytes(group + 4);
  vst1q_u8(out, vsliq_n_u8(vuzp1q_u8(first, second), vuzp2q_u8(first, second), 4));
}

BPS_INLINE Ints from_bytes(const uint8_t* in) {
  uint32_t four;
  std::memcpy(&four, in, 4);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(four))));
}

// For each set of lanes, the numbers of their bytes in order.
struct ByteLists {
  constexpr ByteLists() {
    for (unsigned bits = 0; bits < 16; ++bits) {
      for (unsigned byte = 0, at = 0; byte < 16; ++byte) {
        if (bits >> byte / 4 & 1) of[bits][at++] = uint8_t(byte);
      }
    }
  }
  uint8_t of[16][16] = {};
};
constexpr ByteLists kByteLists;

// Writes the lanes that `bits` names side by side, and may fill the rest of a vector with anything.
BPS_INLINE void write_lanes(void* target, Words x, uint32_t bits) {
  vst1q_u8(static_cast<uint8_t*>(target), vqtbl1q_u8((uint8x16_t)x, vld1q_u8(kByteLists.of[bits])));
}

// NEON has no such store for a single vector.
BPS_INLINE void write_past_cache(float* target, Floats x) { vst1q_f32(target, x); }
BPS_INLINE void finish_writes() {}

#include "codecs.h"

}  // namespace bps::neon

const bps::Kernels bps::kNeon{std::begin(bps::neon::kCodecs), std::end(bps::neon::kCodecs),
                              bps::neon::materialize};

#endif
