// The codec of ../chunked.h. One thread block encodes or decodes a whole chunk, however long.
//
// All its threads make the same calls, and hold the same counts and sums.
#pragma once

#include "topk.cuh"

namespace bps::cuda {

// A thread block takes short chunks in turn, until they have this many elements.
constexpr size_t kLeastShare = 2048;

// The bits are reached in aligned pairs of words, which may end this many bytes after the body.
constexpr size_t kChunkPadding = 8;

// A chunk may start at any byte, so it can share a word with its neighbours.
class Chunk {
 public:
  BPS_DEVICE Chunk(const Task& task, uint32_t number) {
    const ChunkShape& shape = number + 1 < task.chunks ? task.whole_chunk : task.last_chunk;
    first = number * uint32_t(task.format.block), n = uint32_t(shape.n), k = uint32_t(shape.k);
    bits = shape.bits, low_bits = shape.low_bits, fixed_bits = shape.fixed_bits;
    room = 8 * uint32_t(shape.bytes);
    const size_t offset = number * task.stride;
    words_ = reinterpret_cast<uint32_t*>(task.body) + offset / 4;
    magnitudes_at_ = offset % 4 * 8, codes_at_ = magnitudes_at_ + 16 * bits;
  }

  BPS_DEVICE void put_magnitude(unsigned which, float magnitude) const {
    put(magnitudes_at_ + 16 * which, __float_as_uint(magnitude) >> 16);
  }

  BPS_DEVICE float magnitude(unsigned which) const {
    return __uint_as_float(get(magnitudes_at_ + 16 * which) << 16);
  }

  BPS_DEVICE void put_code(uint32_t bit, uint32_t code) const { put(codes_at_ + bit, code); }

  // 32 bits, from one within the room. Those after the room are zeros.
  BPS_DEVICE uint32_t codes_from(uint32_t bit) const {
    return get(codes_at_ + bit) & ~0u >> (32 - min(room - bit, 32u));
  }

  BPS_DEVICE uint32_t low_part(uint32_t gap) const { return gap & ((1u << low_bits) - 1); }

  uint32_t first, n, k, bits, low_bits, fixed_bits;
  uint32_t room;  // for the codes, in bits

 private:
  BPS_DEVICE void put(uint32_t bit, uint32_t value) const {
    const uint64_t pair = uint64_t{value} << bit % 32;
    atomicOr(&words_[bit / 32], uint32_t(pair));
    if (pair >> 32) atomicOr(&words_[bit / 32 + 1], uint32_t(pair >> 32));
  }

  BPS_DEVICE uint32_t get(uint32_t bit) const {
    return uint32_t((uint64_t{words_[bit / 32 + 1]} << 32 | words_[bit / 32]) >> bit % 32);
  }

  uint32_t* words_;
  uint32_t magnitudes_at_, codes_at_;
};

template <class Visit>
BPS_DEVICE void each_chunk(const Work& work, Visit visit) {
  const Task& task = work.task();
  const uint32_t first = work.number() * task.chunks_in_share;
  const uint32_t end = min(first + task.chunks_in_share, task.chunks);
  for (uint32_t number = first; number < end; ++number) visit(Chunk(task, number));
}

// Lets through the keys above a threshold and the first few that equal it, but never a zero.
class Sieve {
 public:
  BPS_DEVICE Sieve(uint32_t threshold, uint32_t ties)
      : threshold(threshold), ties_(threshold ? ties : 0) {}

  // Takes a bit for each of the thread's keys, which follow those of earlier threads and calls.
  // Adds the ties that pass to `above`, and returns how many keys have passed before the thread's.
  BPS_DEVICE uint32_t sift(uint32_t& above, uint32_t tied) {
    uint32_t total;
    const uint32_t before = sum_before(uint32_t(__popc(above) << 16 | __popc(tied)), total);
    const uint32_t earlier_ties = min(before & 0xffff, ties_);
    const uint32_t all_ties = min(total & 0xffff, ties_);
    for (uint32_t left = ties_ - earlier_ties; tied && left; tied &= tied - 1, --left) {
      above |= tied & ~(tied - 1);
    }
    const uint32_t place = passed + (before >> 16) + earlier_ties;
    passed += (total >> 16) + all_ties, ties_ -= all_ties;
    return place;
  }

