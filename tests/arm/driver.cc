// Runs one kernel for each request on its standard input. remote.py is the other end.
#include <cstdio>
#include <cstring>
#include <vector>

#include "kernels.h"

using namespace bps;
using Buffer = std::vector<uint8_t>;

struct Request {
  char action[8], codec[16];
  uint64_t is_neon, values, n, plain, k, key, scaling, block, levels, natural, l2;
  double settings[kMostSettings];
  uint64_t type, round, owed, sender, add, saturate;
  double scale, divisor, mu, ratio;
  uint64_t buffers;
};

template <class T>
bool take(T* data, size_t count = 1) {
  return std::fread(data, sizeof *data, count, stdin) == count;
}

float* floats(Buffer& buffer) {
  return buffer.empty() ? nullptr : reinterpret_cast<float*>(buffer.data());
}

// The buffers are the payload, the array, the momentum, the residual and the payloads to sum.
bool run(const Request& r, std::vector<Buffer>& buffers, float& owed) {
  Format format{Type(r.values), bool(r.plain), r.n, r.key, r.k, r.block, uint32_t(r.levels),
                bool(r.scaling), bool(r.natural), bool(r.l2)};
  std::memcpy(format.settings, r.settings, sizeof r.settings);
  choose_codec(format, r.is_neon ? KernelSet::neon : KernelSet::portable, r.codec);
  Buffer &payload = buffers[0], &array = buffers[1];
  if (!std::strcmp(r.action, "decode")) {
    const Output out{array.data(), Type(r.type), r.divisor, r.scale, bool(r.add), bool(r.saturate)};
    return decode(format, payload.data(), payload.size(), out);
  }
  const Input in{array.data(),       Type(r.type),   r.scale,            r.divisor, float(r.mu),
                 floats(buffers[2]), float(r.ratio), floats(buffers[3]), &owed,     uint32_t(r.sender)};
  if (!std::strcmp(r.action, "encode")) return encode(format, in, r.round, payload.data());
  std::vector<Bytes> terms;
  for (size_t j = 4; j < buffers.size(); ++j) terms.push_back({buffers[j].data(), buffers[j].size()});
  return reduce(format, terms.data(), terms.size(), in, r.round, payload.data());
}

int main() {
  if (!supported(KernelSet::neon)) return 1;
  for (Request request; take(&request);) {
    std::vector<Buffer> buffers(request.buffers);
    for (Buffer& buffer : buffers) {
      uint64_t size = 0;
      take(&size);
      buffer.resize(size);
      take(buffer.data(), size);
    }
    float owed;
    std::memcpy(&owed, &request.owed, 4);
    const uint32_t finite = run(request, buffers, owed);
    std::fwrite(&finite, 4, 1, stdout);
    std::fwrite(&owed, 4, 1, stdout);
    for (const Buffer& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fflush(stdout);
  }
}
