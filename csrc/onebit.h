// One sign bit for each element, and one magnitude for the partition.

bool encode_onebit(const Format& format, const Input& in, Header& header, uint8_t* body) {
  const Source source(in, in.residual);
  // One float64 sum for each place in a group: a fixed order, which finite input cannot overflow.
  Doubles sums[2 * kVectors] = {};
  BPS_FOR_GROUPS(format.n, {
    const Group x = source.take(i, count);
    uint32_t negative = 0;
    BPS_EACH(v) {
      negative |= lane_bits(x.at[v] < 0) << v * kLanes;
      const Floats magnitude = (Floats)keys_of(x.at[v]);
      sums[2 * v] += widen_low(magnitude);
      sums[2 * v + 1] += widen_high(magnitude);
    }
    std::memcpy(body + i / 8, &negative, (count + 7) / 8);
  })
  double total = 0;
  for (size_t v = 0; v < 2 * kVectors; ++v) {
    for (size_t lane = 0; lane < kLanes / 2; ++lane) total += sums[v][lane];
  }
  header.magnitude = format.scaling ? float(total / double(format.n)) : 1;
  if (in.residual) *in.owed = header.magnitude;
  return std::isfinite(total);
}

void decode_onebit(const Format& format, const Header& header, const uint8_t* body,
                   const Output& out) {
  const Sink sink(out);
  const Floats magnitude = sink.rescale(Floats{} + header.magnitude);
  Words own_bit{};
  for (size_t lane = 0; lane < kLanes; ++lane) own_bit[lane] = 1u << lane;
  BPS_FOR_GROUPS(format.n, {
    uint32_t negative = 0;
    std::memcpy(&negative, body + i / 8, (count + 7) / 8);
    Group x;
    BPS_EACH(v) {
      const Ints positive = (negative & (own_bit << v * kLanes)) == 0;
      x.at[v] = (Floats)choose(positive, (Words)magnitude, (Words)-magnitude);
    }
    sink.put(i, count, x);
  })
}
