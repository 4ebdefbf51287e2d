// Every element as float32, bfloat16 or float16.
#pragma once

#include "scaled.cuh"

namespace bps::cuda {

struct Dense {
  static BPS_DEVICE void write(const Task& task, const Run& run, uint32_t word, Values& x) {
    const Type values = task.format.values;
    const Wire wire(values, word);
    Values sent;
    BPS_EACH(e) sent.at[e] = wire.outgoing(x.at[e]);
    store(task.body, values, run, sent);
    if (task.residual) BPS_EACH(e) x.at[e] = wire.lost(x.at[e]);
  }

  static BPS_DEVICE Values read(const Task& task, const Run& run, uint32_t word) {
    const Wire wire(task.format.values, word);
    Values x = load(task.body, task.format.values, run);
    BPS_EACH(e) x.at[e] = wire.incoming(x.at[e]);
    return x;
  }
};

// Values with no exponent need only one pass.
BPS_KERNEL write_unscaled(Work work) {
  const Task& task = work.task();
  const Run run(work);
  if (run.whole_warp_is_idle()) return;
  Values x = take(task, run);
  Dense::write(task, run, 0, x);
  keep(task, run, x);
}

}  // namespace bps::cuda
