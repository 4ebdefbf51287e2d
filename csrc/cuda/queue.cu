// Launches the kernels. A call makes one copy up, at most one down, and waits once.
#include "queue.h"

#include "../float_mode.h"
#include "../parse.h"
#include "resources.cuh"
#include "steps.cuh"

namespace bps::cuda {
namespace {

void cut_into_chunks(Task& task) {
  const Format& format = task.format;
  task.chunks = uint32_t(rounded_up(format.n, format.block));
  task.chunks_in_share = uint32_t(rounded_up(kLeastShare, format.block));
  task.whole_chunk = ChunkShape(format, format.block);
  task.last_chunk = ChunkShape(format, format.n - (task.chunks - 1) * format.block);
  task.stride = task.whole_chunk.size();
}

size_t room_for_body(const Task& task) {
  return body_size(task.format) + (task.chunks ? kChunkPadding : 0);
}

Task task_for(const Format& format, const void* data, Type type, double scale) {
  Task task{};
  task.format = format;
  task.data = const_cast<void*>(data);
  task.type = type;
  task.scale = float(scale);
  task.bits = level_bits(format);
  if (format.n == 0) return task;
  const bool in_chunks = is(task, Codec::chunked);
  task.unit = uint32_t(format.block && !in_chunks ? format.block : format.n);
  task.units = uint32_t(rounded_up(format.n, task.unit));
  task.runs_in_unit = uint32_t(rounded_up(task.unit, kRun));
  task.runs = uint32_t(format.n / task.unit * task.runs_in_unit +
                       rounded_up(format.n % task.unit, kRun));
  task.tiles = uint32_t(rounded_up(task.runs, kRunsInTile));
  task.stride = block_size(format, format.block);
  if (in_chunks) cut_into_chunks(task);
  return task;
}

Task task_for(const Encoding& encoding) {
  const Format& format = encoding.format;
  const Input& in = encoding.input;
  Task task = task_for(format, in.data, in.type, in.scale);
  task.mu = in.mu, task.momentum = in.momentum;
  task.ratio = in.ratio, task.residual = in.residual, task.owed = float_from(encoding.owed);
  task.old_momentum = in.old_momentum ? in.old_momentum : in.momentum;
  task.old_residual = in.old_residual ? in.old_residual : in.residual;
  task.noise = noise_key(format.key, encoding.round, in.sender);
  if (is(task, Codec::topk)) task.packing = EliasFano(format.n, format.k);
  if (is(task, Codec::randomk) && format.k > 0) {
    task.positions = Positions(format.key, encoding.round, format.n, format.k);
  }
  return task;
}

// Gives each task as much of the buffer as it needs. Returns how much that is in all.
template <class T, class Need>
size_t share_out(Buffer<T>& buffer, std::vector<Task>& tasks, T* Task::*field, Need need) {
  size_t total = 0;
  for (const Task& task : tasks) total += need(task);
  T* next = buffer.get(total);
  for (Task& task : tasks) {
    task.*field = next;
    next += need(task);
  }
  return total;
}

constexpr size_t aligned(size_t bytes) { return rounded_up(bytes, 16) * 16; }

}  // namespace

struct Queue::Parts {
  struct Launch {
    const Step* step;
    size_t first, count;  // of the shares
  };

  // What crosses the bus lies at the same offsets on both sides: tasks, shares, findings, bodies.
  template <class Size>
  void lay_out(const std::vector<Step>& steps, Size size_of_body) {
    plan(steps);
    shares_at = aligned(tasks.size() * sizeof(Task));
    findings_at = shares_at + aligned(shares.size() * sizeof(Share));
    end = bodies_at = findings_at + aligned(tasks.size() * sizeof(Findings));
    for (const Task& task : tasks) end = aligned(end) + size_of_body(task);
    here = pinned.get(end), there = mirror.get(end);
    std::memset(here, 0, bodies_at);
    Findings* found = reinterpret_cast<Findings*>(there + findings_at);
    size_t at = bodies_at;
    for (Task& task : tasks) {
      task.found = found++;
      task.body = there + at;
      at = aligned(at + size_of_body(task));
    }
  }

