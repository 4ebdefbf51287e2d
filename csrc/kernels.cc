// What all codecs share: the header, the non-finite flag and the choice of kernels.
#include "kernels.h"

#include <stdexcept>
#include <string>

#include "exact.h"
#include "float_mode.h"
#include "parse.h"

namespace bps {
namespace {

bool is_exact(const Format& format) {
  return format.values == Type::float64 || format.values == Type::integer;
}

template <class Bits>
void fill(void* data, size_t n, Bits bits) {
  for (size_t i = 0; i < n; ++i) {
    std::memcpy(static_cast<char*>(data) + i * sizeof bits, &bits, sizeof bits);
  }
}

void fill_with_nan(const Output& out, size_t n) {
  if (out.type == Type::float16) fill<uint16_t>(out.data, n, 0x7e00);
  if (out.type == Type::bfloat16) fill<uint16_t>(out.data, n, 0x7fc0);
  if (out.type == Type::float32) fill<uint32_t>(out.data, n, 0x7fc00000);
  if (out.type == Type::float64) fill<uint64_t>(out.data, n, 0x7ff8000000000000);
}

}  // namespace

Workspace& workspace() {
  thread_local Workspace work;
  return work;
}

const Kernels& kernels_of([[maybe_unused]] KernelSet set) {
#ifdef __x86_64__
  if (set == KernelSet::avx2) return kAvx2;
#elif defined(__aarch64__)
  if (set == KernelSet::neon) return kNeon;
#endif
  return kPortable;
}

bool supported(KernelSet set) {
#ifdef __x86_64__
  // Every processor with AVX2 and BMI2 has F16C, which not every compiler can ask about.
  if (set == KernelSet::avx2) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  }
#elif defined(__aarch64__)
  if (set == KernelSet::neon) return true;
#endif
  return set == KernelSet::portable;
}

void choose_codec(Format& format, KernelSet set, const char* name) {
  const Kernels& all = kernels_of(set);
  const CodecKernels* const found = std::find_if(
      all.codecs, all.codecs_end, [&](auto& codec) { return !std::strcmp(codec.name, name); });
  if (found == all.codecs_end) {
    throw std::invalid_argument(std::string("this build has no kernels for ") + name +
                                "; list the codec in csrc/codecs.h, and rebuild");
  }
  const bool in_range = format.n < size_t{1} << 31 && std::max(format.k, format.block) <= format.n;
  if (!in_range || (is_exact(format) && found != all.codecs) || !found->accepts(format)) {
    throw std::invalid_argument(std::string("the kernels for ") + name + " refuse n=" +
                                std::to_string(format.n) + " with these parameters");
  }
  format.codec = found->number;
  format.split = found->split(format);
  format.set = set;
  format.kernels = found;
}

bool encode(const Format& format, const Input& input, uint32_t round, uint8_t* payload) {
  const StandardFloatMode mode;
  Header header = header_for(format, round);
  uint8_t* const body = payload + sizeof header;
  bool finite = true;
  if (format.n > 0) {
    finite = is_exact(format) ? exact::encode(format, input, body)
                              : format.kernels->encode(format, input, header, body, workspace());
  }
  return seal(format, header, finite, payload);
}

void stamp(const Format& format, uint32_t round, bool finite, uint8_t* payload) {
  seal(format, header_for(format, round), finite, payload);
}

Label check(const Format& format, const uint8_t* payload, size_t size) {
  const Header header = parse(format, payload, size, workspace().indices.get(format.k)).header;
  return {header.round, !header.flags};
}

bool decode(const Format& format, const uint8_t* payload, size_t size, const Output& output) {
  const StandardFloatMode mode;
  Workspace& work = workspace();
  const Checked checked = parse(format, payload, size, work.indices.get(format.k));
  if (format.n == 0) return true;
  if (checked.header.flags) {
    fill_with_nan(output, format.n);
  } else if (is_exact(format)) {
    exact::decode(format, checked.body, output);
  } else {
    format.kernels->decode(format, checked, output, work);
  }
  return !checked.header.flags;
}

}  // namespace bps
