// An array in shared memory. The launcher lays those out, and a kernel only indexes them.
#pragma once

#include "common/numbers.h"

namespace sg {

// It starts kStart bytes in, and has up to three indices, each with a pitch in bytes.
template <u32 kStart, u32 kPitch0, u32 kPitch1, u32 kPitch2>
struct Region {
  static SG_DEVICE constexpr u32 at(u32 i = 0, u32 j = 0, u32 k = 0) { return kStart + offset(i, j, k); }
  static SG_DEVICE constexpr u32 offset(u32 i, u32 j = 0, u32 k = 0) { return i * kPitch0 + j * kPitch1 + k * kPitch2; }
};

}  // namespace sg
