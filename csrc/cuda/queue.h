// The CUDA kernels' interface: any number of partitions at a time, whatever their codecs.
// Arrays and state are on the device, and payloads on the host. The bytes are the CPU kernels'.
#pragma once

#include <memory>
#include <vector>

#include "../kernels.h"

namespace bps::cuda {

// Arrays hold float32, float16 or bfloat16, aligned to their type.
struct Encoding {
  Format format;
  Input input;  // its `divisor` and `owed` are not read
  uint32_t round;
  uint8_t* payload;
  uint32_t owed;  // the bits of Input::owed
  bool finite;
};

struct Decoding {
  Format format;
  Bytes payload;
  Output output;  // cannot add
  bool finite;
};

// A stream, and the buffers that its work needs. They grow to the largest call, and stay.
//
// One thread may use it at a time, with the same device current as when it was made. Each call
// returns when its work is done, and throws std::runtime_error for an error of CUDA's. If there
// is no room for a buffer, it throws std::bad_alloc before it has changed any array.
class Queue {
 public:
  Queue();  // also throws if the kernels cannot run on this device
  ~Queue();

  void encode(std::vector<Encoding>& encodings);

  // Throws std::invalid_argument, before it writes anything, if a payload is damaged.
  void decode(std::vector<Decoding>& decodings);

  // Of the last call, without the copies.
  double kernel_seconds() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

int runtime_version();

}  // namespace bps::cuda
