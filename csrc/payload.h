// The layout of a payload, and what a kernel set has to provide.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>

#include "kernels.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "payloads are little-endian");

namespace bps {

constexpr uint8_t kPayloadVersion = 1;
constexpr uint8_t kNonFinite = 1;

struct Header {
  uint8_t version, flags;
  Codec codec;
  Type values;
  uint32_t fingerprint;  // of the format, so that other settings cannot misread the payload
  uint32_t round;
  union {
    float magnitude;   // onebit
    int32_t exponent;  // float16 values: each stands for itself times 2^exponent
  };
};
static_assert(sizeof(Header) == 16);

// The exponents that bring the smallest and the largest float32 into [2^14, 2^15).
constexpr int kMinExponent = -149 - 14, kMaxExponent = 127 - 14;

constexpr uint32_t kMagnitudeBits = 0x7fffffff, kInfinityBits = 0x7f800000;

constexpr size_t width(Type type) {
  switch (type) {
    case Type::float64: return 8;
    case Type::float32: return 4;
    case Type::integer: return 1;
    default: return 2;
  }
}

// Working memory that is kept between calls, since fresh pages cost more than a kernel does.
template <class T>
class Scratch {
 public:
  T* get(size_t n) {
    if (n > size_ || !data_) {
      data_.reset(new T[n]);
      size_ = n;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<T[]> data_;
  size_t size_ = 0;
};

struct Workspace {
  Scratch<float> x, values;
  Scratch<uint32_t> indices, sample, keys;
  Scratch<double> decoded;
};

// `encode` fills in the body and the header's last field. `decode` takes a checked body, with
// the positions of a sparse codec's values.
struct Kernels {
  bool (*encode)(const Format&, const Input&, Header&, uint8_t* body, Workspace&);
  void (*decode)(const Format&, const Header&, const uint8_t* body, const uint32_t* indices,
                 const Output&, Workspace&);
};

extern const Kernels kPortable;
#ifdef __x86_64__
extern const Kernels kAvx2;
#endif

}  // namespace bps
