// Writing a payload's header, and checking a payload before anything trusts it.
#pragma once

#include "payload.h"

namespace bps {

// Throws std::invalid_argument. A sparse codec's k positions go to `indices`.
Checked parse(const Format& format, const uint8_t* payload, size_t size, uint32_t* indices);

Header header_for(const Format& format, uint32_t round);

// Writes the header, and flags the payload if it must. Returns false for a flagged one.
bool seal(const Format& format, Header header, bool finite, uint8_t* payload);

}  // namespace bps
