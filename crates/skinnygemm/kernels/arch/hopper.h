// The primitives that only the tile family needs. nvidia_tiles.h documents them.
#pragma once

#include "arch/arch.h"

namespace sg {

// Describes a matrix to the copy engine. The driver writes it.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace sg

#if defined(SG_AMD)
#include "arch/amd/hopper.h"
#elif defined(SG_HOST_MODEL)
#include "arch/host/hopper.h"
#else
#include "arch/nvidia/hopper.h"
#endif
