// What the codecs with a scale share: measure each run, conclude each unit's scale, then write.
// A block that fits one run does all three in registers, in a single pass.
#pragma once

#include "levels.cuh"
#include "stream.cuh"

namespace bps::cuda {

enum class Measure { largest, magnitudes, squares };

BPS_SHARED inline Measure measure_of(const Format& format) {
  if (format.codec == Codec::onebit) return Measure::magnitudes;
  return format.codec == Codec::dithering && format.l2 ? Measure::squares : Measure::largest;
}

// Every lane of the team gets the result.
template <Measure measure>
BPS_DEVICE double measured(const Values& x) {
  if constexpr (measure == Measure::largest) {
    uint32_t key = 0;
    BPS_EACH(e) key = max(key, finite_key_of(x.at[e]));
    BPS_UNROLL for (unsigned step = kTeam / 2; step > 0; step /= 2) {
      key = max(key, __shfl_xor_sync(kAllLanes, key, step));
    }
    return __uint_as_float(key);
  } else {
    double sums[4] = {};
    BPS_EACH(e) {
      const double magnitude = __uint_as_float(key_of(x.at[e]));
      sums[e % 4] += measure == Measure::squares ? magnitude * magnitude : magnitude;
    }
    BPS_UNROLL for (unsigned step = kTeam / 2; step > 0; step /= 2) {
      BPS_UNROLL for (unsigned c = 0; c < 4; ++c) {
        sums[c] += __shfl_xor_sync(kAllLanes, sums[c], step);
      }
    }
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }
}

BPS_DEVICE uint32_t word_for(const Format& format, double total, uint32_t length) {
  if (format.codec == Codec::none) return uint32_t(exponent_for(key_of(float(total))));
  if (format.codec == Codec::onebit) {
    total = format.scaling || format.block ? total / double(length) : 1;
  } else if (measure_of(format) == Measure::squares) {
    total = fmin(sqrt(total), double(kLargestFloat));
  }
  return __float_as_uint(float(total));
}

BPS_DEVICE void put_signs(const Task& task, const Run& run, const Values& x) {
  uint32_t negative = 0;
  BPS_EACH(e) negative |= uint32_t{x.at[e] < 0} << e;
  Packed(task, run).put_signs(negative);
}

// Onebit's signs need no scale, so they leave in its first pass.
template <Measure measure>
BPS_KERNEL measure_runs(Work work) {
  const Task& task = work.task();
  const Run run(work);
  if (run.whole_warp_is_idle()) return;
  const Values x = take(task, run);
  keep(task, run, x);
  if (measure == Measure::magnitudes) put_signs(task, run, x);
  const double partial = measured<measure>(x);
  if (run.length > 0 && member() == 0) task.partials[run.number] = partial;
}

// A warp for each unit, and in it a lane for each tile.
BPS_KERNEL conclude_units(Work work) {
  const Task& task = work.task();
  const uint32_t unit = uint32_t(work.thread() / kWarp), lane = threadIdx.x % kWarp;
  if (unit >= task.units) return;
  const uint32_t length = min(task.unit, uint32_t(task.format.n) - unit * task.unit);
  const uint32_t runs = uint32_t((length + kRun - 1) / kRun);
  const double* const partials = task.partials + size_t{unit} * task.runs_in_unit;
  const bool largest = measure_of(task.format) == Measure::largest;
  double total = 0;
  for (uint32_t first = 0; first < runs; first += kWarp * kRunsInTile) {
    double tile = 0;
    BPS_UNROLL for (unsigned r = 0; r < kRunsInTile; ++r) {
      const size_t run = first + lane * kRunsInTile + r;
      const double partial = run < runs ? partials[run] : 0;
      tile = largest ? fmax(tile, partial) : tile + partial;
    }
    for (unsigned from = 0; from < kWarp && first + from * kRunsInTile < runs; ++from) {
      const double next = __shfl_sync(kAllLanes, tile, from);
      total = largest ? fmax(total, next) : total + next;
    }
  }
  if (lane == 0) put_word(task, unit, word_for(task.format, total, length));
}

// `Coder::write` puts a run into the body, and turns x into what that loses.
template <class Coder>
BPS_KERNEL write_runs(Work work) {
  const Task& task = work.task();
  const Run run(work);
  // A flagged partition's body and state are both thrown away.
  if (run.whole_warp_is_idle() || (task.found->non_finite && !task.format.plain)) return;
  Values x = take_again(task, run);
  Coder::write(task, run, get_word(task, run.unit), x);
  keep(task, run, x);
}

template <class Coder, Measure measure>
BPS_KERNEL write_small_blocks(Work work) {
  const Task& task = work.task();
  const Run run(work);
  if (run.whole_warp_is_idle()) return;
  Values x = take(task, run);
  if (measure == Measure::magnitudes) put_signs(task, run, x);
  const uint32_t word = word_for(task.format, measured<measure>(x), max(run.length, 1u));
  if (run.length > 0 && member() == 0) put_word(task, run.unit, word);
  Coder::write(task, run, word, x);
  keep(task, run, x);
}

template <class Coder>
BPS_KERNEL read_runs(Work work) {
  const Task& task = work.task();
  const Run run(work);
  if (run.whole_warp_is_idle()) return;
  Values x = Coder::read(task, run, get_word(task, run.unit));
  deliver(task, run, x);
}

// For a codec whose `Ladder` turns an element into a level, and a level into its value.
template <class Ladder>
struct Levelled {
  static BPS_DEVICE void write(const Task& task, const Run& run, uint32_t word, Values& x) {
    const Ladder ladder(task, word);
    const Packed packed(task, run);
    BPS_EACH_QUAD(q) {
      int levels[4];
      BPS_UNROLL for (unsigned c = 0; c < 4; ++c) {
        float& own = x.at[4 * q + c];
        levels[c] = ladder.level(own, run.first + place_of(4 * q + c));
        own -= ladder.value(levels[c]);
      }
      packed.put_levels(q, levels);
    }
  }

  static BPS_DEVICE Values read(const Task& task, const Run& run, uint32_t word) {
    const Ladder ladder(task, word);
    const Packed packed(task, run);
    Values x;
    BPS_EACH_QUAD(q) {
      int levels[4];
      packed.get_levels(q, levels);
      BPS_UNROLL for (unsigned c = 0; c < 4; ++c) x.at[4 * q + c] = ladder.value(levels[c]);
    }
    return x;
  }
};

}  // namespace bps::cuda
