// What all codecs share: the header, the checks, the non-finite flag and the choice of kernels.
#include "kernels.h"

#include <stdexcept>
#include <string>

#include "elias_fano.h"
#include "exact.h"
#include "float_mode.h"
#include "payload.h"
#include "random.h"

namespace bps {
namespace {

thread_local Workspace workspace;

const Kernels& kernels([[maybe_unused]] KernelSet set) {
#ifdef __x86_64__
  if (set == KernelSet::avx2) return kAvx2;
#endif
  return kPortable;
}

bool is_exact(const Format& format) {
  return format.values == Type::float64 || format.values == Type::integer;
}

uint32_t fingerprint(const Format& format) {
  const uint64_t sizes = random_bits(random_bits(format.key, format.n), format.k);
  return static_cast<uint32_t>(random_bits(sizes, format.scaling));
}

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

struct Checked {
  Header header;
  const uint8_t* body;
  const uint32_t* indices;
};

Checked parse(const Format& format, const uint8_t* payload, size_t size) {
  if (size > 0 && payload[0] != kPayloadVersion) {
    throw std::invalid_argument("its format version is " + std::to_string(payload[0]) +
                                ", and this release reads version " +
                                std::to_string(kPayloadVersion));
  }
  if (size != payload_size(format)) {
    throw std::invalid_argument("it has " + std::to_string(size) + " bytes, not " +
                                std::to_string(payload_size(format)));
  }
  Checked checked{{}, payload + sizeof(Header), nullptr};
  Header& header = checked.header;
  std::memcpy(&header, payload, sizeof header);
  require(header.codec == format.codec && header.values == format.values &&
              header.fingerprint == fingerprint(format),
          "it was made with other settings, or for another size");
  require(header.flags == 0 || (header.flags == kNonFinite && !format.plain),
          "its flags are damaged");
  if (header.flags) return checked;

  if (format.codec == Codec::onebit) {
    require(header.magnitude >= 0 && std::isfinite(header.magnitude), "its scale is damaged");
  } else if (format.values == Type::float16) {
    require(header.exponent >= kMinExponent && header.exponent <= kMaxExponent,
            "its scale is damaged");
  }
  uint32_t* const indices = workspace.indices.get(format.k);
  if (format.codec == Codec::topk) {
    const uint8_t* packed = checked.body + format.k * width(format.values);
    require(EliasFano(format.n, format.k).unpack(packed, indices), "its indices are damaged");
  } else if (format.codec == Codec::randomk) {
    random_positions(format.key, header.round, format.n, format.k, indices);
  }
  checked.indices = indices;
  return checked;
}

template <class Bits>
void fill(void* data, size_t n, Bits bits) {
  for (size_t i = 0; i < n; ++i) {
    std::memcpy(static_cast<char*>(data) + i * sizeof bits, &bits, sizeof bits);
  }
}

void fill_with_nan(const Output& out, size_t n) {
  if (out.type == Type::float16) fill<uint16_t>(out.data, n, 0x7e00);
  if (out.type == Type::float32) fill<uint32_t>(out.data, n, 0x7fc00000);
  if (out.type == Type::float64) fill<uint64_t>(out.data, n, 0x7ff8000000000000);
}

}  // namespace

bool supported(KernelSet set) {
#ifdef __x86_64__
  // Every processor with AVX2 and BMI2 has F16C, which not every compiler can ask about.
  if (set == KernelSet::avx2) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  }
#endif
  return set == KernelSet::portable;
}

size_t payload_size(const Format& format) {
  const size_t value = width(format.values);
  switch (format.codec) {
    case Codec::onebit: return sizeof(Header) + (format.n + 7) / 8;
    case Codec::topk:
      return sizeof(Header) + format.k * value + EliasFano(format.n, format.k).size();
    case Codec::randomk: return sizeof(Header) + format.k * value;
    default: return sizeof(Header) + format.n * value;
  }
}

bool encode(KernelSet set, const Format& format, const Input& input, uint32_t round,
            uint8_t* payload) {
  const StandardFloatMode mode;
  Header header{kPayloadVersion, 0, format.codec, format.values, fingerprint(format), round, {}};
  uint8_t* const body = payload + sizeof header;
  bool finite = true;
  if (format.n > 0) {
    finite = is_exact(format) ? exact::encode(format, input, body)
                              : kernels(set).encode(format, input, header, body, workspace);
  }
  if (!finite && !format.plain) {
    header.flags = kNonFinite;
    header.exponent = 0;
    std::memset(body, 0, payload_size(format) - sizeof header);
  }
  std::memcpy(payload, &header, sizeof header);
  return !header.flags;
}

void check(const Format& format, const uint8_t* payload, size_t size) {
  parse(format, payload, size);
}

bool decode(KernelSet set, const Format& format, const uint8_t* payload, size_t size,
            const Output& output) {
  const StandardFloatMode mode;
  const auto [header, body, indices] = parse(format, payload, size);
  if (format.n == 0) return true;
  if (header.flags) {
    fill_with_nan(output, format.n);
  } else if (is_exact(format)) {
    exact::decode(format, body, output);
  } else {
    kernels(set).decode(format, header, body, indices, output, workspace);
  }
  return !header.flags;
}

}  // namespace bps
