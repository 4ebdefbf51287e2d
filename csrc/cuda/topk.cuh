// The k largest magnitudes, by radix selection: three histograms give the k-th largest key.
//
// The first comes with the fused pass. The second pass leaves a bit for each element that is still
// a candidate, and later ones load only those. So x is mostly read twice, and four times at
// worst, and no list of candidates can overflow.
#pragma once

#include "stream.cuh"

namespace bps::cuda {

constexpr unsigned kBins = 2048, kOwnBins = kBins / kThreads;

// Of a key's 31 bits, the first digit has 11 and the others 10.
BPS_DEVICE unsigned shift_of(unsigned digit) { return 20 - 10 * digit; }

template <bool first>
BPS_KERNEL count_digits(Work work) {
  __shared__ uint32_t bins[kBins];
  const Task& task = work.task();
  const Run run(work);
  BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) bins[b * kThreads + threadIdx.x] = 0;
  __syncthreads();

  uint32_t* const mask = &task.masks[work.thread()].x;
  const uint32_t candidates = first || work.pass == 1 ? run.present : *mask;
  Values x;
  if constexpr (first) {
    x = take(task, run);
    keep(task, run, x);
  } else {
    x = take_again(task, run, candidates);
  }

  // A streak of equal digits is counted at once, or zeros would make the lanes queue for one bin.
  const uint32_t known = task.found->threshold, shift = shift_of(work.pass);
  uint32_t remaining = 0, last = 0, streak = 0;
  BPS_EACH(e) {
    const uint32_t key = key_of(x.at[e]), digit = (key - known) >> shift;
    if (!(candidates >> e & 1) || key < known) continue;
    remaining |= 1u << e;
    if (digit >= (first ? kBins : kBins / 2)) continue;
    if (digit != last && streak > 0) {
      atomicAdd(&bins[last], streak);
      streak = 0;
    }
    last = digit;
    ++streak;
  }
  if (streak > 0) atomicAdd(&bins[last], streak);
  if (!first) *mask = remaining;

  __syncthreads();
  BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) {
    const unsigned bin = b * kThreads + threadIdx.x;
    if (bins[bin] > 0) atomicAdd(&task.histogram[bin], bins[bin]);
  }
}

// A block for each partition. Leaves the histogram cleared.
BPS_KERNEL choose_digit(Work work) {
  const Task& task = work.task();
  const uint32_t k = uint32_t(task.format.k), top = kBins - 1 - threadIdx.x * kOwnBins;
  uint32_t greater = task.found->greater, counts[kOwnBins];
  uint64_t own = 0, total;
  BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) own += counts[b] = task.histogram[top - b];
  BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) task.histogram[top - b] = 0;
  greater += uint32_t(sum_before(own, total));
  BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) {
    if (greater < k && k <= greater + counts[b]) {
      task.found->threshold |= (top - b) << shift_of(work.pass);
      task.found->greater = greater;
    }
    greater += counts[b];
  }
}

// Keys above the threshold count in the high half, and ties in the low.
BPS_DEVICE uint64_t counted(uint2 mask) { return uint64_t(__popc(mask.x)) << 32 | __popc(mask.y); }

// From here on a thread's mask stands for 32 elements in a row.
BPS_KERNEL mark_the_largest(Work work) {
  const Task& task = work.task();
  const uint32_t candidates = task.masks[work.thread()].x, threshold = task.found->threshold;
  const Values x = take_again(task, Run(work), candidates);
  uint32_t greater = 0, equal = 0;
  BPS_EACH(e) greater |= uint32_t{key_of(x.at[e]) > threshold} << e;
  BPS_EACH(e) equal |= uint32_t{key_of(x.at[e]) == threshold} << e;
  const uint2 mask{transposed(greater & candidates), transposed(equal & candidates)};
  task.masks[work.thread()] = mask;
  uint64_t total;
  sum_before(counted(mask), total);
  if (threadIdx.x == 0) task.counts[work.number()] = total;
}

// A block for each partition. Turns each tile's count into that of all before it.
BPS_KERNEL sum_counts(Work work) {
  const Task& task = work.task();
  uint64_t earlier = 0, total;
  for (uint32_t first = 0; first < task.tiles; first += kThreads, earlier += total) {
    const uint32_t tile = first + threadIdx.x;
    const uint64_t before = sum_before(tile < task.tiles ? task.counts[tile] : 0, total);
    if (tile < task.tiles) task.counts[tile] = earlier + before;
  }
}

BPS_KERNEL list_indices(Work work) {
  const Task& task = work.task();
  const uint2 mask = task.masks[work.thread()];
  uint64_t total;
  const uint64_t before = task.counts[work.number()] + sum_before(counted(mask), total);
  const uint32_t ties = uint32_t(task.format.k) - task.found->greater;
  uint32_t tied = min(uint32_t(before), ties);
  uint32_t* out = task.indices + (before >> 32) + tied;
  for (uint32_t rest = mask.x | (tied < ties ? mask.y : 0); rest; rest &= rest - 1) {
    const unsigned bit = __ffs(rest) - 1;
    if (mask.x >> bit & 1 || tied++ < ties) *out++ = uint32_t(work.thread() * kOwn + bit);
  }
}

BPS_KERNEL pack_indices(Work work) {
  const Task& task = work.task();
  const EliasFano packing = task.packing;
  uint8_t* const packed = task.body + task.format.k * width(task.format.values);
  const size_t at = work.thread();
  if (at < packing.size()) packed[at] = packing.byte(task.indices, at);
}

}  // namespace bps::cuda
