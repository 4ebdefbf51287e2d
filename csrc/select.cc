#include "select.h"

#include "payload.h"

namespace bps {
namespace {

uint32_t key_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits & kMagnitudeBits;
}

int bit_length(uint64_t value) { return 64 - __builtin_clzll(value); }

}  // namespace

// Radix selection over the range that the keys really span. Each turn narrows it by 4 to 11 bits.
Cut kth_largest(uint32_t* keys, size_t count, size_t k) {
  constexpr int kMostBits = 11;
  uint32_t histogram[1 << kMostBits];
  size_t greater = 0;
  for (;;) {
    int32_t low = kMagnitudeBits, high = 0;
    for (size_t i = 0; i < count; ++i) {
      low = std::min<int32_t>(low, keys[i]);
      high = std::max<int32_t>(high, keys[i]);
    }
    if (low == high) return {static_cast<uint32_t>(low), greater};

    const int bits = std::clamp(bit_length(count), 4, kMostBits);
    const int shift = std::max(bit_length(high - low) - bits, 0);
    uint32_t bucket = (high - low) >> shift;
    std::fill_n(histogram, bucket + 1, 0);
    for (size_t i = 0; i < count; ++i) ++histogram[(keys[i] - low) >> shift];
    while (greater + histogram[bucket] < k) greater += histogram[bucket--];

    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint32_t key = keys[i];
      keys[kept] = key;
      kept += (key - low) >> shift == bucket;
    }
    count = kept;
  }
}

uint32_t keep_largest(float* values, uint32_t* indices, size_t count, size_t k, uint32_t* keys) {
  for (size_t i = 0; i < count; ++i) keys[i] = key_of(values[i]);
  const Cut cut = kth_largest(keys, count, k);
  size_t kept = 0, i = 0;
  const auto keep_from = [&](uint32_t least) {
    const float value = values[i];
    values[kept] = value;
    indices[kept] = indices[i++];
    kept += key_of(value) >= least;
    return key_of(value) == least;
  };
  for (size_t ties = k - cut.greater; ties > 0;) ties -= keep_from(cut.key);
  while (kept < k) keep_from(cut.key + 1);
  return cut.key;
}

}  // namespace bps
