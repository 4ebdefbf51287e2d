// Two pretended GPUs, behind the calls that we make to CUDA's driver and runtime.
//
// A stream does its work only when someone waits for it, so a wait that is missing gives a wrong
// result. Fresh memory holds junk. Each call checks its device, and the side that a pointer is on.
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/task.cuh"

using Clock = std::chrono::steady_clock;

struct Stream {
  int device;
  std::deque<std::function<void()>> work;
  size_t queued = 0, done = 0, last_work = 0;  // the last that is more than an event
  bool busy = false;
};

struct Event {
  int device;
  Stream* stream = nullptr;
  size_t position = 0, needs = 0;
  Clock::time_point when;
};

namespace {

enum Status { kOk, kInvalid, kNoMemory, kNoContext = 201, kNotReady = 600, kIllegalAddress = 700 };
constexpr int kDevices = 2, kPinned = -1, kPageable = -2;

struct Allocation {
  size_t size;
  int device;
};

// Never destroyed, since Python's threads may outlast this library's statics.
struct Machine {
  std::mutex mutex;
  std::condition_variable_any progress;
  std::map<uintptr_t, Allocation> allocations;
  std::map<std::string, size_t> counts;
  std::multimap<std::string, int> faults;
  Stream defaults[kDevices] = {{0}, {1}};
}& machine = *new Machine;

thread_local int contexts[16], depth = 0;

int current() { return contexts[depth - 1]; }

// Runs `call` under the lock, in a context, unless a test has planted a fault for it.
template <class Call>
cudaError_t api(const char* name, Call call) {
  const std::lock_guard lock(machine.mutex);
  ++machine.counts[name];
  if (const auto fault = machine.faults.extract(name)) return cudaError_t(fault.mapped());
  return cudaError_t(depth > 0 ? call() : kNoContext);
}

int side_of(const void* pointer, size_t size) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  auto found = machine.allocations.upper_bound(address);
  if (found == machine.allocations.begin()) return kPageable;
  const auto& [start, allocation] = *--found;
  return address + size <= start + allocation.size ? allocation.device : kPageable;
}

Stream* resolved(Stream* stream) {
  return reinterpret_cast<uintptr_t>(stream) <= 2 ? &machine.defaults[current()] : stream;
}

Status enqueue(Stream* stream, std::function<void()> work) {
  stream = resolved(stream);
  if (stream->device != current()) return kInvalid;
  stream->work.push_back(std::move(work));
  stream->last_work = ++stream->queued;
  return kOk;
}

Status drain(Stream* stream, size_t position) {
  while (stream && stream->done < position) {
    if (stream->busy) {
      machine.progress.wait(machine.mutex);
      continue;
    }
    stream->busy = true;
    stream->work.front()();
    stream->work.pop_front();
    ++stream->done;
    stream->busy = false;
    machine.progress.notify_all();
  }
  return kOk;
}

cudaError_t allocate(void** pointer, size_t size, bool pinned) {
  return api("allocate", [&] {
    if (size == 0) return kInvalid;
    if (posix_memalign(pointer, 256, size)) return kNoMemory;
    std::memset(*pointer, 0xcd, size);
    machine.allocations[reinterpret_cast<uintptr_t>(*pointer)] = {size,
                                                                  pinned ? kPinned : current()};
    return kOk;
  });
}

// The runtime's copies must be of pinned memory. The driver's take what is pageable at once.
cudaError_t copy(void* to, const void* from, size_t size, bool up, int host, Stream* stream) {
  return api("copy", [&] {
    if (side_of(up ? to : from, size) != current() || side_of(up ? from : to, size) != host) {
      return kInvalid;
    }
    machine.counts[up ? "bytes up" : "bytes down"] += size;
    if (!up || host == kPinned) return enqueue(stream, [=] { std::memcpy(to, from, size); });
    const std::string bytes(static_cast<const char*>(from), size);
    return enqueue(stream, [=] { bytes.copy(static_cast<char*>(to), size); });
  });
}

}  // namespace

const char* cudaGetErrorString(cudaError_t status) {
  switch (int(status)) {
    case kNoMemory: return "out of memory";
    case kNoContext: return "invalid device context";
    case kIllegalAddress: return "an illegal memory access was encountered";
    default: return "invalid argument";
  }
}

const char* cudaGetErrorName(cudaError_t) { return "emulated"; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return api("priorities", [&] { return *lowest = 0, *highest = -1, kOk; });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return api("load", [] { return kOk; });
}

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, false); }

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate(pointer, size, true);
}

cudaError_t cudaFree(void* pointer) {
  const std::lock_guard lock(machine.mutex);
  if (depth == 0 || !machine.allocations.erase(reinterpret_cast<uintptr_t>(pointer))) std::abort();
  ++machine.counts["free"];
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
  return api("stream", [&] {
    *stream = new Stream{current()};
    return flags == cudaStreamNonBlocking ? kOk : kInvalid;
  });
}

cudaError_t cudaStreamSynchronize(Stream* stream) {
  return api("wait", [&] { return drain(resolved(stream), resolved(stream)->queued); });
}

