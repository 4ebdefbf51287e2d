// Sums in the order that payload.h fixes, in float64, which finite input cannot overflow.

// One run's.
class Sums {
 public:
  // Written out, or GCC clears them with `rep stos`, which is slow to start.
  BPS_INLINE Sums() { BPS_EACH(v) at_[2 * v] = at_[2 * v + 1] = Doubles{}; }

  BPS_INLINE void add_magnitudes(const Group& x) {
    BPS_EACH(v) {
      const Floats magnitude = (Floats)keys_of(x.at[v]);
      at_[2 * v] += widen_low(magnitude);
      at_[2 * v + 1] += widen_high(magnitude);
    }
  }

  BPS_INLINE void add_squares(const Group& x) {
    BPS_EACH(v) {
      const Doubles low = widen_low(x.at[v]), high = widen_high(x.at[v]);
      at_[2 * v] += low * low;
      at_[2 * v + 1] += high * high;
    }
  }

  // Folds the upper half of the places onto the lower, until one is left.
  BPS_INLINE double total() {
    _Pragma("GCC unroll 4") for (size_t half = kVectors; half > 0; half /= 2) {
      _Pragma("GCC unroll 8") for (size_t v = 0; v < half; ++v) at_[v] += at_[v + half];
    }
    const Doubles last = at_[0];
    if constexpr (kLanes == 4) return last[0] + last[1];
    return (last[0] + last[kLanes / 4]) + (last[1] + last[kLanes / 2 - 1]);
  }

 private:
  Doubles at_[2 * kVectors];
};

class Total {
 public:
  BPS_INLINE void add(double run) {
    tile_ += run;
    if (++runs_ % kRunsInTile == 0) {
      earlier_ += tile_;
      tile_ = 0;
    }
  }

  BPS_INLINE double value() const { return earlier_ + tile_; }

 private:
  double earlier_ = 0, tile_ = 0;
  size_t runs_ = 0;
};
