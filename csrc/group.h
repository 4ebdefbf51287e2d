// A group is 32 consecutive elements in registers, whatever the width of the vectors.
// All arithmetic is arranged by group, which is why every kernel set gives the same bits.

constexpr size_t kGroup = 32, kVectors = kGroup / kLanes;

#define BPS_EACH(v) _Pragma("GCC unroll 8") for (size_t v = 0; v < kVectors; ++v)

// Runs the statements for each group, with `i` its start and `count` its length. They are
// written out twice, so that whole groups have a constant length.
#define BPS_FOR_GROUPS(n, ...)                    \
  {                                               \
    const size_t end = (n);                       \
    size_t i = 0;                                 \
    for (; i + kGroup <= end; i += kGroup) {      \
      constexpr size_t count = kGroup;            \
      __VA_ARGS__                                 \
    }                                             \
    if (const size_t count = end - i; count > 0) { \
      __VA_ARGS__                                 \
    }                                             \
  }

struct Group {
  Floats at[kVectors];
};

template <class Vector>
BPS_INLINE Vector read_vector(const char* bytes, size_t v) {
  Vector vector;
  std::memcpy(&vector, bytes + v * sizeof vector, sizeof vector);
  return vector;
}

template <class Vector, class Element>
BPS_INLINE Vector vector_at(const Element* first) {
  return read_vector<Vector>(reinterpret_cast<const char*>(first), 0);
}

template <class Vector>
BPS_INLINE void write_vector(char* bytes, size_t v, Vector vector) {
  std::memcpy(bytes + v * sizeof vector, &vector, sizeof vector);
}

BPS_INLINE Ints keys_of(Floats x) { return (Ints)((Words)x & kMagnitudeBits); }
BPS_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

BPS_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

BPS_INLINE Words lane_numbers() {
  Words numbers{};
  for (size_t lane = 0; lane < kLanes; ++lane) numbers[lane] = uint32_t(lane);
  return numbers;
}

// Onebit's value for x.
BPS_INLINE Floats with_sign_of(Floats x, Floats magnitude) {
  return (Floats)((Words)magnitude ^ ((Words)(x < 0) & ~kMagnitudeBits));
}

// Rounds to nearest, ties to even, but never from a finite number to Inf.
BPS_INLINE Shorts to_bfloat16(Floats x) {
  const Words bits = (Words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return low_halves(choose(keys_of(x) >= 0x7f7f0000, bits, rounded) >> 16);
}

BPS_INLINE Floats from_bfloat16(Shorts x) { return (Floats)(extend(x) << 16); }

// Elements [i, i + count) of an array, as float32, followed by zeros.
BPS_INLINE Group load(const void* data, Type type, size_t i, size_t count) {
  const char* bytes = static_cast<const char*>(data) + i * width(type);
  char padded[kGroup * 8];
  if (count < kGroup) {
    std::memset(padded, 0, sizeof padded);
    bytes = static_cast<const char*>(std::memcpy(padded, bytes, count * width(type)));
  }
  Group x;
  if (type == Type::float32) {
    BPS_EACH(v) x.at[v] = read_vector<Floats>(bytes, v);
  } else if (type == Type::float16) {
    BPS_EACH(v) x.at[v] = from_float16(read_vector<Shorts>(bytes, v));
  } else if (type == Type::bfloat16) {
    BPS_EACH(v) x.at[v] = from_bfloat16(read_vector<Shorts>(bytes, v));
  } else {
    BPS_EACH(v) {
      x.at[v] = narrow(read_vector<Doubles>(bytes, 2 * v), read_vector<Doubles>(bytes, 2 * v + 1));
    }
  }
  return x;
}

BPS_INLINE void store(void* data, Type type, size_t i, size_t count, const Group& x) {
  char* const target = static_cast<char*>(data) + i * width(type);
  char padded[kGroup * 8];
  char* const bytes = count < kGroup ? padded : target;
  if (type == Type::float32) {
    BPS_EACH(v) write_vector(bytes, v, x.at[v]);
  } else if (type == Type::float16) {
    BPS_EACH(v) write_vector(bytes, v, to_float16(x.at[v]));
  } else if (type == Type::bfloat16) {
    BPS_EACH(v) write_vector(bytes, v, to_bfloat16(x.at[v]));
  } else {
    BPS_EACH(v) {
      write_vector(bytes, 2 * v, widen_low(x.at[v]));
      write_vector(bytes, 2 * v + 1, widen_high(x.at[v]));
    }
  }
  if (count < kGroup) std::memcpy(target, padded, count * width(type));
}
