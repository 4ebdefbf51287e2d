// A server's round. The payloads are summed a stretch at a time, so the sum stays in the cache
// and, with error feedback, needs no memory beside the residual.
#include <vector>

#include "float_mode.h"
#include "parse.h"

namespace bps {
namespace {

// Short stretches let the residual's next one arrive while the payloads are decoded. With many
// payloads that matters less than the cost of each call.
constexpr size_t stretch_for(size_t payloads) { return payloads <= 4 ? 1024 : 4096; }

// Hands out a payload's stretches, each of which reads as the body of a smaller partition.
class Stretches {
 public:
  // `indices` is room for the payload's own.
  Stretches(const Format& format, const uint8_t* payload, size_t size, uint32_t* indices)
      : format_(format), rest_(parse(format, payload, size, indices)) {}

  bool flagged() const { return rest_.header.flags; }

  void decode_next(const Kernels& kernels, size_t first, size_t length, const Output& out) {
    Format part = format_;
    part.n = length;
    // Random-k and top-k have their values first, and no scale between them.
    uint32_t* const indices = rest_.indices;
    for (part.k = 0; part.k < format_.k && indices[part.k] < first + length; ++part.k) {
      indices[part.k] -= uint32_t(first);
    }
    kernels.decode(part, rest_.header, rest_.body, indices, out, workspace());
    rest_.body += is_sparse(part) ? part.k * width(part.values) : body_size(part);
    rest_.indices += part.k;
    format_.k -= part.k;
  }

 private:
  Format format_;  // its k counts the values that are left
  Checked rest_;
};

}  // namespace

bool reduce(KernelSet set, const Format& format, const Bytes* payloads, size_t count,
            const Input& input, uint32_t round, uint8_t* result) {
  const StandardFloatMode mode;
  const Kernels& kernels = kernels_of(set);
  Workspace& work = workspace();
  const size_t n = format.n;

  uint32_t* const indices = work.all_indices.get(count * format.k);
  std::vector<Stretches> terms;
  terms.reserve(count);
  bool finite = true;
  for (size_t j = 0; j < count; ++j) {
    terms.emplace_back(format, payloads[j].data, payloads[j].size, indices + j * format.k);
    finite &= !terms.back().flagged();
  }
  Header header = header_for(format, round);
  if (!finite) return seal(format, header, false, result);

  // Values with no scale and no residual can leave as soon as they are summed.
  const bool at_once =
      format.codec == Codec::none && format.values != Type::float16 && !input.residual;
  const bool whole = !at_once && !input.residual;
  const size_t unit = format.block ? format.block : 1;
  const size_t stretch = std::max(stretch_for(count) / unit, size_t{1}) * unit;
  float* const room = work.sum.get(whole ? n : stretch);
  for (size_t first = 0; first < n; first += stretch) {
    Format part = format;
    part.n = std::min(stretch, n - first);
    float* const sum = whole ? room + first : room;
    for (size_t j = 0; j < count; ++j) {
      terms[j].decode_next(kernels, first, part.n, Output{sum, Type::float32, 1, 1, j > 0});
    }
    Input piece = input;
    piece.data = sum;
    if (at_once) {
      uint8_t* const body = result + sizeof header + first * width(format.values);
      finite &= kernels.encode(part, piece, header, body, work);
    } else if (input.residual) {
      piece.residual += first;
      kernels.materialize(piece, part.n, piece.residual);
    }
  }
  if (at_once) return seal(format, header, finite, result);

  Input all = input;
  all.data = room;
  if (input.residual) {
    all.data = input.residual;
    all.divisor = 1;
  }
  return encode(set, format, all, round, result);
}

}  // namespace bps
