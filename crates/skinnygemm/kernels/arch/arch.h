// The primitives that kernels are written in. Each target's header defines all of them; nvidia.h documents them.
#pragma once

namespace sg {
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The values are those of `gpu::args::type_code`.
enum class Type : u32 { f32 = 0, f16 = 1, bf16 = 2 };

// Where a copy reads from. Weights come from DRAM; of them, only an owned `Weight` is never written by a kernel.
enum class Source { activation, borrowed, owned };

// What one lane moves with one instruction.
struct alignas(16) Vector {
  u32 word[4];
};

constexpr u32 kLanes = 32;
}  // namespace sg

#ifdef SG_HOST_MODEL
#include "arch/host.h"
#else
#include "arch/nvidia.h"
#endif
