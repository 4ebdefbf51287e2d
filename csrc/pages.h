// Faulting in a large, fresh buffer 4 KB at a time takes longer than filling it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace bps {

inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t start = (reinterpret_cast<uintptr_t>(data) + kHuge - 1) & -kHuge;
  const uintptr_t stop = (reinterpret_cast<uintptr_t>(data) + size) & -kHuge;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

}  // namespace bps
