// Runs a grid on the CPU, with a fiber for each thread of a block.
//
// Blocks come in shuffled order. So do a block's warps, and each runs as far ahead of the others as
// its barriers let it. Races between blocks that run at the same time cannot show here.
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace emulation {
namespace {

constexpr unsigned kMostThreads = 256, kStack = 1 << 17;

enum class State { exchanging, at_barrier, done };

struct Place {
  void* words[5];
};

struct Fiber {
  Place place;
  State state;
  uint64_t offer;
};

Place scheduler;
Fiber fibers[kMostThreads];
uint64_t offers[33];  // the last is the lanes' ballot
void (*body)(void*);
void* argument;
std::mt19937 chance(0);

// swapcontext makes a system call each time, and would take most of the run.
__attribute__((noipa)) void jump(Place& to) { __builtin_longjmp(to.words, 1); }

__attribute__((noipa)) void change(Place& from, Place& to) {
  if (!__builtin_setjmp(from.words)) jump(to);
}

void pause(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  change(self.place, scheduler);
}

void serve() {
  for (;;) {
    pause(State::done);
    body(argument);
  }
}

__attribute__((noipa)) void start(ucontext_t& context) {
  if (!__builtin_setjmp(scheduler.words)) setcontext(&context);
}

void start_fibers() {
  for (threadIdx.x = 0; threadIdx.x < kMostThreads; ++threadIdx.x) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {std::malloc(kStack), 0, kStack};
    makecontext(&context, serve, 0);
    start(context);
  }
}

void require(bool condition, const char* problem) {
  if (condition) return;
  std::fprintf(stderr, "emulation: %s, in block %u\n", problem, blockIdx.x);
  std::abort();
}

// Until its lanes have ended or reached a barrier, which it returns.
State run_warp(unsigned first) {
  for (const unsigned order = chance() % 32;;) {
    for (unsigned lane = 0; lane < 32; ++lane) {
      threadIdx.x = first + (lane ^ order);
      change(scheduler, fibers[threadIdx.x].place);
    }
    const State state = fibers[first].state;
    offers[32] = 0;
    for (unsigned lane = 0; lane < 32; ++lane) {
      require(fibers[first + lane].state == state, "a warp's lanes wait for different things");
      offers[lane] = fibers[first + lane].offer;
      offers[32] |= uint64_t{offers[lane] != 0} << lane;
    }
    if (state != State::exchanging) return state;
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), chance);
  return numbers;
}

void run_block(unsigned warps) {
  for (unsigned ended = 0; ended < warps;) {
    for (const unsigned warp : shuffled(warps)) ended += run_warp(32 * warp) == State::done;
    require(ended == 0 || ended == warps, "only some warps reach a barrier");
  }
}

}  // namespace

const uint64_t* exchange(unsigned mask, uint64_t offer) {
  require(mask == 0xffffffff, "only whole warps are emulated");
  fibers[threadIdx.x].offer = offer;
  pause(State::exchanging);
  return offers;
}

void barrier() { pause(State::at_barrier); }

void run_grid(void (*thread)(void*), void* its_argument, unsigned blocks, unsigned threads) {
  require(threads % 32 == 0 && threads <= kMostThreads, "that block size is not emulated");
  std::fenv_t callers;  // a device knows nothing of it
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  if (!body) start_fibers();
  body = thread, argument = its_argument;
  for (const unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    run_block(threads / 32);
  }
  std::fesetenv(&callers);
}

}  // namespace emulation
