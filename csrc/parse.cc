#include "parse.h"

#include <stdexcept>
#include <string>

#include "random.h"

namespace bps {
namespace {

uint32_t fingerprint(const Format& format) {
  const uint64_t sizes = random_bits(random_bits(format.key, format.n), format.k);
  const uint64_t options = format.scaling | format.natural << 1 | format.l2 << 2 |
                           format.levels << 3 | uint64_t{format.block} << 32;
  return static_cast<uint32_t>(random_bits(sizes, options));
}

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

bool scales_are_sound(const Format& format, const Header& header, const uint8_t* body) {
  uint32_t worst = 0, bits;
  if (format.block) {
    const size_t stride = block_size(format, format.block);
    for (size_t first = 0, at = 0; first < format.n; first += format.block, at += stride) {
      std::memcpy(&bits, body + at, 4);
      worst = std::max(worst, bits);
    }
  } else if (format.codec == Codec::onebit || format.codec == Codec::dithering) {
    std::memcpy(&worst, &header.magnitude, 4);
  } else if (format.values == Type::float16) {
    return header.exponent >= kMinExponent && header.exponent <= kMaxExponent;
  }
  return worst < kInfinityBits;  // a sign bit would put it above
}

}  // namespace

size_t payload_size(const Format& format) { return sizeof(Header) + body_size(format); }

Checked parse(const Format& format, const uint8_t* payload, size_t size, uint32_t* indices) {
  if (size > 0 && payload[0] != kPayloadVersion) {
    throw std::invalid_argument("its format version is " + std::to_string(payload[0]) +
                                ", and this release reads version " +
                                std::to_string(kPayloadVersion));
  }
  if (size != payload_size(format)) {
    throw std::invalid_argument("it has " + std::to_string(size) + " bytes, not " +
                                std::to_string(payload_size(format)));
  }
  Checked checked{{}, payload + sizeof(Header), indices};
  Header& header = checked.header;
  std::memcpy(&header, payload, sizeof header);
  require(header.codec == format.codec && header.values == format.values &&
              header.fingerprint == fingerprint(format),
          "it was made with other settings, or for another size");
  require(header.flags == 0 || (header.flags == kNonFinite && !format.plain),
          "its flags are damaged");
  if (header.flags) return checked;

  require(scales_are_sound(format, header, checked.body), "its scale is damaged");
  if (format.codec == Codec::topk) {
    const uint8_t* packed = checked.body + format.k * width(format.values);
    require(EliasFano(format.n, format.k).unpack(packed, indices), "its indices are damaged");
  } else if (format.codec == Codec::randomk && format.k > 0) {
    Positions(format.key, header.round, format.n, format.k).write(indices);
  }
  return checked;
}

Header header_for(const Format& format, uint32_t round) {
  return {kPayloadVersion, 0, format.codec, format.values, fingerprint(format), round, {}};
}

bool seal(const Format& format, Header header, bool finite, uint8_t* payload) {
  if (!finite && !format.plain) {
    header.flags = kNonFinite;
    header.exponent = 0;
    std::memset(payload + sizeof header, 0, body_size(format));
  }
  std::memcpy(payload, &header, sizeof header);
  return !header.flags;
}

}  // namespace bps
