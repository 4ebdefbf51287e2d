// Signed whole numbers of 2 to 16 bits each, packed from each byte's lowest bit on.

struct Levels {
  Ints at[kVectors];
};

// A group's levels as bytes, eight to a lane.
typedef uint64_t Octets __attribute__((vector_size(kGroup)));

// The low `bits` bits of every field of `field` bits.
BPS_INLINE uint64_t in_every(unsigned field, unsigned bits) {
  const uint64_t ones = field == 16 ? 0x0001000100010001 : field == 32 ? 0x0000000100000001 : 1;
  return ones * ((uint64_t{1} << bits) - 1);
}

// A group takes at most this much, with room for a last write of eight bytes.
constexpr size_t kPackedGroup = 2 * kGroup + 8;

BPS_INLINE void pack_group(const Levels& levels, unsigned bits, uint8_t* out) {
  if (bits > 8) {
    std::memset(out, 0, kPackedGroup);
    for (size_t j = 0; j < kGroup; ++j) {
      uint32_t word;
      std::memcpy(&word, out + j * bits / 8, 4);
      word |= (levels.at[j / kLanes][j % kLanes] & ((1u << bits) - 1)) << j * bits % 8;
      std::memcpy(out + j * bits / 8, &word, 4);
    }
    return;
  }
  if (bits == 8) return to_bytes(levels.at, out);
  if (bits == 4) return to_nibbles(levels.at, out);
  Octets x;
  to_bytes(levels.at, reinterpret_cast<uint8_t*>(&x));
  x = (x & in_every(16, bits)) | (x >> 8 & in_every(16, bits)) << bits;
  x = (x & in_every(32, 16)) | (x >> 16 & in_every(32, 16)) << 2 * bits;
  x = (x & in_every(64, 32)) | x >> 32 << 4 * bits;
  for (size_t lane = 0; lane < 4; ++lane) {
    const uint64_t eight = x[lane];
    std::memcpy(out + lane * bits, &eight, 8);
  }
}

BPS_INLINE Levels unpack_group(const uint8_t* in, unsigned bits) {
  Levels levels;
  const unsigned spare = 32 - bits;
  BPS_EACH(v) {
    // Each lane gets its level in the highest bits, so that a shift brings the sign along.
    Words words{};
    if (bits == 8) {
      levels.at[v] = from_bytes(in + v * kLanes);
      continue;
    } else if (bits <= 4) {
      const size_t first = v * kLanes * bits;
      uint32_t word = 0;
      std::memcpy(&word, in + first / 8, kLanes / 2);
      words = (Words{} + (word >> first % 8)) << (spare - lane_numbers() * bits);
    } else if (bits < 8) {
      // Four levels lie in each half, and so in one word.
      const size_t first = v * kLanes * bits, second = first + 4 * bits;
      uint32_t low, high;
      std::memcpy(&low, in + first / 8, 4);
      std::memcpy(&high, in + second / 8, 4);
      words = choose((Ints)lane_numbers() < 4, Words{} + (low >> first % 8),
                     Words{} + (high >> second % 8));
      words <<= spare - lane_numbers() % 4 * bits;
    } else {
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const size_t first = (v * kLanes + lane) * bits;
        uint32_t word;
        std::memcpy(&word, in + first / 8, 4);
        words[lane] = word >> first % 8 << spare;
      }
    }
    levels.at[v] = (Ints)words >> spare;
  }
  return levels;
}

// Whether a group, which starts `room` bytes before the end of its body, can be worked in place.
BPS_INLINE bool in_place(unsigned bits, size_t count, size_t room) {
  return count == kGroup && (bits == 4 || bits == 8 || room >= kPackedGroup);
}

// Writes levels [i, i + count) of the n in `packed`. It may spoil those that follow.
BPS_INLINE void store_levels(uint8_t* packed, size_t n, unsigned bits, size_t i, size_t count,
                             const Levels& levels) {
  uint8_t* const target = packed + i / 8 * bits;
  uint8_t padded[kPackedGroup];
  const bool direct = in_place(bits, count, (n - i) * bits / 8);
  pack_group(levels, bits, direct ? target : padded);
  if (!direct) std::memcpy(target, padded, packed_size(count, bits));
}

BPS_INLINE Levels load_levels(const uint8_t* packed, size_t n, unsigned bits, size_t i,
                              size_t count) {
  const uint8_t* bytes = packed + i / 8 * bits;
  uint8_t padded[kPackedGroup];
  if (!in_place(bits, count, (n - i) * bits / 8)) {
    std::memset(padded, 0, sizeof padded);
    bytes = static_cast<const uint8_t*>(std::memcpy(padded, bytes, packed_size(count, bits)));
  }
  return unpack_group(bytes, bits);
}
