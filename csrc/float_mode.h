// Keeps denormals and rounds to nearest while it lives, whatever the calling thread had set.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace bps {

class StandardFloatMode {
 public:
#ifdef __x86_64__
  StandardFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x1f80); }
  ~StandardFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  StandardFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace bps
