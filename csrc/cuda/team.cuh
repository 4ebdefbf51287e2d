// Eight lanes are a team, which holds one run in its registers. Each of its loads is a group of 32
// elements, four to a lane. So a team reads whole cache lines, and sums in the CPU's order.
// A thread block's 32 teams cover a tile.
#pragma once

#include "numbers.cuh"

namespace bps::cuda {

constexpr unsigned kTeam = 8, kOwn = kRun / kTeam, kQuads = kOwn / 4;
static_assert(kThreads == kTeam * kRunsInTile && kOwn == 32);

#define BPS_EACH(e) BPS_UNROLL for (unsigned e = 0; e < kOwn; ++e)
#define BPS_EACH_QUAD(q) BPS_UNROLL for (unsigned q = 0; q < kQuads; ++q)

struct Values {
  float at[kOwn];
};

BPS_DEVICE unsigned member() { return threadIdx.x % kTeam; }

// Of a lane's element, in the run.
BPS_DEVICE unsigned place_of(unsigned e) { return e / 4 * 32 + member() * 4 + e % 4; }

// A team with no run gets one of length 0, since its lanes still take part in the warp's shuffles.
struct Run {
  BPS_DEVICE explicit Run(const Work& work) {
    const Task& task = work.task();
    number = uint32_t(work.thread() / kTeam);
    const bool exists = number < task.runs;
    unit = exists ? number / task.runs_in_unit : 0;
    offset = exists ? (number - unit * task.runs_in_unit) * kRun : 0;
    first = unit * task.unit + offset;
    const uint32_t left = min(task.unit - offset, uint32_t(task.format.n) - first);
    length = exists ? min(left, uint32_t{kRun}) : 0;
    note_the_present();
  }

  // In a tile that begins at any element, and stops at `end` if that comes first. It has no unit.
  BPS_DEVICE Run(uint32_t begin, uint32_t end) : number(0), unit(0), offset(0) {
    first = min(begin + uint32_t(threadIdx.x / kTeam * kRun), end);
    length = min(end - first, uint32_t{kRun});
    note_the_present();
  }

  BPS_DEVICE bool whole_warp_is_idle() const { return !__ballot_sync(kAllLanes, length > 0); }

  uint32_t number, unit, offset, first, length;  // `offset` is within the unit
  uint32_t present;                              // a bit for each of the lane's elements

 private:
  BPS_DEVICE void note_the_present() {
    present = ~0u;
    if (length < kRun) {
      present = 0;
      BPS_EACH(e) present |= uint32_t{place_of(e) < length} << e;
    }
  }
};

BPS_DEVICE bool in_vectors(const void* start, Type type, const Run& run) {
  return run.length % 4 == 0 && (reinterpret_cast<uintptr_t>(start) & (4 * width(type) - 1)) == 0;
}

// The lane's elements, and zeros where the run has none.
// All loads come before the first use, so that they are under way together.
BPS_DEVICE Values load(const void* data, Type type, const Run& run) {
  const char* const start = static_cast<const char*>(data) + run.first * width(type);
  Values x;
  if (!in_vectors(start, type, run)) {
    if (type == Type::float32) {
      BPS_EACH(e) x.at[e] = run.present >> e & 1 ? read(start, Type::float32, place_of(e)) : 0;
    } else {
      const uint16_t* const halves = reinterpret_cast<const uint16_t*>(start);
      BPS_EACH(e) x.at[e] = widen(run.present >> e & 1 ? halves[place_of(e)] : 0, type);
    }
  } else if (type == Type::float32) {
    const float4* const quads = reinterpret_cast<const float4*>(start) + member();
    BPS_EACH_QUAD(q) {
      float4 quad{};
      if (run.present >> 4 * q & 15) quad = quads[q * kTeam];
      float* const at = x.at + 4 * q;
      at[0] = quad.x, at[1] = quad.y, at[2] = quad.z, at[3] = quad.w;
    }
  } else {
    const uint2* const quads = reinterpret_cast<const uint2*>(start) + member();
    uint2 raw[kQuads] = {};
    BPS_EACH_QUAD(q) if (run.present >> 4 * q & 15) raw[q] = quads[q * kTeam];
    BPS_EACH(e) x.at[e] = widen((e & 2 ? raw[e / 4].y : raw[e / 4].x) >> e % 2 * 16, type);
  }
  return x;
}

BPS_DEVICE void store(void* data, Type type, const Run& run, const Values& x) {
  char* const start = static_cast<char*>(data) + run.first * width(type);
  if (!in_vectors(start, type, run)) {
    BPS_EACH(e) if (run.present >> e & 1) write(start, type, place_of(e), x.at[e]);
    return;
  }
  BPS_EACH_QUAD(q) {
    if (!(run.present >> 4 * q & 1)) continue;
    const float* const at = x.at + 4 * q;
    if (type == Type::float32) {
      reinterpret_cast<float4*>(start)[q * kTeam + member()] = {at[0], at[1], at[2], at[3]};
    } else {
      reinterpret_cast<uint2*>(start)[q * kTeam + member()] = {
          narrow(at[0], type) | narrow(at[1], type) << 16,
          narrow(at[2], type) | narrow(at[3], type) << 16};
    }
  }
}

// Turns each lane's bits for its own elements into the bits of one group, in order; or back.
BPS_DEVICE uint32_t transposed(uint32_t bits) {
  BPS_UNROLL for (unsigned step = 4; step > 0; step /= 2) {
    const uint32_t low = step == 4 ? 0x0000ffff : step == 2 ? 0x00ff00ff : 0x0f0f0f0f;
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, step);
    bits = member() & step ? (bits & ~low) | (other >> 4 * step & low)
                           : (bits & low) | (other << 4 * step & ~low);
  }
  return bits;
}

// What the block's earlier threads hold in all. A kernel may call this again at once.
template <class T>
BPS_DEVICE T sum_before(T own, T& total) {
  __shared__ T of_warps[kWarps];
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  T sum = own;
  BPS_UNROLL for (unsigned step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (lane >= step) sum += earlier;
  }
  if (lane == kWarp - 1) of_warps[warp] = sum;
  __syncthreads();
  total = 0;
  BPS_UNROLL for (unsigned w = 0; w < kWarps; ++w) {
    if (w == warp) sum += total;
    total += of_warps[w];
  }
  __syncthreads();
  return sum - own;
}

}  // namespace bps::cuda
