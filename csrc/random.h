// Counter-based random numbers, and random-k's positions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shared.h"

namespace bps {

// Output number `counter` of the SplitMix64 generator that starts at `key`.
BPS_SHARED constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t z = key + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

BPS_SHARED constexpr uint64_t random_below(uint64_t key, uint64_t counter, uint64_t bound) {
  return static_cast<uint64_t>(static_cast<__uint128_t>(random_bits(key, counter)) * bound >> 64);
}

// Turns 32-bit counters, one or a vector of them, into random bits: MurmurHash3's finaliser with
// half of the key mixed in before each multiplication. SplitMix64 would not vectorise.
template <class Counters>
BPS_SHARED inline __attribute__((always_inline)) void scramble(Counters& x, uint64_t key) {
  x += static_cast<uint32_t>(key);
  x = (x ^ x >> 16) * 0x85ebca6b;
  x += static_cast<uint32_t>(key >> 32);
  x = (x ^ x >> 13) * 0xc2b2ae35;
  x ^= x >> 16;
}

BPS_SHARED constexpr uint64_t noise_key(uint64_t key, uint32_t round, uint32_t sender) {
  return random_bits(random_bits(key, round), sender);
}

// Cuts the partition into k stretches, draws one position from each, and turns the whole by a
// random offset. The stretches make the positions distinct and keep memory access in order; the
// offset gives every position the same chance although the stretches differ in length.
class Positions {
 public:
  Positions() = default;

  // For 1 <= k <= n.
  Positions(uint64_t key, uint32_t round, size_t n, size_t k)
      : key_(random_bits(key, round)), n_(n), k_(k), offset_(random_below(key_, 0, n)) {
    const size_t astride = ((n - offset_ + 1) * k - 1) / n;  // the stretch that lies across the end
    unwrapped_ = astride + (astride < k && drawn(astride) < n);
  }

  // The one of that rank, from the lowest.
  BPS_SHARED uint32_t at(size_t rank) const {
    const size_t j = rank + unwrapped_;
    return uint32_t(j < k_ ? drawn(j) - n_ : drawn(j - k_));
  }

  // All of them, ascending, without the divisions that `at` needs.
  void write(uint32_t* out) const {
    const size_t n = n_, k = k_, shortest = n / k, spare = n % k, unwrapped = unwrapped_;
    size_t start = offset_, carry = 0;
    for (size_t j = 0; j < k; ++j) {
      carry += spare;
      const bool longer = carry >= k;
      carry -= longer ? k : 0;
      const size_t position = within(j, start, shortest + longer);
      if (j < unwrapped) {
        out[j + k - unwrapped] = uint32_t(position);
      } else {
        out[j - unwrapped] = uint32_t(position - n);
      }
      start += shortest + longer;
    }
  }

 private:
  BPS_SHARED size_t within(size_t j, size_t start, size_t length) const {
    return start + random_below(key_, j + 1, length);
  }

  BPS_SHARED size_t drawn(size_t j) const {
    const size_t start = j * n_ / k_;
    return within(j, offset_ + start, (j + 1) * n_ / k_ - start);
  }

  uint64_t key_;
  size_t n_, k_, offset_, unwrapped_;
};

}  // namespace bps
