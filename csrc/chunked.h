// The largest magnitudes of each block, with one or two bits for each value.
//
// A block starts with its one or two magnitudes, in bfloat16. Each element that is sent then has
// the gap before it in Rice's code, and its bits. The room for those suits k elements at random
// positions. If they lie so that they need more, the smallest are left out.

// Finds what one block sends. The guess of the threshold costs time if it is off, but no result
// depends on it.
class ChunkChoice {
 public:
  ChunkChoice(size_t block, Workspace& work)
      : values(work.values.get(block + 64)), indices(work.indices.get(block + 64)),
        keys_(work.keys.get(block + 64)) {}

  // `x` is followed by zeros, up to a multiple of 64.
  BPS_INLINE void choose(const float* x, const ChunkShape& shape, uint32_t largest) {
    constexpr uint32_t kOctave = 1 << 23;
    const bool is_long = shape.n >= kLongBlock;
    uint32_t bar = std::min(is_long ? sampled_cut(x, shape) : cut_, largest);
    for (uint64_t step = kOctave / (is_long ? 16 : 8); true; step *= 4) {
      bar = bar > step ? uint32_t(bar - step) : 0;
      gather(x, shape.n, bar);
      if (count >= shape.k || bar == 0) break;
    }
    if (count >= shape.k) cut_ = keep(shape.k);

    // Sending the common magnitude for an element under half of it would enlarge its error.
    const float least = float(mean() / 2);
    size_t kept = 0;
    for (size_t j = 0; j < count; ++j) {
      values[kept] = values[j];
      indices[kept] = indices[j];
      kept += std::abs(values[j]) >= least;
    }
    count = kept;

    size_t needed = count * shape.fixed_bits;
    for (size_t j = 0, next = 0; j < count; next = indices[j++] + 1) {
      needed += (indices[j] - next) >> shape.low_bits;
    }
    if (needed > 8 * shape.bytes) {
      // Leaving one out joins two gaps, which costs one bit at most.
      const size_t saved = shape.fixed_bits - 1;
      keep(count - std::min((needed - 8 * shape.bytes + saved - 1) / saved, count - 1));
    }
  }

  BPS_INLINE double mean() const {
    double sum = 0;
    for (size_t j = 0; j < count; ++j) sum += std::abs(values[j]);
    return count ? sum / double(count) : 0;
  }

  float* const values;
  uint32_t* const indices;
  size_t count = 0;

 private:
  static constexpr size_t kSampled = 4096, kLongBlock = 8 * kSampled;

  BPS_INLINE uint32_t sampled_cut(const float* x, const ChunkShape& shape) {
    const size_t spacing = shape.n / kSampled;
    for (size_t j = 0; j < kSampled; ++j) {
      keys_[j] = key_of(x[j * spacing + random_below(0, j, spacing)]);
    }
    return kth_largest(keys_, kSampled, std::max(shape.k * kSampled / shape.n, size_t{1})).key;
  }

  // Those whose keys lie above the bar.
  BPS_INLINE void gather(const float* x, size_t n, uint32_t bar) {
    const char* const bytes = reinterpret_cast<const char*>(x);
    size_t found = 0;
    for (size_t first = 0; first < n; first += 64) {
      uint64_t passed = 0;
      _Pragma("GCC unroll 16") for (size_t v = 0; v < 64 / kLanes; ++v) {
        const Ints keys = keys_of(read_vector<Floats>(bytes, first / kLanes + v));
        passed |= uint64_t{lane_bits(keys > int32_t(bar))} << v * kLanes;
      }
      uint32_t* at = indices + found;
      found += count_bits(uint32_t(passed)) + count_bits(uint32_t(passed >> 32));
      do {  // eight at a time, whether they exist or not, since their number cannot be predicted
        _Pragma("GCC unroll 8") for (size_t j = 0; j < 8; ++j, passed &= passed - 1) {
          *at++ = uint32_t(first + __builtin_ctzll(passed | uint64_t{1} << 63));
        }
      } while (passed);
    }
    for (size_t j = 0; j < found; ++j) values[j] = x[indices[j]];
    count = found;
  }

