// The list of codecs. docs/adding-a-codec.md shows how to add one.
//
// Each kernel set includes this inside its own namespace, after its vector types and primitives,
// so these headers have no include guards and include nothing themselves.

// clang-format off
#include "group.h"
#include "stream.h"
#include "sums.h"
#include "levels.h"
#include "select.h"
#include "largest.h"
#include "magnitudes.h"
#include "rice.h"
#include "codec.h"

#include "dense.h"
#include "sparse.h"
#include "onebit.h"
#include "topk.h"
#include "randomk.h"
#include "dithering.h"
#include "quantize.h"
#include "chunked.h"
// clang-format on

// The names are those of the table in built_in.py. The numbers are stored in payloads, so they
// never change.
constexpr CodecKernels kCodecs[] = {
    entry<Dense>("none", 0),
    entry<Onebit>("onebit", 1),
    entry<TopK>("topk", 2),
    entry<RandomK>("randomk", 3),
    entry<Dithering>("dithering", 4),
    entry<Quantize>("quantize", 5),
    entry<Chunked>("chunked", 6),
    kUserCodec,
};
static_assert(are_distinct(kCodecs), "two codecs have the same number");
