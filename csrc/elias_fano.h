// Packs k ascending indices below n into about 2 + log2(n/k) bits each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shared.h"

namespace bps {

class EliasFano {
 public:
  EliasFano() = default;
  EliasFano(size_t n, size_t k);
  BPS_SHARED size_t size() const { return low_bytes_ + high_bytes_; }
  void pack(const uint32_t* indices, uint8_t* out) const;
  // False unless the bytes hold exactly k ascending indices below n.
  bool unpack(const uint8_t* in, uint32_t* indices) const;

  // One byte of what `pack` writes, so that each can be another thread's.
  BPS_SHARED uint8_t byte(const uint32_t* indices, size_t at) const {
    return at < low_bytes_ ? low_byte(indices, 8 * at) : high_byte(indices, 8 * (at - low_bytes_));
  }

 private:
  BPS_SHARED uint8_t low_byte(const uint32_t* indices, size_t first) const {
    const size_t from = first / low_bits_;
    uint64_t bits = 0;
    for (size_t j = from; j < k_ && j * low_bits_ < first + 8; ++j) {
      bits |= uint64_t{indices[j] & ((1u << low_bits_) - 1)} << (j - from) * low_bits_;
    }
    return uint8_t(bits >> (first - from * low_bits_));
  }

  BPS_SHARED size_t high_bit(const uint32_t* indices, size_t j) const {
    return (indices[j] >> low_bits_) + j;
  }

  BPS_SHARED uint8_t high_byte(const uint32_t* indices, size_t first) const {
    size_t j = 0;
    for (size_t end = k_; j < end;) {
      const size_t middle = (j + end) / 2;
      if (high_bit(indices, middle) < first) {
        j = middle + 1;
      } else {
        end = middle;
      }
    }
    unsigned bits = 0;
    for (; j < k_ && high_bit(indices, j) < first + 8; ++j) {
      bits |= 1u << (high_bit(indices, j) - first);
    }
    return uint8_t(bits);
  }

  size_t n_ = 0, k_ = 0, low_bytes_ = 0, high_bytes_ = 0;
  unsigned low_bits_ = 0;
};

}  // namespace bps
