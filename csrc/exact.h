// Uncompressed float64 and integers, which do not pass through float32.
#pragma once

#include "payload.h"

namespace bps::exact {

inline double load(const void* data, size_t i) {
  double value;
  std::memcpy(&value, static_cast<const char*>(data) + 8 * i, 8);
  return value;
}

inline void store(void* data, size_t i, double value) {
  std::memcpy(static_cast<char*>(data) + 8 * i, &value, 8);
}

inline bool encode(const Format& format, const Input in, uint8_t* body) {
  if (format.values == Type::integer) {
    std::memcpy(body, in.data, format.n);
    return true;
  }
  bool finite = true;
  for (size_t i = 0, n = format.n; i < n; ++i) {
    double x = load(in.data, i) * in.scale / in.divisor;
    if (in.momentum) {
      const float old = in.old_momentum ? in.old_momentum[i] : in.momentum[i];
      in.momentum[i] = in.mu * old + static_cast<float>(x);
      x += in.mu * in.momentum[i];
    }
    finite &= std::isfinite(x);
    store(body, i, x);
  }
  return finite;
}

inline void decode(const Format& format, const uint8_t* body, const Output out) {
  if (format.values == Type::integer) {
    std::memcpy(out.data, body, format.n);
    return;
  }
  for (size_t i = 0, n = format.n; i < n; ++i) {
    const double x = load(body, i) / out.divisor * out.scale;
    store(out.data, i, out.add ? load(out.data, i) + x : x);
  }
}

}  // namespace bps::exact
