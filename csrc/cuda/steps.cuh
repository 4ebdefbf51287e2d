// Which kernels run, in which order, and on how many thread blocks for each partition.
#pragma once

#include "chunked.cuh"
#include "dense.cuh"
#include "dithering.cuh"
#include "onebit.cuh"
#include "quantize.cuh"
#include "sparse.cuh"
#include "topk.cuh"

namespace bps::cuda {

struct Step {
  void (*kernel)(Work);
  size_t (*blocks)(const Task&);  // 0 where the step is not for that task
};

constexpr size_t rounded_up(size_t count, size_t each) { return (count + each - 1) / each; }

inline bool is(const Task& task, Codec codec) {
  return task.format.codec == codec && !task.flagged;
}

inline bool has_small_blocks(const Task& task) { return task.format.block && task.unit <= kRun; }

inline bool is_unscaled(const Task& task) {
  return is(task, Codec::none) && task.format.values != Type::float16;
}

// Random-k has no use for a measure, but that pass is all the rest that it needs.
inline bool is_measured(const Task& task) {
  const bool selects = is(task, Codec::topk) || is(task, Codec::chunked);
  return !selects && !is_unscaled(task) && !has_small_blocks(task);
}

template <Codec codec>
size_t tiles(const Task& task) { return is(task, codec) ? task.tiles : 0; }

template <Measure measure>
size_t measured_tiles(const Task& task) {
  return is_measured(task) && measure_of(task.format) == measure ? task.tiles : 0;
}

inline size_t measured_units(const Task& task) {
  return is_measured(task) && !is_sparse(task.format) ? rounded_up(task.units, kWarps) : 0;
}

template <Codec codec>
size_t tiles_read_again(const Task& task) {
  const bool done = codec == Codec::onebit && !(task.format.block && task.residual);
  return is_measured(task) && !done ? tiles<codec>(task) : 0;
}

template <Codec codec>
size_t small_tiles(const Task& task) { return has_small_blocks(task) ? tiles<codec>(task) : 0; }

inline size_t unscaled_tiles(const Task& task) { return is_unscaled(task) ? task.tiles : 0; }
inline size_t values(const Task& task) { return rounded_up(task.format.k, kThreads); }
inline size_t drawn_values(const Task& task) { return is(task, Codec::randomk) ? values(task) : 0; }

inline size_t stretches(const Task& task) {
  return is(task, Codec::topk) ? rounded_up(task.format.n, kStretch * kThreads) : 0;
}

inline size_t float16_values(const Task& task) {
  return task.format.values == Type::float16 ? values(task) : 0;
}

inline size_t index_bytes(const Task& task) { return rounded_up(task.packing.size(), kThreads); }

inline size_t sparse_tiles(const Task& task) {
  return is_sparse(task.format) || is(task, Codec::chunked) || task.flagged ? task.tiles : 0;
}

inline size_t chunk_shares(const Task& task) {
  return task.chunks && !task.flagged ? rounded_up(task.chunks, task.chunks_in_share) : 0;
}

const std::vector<Step> kEncoding = {
    {write_unscaled, unscaled_tiles},
    {write_small_blocks<Signs, Measure::magnitudes>, small_tiles<Codec::onebit>},
    {write_small_blocks<Quantize, Measure::largest>, small_tiles<Codec::quantize>},

    {measure_runs<Measure::largest>, measured_tiles<Measure::largest>},
    {measure_runs<Measure::magnitudes>, measured_tiles<Measure::magnitudes>},
    {measure_runs<Measure::squares>, measured_tiles<Measure::squares>},
    {conclude_units, measured_units},
    {write_runs<Dense>, tiles_read_again<Codec::none>},
    {write_runs<Signs>, tiles_read_again<Codec::onebit>},
    {write_runs<Quantize>, tiles_read_again<Codec::quantize>},
    {write_runs<Dithering>, tiles_read_again<Codec::dithering>},

    {note_peaks, tiles<Codec::topk>},
    {count_digits<0>, stretches},
    {count_digits<1>, stretches},
    {count_digits<2>, stretches},
    {count_the_largest, stretches},
    {list_indices, stretches},
    {pack_indices, index_bytes},

    {draw_positions, drawn_values},
    {measure_values, float16_values},
    {write_values, values},

    {prepare_chunks, tiles<Codec::chunked>},
    {write_chunks, chunk_shares},
};

const std::vector<Step> kDecoding = {
    {read_runs<Dense>, tiles<Codec::none>},
    {read_signs, tiles<Codec::onebit>},
    {read_runs<Quantize>, tiles<Codec::quantize>},
    {read_runs<Dithering>, tiles<Codec::dithering>},
    {read_sparse, sparse_tiles},
    {read_chunks, chunk_shares},
};

}  // namespace bps::cuda
