// Finds the k largest magnitudes of x, exactly; among equals the lowest index wins.
//
// A sample suggests a threshold, the fused pass gathers what reaches it, and an exact selection
// runs over those candidates. A poor sample costs time but never changes the result: too many
// candidates are thinned out on the way, and too few mean another pass with a lower threshold.

class Largest {
 public:
  // Keys below `floor` are never taken, so with a floor above 0 there may be fewer than k.
  Largest(size_t n, size_t k, uint32_t floor, Workspace& work)
      : n_(n), k_(k), floor_(floor),
        sampled_(std::min(n / kGroup / kLeastSpacing, size_t{kMostGroups}) * kGroup), work_(work) {
    // Four standard deviations below the expected rank, so that one pass nearly always does.
    const double expected = double(sampled_) * double(k) / double(n);
    rank_ = size_t(expected + 4 * std::sqrt(expected)) + 4;
    const size_t likely = sampled_ ? rank_ * (n / sampled_) : 0;
    capacity_ = std::min(std::max(2 * k, likely + likely / 2) + 256, n + 1);
    values = work.values.get(capacity_ + kGroup);
    indices = work.indices.get(capacity_ + kGroup);
    keys_ = work.keys.get(std::max(sampled_, capacity_ + kGroup));
  }

  // Leaves x in the residual, if there is one. A `guess` of the threshold saves the sample, unless
  // it is too high. Inf and NaN have the largest keys, so the result holds one if x does.
  void find(const Input& in, std::optional<uint32_t> guess = {}) {
    float* const x = room_for_x(in, n_, work_);
    Source source(in, x);
    const auto suffices = [&](uint32_t threshold) {
      threshold = std::max(threshold, floor_);
      k_ > n_ / kSparse ? gather<true>(source, threshold) : gather<false>(source, threshold);
      source = Source(Input{x, Type::float32}, nullptr);
      return count == k_ || threshold == floor_;
    };
    if (guess && suffices(*guess)) return;
    sample(source);
    if (!suffices(threshold_at(rank_)) && !suffices(threshold_at(4 * rank_))) suffices(0);
  }

  // Keeps only the k largest of those that were found.
  void keep(size_t k) { keep_largest(values, indices, std::exchange(count, k), k, keys_); }

  // In the order of their indices. There is room for a group after them.
  float* values;
  uint32_t* indices;
  size_t count = 0;

 private:
  static constexpr size_t kMostGroups = 256, kLeastSpacing = 8;
  static constexpr size_t kSparse = 64;  // up to one in so many, a group seldom has over two

  // One pass over x, which leaves the largest of those that reach the threshold, at most k.
  template <bool dense>
  void gather(const Source<> source, uint32_t threshold) {
    float* const values = this->values;  // as locals, these stay in registers
    uint32_t* const indices = this->indices;
    const size_t capacity = capacity_;
    Ints bar = Ints{} + (int32_t(threshold) - 1);
    size_t found = 0;
    BPS_FOR_GROUPS(n_, {
      const Group x = source.take(i, count);
      if constexpr (dense && kShuffles) {
        found += append_by_vector(x, bar, i, count, values + found, indices + found);
      } else {
        found += append_each<dense ? 4 : 2>(x, bar, i, count, values + found, indices + found);
      }
      if (__builtin_expect(found >= capacity, 0)) {
        // Later elements must beat the k-th so far, which also shuts out any number of ties.
        bar = Ints{} + int32_t(keep_largest(values, indices, found, k_, keys_));
        found = k_;
      }
    })
    count = found;
    if (count > k_) keep(k_);
  }

  // These two write the elements above the bar, of the group at `first`, and return their number.
  static BPS_INLINE size_t append_by_vector(const Group& x, Ints bar, size_t first, size_t count,
                                            float* values, uint32_t* indices) {
    const Words start = Words{} + uint32_t(first);  // a multiple of kGroup
    size_t found = 0;
    BPS_EACH(v) {
      uint32_t passed = lane_bits(keys_of(x.at[v]) > bar);
      if (count < kGroup) passed &= ((uint32_t{1} << count) - 1) >> v * kLanes;
      write_lanes(values + found, (Words)x.at[v], passed);
      write_lanes(indices + found, start | (lane_numbers() + uint32_t(v * kLanes)), passed);
      found += count_bits(passed);
    }
    return found;
  }

  // Writes `usual` of them whether they exist or not, since a branch on that cannot be predicted.
  template <size_t usual>
  static BPS_INLINE size_t append_each(const Group& x, Ints bar, size_t first, size_t count,
                                       float* values, uint32_t* indices) {
    Ints above[kVectors];
    BPS_EACH(v) above[v] = keys_of(x.at[v]) > bar;
    uint64_t passed = group_bits(above) & ((uint64_t{1} << count) - 1);
    const size_t found = count_bits(uint32_t(passed));
    float lanes[kGroup];
    store(lanes, Type::float32, 0, kGroup, x);
    const auto append = [&](size_t at) {
      const unsigned lane = __builtin_ctzll(passed | uint64_t{1} << (kGroup - 1));
      values[at] = lanes[lane];
      indices[at] = uint32_t(first + lane);
      passed &= passed - 1;
    };
    for (size_t at = 0; at < usual; ++at) append(at);
    for (size_t at = usual; passed; ++at) append(at);
    return found;
  }

  // Whole groups, one from each of equal stretches: a cache line costs the same however much of
  // it is read.
  void sample(const Source<>& source) {
    const size_t groups = sampled_ / kGroup;
    if (groups == 0) return;
    const size_t spacing = n_ / kGroup / groups;
    size_t starts[kMostGroups];
    for (size_t g = 0; g < groups; ++g) {
      starts[g] = (g * spacing + random_below(0, g, spacing)) * kGroup;
      source.prefetch(starts[g]);
    }
    char* const keys = reinterpret_cast<char*>(work_.sample.get(sampled_));
    for (size_t g = 0; g < groups; ++g) {
      const Group x = source.peek(starts[g]);
      BPS_EACH(v) write_vector(keys, g * kVectors + v, keys_of(x.at[v]));
    }
  }

  // The sample's key of that rank from the top; past its end, 0, which everything reaches.
  uint32_t threshold_at(size_t rank) {
    if (rank > sampled_) return 0;
    std::memcpy(keys_, work_.sample.get(sampled_), sampled_ * sizeof *keys_);
    return kth_largest(keys_, sampled_, rank).key;
  }

  const size_t n_, k_;
  const uint32_t floor_;
  const size_t sampled_;  // 0 where a sample would not pay
  size_t rank_, capacity_;
  uint32_t* keys_;
  Workspace& work_;
};
