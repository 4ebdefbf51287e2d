// The sizes within one block of the codec `chunked`, for the CPU's kernels and for CUDA's.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "shared.h"

namespace bps {

struct ChunkShape {
  ChunkShape() = default;
  ChunkShape(const Format& format, size_t length)
      : n(length), k(std::max(size_t(format.settings[0]) * length / format.block, size_t{1})),
        bits(unsigned(format.settings[1])), low_bits(63 - __builtin_clzll(n / k)),
        fixed_bits(1 + low_bits + bits) {
    // On average the low bits hold two fifths of the most that they could.
    const size_t in_low_bits = std::min(2 * k * ((size_t{1} << low_bits) - 1) / 5, n - k);
    const size_t usual = k * fixed_bits + ((n - k - in_low_bits) >> low_bits);
    bytes = (std::max(usual, fixed_bits + ((n - 1) >> low_bits)) + 7) / 8;
  }

  BPS_SHARED size_t size() const { return 2 * bits + bytes; }

  size_t n, k;
  unsigned bits, low_bits, fixed_bits;
  size_t bytes;  // after the magnitudes
};

}  // namespace bps
