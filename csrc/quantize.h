// Each element as the nearest whole step of its block's largest magnitude.

template <unsigned bits>
struct Steps {
  static constexpr float kMost = (1 << (bits - 1)) - 1;
  static_assert(kMost * (1 / kMost) == 1, "the largest magnitude must come back as it was");

  // The scale comes last here and first there, so that nothing overflows or vanishes between.
  static BPS_INLINE Floats value(Ints level, float scale) {
    return to_floats(level) * (1 / kMost) * scale;
  }
  static BPS_INLINE Ints nearest(Floats x, float scale) { return round_even(x / scale * kMost); }
};

// Each block is taken in while the one before it is rounded. Otherwise the memory would idle during
// the one half of the work, and the divider during the other.
template <unsigned bits>
bool encode_quantize(const Format& format, const Input& in, uint8_t* body, Workspace& work) {
  const Source source(in, nullptr);
  float* const residual = in.residual;
  const size_t n = format.n, block = format.block;
  float* const kept = work.x.get(block + kGroup);
  Ints largest{};
  const auto take_in = [&](size_t first, size_t i, size_t count) __attribute__((always_inline)) {
    const Group x = source.take(first + i, count);
    BPS_EACH(v) largest = larger(largest, keys_of(x.at[v]));
    store(kept, Type::float32, i, kGroup, x);
  };
  bool is_in = false;
  for (size_t first = 0; first < n; first += block) {
    const size_t length = std::min(block, n - first);
    if (!is_in) BPS_FOR_GROUPS(length, take_in(first, i, count);)
    const uint32_t key = largest_lane(largest);
    largest = Ints{};
    if (key >= kInfinityBits) return false;
    std::memcpy(body, &key, 4);
    body += 4;
    const float scale = key ? float_from(key) : 1;
    is_in = first + 2 * block <= n;
    BPS_FOR_GROUPS(length, {
      Group x = load(kept, Type::float32, i, kGroup);
      if (is_in) take_in(first + block, i, count);
      Levels levels;
      BPS_EACH(v) levels.at[v] = Steps<bits>::nearest(x.at[v], scale);
      store_levels(body, length, bits, i, count, levels);
      if (residual) {
        BPS_EACH(v) x.at[v] -= Steps<bits>::value(levels.at[v], scale);
        store(residual, Type::float32, first + i, count, x);
      }
    })
    body += packed_size(length, bits);
  }
  return true;
}

template <class Sink, unsigned bits>
void decode_quantize(const Format& format, const uint8_t* body, const Output& out) {
  const Sink sink(out);
  const size_t n = format.n, block = format.block;
  for (size_t first = 0; first < n; first += block) {
    const size_t length = std::min(block, n - first);
    const float scale = read_scale(body);
    body += 4;
    BPS_FOR_GROUPS(length, {
      const Levels levels = load_levels(body, length, bits, i, count);
      Group x;
      BPS_EACH(v) x.at[v] = sink.rescale(Steps<bits>::value(levels.at[v], scale));
      sink.put(first + i, count, x);
    })
    body += packed_size(length, bits);
  }
}

struct Quantize : Codec {
  static bool accepts(const Format& format) {
    return (format.levels == 7 || format.levels == 127) && (format.block || !format.n) && !format.k;
  }

  static constexpr auto body_size = size_of_blocks;
  static Split split(const Format&) { return Split::to_encode; }
  static constexpr auto check = check_block_scales;

  static bool encode(const Format& format, const Input& in, Header&, uint8_t* body,
                     Workspace& work) {
    return level_bits(format) == 4 ? encode_quantize<4>(format, in, body, work)
                                   : encode_quantize<8>(format, in, body, work);
  }

  template <class Sink>
  static void decode(const Format& format, const Checked& payload, const Output& out, Workspace&) {
    return level_bits(format) == 4 ? decode_quantize<Sink, 4>(format, payload.body, out)
                                   : decode_quantize<Sink, 8>(format, payload.body, out);
  }
};
