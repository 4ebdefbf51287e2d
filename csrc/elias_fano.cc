#include "elias_fano.h"

#include <cstring>

namespace bps {
namespace {

// The eight bytes at `offset`, with zeros for those past the end.
uint64_t word_at(const uint8_t* bytes, size_t size, size_t offset) {
  uint64_t word = 0;
  if (offset + 8 <= size) {
    std::memcpy(&word, bytes + offset, 8);
  } else {
    std::memcpy(&word, bytes + offset, size - offset);
  }
  return word;
}

}  // namespace

EliasFano::EliasFano(size_t n, size_t k) : n_(n), k_(k) {
  if (k == 0) return;
  low_bits_ = 63 - __builtin_clzll(n / k);
  low_bytes_ = (k * low_bits_ + 7) / 8;
  high_bytes_ = (k + ((n - 1) >> low_bits_) + 7) / 8;
}

void EliasFano::pack(const uint32_t* indices, uint8_t* out) const {
  const unsigned low_bits = low_bits_;
  const uint64_t low_mask = (uint64_t{1} << low_bits) - 1;
  uint8_t* const high = out + low_bytes_;
  std::memset(high, 0, high_bytes_);
  uint64_t pending = 0;
  unsigned filled = 0;
  for (size_t j = 0, k = k_; j < k; ++j) {
    const uint32_t index = indices[j];
    const size_t bit = (index >> low_bits) + j;
    high[bit / 8] |= 1 << bit % 8;
    pending |= (index & low_mask) << filled;
    filled += low_bits;
    if (filled >= 32) {
      std::memcpy(out, &pending, 4);
      out += 4;
      pending >>= 32;
      filled -= 32;
    }
  }
  std::memcpy(out, &pending, (filled + 7) / 8);
}

bool EliasFano::unpack(const uint8_t* in, uint32_t* indices) const {
  const uint64_t low_mask = (uint64_t{1} << low_bits_) - 1;
  size_t j = 0;
  uint64_t least = 0;
  for (size_t offset = 0; offset < high_bytes_; offset += 8) {
    for (uint64_t word = word_at(in + low_bytes_, high_bytes_, offset); word; word &= word - 1) {
      if (j == k_) return false;
      const size_t bit = j * low_bits_;
      const uint64_t low = word_at(in, size(), bit / 8) >> bit % 8 & low_mask;
      const uint64_t index = (offset * 8 + __builtin_ctzll(word) - j) << low_bits_ | low;
      if (index < least || index >= n_) return false;
      indices[j++] = static_cast<uint32_t>(index);
      least = index + 1;
    }
  }
  return j == k_;
}

}  // namespace bps
