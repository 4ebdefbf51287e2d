// Each magnitude, as a share of the norm, goes to the level above or below it at random, with
// the chances that make the result right on average.

template <bool natural>
class Ladder {
 public:
  BPS_INLINE Ladder(const Format& format, float norm)
      : top_(int32_t(format.levels)), norm_(norm),
        divisor_(norm > 0 ? norm : 1) {}

  // `chance` is uniform in [0, 1).
  BPS_INLINE Ints level(Floats x, Floats chance) const {
    const Floats share = (Floats)keys_of(x) / divisor_;
    Ints below;
    Floats rest;
    if (natural) {
      // Level j stands for 2^(j - top), so a float32's exponent and mantissa are all we need.
      below = ((Ints)share >> 23) + (top_ - 127);
      const Floats mantissa = (Floats)(((Words)share & 0x7fffff) | 0x3f800000) - 1;
      const Floats lowest = share * float_from(uint32_t(top_ + 126) << 23);
      rest = (Floats)choose(below > 0, (Words)mantissa, (Words)lowest);
      below = larger(below, Ints{});
    } else {
      const Floats steps = share * float(top_);
      below = __builtin_convertvector(steps, Ints);
      rest = steps - to_floats(below);
    }
    const Ints size = below - (chance < rest), negative = (Ints)x >> 31;
    return (size ^ negative) - negative;
  }

  BPS_INLINE Floats value(Ints level) const {
    if (!natural) return to_floats(level) / float(top_) * norm_;
    const Ints size = larger(level, -level);
    const Words power = (Words)(size + (127 - top_)) << 23 | ((Words)level & ~kMagnitudeBits);
    return (Floats)(power & (Words)(size > 0)) * norm_;
  }

 private:
  int32_t top_;
  float norm_, divisor_;
};

constexpr size_t kLongPartition = 1 << 19;

// Leaves x in `kept`. Returns its norm, which is not finite only if x is not.
float dithering_norm(const Format& format, const Input& in, float* kept) {
  if (!format.l2) return float_from(materialize(in, format.n, kept));
  const Source source(in, kept);
  Total total;
  for (size_t run = 0; run < format.n; run += kRun) {
    Sums squares;
    const size_t length = std::min(size_t{kRun}, format.n - run);
    BPS_FOR_GROUPS(length, squares.add_squares(source.take(run + i, count));)
    total.add(squares.total());
  }
  const double norm = std::sqrt(total.value());
  return float(std::isfinite(norm) ? std::min<double>(norm, kLargestFloat) : norm);
}

// For the group at `first`, uniform in [0, 1).
BPS_INLINE Group chances_at(size_t first, uint64_t key) {
  Group chances;
  BPS_EACH(v) {
    Words noise = lane_numbers() + uint32_t(first + v * kLanes);
    scramble(noise, key);
    chances.at[v] = to_floats((Ints)(noise >> 8)) * 0x1p-24f;
  }
  return chances;
}

// With `known_bits` above 0 the packing has no branches.
template <bool natural, unsigned known_bits>
void dither(const Format& format, const Input& in, const Header& header, float* kept,
            uint8_t* body) {
  const Ladder<natural> ladder(format, header.magnitude);
  const uint64_t key = noise_key(format.key, header.round, in.sender);
  const size_t n = format.n;
  const unsigned bits = known_bits ? known_bits : level_bits(format);
  const bool feedback = in.residual;
  Group chances = chances_at(0, key);
  // This pass leaves the memory idle, and a long partition is seldom a tensor's last.
  const Source next(in, nullptr);
  const bool looks_ahead = n >= kLongPartition;
  BPS_FOR_GROUPS(n, {
    if (looks_ahead) next.prefetch(n + i);
    Group x = load(kept, Type::float32, i, count);
    Levels levels;
    BPS_EACH(v) levels.at[v] = ladder.level(x.at[v], chances.at[v]);
    chances = chances_at(i + kGroup, key);  // a group ahead, since each takes long to come out
    store_levels(body, n, bits, i, count, levels);
    if (feedback) {
      BPS_EACH(v) x.at[v] -= ladder.value(levels.at[v]);
      store(kept, Type::float32, i, count, x);
    }
  })
}

bool encode_dithering(const Format& format, const Input& in, Header& header, uint8_t* body,
                      Workspace& work) {
  float* const kept = room_for_x(in, format.n, work);
  header.magnitude = dithering_norm(format, in, kept);
  if (!std::isfinite(header.magnitude)) return false;
  const auto pass = format.natural            ? dither<true, 0>
                    : level_bits(format) == 4 ? dither<false, 4>
                                              : dither<false, 0>;
  pass(format, in, header, kept, body);
  return true;
}

template <class Sink, bool natural, unsigned known_bits>
void decode_dithering(const Format& format, const Header& header, const uint8_t* body,
                      const Output& out) {
  const Sink sink(out);
  const Ladder<natural> ladder(format, header.magnitude);
  const unsigned bits = known_bits ? known_bits : level_bits(format);
  BPS_FOR_GROUPS(format.n, {
    const Levels levels = load_levels(body, end, bits, i, count);
    Group x;
    BPS_EACH(v) x.at[v] = sink.rescale(ladder.value(levels.at[v]));
    sink.put(i, count, x);
  })
}

struct Dithering : Codec {
  static bool accepts(const Format& format) {
    const uint32_t most = format.natural ? 127 : 32767;
    return format.levels > 0 && format.levels <= most && !format.k && !format.block;
  }

  static size_t body_size(const Format& format) {
    return packed_size(format.n, level_bits(format));
  }

  static Split split(const Format&) { return Split::to_decode; }
  static const char* check(const Format&, const Checked& payload) {
    return check_magnitude(payload);
  }

  static constexpr auto encode = encode_dithering;

  template <class Sink>
  static void decode(const Format& format, const Checked& payload, const Output& out, Workspace&) {
    const auto pass = format.natural            ? decode_dithering<Sink, true, 0>
                      : level_bits(format) == 4 ? decode_dithering<Sink, false, 4>
                                                : decode_dithering<Sink, false, 0>;
    pass(format, payload.header, payload.body, out);
  }
};
