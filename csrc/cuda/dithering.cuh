// Random rounding to the levels of ../dithering.h, with the same noise.
#pragma once

#include "scaled.cuh"

namespace bps::cuda {

class Rungs {
 public:
  BPS_DEVICE Rungs(const Task& task, uint32_t word)
      : noise_(task.noise), top_(int(task.format.levels)), natural_(task.format.natural) {
    norm_ = __uint_as_float(word);
    divisor_ = word ? norm_ : 1;
  }

  BPS_DEVICE int level(float x, uint32_t index) const {
    const float share = __uint_as_float(key_of(x)) / divisor_;
    int below;
    float rest;
    if (natural_) {
      const uint32_t bits = __float_as_uint(share);
      below = max(int(bits >> 23) + top_ - 127, 0);
      rest = below > 0 ? __uint_as_float((bits & 0x7fffff) | 0x3f800000) - 1
                       : share * __uint_as_float(uint32_t(top_ + 126) << 23);
    } else {
      const float steps = share * float(top_);
      below = int(steps);
      rest = steps - float(below);
    }
    scramble(index, noise_);
    const int size = below + (float(index >> 8) * 0x1p-24f < rest);
    return __float_as_uint(x) >> 31 ? -size : size;
  }

  BPS_DEVICE float value(int level) const {
    if (!natural_) return float(level) / float(top_) * norm_;
    const uint32_t power = uint32_t(max(level, -level) + 127 - top_) << 23;
    return __uint_as_float(level ? power | (uint32_t(level) & ~kMagnitudeBits) : 0) * norm_;
  }

 private:
  uint64_t noise_;
  int top_;
  bool natural_;
  float norm_, divisor_;
};

using Dithering = Levelled<Rungs>;

}  // namespace bps::cuda
