// The k largest magnitudes, exactly, with one whole pass over x.
//
// That pass notes the largest key of each quad of elements. The k-th largest of those cannot exceed
// the k-th largest key, so only the quads that reach it are candidates. Three histograms of their
// keys then give the k-th largest, digit by digit. Candidates are bits, so no list can overflow.
#pragma once

#include "stream.cuh"

namespace bps::cuda {

constexpr unsigned kBins = 2048, kOwnBins = kBins / kThreads;
constexpr unsigned kDigits = 3, kHistograms = 1 + kDigits;  // the quads' comes first

// After the whole pass, a thread has a stretch of 32 quads in a row. These kernels mostly wait for
// scattered loads, so they get few registers, and many blocks run at once.
constexpr unsigned kStretch = 128;
#define BPS_LIGHT_KERNEL __global__ void __launch_bounds__(kThreads, 4)

// Of a key's 31 bits, the first digit has 11 and the others 10.
BPS_DEVICE unsigned shift_of(unsigned digit) { return 20 - 10 * digit; }

// A key's upper 16 bits, and 0 for zero alone.
constexpr unsigned kPeakShift = 15;
BPS_DEVICE uint32_t peak_of(uint32_t key) { return key >> kPeakShift | (key != 0); }

// A block's part of a histogram. Bin 0 is never counted, since `choose` comes to it by default.
class Tally {
 public:
  BPS_DEVICE explicit Tally(uint32_t* shared) : bins_(shared) {
    BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) bins_[b * kThreads + threadIdx.x] = 0;
    __syncthreads();
  }

  BPS_DEVICE void count(uint32_t bin) const {
    if (bin > 0) atomicAdd(&bins_[bin], 1u);
  }

  BPS_DEVICE void add_to(uint32_t* histogram) const {
    __syncthreads();
    BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) {
      const unsigned bin = b * kThreads + threadIdx.x;
      if (bins_[bin] > 0) atomicAdd(&histogram[bin], bins_[bin]);
    }
  }

 private:
  uint32_t* bins_;
};

// Adds the digit at which a histogram, aligned to 16 bytes, reaches k.
BPS_DEVICE Cut choose(const uint32_t* histogram, uint32_t k, unsigned digit, Cut known) {
  __shared__ Cut chosen;
  const uint32_t lowest = kBins - (threadIdx.x + 1) * kOwnBins;
  const uint4* const bins = reinterpret_cast<const uint4*>(histogram + lowest);
  const uint4 low = bins[0], high = bins[1];
  const uint32_t counts[kOwnBins] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  uint32_t own = 0, total;
  BPS_UNROLL for (unsigned b = 0; b < kOwnBins; ++b) own += counts[b];
  uint32_t greater = known.greater + sum_before(own, total);
  BPS_UNROLL for (unsigned b = kOwnBins; b-- > 0;) {
    if (greater < k && (lowest + b == 0 || k <= greater + counts[b])) {
      chosen = {known.threshold | (lowest + b) << shift_of(digit), greater};
    }
    greater += counts[b];
  }
  __syncthreads();
  return chosen;
}

// Every block does this for itself, which takes less time than a launch in between.
BPS_DEVICE Cut choose(const Task& task, unsigned histogram, unsigned digit, Cut known) {
  return choose(task.histograms + histogram * kBins, uint32_t(task.format.k), digit, known);
}

// The cut with that many digits, which it also leaves for the next kernel.
BPS_DEVICE Cut cut_after(const Work& work, unsigned digits) {
  const Task& task = work.task();
  const Cut cut = choose(task, digits, digits - 1, task.found->cuts[(digits - 1) % 2]);
  if (work.thread() == 0) task.found->cuts[digits % 2] = cut;
  return cut;
}

BPS_KERNEL note_peaks(Work work) {
  __shared__ uint32_t bins[kBins];
  const Tally tally(bins);
  const Task& task = work.task();
  const Run run(work);
  const Values x = take(task, run);
  keep(task, run, x);
  uint32_t pairs[kQuads / 2] = {};
  BPS_EACH_QUAD(q) {
    uint32_t key = 0;
    BPS_UNROLL for (unsigned c = 0; c < 4; ++c) key = max(key, key_of(x.at[4 * q + c]));
    pairs[q / 2] |= peak_of(key) << q % 2 * 16;
    tally.count(key >> shift_of(0));
  }
  uint2* const peaks = task.peaks + size_t{run.number} * 2 * kTeam + member();
  peaks[0] = {pairs[0], pairs[1]};
  peaks[kTeam] = {pairs[2], pairs[3]};
  tally.add_to(task.histograms);
}

BPS_DEVICE bool has_a_stretch(const Work& work) {
  return work.thread() * kStretch < work.task().format.n;
}

