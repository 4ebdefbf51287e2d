// CUDA's errors as exceptions, and its resources with owners.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace bps::cuda {

inline void require(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(cudaGetErrorString(status)) + " (" +
                           cudaGetErrorName(status) + "), while " + doing);
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// It waits for no other stream, and goes ahead of a backward pass that is still running.
inline Owned<cudaStream_t> new_stream() {
  int lowest, highest;
  cudaStream_t stream;
  require(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "starting");
  require(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "making a stream");
  return {stream, cudaStreamDestroy};
}

inline Owned<cudaEvent_t> new_event() {
  cudaEvent_t event;
  require(cudaEventCreateWithFlags(&event, cudaEventDefault), "making an event");
  return {event, cudaEventDestroy};
}

// On the device, or pinned on the host. Growing loses what it held.
template <class T, bool pinned = false>
class Buffer {
 public:
  T* get(size_t count) {
    if (count > count_) {
      count = std::max(count, count_ + count_ / 2);  // freeing waits for the whole device
      memory_.reset();
      count_ = 0;
      void* made;
      const size_t size = count * sizeof(T);
      const cudaError_t status =
          pinned ? cudaHostAlloc(&made, size, cudaHostAllocDefault) : cudaMalloc(&made, size);
      if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
      require(status, pinned ? "pinning memory" : "allocating");
      memory_.reset(made);
      count_ = count;
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  Owned<void*> memory_{nullptr, pinned ? cudaFreeHost : cudaFree};
  size_t count_ = 0;
};

}  // namespace bps::cuda
