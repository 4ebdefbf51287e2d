// Each element as the nearest whole step of its block's largest magnitude.
#pragma once

#include "scaled.cuh"

namespace bps::cuda {

class Steps {
 public:
  BPS_DEVICE Steps(const Task& task, uint32_t word) : most_(float(task.format.levels)) {
    step_ = 1 / most_;
    scale_ = __uint_as_float(word);
    divisor_ = word ? scale_ : 1;
  }

  BPS_DEVICE int level(float x, uint32_t) const { return __float2int_rn(x / divisor_ * most_); }
  BPS_DEVICE float value(int level) const { return float(level) * step_ * scale_; }

 private:
  float most_, step_, scale_, divisor_;
};

using Quantize = Levelled<Steps>;

}  // namespace bps::cuda