  const uint32_t threshold;
  uint32_t passed = 0;

 private:
  uint32_t ties_;
};

// For the k largest keys. `each_key(visit)` visits the thread's part of them, and may add zeros.
template <class EachKey>
BPS_DEVICE Sieve sieve_for(uint32_t k, EachKey each_key) {
  __shared__ uint32_t bins[kBins] __attribute__((aligned(16)));
  Cut cut{};
  _Pragma("unroll 1") for (unsigned digit = 0; digit < kDigits; ++digit) {
    const Tally tally(bins);
    each_key([&](uint32_t key) {
      const uint32_t bin = (key - cut.threshold) >> shift_of(digit);  // huge for a smaller key
      if (bin < (digit == 0 ? kBins : kBins / 2)) tally.count(bin);
    });
    __syncthreads();
    cut = choose(bins, k, digit, cut);
  }
  return Sieve(cut.threshold, k - cut.greater);
}

// What a chunk sends, by ascending index. Each change of the entries ends with a barrier.
class Choice {
 public:
  // The k largest, or all that are not zero if those are fewer.
  BPS_DEVICE Choice(const Task& task, const Chunk& chunk, Entry* room) : entries_(room) {
    const uint32_t end = chunk.first + chunk.n;
    Sieve sieve = sieve_for(chunk.k, [&](auto visit) {
      for (uint32_t tile = chunk.first; tile < end; tile += kTile) {
        const Run run(tile, end);
        if (run.length == 0) break;
        const Values x = take_again(task, run);
        BPS_EACH(e) visit(key_of(x.at[e]));
      }
    });
    for (uint32_t tile = chunk.first; tile < end; tile += kTile) {
      const Values x = take_again(task, Run(tile, end));
      uint32_t above = 0, tied = 0;
      BPS_EACH(e) {
        above |= uint32_t{key_of(x.at[e]) > sieve.threshold} << e;
        tied |= uint32_t{key_of(x.at[e]) == sieve.threshold} << e;
      }
      above = transposed(above), tied = transposed(tied);
      for (Entry* out = entries_ + sieve.sift(above, tied); above; above &= above - 1) {
        const uint32_t i = tile + threadIdx.x * kOwn + __ffs(above) - 1;
        *out++ = {i - chunk.first, take_again(task, i)};
      }
    }
    count = sieve.passed;
    __syncthreads();
  }

  // An entry moves only to a place that was read before the barrier in `sift`.
  BPS_DEVICE void keep(Sieve sieve) {
    for (uint32_t first = 0; first < count; first += kThreads) {
      const Entry entry = at(first + threadIdx.x);
      uint32_t passes = key_of(entry.value) > sieve.threshold;
      const uint32_t place = sieve.sift(passes, key_of(entry.value) == sieve.threshold);
      if (passes) entries_[place] = entry;
    }
    count = sieve.passed;
    __syncthreads();
  }

  BPS_DEVICE void keep_largest(uint32_t k) {
    keep(sieve_for(k, [&](auto visit) {
      for (uint32_t j = threadIdx.x; j < count; j += kThreads) visit(key_of(entries_[j].value));
    }));
  }

  struct Sum {
    double total;
    uint32_t terms;

    BPS_DEVICE double mean() const { return terms ? total / double(terms) : 0; }
  };

