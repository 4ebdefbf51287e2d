// The two ends of every codec. Memory traffic is what a kernel costs, so scale, momentum and
// residual are applied to a group on its way into the codec's first pass.

// It must be `owing` wherever it may read the residual of onebit without blocks: see Input::owed.
template <bool owing = false>
class Source {
 public:
  // `keep` receives x, and may be the residual or null.
  BPS_INLINE Source(const Input& in, float* keep)
      : data_(in.data), type_(in.type),
        old_momentum_(in.old_momentum ? in.old_momentum : in.momentum),
        residual_(in.old_residual          ? in.old_residual
                  : in.residual == in.data ? nullptr
                                           : in.residual),
        momentum_(in.momentum), keep_(keep == in.data ? nullptr : keep), scale_(float(in.scale)),
        divisor_(float(in.divisor)), mu_(in.mu), ratio_(in.ratio),
        owed_(Floats{} + (owing && in.residual && in.owed ? *in.owed : 0)),
        usual_(type_ == Type::float32 && divisor_ == 1),
        prefetching_(gains_from_prefetching()) {}

  // Returns x, followed by zeros, and advances the momentum.
  BPS_INLINE Group take(size_t i, size_t count) const {
    // The general way's branches predict well, but so many instructions fall behind memory.
    if (count == kGroup && __builtin_expect(usual_, 1)) {
      if (prefetching_) prefetch(i + kAhead, 4);
      Group x = load(data_, Type::float32, i, count);
      BPS_EACH(v) x.at[v] *= scale_;
      return kept(i, count, with_state<true>(i, count, x));
    }
    if (prefetching_) prefetch_group(data_, (i + kAhead) * width(type_));
    return take(i, count, load(data_, type_, i, count));
  }

  // The same, with these elements for the input's own.
  BPS_INLINE Group take(size_t i, size_t count, const Group& given) const {
    if (prefetching_) prefetch_state(i + kAhead);
    return kept(i, count, compute<true>(i, count, given));
  }

  // Returns x for a whole group, and changes nothing.
  BPS_INLINE Group peek(size_t i) const {
    return compute<false>(i, kGroup, load(data_, type_, i, kGroup));
  }

  BPS_INLINE void prefetch(size_t i) const { prefetch(i, width(type_)); }

 private:
  // In elements. Further gains little, and three streams this long still fit a 32 KB cache.
  static constexpr size_t kAhead = 1024;

  // Takes any offset: a prefetch past the end does no harm.
  static BPS_INLINE void prefetch_group(const void* data, size_t offset) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(data) + offset;
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64));
  }

  BPS_INLINE void prefetch_state(size_t i) const {
    if (momentum_) prefetch_group(old_momentum_, i * 4);
    if (residual_) prefetch_group(residual_, i * 4);
  }

  BPS_INLINE void prefetch(size_t i, size_t width) const {
    prefetch_group(data_, i * width);
    prefetch_state(i);
  }

  BPS_INLINE Group kept(size_t i, size_t count, const Group& x) const {
    if (keep_) store(keep_, Type::float32, i, count, x);
    return x;
  }

  template <bool advance>
  BPS_INLINE Group with_state(size_t i, size_t count, Group x) const {
    if (momentum_) {
      Group m = load(old_momentum_, Type::float32, i, count);
      BPS_EACH(v) m.at[v] = mu_ * m.at[v] + x.at[v];
      BPS_EACH(v) x.at[v] += mu_ * m.at[v];
      if (advance) store(momentum_, Type::float32, i, count, m);
    }
    if (residual_) {
      Group e = load(residual_, Type::float32, i, count);
      if (owing) BPS_EACH(v) e.at[v] -= with_sign_of(e.at[v], owed_);
      BPS_EACH(v) x.at[v] += ratio_ * e.at[v];
    }
    return x;
  }

  template <bool advance>
  BPS_INLINE Group compute(size_t i, size_t count, Group x) const {
    if (scale_ != 1) BPS_EACH(v) x.at[v] *= scale_;
    if (divisor_ != 1) BPS_EACH(v) x.at[v] /= divisor_;
    x = with_state<advance>(i, count, x);
    if (count < kGroup) {
      float valid[kGroup];
      store(valid, Type::float32, 0, kGroup, x);
      x = load(valid, Type::float32, 0, count);
    }
    return x;
  }

  const void* data_;
  Type type_;
  const float *old_momentum_, *residual_;
  float *momentum_, *keep_;
  float scale_, divisor_, mu_, ratio_;
  Floats owed_;
  bool usual_, prefetching_;
};