  BPS_INLINE uint32_t keep(size_t k) {
    const uint32_t least = keep_largest(values, indices, count, k, keys_);
    count = k;
    return least;
  }

  uint32_t* const keys_;
  uint32_t cut_ = kInfinityBits;  // the last block's
};

inline uint16_t chunk_magnitude(double sum, size_t count, double gain) {
  const float wide = float(std::min(count ? sum / double(count) * gain : 0, double{kLargestFloat}));
  return to_bfloat16(Floats{} + wide)[0];
}

inline float chunk_magnitude_at(const uint8_t* block, size_t which) {
  uint16_t half;
  std::memcpy(&half, block + 2 * which, 2);
  return float_from(uint32_t{half} << 16);
}

// `room` is for the block's bytes and eight more.
BPS_INLINE void write_chunk(const ChunkShape& shape, const ChunkChoice& chosen, double gain,
                            uint8_t* block, float* residual, uint8_t* room) {
  const size_t count = chosen.count;
  const double split = shape.bits == 2 ? chosen.mean() : HUGE_VAL;
  double small = 0, large = 0;
  size_t larger_ones = 0;
  for (size_t j = 0; j < count; ++j) {
    const double magnitude = std::abs(chosen.values[j]);
    small += magnitude > split ? 0 : magnitude;
    large += magnitude > split ? magnitude : 0;
    larger_ones += magnitude > split;
  }
  const uint16_t halves[] = {chunk_magnitude(small, count - larger_ones, gain),
                             chunk_magnitude(large, larger_ones, gain)};
  std::memcpy(block, halves, 2 * shape.bits);
  const float magnitudes[] = {float_from(uint32_t{halves[0]} << 16),
                              float_from(uint32_t{halves[1]} << 16)};

  std::memset(room, 0, shape.bytes + 8);
  const unsigned low_bits = shape.low_bits;
  uint64_t pending = 0;  // the bits from byte `done` on
  for (size_t j = 0, next = 0, bit = 0, done = 0; j < count; ++j) {
    const float value = chosen.values[j];
    const size_t gap = chosen.indices[j] - next, is_large = std::abs(value) > split;
    const uint64_t code = is_large << 1 | std::signbit(value);
    bit += gap >> low_bits;
    const size_t passed = bit / 8 - done;
    pending = passed < 8 ? pending >> 8 * passed : 0;
    pending |= ((code << low_bits | (gap & ((size_t{1} << low_bits) - 1))) << 1 | 1) << bit % 8;
    std::memcpy(room + (done += passed), &pending, 8);
    bit += shape.fixed_bits;
    next = chosen.indices[j] + 1;
    if (residual) residual[next - 1] = value - std::copysign(magnitudes[is_large], value);
  }
  std::memcpy(block + 2 * shape.bits, room, shape.bytes);
}

// Calls `found` with each element's index and bits. Whatever the bytes, the index is in bounds.
template <class Found>
BPS_INLINE void read_chunk(const ChunkShape& shape, const uint8_t* block, uint8_t* room,
                           Found found) {
  std::memcpy(room, block + 2 * shape.bits, shape.bytes);
  std::memset(room + shape.bytes, 0, 8);
  const unsigned low_bits = shape.low_bits;
  for (size_t bit = 0, index = 0; bit < 8 * shape.bytes;) {
    uint64_t word;
    std::memcpy(&word, room + bit / 8, 8);
    word >>= bit % 8;
    const unsigned zeros = __builtin_ctzll(word | uint64_t{1} << 32);
    index += size_t{zeros} << low_bits;
    bit += zeros;
    if (zeros == 32) continue;
    word >>= zeros + 1;
    index += word & ((size_t{1} << low_bits) - 1);
    if (index >= shape.n) return;
    found(index++, word >> low_bits & (2 * shape.bits - 1));
    bit += shape.fixed_bits;
  }
}

