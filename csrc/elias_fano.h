// Packs k ascending indices below n into about 2 + log2(n/k) bits each.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bps {

class EliasFano {
 public:
  EliasFano(size_t n, size_t k);
  size_t size() const { return low_bytes_ + high_bytes_; }
  void pack(const uint32_t* indices, uint8_t* out) const;
  // False unless the bytes hold exactly k ascending indices below n.
  bool unpack(const uint8_t* in, uint32_t* indices) const;

 private:
  size_t n_, k_, low_bytes_ = 0, high_bytes_ = 0;
  unsigned low_bits_ = 0;
};

}  // namespace bps
