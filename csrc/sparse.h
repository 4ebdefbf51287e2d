// What top-k and random-k share: k values, at positions that each finds in its own way.

// Writes the values, and leaves at their positions in the residual what rounding took from them.
void encode_sparse(const Format& format, const float* values, const uint32_t* indices,
                   float* residual, Header& header, uint8_t* body, Workspace& work) {
  const size_t k = format.k;
  if (format.values == Type::float32) {
    std::memcpy(body, values, 4 * k);
    for (size_t j = 0; residual && j < k; ++j) {
      __builtin_prefetch(residual + indices[std::min(j + 32, k - 1)]);
      residual[indices[j]] = 0;
    }
    return;
  }
  encode_dense(format.values, k, Input{values, Type::float32}, header, body, work);
  if (!residual) return;
  float* const sent = work.x.get(k);
  decode_dense(format.values, k, header, body, Output{sent, Type::float32});
  for (size_t j = 0; j < k; ++j) residual[indices[j]] = values[j] - sent[j];
}

// Clears a stretch at a time, so that the values land in memory that is still in the cache.
template <size_t bytes>
void scatter(const char* values, const uint32_t* indices, size_t k, char* out, size_t n) {
  constexpr size_t kStretch = 65536 / bytes;
  size_t j = 0;
  for (size_t start = 0; start < n; start += kStretch) {
    const size_t stop = start + kStretch < n ? start + kStretch : n;
    std::memset(out + start * bytes, 0, (stop - start) * bytes);
    for (; j < k && indices[j] < stop; ++j) {
      std::memcpy(out + size_t{indices[j]} * bytes, values + j * bytes, bytes);
    }
  }
}

// The same for float32 values, through a sink.
template <class Sink>
void scatter_through(const char* values, const uint32_t* indices, size_t k, const Output& out,
                     size_t n) {
  constexpr size_t kStretch = 2048;
  float stretch[kStretch] = {};
  const Sink sink(out);
  size_t j = 0;
  for (size_t start = 0; start < n; start += kStretch) {
    size_t dirty = j;
    for (; j < k && indices[j] < start + kStretch; ++j) {
      std::memcpy(stretch + indices[j] % kStretch, values + j * 4, 4);
    }
    BPS_FOR_GROUPS(std::min(size_t{kStretch}, n - start), {
      sink.put(start + i, count, load(stretch, Type::float32, i, kGroup));
    })
    for (; dirty < j; ++dirty) stretch[indices[dirty] % kStretch] = 0;
  }
}

// For float32 output, which need not be aligned.
BPS_INLINE void add_at(char* out, size_t index, float value) {
  float sum;
  std::memcpy(&sum, out + index * 4, 4);
  sum += value;
  std::memcpy(out + index * 4, &sum, 4);
}

void decode_sparse(const Format& format, const Header& header, const uint8_t* body,
                   const uint32_t* indices, const Output& out, Workspace& work) {
  const size_t n = format.n, k = format.k;
  const char* values = reinterpret_cast<const char*>(body);
  char* const target = static_cast<char*>(out.data);
  if (format.values != Type::float32 || !is_plain(out)) {
    Output compact = out;
    compact.data = work.decoded.get(k);
    compact.add = false;
    decode_dense(format.values, k, header, body, compact);
    values = static_cast<const char*>(compact.data);
  }
  if (out.add) {
    for (size_t j = 0; j < k; ++j) {
      float value;
      std::memcpy(&value, values + j * 4, 4);
      add_at(target, indices[j], value);
    }
  } else if (StreamingSink::suits(format, out)) {
    scatter_through<StreamingSink>(values, indices, k, out, n);
  } else if (width(out.type) == 2) {
    scatter<2>(values, indices, k, target, n);
  } else if (out.type == Type::float32) {
    scatter<4>(values, indices, k, target, n);
  } else {
    scatter<8>(values, indices, k, target, n);
  }
}

struct Sparse : Codec {
  static bool accepts(const Format& format) { return (format.k || !format.n) && !format.block; }
  static Split split(const Format&) { return Split::by_position; }

  template <class Sink>
  static void decode(const Format& format, const Checked& payload, const Output& out,
                     Workspace& work) {
    decode_sparse(format, payload.header, payload.body, payload.indices, out, work);
  }
};