// The settings are k for a whole block, the bits of a value, and the gain.
struct Chunked : Codec {
  static bool accepts(const Format& format) {
    const double k = format.settings[0], bits = format.settings[1], gain = format.settings[2];
    const bool fits = format.block && format.block <= 1 << 20 && k >= 1 && k <= double(format.block);
    return (fits || !format.n) && (bits == 1 || bits == 2) && gain > 0 && gain < 2 && !format.k;
  }

  static size_t body_size(const Format& format) {
    if (!format.n) return 0;
    const size_t rest = format.n % format.block;
    return format.n / format.block * ChunkShape(format, format.block).size() +
           (rest ? ChunkShape(format, rest).size() : 0);
  }

  static Split split(const Format&) { return Split::to_encode; }

  static const char* check(const Format& format, const Checked& payload) {
    bool sound = true;
    for_blocks(format, payload.body, [&](size_t, const ChunkShape& shape, const uint8_t* block) {
      for (size_t which = 0; which < shape.bits; ++which) {
        const float magnitude = chunk_magnitude_at(block, which);
        sound &= !std::signbit(magnitude) && magnitude <= kLargestFloat;
      }
    });
    return sound ? nullptr : kDamagedScale;
  }

  static bool encode(const Format& format, const Input& in, Header&, uint8_t* body,
                     Workspace& work) {
    const Source source(in, in.residual);
    float* const x = work.x.get(format.block + 2 * kGroup);
    uint8_t* const room = room_for(format, work);
    ChunkChoice chosen(format.block, work);
    bool finite = true;
    for_blocks(format, body, [&](size_t first, const ChunkShape& shape, uint8_t* block) {
      Ints largest{};
      BPS_FOR_GROUPS(shape.n, {
        const Group group = source.take(first + i, count);
        BPS_EACH(v) largest = larger(largest, keys_of(group.at[v]));
        store(x, Type::float32, i, kGroup, group);
      })
      std::fill_n(x + shape.n, 2 * kGroup, 0.0f);
      const uint32_t key = largest_lane(largest);
      if (!(finite &= key < kInfinityBits)) return;
      chosen.choose(x, shape, key);
      float* const residual = in.residual ? in.residual + first : nullptr;
      write_chunk(shape, chosen, format.settings[2], block, residual, room);
    });
    return finite;
  }

  template <class Sink>
  static void decode(const Format& format, const Checked& payload, const Output& out,
                     Workspace& work) {
    const Sink sink(out);
    uint8_t* const room = room_for(format, work);
    const bool scatters = out.add && out.type == Type::float32;
    float* const y = work.x.get(format.block + kGroup);
    for_blocks(format, payload.body, [&](size_t first, const ChunkShape& shape, auto block) {
      const float small = chunk_magnitude_at(block, 0);
      const float large = chunk_magnitude_at(block, shape.bits - 1);
      const Floats meanings = sink.rescale(Floats{small, -small, large, -large});
      const float values[] = {meanings[0], meanings[1], meanings[2], meanings[3]};
      if (scatters) {
        char* const target = static_cast<char*>(out.data) + 4 * first;
        return read_chunk(shape, block, room, [&](size_t index, size_t code) {
          float sum;
          std::memcpy(&sum, target + 4 * index, 4);
          sum += values[code];
          std::memcpy(target + 4 * index, &sum, 4);
        });
      }
      std::memset(y, 0, 4 * (shape.n + kGroup));
      read_chunk(shape, block, room, [&](size_t index, size_t code) { y[index] = values[code]; });
      BPS_FOR_GROUPS(shape.n, { sink.put(first + i, count, load(y, Type::float32, i, kGroup)); })
    });
  }

 private:
  template <class Byte, class Work>
  static BPS_INLINE void for_blocks(const Format& format, Byte* body, Work work) {
    if (!format.n) return;
    const ChunkShape whole(format, format.block);
    for (size_t first = 0; first < format.n; first += format.block, body += whole.size()) {
      const size_t rest = format.n - first;
      work(first, rest < format.block ? ChunkShape(format, rest) : whole, body);
    }
  }

  // No element takes more than a byte.
  static uint8_t* room_for(const Format& format, Workspace& work) {
    return reinterpret_cast<uint8_t*>(work.sample.get(format.block / 4 + 8));
  }
};