  void plan(const std::vector<Step>& steps) {
    shares.clear();
    launches.clear();
    for (const Step& step : steps) {
      const auto alike = std::find_if(launches.begin(), launches.end(), [&](const Launch& earlier) {
        return earlier.step->blocks == step.blocks;
      });
      if (alike != launches.end()) {
        launches.push_back({&step, alike->first, alike->count});
        continue;
      }
      const size_t first = shares.size();
      for (uint32_t task = 0; task < tasks.size(); ++task) {
        const size_t blocks = tasks[task].format.n > 0 ? step.blocks(tasks[task]) : 0;
        for (uint32_t number = 0; number < blocks; ++number) shares.push_back({task, number});
      }
      if (shares.size() > first) launches.push_back({&step, first, shares.size() - first});
    }
  }

  template <class T>
  T* on_host(T* on_device) const {
    return reinterpret_cast<T*>(here + (reinterpret_cast<uint8_t*>(on_device) - there));
  }

  void run(bool encoding, size_t bins) {
    if (launches.empty()) return;
    std::memcpy(here, tasks.data(), tasks.size() * sizeof(Task));
    std::memcpy(here + shares_at, shares.data(), shares.size() * sizeof(Share));
    try {
      enqueue(encoding, bins);
    } catch (...) {
      cudaStreamSynchronize(stream.get());  // the caller may free what earlier launches still use
      throw;
    }
    require(cudaStreamSynchronize(stream.get()), "running the kernels");
  }

  void enqueue(bool encoding, size_t bins) {
    const cudaStream_t on = stream.get();
    require(cudaMemcpyAsync(there, here, encoding ? bodies_at : end, cudaMemcpyHostToDevice, on),
            "copying to the device");
    require(cudaEventRecord(began.get(), on), "timing");
    if (bins > 0) require(cudaMemsetAsync(histograms.get(bins), 0, 4 * bins, on), "clearing");
    for (const Launch& launch : launches) {
      Work work{reinterpret_cast<const Task*>(there),
                reinterpret_cast<const Share*>(there + shares_at) + launch.first};
      void* arguments[] = {&work};
      require(cudaLaunchKernel(reinterpret_cast<const void*>(launch.step->kernel),
                               dim3(unsigned(launch.count)), dim3(kThreads), arguments, 0, on),
              "launching a kernel");
    }
    require(cudaEventRecord(ended.get(), on), "timing");
    if (encoding) {
      require(cudaMemcpyAsync(here + findings_at, there + findings_at, end - findings_at,
                              cudaMemcpyDeviceToHost, on),
              "copying from the device");
    }
  }

  Owned<cudaStream_t> stream = new_stream();
  Owned<cudaEvent_t> began = new_event(), ended = new_event();
  Buffer<uint8_t, true> pinned;
  Buffer<uint8_t> mirror;
  Buffer<double> partials;
  Buffer<uint32_t> indices, histograms, candidates;
  Buffer<uint2> peaks;
  Buffer<uint64_t> counts;
  Buffer<Entry> entries;

  std::vector<Task> tasks;
  std::vector<Share> shares;
  std::vector<Launch> launches;
  uint8_t *here, *there;
  size_t shares_at, findings_at, bodies_at, end;
};

Queue::Queue() : parts_(new Parts) {
  // Loading a kernel on its first use would wait for whatever else runs on the device.
  for (const std::vector<Step>* steps : {&kEncoding, &kDecoding}) {
    for (const Step& step : *steps) {
      cudaFuncAttributes attributes;
      require(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(step.kernel)),
              "loading the kernels");
    }
  }
}

Queue::~Queue() = default;

