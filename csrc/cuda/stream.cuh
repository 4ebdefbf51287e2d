// The two ends of every codec, with the arithmetic of ../stream.h.
#pragma once

#include "team.cuh"

namespace bps::cuda {

BPS_DEVICE float with_sign_of(float x, float magnitude) { return x < 0 ? -magnitude : magnitude; }

BPS_DEVICE void clear_the_absent(Values& x, const Run& run) {
  if (run.length < kRun) BPS_EACH(e) x.at[e] = run.present >> e & 1 ? x.at[e] : 0;
}

// Returns x, followed by zeros. Advances the momentum, and notes NaN and Inf.
BPS_DEVICE Values take(const Task& task, const Run& run) {
  const float scale = task.scale, mu = task.mu, ratio = task.ratio, owed = task.owed;
  float *const momentum = task.momentum, *const residual = task.residual;
  Values x = load(task.data, task.type, run);
  // Two arrays' loads are under way together. Three would not fit the registers.
  Values state{};
  if (momentum || residual) {
    state = load(momentum ? task.old_momentum : task.old_residual, Type::float32, run);
  }
  BPS_EACH(e) x.at[e] *= scale;
  if (momentum) {
    BPS_EACH(e) state.at[e] = mu * state.at[e] + x.at[e];
    BPS_EACH(e) x.at[e] += mu * state.at[e];
    store(momentum, Type::float32, run, state);
    if (residual) state = load(task.old_residual, Type::float32, run);
  }
  if (residual) {
    if (owed != 0) BPS_EACH(e) state.at[e] -= with_sign_of(state.at[e], owed);
    BPS_EACH(e) x.at[e] += ratio * state.at[e];
  }
  clear_the_absent(x, run);
  uint32_t largest = 0;
  BPS_EACH(e) largest = max(largest, key_of(x.at[e]));
  if (__ballot_sync(kAllLanes, largest >= kInfinityBits) && threadIdx.x % kWarp == 0) {
    atomicOr(&task.found->non_finite, 1u);
  }
  return x;
}

BPS_DEVICE void keep(const Task& task, const Run& run, const Values& x) {
  if (task.residual) store(task.residual, Type::float32, run, x);
}

// x in a later pass. It was kept in the residual, or else follows from the new momentum, so no
// codec needs room for a copy.
BPS_DEVICE Values take_again(const Task& task, const Run& run) {
  if (task.residual) return load(task.residual, Type::float32, run);
  const float scale = task.scale, mu = task.mu;
  Values x = load(task.data, task.type, run);
  BPS_EACH(e) x.at[e] *= scale;
  if (task.momentum) {
    const Values m = load(task.momentum, Type::float32, run);
    BPS_EACH(e) x.at[e] += mu * m.at[e];
  }
  clear_the_absent(x, run);
  return x;
}

BPS_DEVICE float take_again(const Task& task, size_t i) {
  if (task.residual) return task.residual[i];
  const float x = read(task.data, task.type, i) * task.scale;
  return task.momentum ? x + task.mu * task.momentum[i] : x;
}

class Sink {
 public:
  BPS_DEVICE explicit Sink(const Task& task)
      : divisor_(task.divisor), scale_(task.scale), saturate_(task.saturate) {}

  BPS_DEVICE float rescale(float x) const {
    constexpr uint32_t kLargestFloat16 = 0x477fe000;
    if (divisor_ != 1) x /= divisor_;
    x *= scale_;
    if (saturate_ && key_of(x) > kLargestFloat16) {
      x = __uint_as_float((__float_as_uint(x) & ~kMagnitudeBits) | kLargestFloat16);
    }
    return with_one_nan(x);
  }

 private:
  float divisor_, scale_;
  bool saturate_;
};

BPS_DEVICE void deliver(const Task& task, const Run& run, Values& x) {
  const Sink sink(task);
  BPS_EACH(e) x.at[e] = sink.rescale(x.at[e]);
  store(task.data, task.type, run, x);
}

}  // namespace bps::cuda
