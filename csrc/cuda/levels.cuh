// A run's part of the body: its unit's scale, and its signs or levels. Blocks may have any length,
// so none of it need be aligned.
#pragma once

#include "team.cuh"

namespace bps::cuda {

// Up to eight bytes.
BPS_DEVICE void put_bytes(uint8_t* at, uint64_t bytes, unsigned count) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(at);
  if (count == 4 && address % 4 == 0) {
    *reinterpret_cast<uint32_t*>(at) = uint32_t(bytes);
  } else if (count == 2 && address % 2 == 0) {
    *reinterpret_cast<uint16_t*>(at) = uint16_t(bytes);
  } else {
    _Pragma("unroll 1") for (unsigned b = 0; b < count; ++b) at[b] = uint8_t(bytes >> 8 * b);
  }
}

BPS_DEVICE uint64_t get_bytes(const uint8_t* at, unsigned count) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(at);
  if (count == 4 && address % 4 == 0) return *reinterpret_cast<const uint32_t*>(at);
  if (count == 2 && address % 2 == 0) return *reinterpret_cast<const uint16_t*>(at);
  uint64_t bytes = 0;
  _Pragma("unroll 1") for (unsigned b = 0; b < count; ++b) bytes |= uint64_t{at[b]} << 8 * b;
  return bytes;
}

// A unit's word is its scale, or the exponent of float16 values.
BPS_DEVICE uint32_t get_word(const Task& task, uint32_t unit) {
  return task.format.block ? uint32_t(get_bytes(task.body + unit * task.stride, 4))
                           : task.found->word;
}

BPS_DEVICE void put_word(const Task& task, uint32_t unit, uint32_t word) {
  if (task.format.block) {
    put_bytes(task.body + unit * task.stride, word, 4);
  } else {
    task.found->word = word;
  }
}

// Every lane of the warp must make the same calls.
class Packed {
 public:
  BPS_DEVICE Packed(const Task& task, const Run& run)
      : bytes_(task.body + run.unit * task.stride + (task.format.block ? 4 : 0) +
               size_t{run.offset / 8} * task.bits),
        bits_(task.bits), size_(unsigned(packed_size(run.length, task.bits))) {}

  BPS_DEVICE void put_signs(uint32_t own) const { put(4 * member(), transposed(own), 4); }
  BPS_DEVICE uint32_t get_signs() const { return transposed(uint32_t(get(4 * member(), 4))); }

  BPS_DEVICE void put_levels(unsigned quad, const int (&levels)[4]) const {
    uint64_t own = 0;
    BPS_UNROLL for (unsigned c = 0; c < 4; ++c) {
      own |= uint64_t{uint32_t(levels[c]) & ((1u << bits_) - 1)} << c * bits_;
    }
    unsigned count = bits_ / 2;
    if (bits_ % 2) {  // two lanes share a byte, which the first one writes
      const uint32_t others = __shfl_xor_sync(kAllLanes, uint32_t(own), 1);
      own = member() % 2 ? own >> 4 : own | uint64_t{others & 15} << 4 * bits_;
      count += member() % 2 == 0;
    }
    put((place_of(4 * quad) * bits_ + 4) / 8, own, count);
  }

  BPS_DEVICE void get_levels(unsigned quad, int (&levels)[4]) const {
    const unsigned first = place_of(4 * quad) * bits_, spare = 32 - bits_;
    const uint64_t own = get(first / 8, (bits_ + 1) / 2) >> first % 8;
    BPS_UNROLL for (unsigned c = 0; c < 4; ++c) {
      levels[c] = int32_t(uint32_t(own >> c * bits_) << spare) >> spare;
    }
  }

 private:
  BPS_DEVICE void put(unsigned at, uint64_t bytes, unsigned count) const {
    if (at < size_) put_bytes(bytes_ + at, bytes, min(count, size_ - at));
  }

  BPS_DEVICE uint64_t get(unsigned at, unsigned count) const {
    return at < size_ ? get_bytes(bytes_ + at, min(count, size_ - at)) : 0;
  }

  uint8_t* bytes_;
  unsigned bits_, size_;
};

}  // namespace bps::cuda
