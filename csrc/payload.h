// The layout of a payload, and what a kernel set has to provide.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>

#include "elias_fano.h"
#include "kernels.h"
#include "shared.h"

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
    float magnitude;   // onebit without blocks, and dithering
    int32_t exponent;  // float16 values: each stands for itself times 2^exponent
  };
};
static_assert(sizeof(Header) == 16);

// The exponents that bring the smallest and the largest float32 into [2^14, 2^15).
constexpr int kMinExponent = -149 - 14, kMaxExponent = 127 - 14;

// The order of a sum, which all kernels keep. A run's elements go to 32 sums by their place in a
// group, and those are folded in halves. A tile adds its runs in order, and the whole its tiles.
constexpr size_t kRun = 256, kRunsInTile = 32, kTile = kRun * kRunsInTile;

constexpr uint32_t kMagnitudeBits = 0x7fffffff, kInfinityBits = 0x7f800000;
constexpr float kLargestFloat = std::numeric_limits<float>::max();

BPS_SHARED constexpr size_t width(Type type) {
  switch (type) {
    case Type::float64: return 8;
    case Type::float32: return 4;
    case Type::integer: return 1;
    default: return 2;
  }
}

inline float float_from(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

inline float read_scale(const uint8_t* block) {
  float scale;
  std::memcpy(&scale, block, 4);
  return scale;
}

inline bool is_sparse(const Format& format) {
  return format.codec == Codec::topk || format.codec == Codec::randomk;
}

// With the sign.
inline unsigned level_bits(const Format& format) {
  return format.levels ? 33 - __builtin_clz(format.levels) : 1;
}

BPS_SHARED constexpr size_t packed_size(size_t count, unsigned bits) {
  return (count * bits + 7) / 8;
}

inline size_t block_size(const Format& format, size_t length) {
  return length ? 4 + packed_size(length, level_bits(format)) : 0;
}

inline size_t body_size(const Format& format) {
  const size_t n = format.n, block = format.block, value = width(format.values);
  if (block) return n / block * block_size(format, block) + block_size(format, n % block);
  switch (format.codec) {
    case Codec::none: return n * value;
    case Codec::topk: return format.k * value + EliasFano(n, format.k).size();
    case Codec::randomk: return format.k * value;
    case Codec::user: return format.user_bytes;
    default: return packed_size(n, level_bits(format));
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
  Scratch<float> x, values, sum;
  Scratch<uint32_t> indices, sample, keys;
  Scratch<double> decoded;
};

Workspace& workspace();  // the calling thread's

struct Checked {
  Header header;
  const uint8_t* body;
  uint32_t* indices;
};

// Up to this many of onebit's are summed in registers, on their way into the codec.
constexpr size_t kFewPayloads = 8;

// `encode` fills in the body and the header's last field. `decode` takes a checked body, with
// the positions of a sparse codec's values. `materialize` writes x to an array. `reduce_signs` is
// `encode` for the sum of a few payloads of onebit without blocks.
struct Kernels {
  bool (*encode)(const Format&, const Input&, Header&, uint8_t* body, Workspace&);
  void (*decode)(const Format&, const Header&, const uint8_t* body, const uint32_t* indices,
                 const Output&, Workspace&);
  uint32_t (*materialize)(const Input&, size_t n, float* keep);
  bool (*reduce_signs)(const Format&, const Checked*, size_t count, const Input&, Header&,
                       uint8_t* body);
};

const Kernels& kernels_of(KernelSet set);

extern const Kernels kPortable;
#ifdef __x86_64__
extern const Kernels kAvx2;
#endif

}  // namespace bps
