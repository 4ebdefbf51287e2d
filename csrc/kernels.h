// The kernels' interface: one partition in, one payload out, and back.
// docs/formats.md describes the bytes, docs/compression.md the arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bps {

// These numbers are stored in payloads.
enum class Type : uint8_t { float32 = 0, float16 = 1, bfloat16 = 2, float64 = 3, integer = 4 };

enum class KernelSet { portable, avx2, neon };

// How a server may cut a payload's body, to sum it a stretch at a time while it is in the cache.
enum class Split : uint8_t {
  // The body is decoded whole. This suits every codec.
  never,
  // A stretch of the body reads as the body of a smaller partition, under the same header.
  to_decode,
  // A stretch can also be encoded on its own: each block has all that it needs, nothing is drawn
  // at random, and the header's last field is not used.
  to_encode,
  // The body starts with k values, and the codec's `check` lists their positions.
  by_position,
};

struct CodecKernels;

constexpr size_t kMostSettings = 4;

// All that both ends must know to read a partition's payload. The table in
// bpscompress/compression/built_in.py says which of the parameters a codec sets. The rest are 0.
struct Format {
  Type values;
  bool plain;    // NaN and Inf stay in their own elements, and the partition is never flagged
  size_t n;      // elements, below 2^31; bytes for integers
  uint64_t key;  // for random numbers: stands for the seed, the name and the partition

  size_t k;                        // how many values are kept, at most n
  size_t block;                    // elements that share a scale, at most n
  uint32_t levels;                 // how many lie above zero
  bool scaling;                    // onebit
  bool natural, l2;                // dithering
  double settings[kMostSettings];  // any other numbers, whose meaning is the codec's own affair
  size_t user_bytes;               // a user's codec's body, which only `stamp` and `check` take

  // `choose_codec` sets these. The CUDA extension reaches a codec's host code through `kernels`.
  uint8_t codec;  // its number in payloads
  Split split;
  KernelSet set;
  const CodecKernels* kernels;
};

// x = (data * scale / divisor, through Nesterov momentum) + ratio * residual.
struct Input {
  const void* data;  // need not be aligned
  Type type;
  double scale = 1, divisor = 1;
  float mu = 0;
  float* momentum = nullptr;
  float ratio = 1;
  float* residual = nullptr;  // if this is `data` too, it holds x already
  // Onebit knows its scale only after its one pass, so it leaves x in `residual` and the scale
  // here. The true residual is x - (x < 0 ? -owed : owed), settled as the next round reads it.
  float* owed = nullptr;
  uint32_t sender = 0;  // 0 for a server, else the rank plus 1: each has its own dithering noise
  // If set, `encode` reads the state from these, and only writes to `momentum` and `residual`. A
  // round that may be taken back thus leaves the old state whole without a pass to copy it.
  const float *old_momentum = nullptr, *old_residual = nullptr;
};

// data = decoded / divisor * scale, added to what is there if `add` is set.
struct Output {
  void* data;
  Type type;
  double divisor = 1, scale = 1;
  bool add = false;       // not for 16-bit types
  bool saturate = false;  // at the largest float16
};

struct Bytes {
  const uint8_t* data;
  size_t size;
};

struct Label {
  uint32_t round;
  bool finite;
};

bool supported(KernelSet set);

// Completes a format whose parameters are set, for a supported kernel set. Throws
// std::invalid_argument if codecs.h has no such codec, or the codec refuses the parameters.
void choose_codec(Format& format, KernelSet set, const char* name);

size_t payload_size(const Format& format);

// Returns false if x was not finite. The payload is then flagged, and the caller must
// clear the momentum and the residual.
bool encode(const Format& format, const Input& input, uint32_t round, uint8_t* payload);

// As `encode`, with the payloads' float32 sum, in their order, for the input's data, which is null.
// Takes no momentum, float64 or integers.
bool reduce(const Format& format, const Bytes* payloads, size_t count, const Input& input,
            uint32_t round, uint8_t* result);

// Writes the header for a body that was made elsewhere.
void stamp(const Format& format, uint32_t round, bool finite, uint8_t* payload);

// Throws std::invalid_argument for a payload that `decode` would refuse.
Label check(const Format& format, const uint8_t* payload, size_t size);

// Checks the payload before it writes anything. Returns false for a flagged one.
bool decode(const Format& format, const uint8_t* payload, size_t size, const Output& output);

}  // namespace bps
