// Counter-based random numbers, and random-k's positions.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace bps {

// Output number `counter` of the SplitMix64 generator that starts at `key`.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t z = key + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

constexpr uint64_t random_below(uint64_t key, uint64_t counter, uint64_t bound) {
  return static_cast<uint64_t>(static_cast<__uint128_t>(random_bits(key, counter)) * bound >> 64);
}

// Turns 32-bit counters, one or a vector of them, into random bits: MurmurHash3's finaliser with
// half of the key mixed in before each multiplication. SplitMix64 would not vectorise.
template <class Counters>
inline __attribute__((always_inline)) void scramble(Counters& x, uint64_t key) {
  x += static_cast<uint32_t>(key);
  x = (x ^ x >> 16) * 0x85ebca6b;
  x += static_cast<uint32_t>(key >> 32);
  x = (x ^ x >> 13) * 0xc2b2ae35;
  x ^= x >> 16;
}

// Cuts the partition into k stretches, draws one position from each, and turns the whole by a
// random offset. The stretches make the positions distinct and keep memory access in order; the
// offset gives every position the same chance although the stretches differ in length.
// The positions come out ascending.
inline void random_positions(uint64_t key, uint32_t round, size_t n, size_t k, uint32_t* out) {
  if (k == 0) return;
  key = random_bits(key, round);
  const size_t shortest = n / k, spare = n % k;
  size_t start = random_below(key, 0, n), carry = 0, unwrapped = 0;
  for (size_t j = 0; j < k; ++j) {
    carry += spare;
    const bool longer = carry >= k;
    carry -= longer ? k : 0;
    const size_t position = start + random_below(key, j + 1, shortest + longer);
    out[j] = static_cast<uint32_t>(position < n ? position : position - n);
    unwrapped += position < n;
    start += shortest + longer;
  }
  std::rotate(out, out + unwrapped, out + k);
}

}  // namespace bps
