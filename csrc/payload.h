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
  uint8_t codec;
  Type values;
  uint32_t fingerprint;  // of the format, so that other settings cannot misread the payload
  uint32_t round;
  union {
    float magnitude;   // a scale that the whole partition shares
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

inline bool is_sparse(const Format& format) { return format.split == Split::by_position; }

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

// For a body of blocks, each of which is a float32 scale and then its packed levels.
inline size_t size_of_blocks(const Format& format) {
  const size_t n = format.n, block = format.block;
  return block ? n / block * block_size(format, block) + block_size(format, n % block) : 0;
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

// A payload whose header has been read. Only `check` sees one whose body may be damaged.
struct Checked {
  Header header;
  const uint8_t* body;
  uint32_t* indices;  // room for format.k positions
};

// A server sums up to this many payloads in registers, if the codec has `reduce_few`.
constexpr size_t kFewPayloads = 8;

// One entry of the list in codecs.h. codec.h says what each function does.
struct CodecKernels {
  const char* name;
  uint8_t number;
  bool (*accepts)(const Format&);
  Split (*split)(const Format&);
  size_t (*body_size)(const Format&);
  const char* (*check)(const Format&, const Checked&);
  bool (*encode)(const Format&, const Input&, Header&, uint8_t* body, Workspace&);
  void (*decode)(const Format&, const Checked&, const Output&, Workspace&);
  bool (*reduce_few)(const Format&, const Checked*, size_t count, const Input&, Header&,
                     uint8_t* body);
};

inline size_t body_size(const Format& format) { return format.kernels->body_size(format); }

struct Kernels {
  const CodecKernels *codecs, *codecs_end;                       // the first is "none"
  uint32_t (*materialize)(const Input&, size_t n, float* keep);  // writes x to an array
};

const Kernels& kernels_of(KernelSet set);

extern const Kernels kPortable;
#ifdef __x86_64__
extern const Kernels kAvx2;
#elif defined(__aarch64__)
extern const Kernels kNeon;
#endif

}  // namespace bps
