// What the kernels are told. Each thread block finds its own partition, so a launch covers many.
#pragma once

#include <cuda_runtime.h>

#include "../chunk_shape.h"
#include "../payload.h"
#include "../random.h"

#define BPS_DEVICE __device__ __forceinline__
#define BPS_UNROLL _Pragma("unroll")

namespace bps::cuda {

// The codecs that have kernels here, by their numbers in codecs.h.
enum Codec : uint8_t {
  none = 0, onebit = 1, topk = 2, randomk = 3, dithering = 4, quantize = 5, chunked = 6
};

constexpr unsigned kThreads = 256, kWarp = 32, kWarps = kThreads / kWarp, kAllLanes = 0xffffffff;

// Two blocks to a multiprocessor keep enough loads in flight, and leave each thread the registers
// for its share of a run.
#define BPS_KERNEL __global__ void __launch_bounds__(kThreads, 2)

// How far top-k's search for the k-th largest key has come.
struct Cut {
  uint32_t threshold;  // the digits that are known
  uint32_t greater;    // how many keys lie above all that have those digits
};

// What encoding finds out about a partition. It starts as zeros.
struct Findings {
  uint32_t word;  // the header's last
  uint32_t non_finite;
  uint32_t largest;  // key, of a sparse codec's values
  Cut cuts[2];       // a kernel reads one, and writes the other for the next
};

// An element that chunked may send.
struct alignas(8) Entry {
  uint32_t index;  // within its chunk
  float value;
};

// One partition. The elements that share a scale are a unit: a block of the codec's, or else all.
// Chunked's blocks are called chunks. They are no units, so its tiles ignore their borders.
struct Task {
  Format format;
  uint32_t unit, units, runs_in_unit, runs, tiles;
  uint32_t bits;    // of a level
  size_t stride;    // of the units or chunks, in the body
  uint8_t* body;    // aligned to 16 bytes
  Findings* found;  // in decoding, only its `word` is set

  void* data;
  Type type;
  bool saturate, flagged;  // in decoding
  float scale, divisor, mu, ratio, owed;
  float *momentum, *residual;
  const float *old_momentum, *old_residual;  // where `take` reads those from

  uint64_t noise;
  Positions positions;
  EliasFano packing;

  double* partials;   // for each run
  uint32_t* indices;  // k of them, ascending
  uint32_t* starts;   // in decoding: how many indices lie before each tile, and before the end

  // Top-k's.
  uint32_t* histograms;
  uint2* peaks;          // for each stretch, each lane's four
  uint32_t* candidates;  // for each stretch, a bit for each quad
  uint64_t* counts;      // for each thread block

  // Chunked's.
  uint32_t chunks, chunks_in_share;
  ChunkShape whole_chunk, last_chunk;
  Entry* entries;  // a whole chunk's k, for each thread block
};

// A thread block's part of a task.
struct Share {
  uint32_t task, number;
};

struct Work {
  const Task* tasks;
  const Share* shares;

  BPS_DEVICE const Task& task() const { return tasks[shares[blockIdx.x].task]; }
  BPS_DEVICE uint32_t number() const { return shares[blockIdx.x].number; }

  // Among the task's threads.
  BPS_DEVICE size_t thread() const { return size_t{number()} * kThreads + threadIdx.x; }
};

}  // namespace bps::cuda
