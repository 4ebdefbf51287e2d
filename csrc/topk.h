// The k largest magnitudes, exactly; among equals the lowest index wins.

bool encode_topk(const Format& format, const Input& in, Header& header, uint8_t* body,
                 Workspace& work) {
  const size_t n = format.n, k = format.k;
  Largest largest(n, k, 0, work);
  largest.find(in);
  if (materialize(Input{largest.values, Type::float32}, k, nullptr) >= kInfinityBits) return false;
  EliasFano(n, k).pack(largest.indices, body + k * width(format.values));
  encode_sparse(format, largest.values, largest.indices, in.residual, header, body, work);
  return true;
}

struct TopK : Sparse {
  static size_t body_size(const Format& format) {
    return format.k * width(format.values) + EliasFano(format.n, format.k).size();
  }

  static const char* check(const Format& format, const Checked& payload) {
    if (const char* problem = Dense::check(format, payload)) return problem;
    const uint8_t* const packed = payload.body + format.k * width(format.values);
    const bool sound = EliasFano(format.n, format.k).unpack(packed, payload.indices);
    return sound ? nullptr : "its indices are damaged";
  }

  static constexpr auto encode = encode_topk;
};