  // Of the magnitudes in (low, high]. `count` must not be 0. One thread adds them, since they must
  // round as they do in the CPU's order.
  BPS_DEVICE Sum sum(double low = 0, double high = kLargestFloat) const {
    __shared__ double terms[kThreads], total;
    uint32_t own = 0;
    for (uint32_t first = 0; first < count; first += kThreads) {
      const double magnitude = fabsf(at(first + threadIdx.x).value);
      const bool counts = magnitude > low && magnitude <= high;
      terms[threadIdx.x] = counts ? magnitude : 0;
      own += counts;
      __syncthreads();
      if (threadIdx.x == 0) {
        double running = first ? total : 0;
        for (uint32_t j = 0; j < min(count - first, kThreads); j += kWarp) {
          BPS_UNROLL for (unsigned t = 0; t < kWarp; ++t) running += terms[j + t];
        }
        total = running;
      }
      __syncthreads();
    }
    Sum result{total, 0};
    sum_before(own, result.terms);
    return result;
  }

  // Calls `visit(entry, gap)` for the thread's part of the entries, which lie in a row.
  template <class Visit>
  BPS_DEVICE void each_gap(Visit visit) const {
    const uint32_t each = (count + kThreads - 1) / kThreads, first = threadIdx.x * each;
    uint32_t next = first > 0 && first < count ? entries_[first - 1].index + 1 : 0;
    for (uint32_t j = first; j < min(first + each, count); ++j) {
      const Entry entry = entries_[j];
      visit(entry, entry.index - next);
      next = entry.index + 1;
    }
  }

  // The bit at which the codes of the thread's part begin.
  BPS_DEVICE uint32_t first_bit(const Chunk& chunk, uint32_t& needed) const {
    uint32_t own = 0;
    each_gap([&](Entry, uint32_t gap) { own += (gap >> chunk.low_bits) + chunk.fixed_bits; });
    return sum_before(own, needed);
  }

  uint32_t count;

 private:
  BPS_DEVICE Entry at(uint32_t j) const { return j < count ? entries_[j] : Entry{}; }