void Queue::encode(std::vector<Encoding>& encodings) {
  const StandardFloatMode mode;
  Parts& parts = *parts_;
  std::vector<Task>& tasks = parts.tasks;
  tasks.clear();
  for (const Encoding& encoding : encodings) tasks.push_back(task_for(encoding));
  if (tasks.empty()) return;

  parts.lay_out(kEncoding, room_for_body);
  share_out(parts.partials, tasks, &Task::partials,
            [](const Task& task) { return is_measured(task) ? task.runs : 0; });
  share_out(parts.indices, tasks, &Task::indices, [](const Task& task) { return task.format.k; });
  share_out(parts.counts, tasks, &Task::counts, stretches);
  share_out(parts.candidates, tasks, &Task::candidates,
            [](const Task& task) { return stretches(task) * kThreads; });
  share_out(parts.peaks, tasks, &Task::peaks,
            [](const Task& task) { return tiles<Codec::topk>(task) * kThreads * 2; });
  share_out(parts.entries, tasks, &Task::entries,
            [](const Task& task) { return chunk_shares(task) * task.whole_chunk.k; });
  const size_t bins = share_out(parts.histograms, tasks, &Task::histograms, [](const Task& task) {
    return is(task, Codec::topk) ? kHistograms * kBins : 0;
  });
  parts.run(true, bins);

  for (size_t i = 0; i < tasks.size(); ++i) {
    const Task& task = tasks[i];
    Encoding& encoding = encodings[i];
    const Findings& found = *parts.on_host(task.found);
    Header header = header_for(task.format, encoding.round);
    header.exponent = int32_t(found.word);
    std::memcpy(encoding.payload + sizeof header, parts.on_host(task.body), body_size(task.format));
    encoding.finite = seal(task.format, header, !found.non_finite, encoding.payload);
    if (is(task, Codec::onebit) && !task.format.block && task.residual) encoding.owed = found.word;
  }
}

// The host unpacks a sparse payload's indices to check them, so they go up unpacked.
void Queue::decode(std::vector<Decoding>& decodings) {
  const StandardFloatMode mode;
  Parts& parts = *parts_;
  std::vector<Task>& tasks = parts.tasks;
  tasks.clear();
  for (const Decoding& decoding : decodings) {
    const Output& out = decoding.output;
    Task& task = tasks.emplace_back(task_for(decoding.format, out.data, out.type, out.scale));
    task.divisor = float(out.divisor), task.saturate = out.saturate;
    const Bytes payload = decoding.payload;
    task.flagged = payload.size >= sizeof(Header) && payload.data[offsetof(Header, flags)];
  }
  if (tasks.empty()) return;

  const auto size_of_values = [](const Format& format) {
    return is_sparse(format) ? format.k * width(format.values) : body_size(format);
  };
  parts.lay_out(kDecoding, [&](const Task& task) {
    if (!is_sparse(task.format)) return room_for_body(task);
    return aligned(size_of_values(task.format)) + 4 * (task.format.k + task.tiles + 1);
  });
  for (size_t i = 0; i < tasks.size(); ++i) {
    Task& task = tasks[i];
    const Format& format = task.format;
    const size_t size = size_of_values(format);
    task.indices = reinterpret_cast<uint32_t*>(task.body + aligned(size));
    task.starts = task.indices + format.k;
    uint32_t *const indices = parts.on_host(task.indices), *const starts = indices + format.k;
    const Checked checked =
        parse(format, decodings[i].payload.data, decodings[i].payload.size, indices);
    decodings[i].finite = !task.flagged || format.n == 0;
    parts.on_host(task.found)->word = uint32_t(checked.header.exponent);
    std::memcpy(parts.on_host(task.body), checked.body, size);
    for (size_t tile = 0; is_sparse(format) && !task.flagged && tile <= task.tiles; ++tile) {
      starts[tile] = uint32_t(std::lower_bound(indices, starts, tile * kTile) - indices);
    }
  }
  parts.run(false, 0);
}

double Queue::kernel_seconds() const {
  float milliseconds;
  require(cudaEventElapsedTime(&milliseconds, parts_->began.get(), parts_->ended.get()), "timing");
  return milliseconds / 1e3;
}

int runtime_version() { return CUDART_VERSION; }

}  // namespace bps::cuda