class GeneralSink {
 public:
  BPS_INLINE explicit GeneralSink(const Output& out)
      : data_(out.data), type_(out.type), divisor_(float(out.divisor)), scale_(float(out.scale)),
        divided_(divisor_ != 1), scaled_(scale_ != 1), add_(out.add), saturate_(out.saturate) {}

  BPS_INLINE Floats rescale(Floats x) const {
    if (divided_) x /= divisor_;
    if (scaled_) x *= scale_;
    if (saturate_) {
      constexpr uint32_t kLargestFloat16 = 0x477fe000;
      const Words limit = ((Words)x & ~kMagnitudeBits) | kLargestFloat16;
      x = (Floats)choose(keys_of(x) > int32_t{kLargestFloat16}, limit, (Words)x);
    }
    return x;
  }

  // Takes values that are rescaled already.
  BPS_INLINE void put(size_t i, size_t count, Group x) const {
    if (add_) {
      const Group sum = load(data_, type_, i, count);
      BPS_EACH(v) x.at[v] = sum.at[v] + x.at[v];
    }
    store(data_, type_, i, count, x);
  }

 private:
  void* data_;
  Type type_;
  float divisor_, scale_;
  bool divided_, scaled_, add_, saturate_;
};

BPS_INLINE bool is_plain(const Output& out) {
  return out.type == Type::float32 && out.divisor == 1 && out.scale == 1 && !out.saturate;
}

// For plain output. A server's sums stay in the cache, where branches do cost.
template <bool add>
class PlainSink {
 public:
  BPS_INLINE explicit PlainSink(const Output& out) : data_(out.data) {}
  BPS_INLINE Floats rescale(Floats x) const { return x; }

  BPS_INLINE void put(size_t i, size_t count, Group x) const {
    if (add) {
      const Group sum = load(data_, Type::float32, i, count);
      BPS_EACH(v) x.at[v] = sum.at[v] + x.at[v];
    }
    store(data_, Type::float32, i, count, x);
  }

 private:
  void* data_;
};

// An ordinary store first fetches the line that it overwrites. Large output does without that,
// since it would leave the cache before its reader came anyway.
class StreamingSink {
 public:
  static BPS_INLINE bool suits(const Format& format, const Output& out) {
    constexpr size_t kLeast = 131072;
    return format.n >= kLeast && format.block % kGroup == 0 && out.type == Type::float32 &&
           !out.add && reinterpret_cast<uintptr_t>(out.data) % 16 == 0;
  }

  BPS_INLINE explicit StreamingSink(const Output& out)
      : general_(out), data_(static_cast<float*>(out.data)) {}
  BPS_INLINE ~StreamingSink() { finish_writes(); }
  BPS_INLINE Floats rescale(Floats x) const { return general_.rescale(x); }

  BPS_INLINE void put(size_t i, size_t count, Group x) const {
    if (count < kGroup) return general_.put(i, count, x);
    BPS_EACH(v) write_past_cache(data_ + i + v * kLanes, x.at[v]);
  }

 private:
  GeneralSink general_;
  float* data_;
};

// The input without its elements before `first`.
BPS_INLINE Input input_from(Input in, size_t first) {
  in.data = static_cast<const char*>(in.data) + first * width(in.type);
  if (in.momentum) in.momentum += first;
  if (in.residual) in.residual += first;
  if (in.old_momentum) in.old_momentum += first;
  if (in.old_residual) in.old_residual += first;
  return in;
}

// Where a codec that reads x twice keeps it. Only a residual may be written to afterwards, since
// input that is x already stays where it is, aligned or not.
BPS_INLINE float* room_for_x(const Input& in, size_t n, Workspace& work) {
  if (in.residual) return in.residual;
  const bool as_it_is = in.type == Type::float32 && in.scale == 1 && in.divisor == 1;
  return as_it_is && !in.momentum ? static_cast<float*>(const_cast<void*>(in.data)) : work.x.get(n);
}

// Writes all of x to `keep`, and returns its largest key.
uint32_t materialize(const Input& in, size_t n, float* keep) {
  const Source<true> source(in, keep);
  Ints largest{};
  BPS_FOR_GROUPS(n, {
    const Group x = source.take(i, count);
    BPS_EACH(v) largest = larger(largest, keys_of(x.at[v]));
  })
  return largest_lane(largest);
}
