// Exact selection by magnitude, in linear time. A key is a float32's bits without the sign,
// which order as the magnitudes do, with Inf and NaN on top.

struct Cut {
  uint32_t key;    // the k-th largest
  size_t greater;  // how many keys lie above it
};

inline uint32_t key_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits & kMagnitudeBits;
}

BPS_INLINE int bit_length(uint64_t value) { return 64 - __builtin_clzll(value); }

// Moves the keys in [least, least + span] to the front, and counts them. Most vectors have none.
BPS_INLINE size_t keep_within(uint32_t* keys, size_t count, uint32_t least, uint32_t span) {
  size_t kept = 0, i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Words some = vector_at<Words>(keys + i);
    const uint32_t within = lane_bits(some - least <= span);
    if (!kShuffles && !within) continue;
    write_lanes(keys + kept, some, within);
    kept += count_bits(within);
  }
  for (; i < count; ++i) {
    const uint32_t key = keys[i];
    keys[kept] = key;
    kept += key - least <= span;
  }
  return kept;
}

// For 1 <= k <= count. Overwrites `keys`. This is radix selection over the range that the keys
// really span, which each pass narrows by 4 to 11 bits.
Cut kth_largest(uint32_t* keys, size_t count, size_t k) {
  constexpr int kMostBits = 11;
  uint32_t histogram[1 << kMostBits];
  size_t greater = 0;
  for (;;) {
    int32_t low = kMagnitudeBits, high = 0;
    for (size_t i = 0; i < count; ++i) {
      const int32_t key = int32_t(keys[i]);
      low = key < low ? key : low;
      high = key > high ? key : high;
    }
    if (low == high) return {uint32_t(low), greater};
    if (low == 0) {  // zeros come in crowds, and counting into one bucket is slow
      count = keep_within(keys, count, 1, kMagnitudeBits);
      if (greater + count < k) return {0, greater + count};
      continue;
    }

    const int bits = std::clamp(bit_length(count), 4, int{kMostBits});
    const int shift = std::max(bit_length(high - low) - bits, 0);
    uint32_t bucket = (high - low) >> shift;
    std::memset(histogram, 0, (bucket + 1) * sizeof *histogram);
    for (size_t i = 0; i < count; ++i) ++histogram[(keys[i] - low) >> shift];
    if (k - greater <= count / 4) {
      while (greater + histogram[bucket] < k) greater += histogram[bucket--];
    } else {  // large magnitudes lie far apart, so the way from below is the shorter
      greater += count - histogram[bucket = 0];
      while (greater >= k) greater -= histogram[++bucket];
    }
    count = keep_within(keys, count, low + (bucket << shift), (1u << shift) - 1);
  }
}

// Of the values in [i, stop), moves those whose keys reach `least` to the places from `kept` on,
// with their indices. Returns where they end.
BPS_INLINE size_t keep_from(uint32_t least, float* values, uint32_t* indices, size_t i, size_t stop,
                            size_t kept) {
  for (; kShuffles && i + kLanes <= stop; i += kLanes) {
    const Floats some = vector_at<Floats>(values + i);
    const uint32_t passed = lane_bits(keys_of(some) > int32_t(least - 1));
    write_lanes(values + kept, (Words)some, passed);
    write_lanes(indices + kept, vector_at<Words>(indices + i), passed);
    kept += count_bits(passed);
  }
  for (; i < stop; ++i) {
    const float value = values[i];
    values[kept] = value;
    indices[kept] = indices[i];
    kept += key_of(value) >= least;
  }
  return kept;
}

// How many values it takes to meet `key` that many times. It must occur so often.
BPS_INLINE size_t length_with(uint32_t key, size_t times, const float* values, size_t count) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Ints keys = keys_of(vector_at<Floats>(values + i));
    const size_t met = count_bits(lane_bits(keys == int32_t(key)));
    if (met >= times) break;
    times -= met;
  }
  while (times > 0) times -= key_of(values[i++]) == key;
  return i;
}

// Moves the k largest magnitudes and their indices to the front, keeping their order; among
// equals the first wins. Returns the smallest key kept. `keys` is room for `count` numbers.
uint32_t keep_largest(float* values, uint32_t* indices, size_t count, size_t k, uint32_t* keys) {
  for (size_t i = 0; i < count; ++i) keys[i] = key_of(values[i]);
  const Cut cut = kth_largest(keys, count, k);
  const size_t with_ties = length_with(cut.key, k - cut.greater, values, count);
  const size_t kept = keep_from(cut.key, values, indices, 0, with_ties, 0);
  keep_from(cut.key + 1, values, indices, with_ties, count, kept);
  return cut.key;
}