  Entry* entries_;
};

BPS_DEVICE float sent_magnitude(Choice::Sum sum, double gain) {
  const float wide = float(fmin(sum.mean() * gain, double(kLargestFloat)));
  return widen(narrow(wide, Type::bfloat16), Type::bfloat16);
}

BPS_DEVICE void write_chunk(const Task& task, const Chunk& chunk, Entry* room) {
  Choice chosen(task, chunk, room);
  if (chosen.count == 0) return;
  Choice::Sum all = chosen.sum();
  chosen.keep(Sieve(key_of(float(all.mean() / 2)), chosen.count));

  uint32_t needed, bit = chosen.first_bit(chunk, needed);
  if (needed > chunk.room) {
    const uint32_t saved = chunk.fixed_bits - 1;
    const uint32_t left_out = min((needed - chunk.room + saved - 1) / saved, chosen.count - 1);
    chosen.keep_largest(chosen.count - left_out);
    bit = chosen.first_bit(chunk, needed);
  }
  if (chosen.count < all.terms) all = chosen.sum();

  const bool has_two = chunk.bits == 2;
  const double split = has_two ? all.mean() : kLargestFloat, gain = task.format.settings[2];
  const float small = sent_magnitude(has_two ? chosen.sum(0, split) : all, gain);
  const float large = has_two ? sent_magnitude(chosen.sum(split), gain) : 0;
  if (threadIdx.x < chunk.bits) chunk.put_magnitude(threadIdx.x, threadIdx.x ? large : small);

  float* const residual = task.residual;
  chosen.each_gap([&](Entry entry, uint32_t gap) {
    const uint32_t is_large = fabsf(entry.value) > split, code = is_large << 1 | (entry.value < 0);
    bit += gap >> chunk.low_bits;
    chunk.put_code(bit, (code << chunk.low_bits | chunk.low_part(gap)) << 1 | 1);
    bit += chunk.fixed_bits;
    const float sent = with_sign_of(entry.value, is_large ? large : small);
    if (residual) residual[chunk.first + entry.index] = entry.value - sent;
  });
}

// Advances the state, and clears the body for the bits that `write_chunks` sets.
BPS_KERNEL prepare_chunks(Work work) {
  const Task& task = work.task();
  const Run run(work);
  keep(task, run, take(task, run));
  const size_t size = (task.chunks - 1) * task.stride + task.last_chunk.size();
  for (size_t word = work.thread(); 4 * word < size; word += size_t{task.tiles} * kThreads) {
    reinterpret_cast<uint32_t*>(task.body)[word] = 0;
  }
}

// The barriers in the next chunk's selection come before it overwrites the entries.
BPS_KERNEL write_chunks(Work work) {
  const Task& task = work.task();
  if (task.found->non_finite) return;
  Entry* const room = task.entries + work.number() * task.whole_chunk.k;
  each_chunk(work, [&](const Chunk& chunk) { write_chunk(task, chunk, room); });
}

// No bit adds more than 2^low_bits to the index, so that stays below 2^26 whatever the bytes are.
struct Cursor {
  uint32_t bit, index;
};

// Calls `found(index, code)` for the codes whose one lies before `end`. Returns where it stopped.
template <class Found>
BPS_DEVICE Cursor read_codes(const Chunk& chunk, Cursor at, uint32_t end, Found found) {
  while (at.bit < end) {
    const uint32_t word = chunk.codes_from(at.bit);
    if (word & 1) {
      at.index += chunk.low_part(word >> 1);
      found(at.index++, word >> (1 + chunk.low_bits) & (2 * chunk.bits - 1));
      at.bit = min(at.bit + chunk.fixed_bits, chunk.room);
    } else {
      const uint32_t zeros = min(uint32_t(__ffs(word | 1u << 31) - 1), end - at.bit);
      at.index += zeros << chunk.low_bits;
      at.bit += zeros;
    }
  }
  return at;
}

// Each thread has a span of the bits, and guesses that no code reaches into it. It reads the span
// again whenever the thread before it has stopped elsewhere. Every round settles one more thread at
// least, and usually a few settle all, since a wrong start soon falls into step with the codes.
BPS_DEVICE Cursor find_start(const Chunk& chunk, uint32_t begin, uint32_t end) {
  __shared__ uint32_t stops[kThreads];
  Cursor stop{};
  uint32_t moved = 1, all_moved, total;
  do {
    if (moved) stop = read_codes(chunk, {begin, 0}, end, [](uint32_t, uint32_t) {});
    stops[threadIdx.x] = stop.bit;
    __syncthreads();
    moved = threadIdx.x > 0 && stops[threadIdx.x - 1] != begin;
    if (moved) begin = stops[threadIdx.x - 1];
    sum_before(moved, all_moved);
  } while (all_moved);
  return {begin, sum_before(stop.index, total)};
}

// The output holds zeros already.
BPS_LIGHT_KERNEL read_chunks(Work work) {
  const Task& task = work.task();
  const Sink sink(task);
  void* const data = task.data;
  const Type type = task.type;
  each_chunk(work, [&](const Chunk& chunk) {
    // A multiple of `fixed_bits` makes the guess right where the codes have no zeros between them.
    constexpr uint32_t kLeastCodes = 16;
    const uint32_t codes = max(chunk.room / (chunk.fixed_bits * kThreads) + 1, kLeastCodes);
    const uint32_t span = codes * chunk.fixed_bits;
    const uint32_t begin = min(threadIdx.x * span, chunk.room), end = min(begin + span, chunk.room);
    const float small = chunk.magnitude(0), large = chunk.magnitude(chunk.bits - 1);
    read_codes(chunk, find_start(chunk, begin, end), end, [&](uint32_t index, uint32_t code) {
      if (index >= chunk.n) return;
      const float magnitude = code & 2 ? large : small;
      write(data, type, chunk.first + index, sink.rescale(code & 1 ? -magnitude : magnitude));
    });
  });
}

}  // namespace bps::cuda
