// Stands in for CUDA's header, so that g++ compiles csrc/cuda unchanged. For tests alone.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time, and finds what the last one left

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

struct dim3 {
  dim3(unsigned first = 1) : x(first) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx;

namespace emulation {

// Waits for all 32 lanes, and returns what each one offered.
const uint64_t* exchange(unsigned mask, uint64_t offer);
void barrier();
void run_grid(void (*thread)(void*), void* argument, unsigned blocks, unsigned threads);

template <class To, class From>
To bits_as(From value) {
  To result{};
  std::memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

}  // namespace emulation

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
  using emulation::bits_as;
  return bits_as<T>(emulation::exchange(mask, bits_as<uint64_t>(value))[lane % 32]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step) {
  return __shfl_sync(mask, value, threadIdx.x % 32 < step ? threadIdx.x : threadIdx.x - step);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* const votes = emulation::exchange(mask, vote);
  return unsigned(votes[32]);
}

inline void __syncthreads() { emulation::barrier(); }

// Threads change only where they wait for each other, so these need no lock.
inline void atomicAdd(unsigned* at, unsigned value) { *at += value; }
inline void atomicOr(unsigned* at, unsigned value) { *at |= value; }
inline void atomicMax(unsigned* at, unsigned value) { *at = *at > value ? *at : value; }

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(int(bits)); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline int __float2int_rn(float x) {
  if (std::isnan(x)) return 0;
  return std::fabs(x) < 0x1p31f ? int(std::nearbyint(x)) : x < 0 ? INT32_MIN : INT32_MAX;
}

enum cudaError_t : int { cudaSuccess, cudaErrorMemoryAllocation = 2 };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost };
enum { cudaEventDefault, cudaHostAllocDefault = 0, cudaStreamNonBlocking };
struct cudaFuncAttributes {};
using cudaStream_t = struct Stream*;
using cudaEvent_t = struct Event*;

const char* cudaGetErrorString(cudaError_t);
const char* cudaGetErrorName(cudaError_t);
cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaHostAlloc(void**, size_t, unsigned flags);
cudaError_t cudaFree(void*);
cudaError_t cudaFreeHost(void*);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t*, unsigned flags, int priority);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t);
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t);

// For kernels that take a `Work`, as all of ours do.
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t);
