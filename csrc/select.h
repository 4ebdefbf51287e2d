// Exact selection by magnitude, in linear time. A key is a float32's bits without the sign,
// which order as the magnitudes do, with Inf and NaN on top.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bps {

struct Cut {
  uint32_t key;    // the k-th largest
  size_t greater;  // how many keys lie above it
};

// For 1 <= k <= count. Overwrites `keys`.
Cut kth_largest(uint32_t* keys, size_t count, size_t k);

// Moves the k largest magnitudes and their indices to the front, keeping their order; among
// equals the first wins. Returns the smallest key kept. `keys` is room for `count` numbers.
uint32_t keep_largest(float* values, uint32_t* indices, size_t count, size_t k, uint32_t* keys);

}  // namespace bps