// Quads of zeros are no candidates, even where the bound is 0: sparse input would have no others.
BPS_DEVICE uint32_t first_candidates(const Work& work) {
  const Task& task = work.task();
  const uint32_t least = max(choose(task, 0, 0, {}).threshold >> kPeakShift, 1u);
  if (!has_a_stretch(work)) return 0;
  const uint4* const peaks = reinterpret_cast<uint4*>(task.peaks + work.thread() * kTeam);
  uint32_t quads = 0;
  BPS_UNROLL for (unsigned lane = 0; lane < kTeam; lane += 2) {
    const uint4 both = peaks[lane / 2];
    const uint32_t pairs[] = {both.x, both.y, both.z, both.w};
    BPS_UNROLL for (unsigned p = 0; p < 8; ++p) {
      const uint32_t peak = pairs[p / 2] >> p % 2 * 16 & 0xffff;
      quads |= uint32_t{peak >= least} << (p % 4 * kTeam + lane + p / 4);
    }
  }
  return quads;
}

// Calls `visit(index, key)` for the elements of those quads of the thread's stretch, in order.
template <class Visit>
BPS_DEVICE void each_key(const Work& work, uint32_t quads, Visit visit) {
  const Task& task = work.task();
  const float* const kept = task.residual;
  const bool in_quads = kept && reinterpret_cast<uintptr_t>(kept) % sizeof(float4) == 0;
  const uint32_t n = uint32_t(task.format.n), start = uint32_t(work.thread() * kStretch);
  for (; quads; quads &= quads - 1) {
    const uint32_t i = start + 4 * (__ffs(quads) - 1);
    if (in_quads && i + 4 <= n) {
      const float4 x = *reinterpret_cast<const float4*>(kept + i);
      visit(i, key_of(x.x)), visit(i + 1, key_of(x.y));
      visit(i + 2, key_of(x.z)), visit(i + 3, key_of(x.w));
    } else {
      for (uint32_t j = i; j < min(i + 4, n); ++j) visit(j, key_of(take_again(task, j)));
    }
  }
}

// The first digit's histogram is wrong below the bound, where `choose` never gets to.
template <unsigned digit>
BPS_LIGHT_KERNEL count_digits(Work work) {
  __shared__ uint32_t bins[kBins];
  const Tally tally(bins);
  const Task& task = work.task();
  uint32_t& candidates = task.candidates[work.thread()];
  const uint32_t quads = digit == 0 ? first_candidates(work) : candidates;
  const uint32_t known = digit == 0 ? 0 : cut_after(work, digit).threshold;
  uint32_t remaining = 0;
  each_key(work, quads, [&](uint32_t i, uint32_t key) {
    if (digit > 0 && key < known) return;
    remaining |= 1u << i % kStretch / 4;
    const uint32_t bin = (key - known) >> shift_of(digit);
    if (digit == 0 || bin < kBins / 2) tally.count(bin);
  });
  candidates = remaining;
  tally.add_to(task.histograms + (1 + digit) * kBins);
}

// The stretch's keys above the threshold count in the high half, and its ties in the low.
BPS_DEVICE uint64_t counted(const Work& work, uint32_t quads, uint32_t threshold) {
  uint32_t greater = 0, equal = 0;
  each_key(work, quads, [&](uint32_t, uint32_t key) {
    greater += key > threshold, equal += key == threshold;
  });
  if (threshold == 0 && has_a_stretch(work)) {
    equal = min(kStretch, uint32_t(work.task().format.n - work.thread() * kStretch)) - greater;
  }
  return uint64_t{greater} << 32 | equal;
}

BPS_LIGHT_KERNEL count_the_largest(Work work) {
  const Task& task = work.task();
  const uint32_t quads = task.candidates[work.thread()];
  uint64_t total;
  sum_before(counted(work, quads, cut_after(work, kDigits).threshold), total);
  if (threadIdx.x == 0) task.counts[work.number()] = total;
}

BPS_LIGHT_KERNEL list_indices(Work work) {
  const Task& task = work.task();
  const Cut cut = task.found->cuts[kDigits % 2];
  uint32_t quads = task.candidates[work.thread()];
  uint64_t own = 0, earlier, total;
  for (uint32_t b = threadIdx.x; b < work.number(); b += kThreads) own += task.counts[b];
  sum_before(own, earlier);
  const uint64_t before = earlier + sum_before(counted(work, quads, cut.threshold), total);

  const uint32_t ties = uint32_t(task.format.k) - cut.greater;
  uint32_t tied = min(uint32_t(before), ties);
  uint32_t* out = task.indices + (before >> 32) + tied;
  if (cut.threshold == 0 && tied < ties && has_a_stretch(work)) quads = ~0u;
  each_key(work, quads, [&](uint32_t i, uint32_t key) {
    if (key > cut.threshold || (key == cut.threshold && tied++ < ties)) *out++ = i;
  });
}

BPS_KERNEL pack_indices(Work work) {
  const Task& task = work.task();
  const EliasFano packing = task.packing;
  uint8_t* const packed = task.body + task.format.k * width(task.format.values);
  const size_t at = work.thread();
  if (at < packing.size()) packed[at] = packing.byte(task.indices, at);
}

}  // namespace bps::cuda