cudaError_t cudaStreamDestroy(Stream*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(Event** event, unsigned) {
  return api("event", [&] { return *event = new Event{current()}, kOk; });
}

cudaError_t cudaEventRecord(Event* event, Stream* stream) {
  return api("record", [&] {
    if (event->device != resolved(stream)->device) return kInvalid;
    event->stream = resolved(stream);
    event->position = event->stream->queued + 1;
    event->needs = event->stream->last_work;
    const Status status = enqueue(stream, [=] { event->when = Clock::now(); });
    event->stream->last_work = event->needs;
    return status;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, Event* from, Event* to) {
  return api("elapsed", [&] {
    if (!from->stream || !to->stream || to->stream->done < to->position) return kNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(to->when - from->when).count();
    return kOk;
  });
}

cudaError_t cudaEventDestroy(Event*) { return cudaSuccess; }

cudaError_t cudaMemsetAsync(void* pointer, int byte, size_t size, Stream* stream) {
  return api("clear", [&] {
    if (side_of(pointer, size) != current()) return kInvalid;
    return enqueue(stream, [=] { std::memset(pointer, byte, size); });
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            Stream* stream) {
  return copy(to, from, size, kind == cudaMemcpyHostToDevice, kPinned, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             Stream* stream) {
  using bps::cuda::Work;
  struct Call {
    void (*kernel)(Work);
    Work work;
  } call{reinterpret_cast<void (*)(Work)>(kernel), *static_cast<Work*>(arguments[0])};
  return api("launch", [&] {
    if (grid.x == 0 || side_of(call.work.tasks, 1) != current()) return kInvalid;
    return enqueue(stream, [=]() mutable {
      for (unsigned b = 0; b < grid.x; ++b) {
        const bps::cuda::Task& task = call.work.tasks[call.work.shares[b].task];
        for (const void* array : {task.data, (void*)task.momentum, (void*)task.residual}) {
          // Pageable memory passes, so that MXNet's own can pose as a device's.
          const int side = side_of(array, 1);
          if (side != kPageable && side != current()) std::abort();
        }
      }
      const auto thread = [](void* given) {
        static_cast<Call*>(given)->kernel(static_cast<Call*>(given)->work);
      };
      emulation::run_grid(thread, &call, grid.x, block.x);
    });
  });
}

extern "C" {

int cuInit(unsigned) { return kOk; }

int cuGetErrorString(int status, const char** text) {
  return *text = cudaGetErrorString(cudaError_t(status)), kOk;
}

int cuDeviceGetCount(int* count) { return *count = kDevices, kOk; }
int cuDeviceGet(int* device, int number) { return *device = number, number >= kDevices; }
int cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "emulated"), kOk; }
int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) { return *context = device + 1, kOk; }
int cuCtxPushCurrent_v2(uintptr_t context) { return contexts[depth++] = int(context) - 1, kOk; }
int cuCtxPopCurrent_v2(uintptr_t* context) { return *context = contexts[--depth] + 1, kOk; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = depth ? current() + 1 : 0, kOk; }

int cuPointerGetAttribute(int* device, int attribute, void* pointer) {
  const std::lock_guard lock(machine.mutex);
  *device = side_of(pointer, 1);
  return attribute == 9 && *device >= 0 ? kOk : kInvalid;
}

int cuMemAlloc_v2(void** pointer, size_t size) { return cudaMalloc(pointer, size); }
int cuMemFree_v2(void* pointer) { return cudaFree(pointer); }

int cuMemsetD8Async(void* pointer, unsigned char byte, size_t size, Stream* stream) {
  return cudaMemsetAsync(pointer, byte, size, stream);
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, from, size, true, kPageable, stream);
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return copy(to, from, size, false, kPageable, stream);
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  return api("copy", [&] { return enqueue(stream, [=] { std::memcpy(to, from, size); }); });
}

int cuStreamCreate(Stream** stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

int cuStreamSynchronize(Stream* stream) { return cudaStreamSynchronize(stream); }

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return api("order", [&] {
    return enqueue(stream, [from = event->stream, upto = event->position] { drain(from, upto); });
  });
}

int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  return api("host function", [&] {
    return enqueue(stream, [=] {
      machine.mutex.unlock();
      function(argument);
      machine.mutex.lock();
    });
  });
}

int cuEventCreate(Event** event, unsigned flags) { return cudaEventCreateWithFlags(event, flags); }
int cuEventRecord(Event* event, Stream* stream) { return cudaEventRecord(event, stream); }

int cuEventQuery(Event* event) {
  return api("query", [&] { return event->stream->done < event->needs ? kNotReady : kOk; });
}

int cuEventSynchronize(Event* event) {
  return api("wait for event", [&] { return drain(event->stream, event->position); });
}

// How often a call was made, by the names above.
size_t emulation_count(const char* name) {
  const std::lock_guard lock(machine.mutex);
  return machine.counts[name];
}

// One more of the next such calls fails.
void emulation_fail(const char* name, int status) {
  const std::lock_guard lock(machine.mutex);
  machine.faults.emplace(name, status);
}

}  // extern "C"
