// The primitives that only the warp-specialized kernel needs: TMA and `wgmma`. nvidia/hopper.h documents them.
#pragma once

#include "arch/arch.h"

namespace sg {

// Describes a matrix to TMA, the tensor memory accelerator, which copies it in boxes. The driver writes it.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace sg

#ifdef SG_HOST_MODEL
#include "arch/host/hopper.h"
#else
#include "arch/nvidia/hopper.h"
#endif
