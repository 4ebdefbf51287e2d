// One sign bit for each element. Without blocks, `measure_runs` is the only pass, and the magnitude
// is owed to the residual until the next round, as on the CPU.
#pragma once

#include "scaled.cuh"

namespace bps::cuda {

struct Signs {
  static BPS_DEVICE void write(const Task&, const Run&, uint32_t word, Values& x) {
    BPS_EACH(e) x.at[e] -= with_sign_of(x.at[e], __uint_as_float(word));
  }
};

BPS_KERNEL read_signs(Work work) {
  const Task& task = work.task();
  const Run run(work);
  if (run.whole_warp_is_idle()) return;
  const float magnitude = Sink(task).rescale(__uint_as_float(get_word(task, run.unit)));
  const uint32_t negative = Packed(task, run).get_signs();
  Values x;
  BPS_EACH(e) x.at[e] = __uint_as_float(__float_as_uint(magnitude) ^ (negative >> e) << 31);
  store(task.data, task.type, run, x);
}

}  // namespace bps::cuda
