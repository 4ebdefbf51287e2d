// The codecs, written once. Each kernel set includes this inside its own namespace, after its
// vector types and primitives, so these headers have no include guards.

// clang-format off
#include "group.h"
#include "stream.h"
#include "dense.h"
#include "sparse.h"
#include "onebit.h"
#include "topk.h"
#include "randomk.h"
// clang-format on

bool encode(const Format& format, const Input& in, Header& header, uint8_t* body, Workspace& work) {
  switch (format.codec) {
    case Codec::onebit: return encode_onebit(format, in, header, body);
    case Codec::topk: return encode_topk(format, in, header, body, work);
    case Codec::randomk: return encode_randomk(format, in, header, body, work);
    default: return encode_dense(format.values, format.n, in, header, body, work);
  }
}

void decode(const Format& format, const Header& header, const uint8_t* body,
            const uint32_t* indices, const Output& out, Workspace& work) {
  switch (format.codec) {
    case Codec::onebit: return decode_onebit(format, header, body, out);
    case Codec::topk:
    case Codec::randomk: return decode_sparse(format, header, body, indices, out, work);
    default: return decode_dense(format.values, format.n, header, body, out);
  }
}
