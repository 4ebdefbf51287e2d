// k values at known indices, and how random-k finds its own. Encoding has a thread for each value.
#pragma once

#include "stream.cuh"

namespace bps::cuda {

BPS_KERNEL draw_positions(Work work) {
  const Task& task = work.task();
  const size_t j = work.thread();
  if (j < task.format.k) task.indices[j] = task.positions.at(j);
}

// For the exponent of float16 values.
BPS_KERNEL measure_values(Work work) {
  const Task& task = work.task();
  const size_t j = work.thread();
  uint32_t key = j < task.format.k ? finite_key_of(take_again(task, task.indices[j])) : 0;
  BPS_UNROLL for (unsigned step = kWarp / 2; step > 0; step /= 2) {
    key = max(key, __shfl_xor_sync(kAllLanes, key, step));
  }
  if (threadIdx.x % kWarp == 0) atomicMax(&task.found->largest, key);
}

BPS_KERNEL write_values(Work work) {
  const Task& task = work.task();
  const size_t j = work.thread();
  if (j >= task.format.k) return;
  const uint32_t index = task.indices[j], word = uint32_t(exponent_for(task.found->largest));
  const Wire wire(task.format.values, word);
  const float x = take_again(task, index);
  write(task.body, task.format.values, j, wire.outgoing(x));
  if (task.residual) task.residual[index] = wire.lost(x);
  if (j == 0) task.found->word = word;
}

// Clears a tile, and writes its values while it is in the cache. Any flagged partition comes here
// too, since it is NaN with no values. So does chunked, whose values follow in `read_chunks`.
BPS_KERNEL read_sparse(Work work) {
  const Task& task = work.task();
  Values background;
  BPS_EACH(e) background.at[e] = __uint_as_float(task.flagged ? kNan : 0);
  store(task.data, task.type, Run(work), background);
  if (task.flagged || task.format.codec == Codec::chunked) return;
  __syncthreads();
  const Wire wire(task.format.values, task.found->word);
  const Sink sink(task);
  const uint32_t end = task.starts[work.number() + 1];
  for (uint32_t j = task.starts[work.number()] + threadIdx.x; j < end; j += kThreads) {
    const float value = wire.incoming(read(task.body, task.format.values, j));
    write(task.data, task.type, task.indices[j], sink.rescale(value));
  }
}

}  // namespace bps::cuda
