// Ascending indices in Rice's code, each with a tag of one or two bits.
//
// An index after a gap of g takes g >> low_bits zeros, a one, the low bits of g, and its tag.

class Rice {
 public:
  Rice(unsigned low_bits, unsigned tag_bits)
      : low_bits(low_bits), fixed_bits(1 + low_bits + tag_bits) {}

  size_t bits_for(const uint32_t* indices, size_t count) const {
    uint32_t zeros = count ? indices[0] >> low_bits : 0;
    for (size_t j = 1; j < count; ++j) zeros += (indices[j] - indices[j - 1] - 1) >> low_bits;
    return count * fixed_bits + zeros;
  }

  // `tags_at(j)` returns a vector of the tags from the j-th on. Like the indices, they may be read
  // up to a vector past their end. `out` is cleared, and has eight bytes more than the code.
  template <class Tags>
  void write(const uint32_t* indices, size_t count, Tags tags_at, uint8_t* out) const {
    const unsigned low = low_bits, fixed = fixed_bits;
    Writer writer{out};
    Words next{};  // where each gap starts
    for (size_t lane = 1; lane < kLanes; ++lane) next[lane] = indices[lane - 1] + 1;
    for (size_t j = 0; j < count; j += kLanes) {
      if (j) next = vector_at<Words>(indices + j - 1) + 1;
      const Words gaps = vector_at<Words>(indices + j) - next, zeros = gaps >> low;
      const Words fields = (tags_at(j) << low | (gaps & ((1u << low) - 1))) << 1 | 1;
      const Words lengths = zeros + fixed;
      // Nearly always, any two fit into a word.
      if (j + kLanes <= count && !lane_bits((Ints)lengths > int32_t{kWordBits / 2})) {
        const Words codes = fields << zeros;
        _Pragma("GCC unroll 4") for (size_t lane = 0; lane < kLanes; lane += 2) {
          writer.put(codes[lane] | uint64_t{codes[lane + 1]} << lengths[lane],
                     lengths[lane] + lengths[lane + 1]);
        }
        continue;
      }
      for (size_t lane = 0; lane < std::min(kLanes, count - j); ++lane) {
        writer.skip(zeros[lane]);
        writer.put(fields[lane], fixed);
      }
    }
  }

  // Calls `found` with each index, counted from `first`, and the two bits that start with its tag.
  // Whatever the bytes, the indices ascend and lie below `stop`. Eight zeros follow the bytes.
  template <class Found>
  BPS_INLINE void read(const uint8_t* code, size_t bytes, size_t first, size_t stop,
                       Found found) const {
    const unsigned low = low_bits, fixed = fixed_bits;
    const uint64_t low_mask = (uint64_t{1} << low) - 1;
    // So few that they nearly always fit, which makes the end of the inner loop predictable.
    const unsigned in_a_word = kWordBits / (fixed + 3);
    for (size_t bit = 0, index = first; bit < 8 * bytes;) {
      uint64_t word;
      std::memcpy(&word, code + bit / 8, 8);
      word = word >> bit % 8 | uint64_t{1} << 63;
      if (uint32_t(word) == 0) {
        index += size_t{32} << low;
        bit += 32;
        continue;
      }
      size_t unread = kWordBits;
      for (unsigned left = in_a_word; left > 0; --left) {
        const size_t zeros = __builtin_ctzll(word);
        if (zeros + fixed > unread) break;
        unread -= zeros + fixed;
        const uint64_t field = word >> zeros >> 1;
        word = word >> fixed >> zeros;
        index += zeros << low | (field & low_mask);
        if (index >= stop) return;
        found(index++, field >> low & 3);
      }
      bit += kWordBits - unread;
    }
  }

  const unsigned low_bits;
  const unsigned fixed_bits;  // what an index takes beside its zeros, at most 23

 private:
  static constexpr unsigned kWordBits = 56;  // eight bytes hold so many, from any bit of the first

  struct Writer {
    // Up to kWordBits.
    BPS_INLINE void put(uint64_t bits, size_t length) {
      pending |= bits << used;
      std::memcpy(at, &pending, 8);
      used += length;
      at += used / 8;
      pending >>= used & 56;
      used %= 8;
    }

    BPS_INLINE void skip(size_t zeros) {
      used += zeros;
      at += used / 8;
      pending = used < 8 ? pending : 0;
      used %= 8;
    }

    uint8_t* at;
    uint64_t pending = 0;  // the byte there, so far
    size_t used = 0;       // how many of its bits
  };
};
