// What a kernel set includes before it turns on its instructions. Inline functions that are
// defined here keep the baseline target, so the linker cannot hand an AVX2 copy to other code.
#pragma once

#include <iterator>
#include <optional>
#include <type_traits>
#include <utility>

#include "chunk_shape.h"
#include "payload.h"
#include "random.h"

#define BPS_INLINE inline __attribute__((always_inline))

namespace bps {

// Whether to ask for a stream's lines ahead of their use. On Zen 4, the first of AMD's with
// AVX-512, that only hinders the processor's own prefetcher.
inline bool gains_from_prefetching() {
#ifdef __x86_64__
  return !(__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f"));
#else
  return true;
#endif
}

}  // namespace bps

// The compiler's own vectors, of `lanes` float32 each.
#define BPS_VECTORS(lanes)                                            \
  constexpr size_t kLanes = lanes;                                    \
  typedef float Floats __attribute__((vector_size(4 * lanes)));       \
  typedef int32_t Ints __attribute__((vector_size(4 * lanes)));       \
  typedef uint32_t Words __attribute__((vector_size(4 * lanes)));     \
  typedef uint16_t Shorts __attribute__((vector_size(2 * lanes)));    \
  typedef double Doubles __attribute__((vector_size(4 * lanes)));
