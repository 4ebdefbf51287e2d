// The largest magnitudes of each block, with one or two bits for each value.
//
// A block starts with its one or two magnitudes, in bfloat16. Each element that is sent then has
// the gap before it in Rice's code, and its bits. The room for those suits k elements at random
// positions. If they lie so that they need more, the smallest are left out.

inline Rice code_of(const ChunkShape& shape) { return Rice(shape.low_bits, shape.bits); }

// Leaves out those of a block's k largest that it does not send, and updates `all` to match.
inline void trim_chunk(const ChunkShape& shape, Largest& chosen, Magnitudes& all) {
  // Sending the common magnitude for an element under half of it would enlarge its error.
  if (const uint32_t least = key_of(float(all.mean() / 2)); least > all.least) {
    chosen.count = keep_from(least, chosen.values, chosen.indices, 0, chosen.count, 0);
  }
  const size_t count = chosen.count, needed = code_of(shape).bits_for(chosen.indices, count);
  if (needed > 8 * shape.bytes) {
    // Leaving one out joins two gaps, which costs one bit at most.
    const size_t saved = shape.fixed_bits - 1;
    chosen.keep(count - std::min((needed - 8 * shape.bytes + saved - 1) / saved, count - 1));
  }
  if (chosen.count < all.count) all = Magnitudes(chosen.values, chosen.count);
}

inline uint16_t chunk_magnitude(const Magnitudes& some, double gain) {
  return to_bfloat16(Floats{} + float(std::min(some.mean() * gain, double{kLargestFloat})))[0];
}

inline float chunk_magnitude_at(const uint8_t* block, size_t which) {
  uint16_t half;
  std::memcpy(&half, block + 2 * which, 2);
  return float_from(uint32_t{half} << 16);
}

// `room` is for the block's bytes and eight more.
inline void write_chunk(const ChunkShape& shape, const Largest& chosen, const Magnitudes& all,
                        double gain, uint8_t* block, uint8_t* room, float* residual) {
  const float* const values = chosen.values;
  const uint32_t* const indices = chosen.indices;
  const size_t count = chosen.count;
  uint32_t split = kMagnitudeBits;  // keys above it have the second magnitude
  uint16_t halves[2] = {chunk_magnitude(all, gain)};
  if (shape.bits == 2) {
    const float nearest = float(all.mean());
    split = key_of(nearest) - (nearest > all.mean());
    halves[0] = chunk_magnitude(Magnitudes(values, count, 0, split), gain);
    halves[1] = chunk_magnitude(Magnitudes(values, count, split), gain);
  }
  std::memcpy(block, halves, 2 * shape.bits);

  const auto tags_at = [=](size_t j) {
    const Floats some = vector_at<Floats>(values + j);
    return (Words)some >> 31 | ((Words)(keys_of(some) > int32_t(split)) & 2);
  };
  std::memset(room, 0, shape.bytes);
  code_of(shape).write(indices, count, tags_at, room);
  std::memcpy(block + 2 * shape.bits, room, shape.bytes);

  if (!residual) return;
  const float sent[] = {chunk_magnitude_at(block, 0), chunk_magnitude_at(block, shape.bits - 1)};
  for (size_t j = 0; j < count; ++j) {
    residual[indices[j]] = values[j] - std::copysign(sent[key_of(values[j]) > split], values[j]);
  }
}

// Calls `found` with each element's index in the partition and its value for that output. `room`
// is as above. To keep its loop in registers it is not inlined, and takes and returns `found` by
// value.
template <class Found>
__attribute__((noinline)) Found read_chunk(const ChunkShape& shape, const uint8_t* block,
                                           uint8_t* room, size_t first, const Output& out,
                                           Found found) {
  // With `bits=1` a tag's second bit is the next element's, and both magnitudes are the same.
  const float small = chunk_magnitude_at(block, 0);
  const float large = chunk_magnitude_at(block, shape.bits - 1);
  const Floats meanings = GeneralSink(out).rescale(Floats{small, -small, large, -large});
  const float values[] = {meanings[0], meanings[1], meanings[2], meanings[3]};
  std::memcpy(room, block + 2 * shape.bits, shape.bytes);
  std::memset(room + shape.bytes, 0, 8);
  code_of(shape).read(room, shape.bytes, first, first + shape.n,
                  [&](size_t index, size_t tag) { found(index, values[tag]); });
  return found;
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
    // A sample of a short block costs too much, and the block before it is a better guide.
    constexpr size_t kLongBlock = 32768;
    constexpr uint32_t kMargin = 1 << 20;  // an eighth of an octave
    std::optional<uint32_t> guess;
    bool finite = true;
    for_blocks(format, body, [&](size_t first, const ChunkShape& shape, uint8_t* block) {
      const Input part = input_from(in, first);
      Largest chosen(shape.n, shape.k, 1, work);  // zeros are never sent
      chosen.find(part, guess);
      Magnitudes all(chosen.values, chosen.count);
      if (!(finite &= std::isfinite(all.sum))) return;
      if (shape.n < kLongBlock) {
        guess = chosen.count == shape.k && all.least > kMargin ? all.least - kMargin : 0;
      }
      trim_chunk(shape, chosen, all);
      write_chunk(shape, chosen, all, format.settings[2], block, room_for(shape, work),
                  part.residual);
    });
    return finite;
  }

  template <class Sink>
  static void decode(const Format& format, const Checked& payload, const Output& out,
                     Workspace& work) {
    char* const target = static_cast<char*>(out.data);
    if (out.add && out.type == Type::float32) {
      return for_blocks(format, payload.body, [&](size_t first, auto& shape, auto block) {
        read_chunk(shape, block, room_for(shape, work), first, out, Adding{target});
      });
    }

    // A damaged block may hold more than k elements, but each starts its fixed bits within it.
    size_t most = 0;
    for_blocks(format, payload.body, [&](size_t, auto& shape, auto) {
      most += 8 * shape.bytes / shape.fixed_bits + 1;
    });
    Listing list{work.values.get(most), work.indices.get(most)};
    for_blocks(format, payload.body, [&](size_t first, auto& shape, auto block) {
      list = read_chunk(shape, block, room_for(shape, work), first, out, list);
    });
    const char* const values = reinterpret_cast<const char*>(list.values);
    if (out.type == Type::float32 && !std::is_same_v<Sink, StreamingSink>) {
      scatter<4>(values, list.indices, list.count, target, format.n);
    } else {
      scatter_through<Sink>(values, list.indices, list.count, out, format.n);
    }
  }

 private:
  struct Adding {
    BPS_INLINE void operator()(size_t index, float value) const {
      // A prefetch past the end does no harm.
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(target) + 4 * index + 2048));
      add_at(target, index, value);
    }
    char* target;
  };

  struct Listing {
    BPS_INLINE void operator()(size_t index, float value) {
      indices[count] = uint32_t(index);
      values[count++] = value;
    }
    float* values;
    uint32_t* indices;
    size_t count = 0;
  };

  template <class Byte, class Work>
  static BPS_INLINE void for_blocks(const Format& format, Byte* body, Work work) {
    if (!format.n) return;
    const ChunkShape whole(format, format.block);
    for (size_t first = 0; first < format.n; first += format.block, body += whole.size()) {
      const size_t rest = format.n - first;
      work(first, rest < format.block ? ChunkShape(format, rest) : whole, body);
    }
  }

  static uint8_t* room_for(const ChunkShape& shape, Workspace& work) {
    return reinterpret_cast<uint8_t*>(work.sample.get(shape.bytes / 4 + 3));
  }
};
