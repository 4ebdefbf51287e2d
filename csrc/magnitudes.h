// The sum of some magnitudes, as float64 gives it when they are added one by one.

struct Magnitudes {
  // Those of the values whose keys lie in (above, most]. There is room for a group after them.
  Magnitudes(const float* values, size_t n, int32_t above = 0, int32_t most = kMagnitudeBits) {
    Sums sums;
    Ints counts{}, inverse{};  // of the smallest key
    for (size_t i = 0; i < n; i += kGroup) {
      Group x = load(values, Type::float32, i, kGroup);
      BPS_EACH(v) {
        const Ints keys = keys_of(x.at[v]), places = (Ints)lane_numbers() + int32_t(v * kLanes);
        const Ints within = (keys > above) & (keys <= most) & (places < int32_t(n - i));
        x.at[v] = (Floats)(keys & within);
        inverse = larger(inverse, (keys ^ int32_t{kMagnitudeBits}) & within);
        counts -= within;
      }
      sums.add_magnitudes(x);
    }
    for (size_t lane = 0; lane < kLanes; ++lane) count += counts[lane];
    least = largest_lane(inverse) ^ kMagnitudeBits;
    sum = sums.total();

    // All are multiples of the smallest one's last bit. Below 2^53 of those nothing is rounded, so
    // the order makes no difference.
    if (!count || sum < 0x1p29 * double{float_from(least)}) return;
    sum = 0;
    for (size_t j = 0; j < n; ++j) {
      const int32_t key = key_of(values[j]);
      sum += float_from(key > above && key <= most ? key : 0);
    }
  }

  double mean() const { return count ? sum / double(count) : 0; }

  double sum;
  size_t count = 0;
  uint32_t least;  // the smallest key
};
