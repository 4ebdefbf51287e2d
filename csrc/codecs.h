// The codecs, written once. Each kernel set includes this inside its own namespace, after its
// vector types and primitives, so these headers have no include guards.

// clang-format off
#include "group.h"
#include "stream.h"
#include "sums.h"
#include "levels.h"
#include "dense.h"
#include "sparse.h"
#include "onebit.h"
#include "select.h"
#include "topk.h"
#include "randomk.h"
#include "dithering.h"
#include "quantize.h"
// clang-format on

bool encode(const Format& format, const Input& in, Header& header, uint8_t* body, Workspace& work) {
  switch (format.codec) {
    case Codec::onebit:
      return format.block ? encode_onebit_blocks(format, in, body)
                          : encode_onebit(format, in, header, body);
    case Codec::dithering: return encode_dithering(format, in, header, body, work);
    case Codec::quantize:
      return level_bits(format) == 4 ? encode_quantize<4>(format, in, body, work)
                                     : encode_quantize<8>(format, in, body, work);
    case Codec::topk: return encode_topk(format, in, header, body, work);
    case Codec::randomk: return encode_randomk(format, in, header, body, work);
    default: return encode_dense(format.values, format.n, in, header, body, work);
  }
}

template <class Sink>
void decode_into(const Format& format, const Header& header, const uint8_t* body,
                 const Output& out) {
  switch (format.codec) {
    case Codec::onebit:
      return format.block ? decode_onebit_blocks<Sink>(format, body, out)
                          : decode_onebit<Sink>(format, header, body, out);
    case Codec::dithering: return decode_dithering<Sink>(format, header, body, out);
    case Codec::quantize:
      return level_bits(format) == 4 ? decode_quantize<Sink, 4>(format, body, out)
                                     : decode_quantize<Sink, 8>(format, body, out);
    default: return decode_dense<Sink>(format.values, format.n, header, body, out);
  }
}

void decode(const Format& format, const Header& header, const uint8_t* body,
            const uint32_t* indices, const Output& out, Workspace& work) {
  if (is_sparse(format)) return decode_sparse(format, header, body, indices, out, work);
  if (StreamingSink::suits(format, out)) {
    return decode_into<StreamingSink>(format, header, body, out);
  }
  if (!is_plain(out)) return decode_into<GeneralSink>(format, header, body, out);
  if (out.add) return decode_into<PlainSink<true>>(format, header, body, out);
  decode_into<PlainSink<false>>(format, header, body, out);
}
