// The floor of a memory-bound kernel: read the bytes and do nothing with them.
#pragma once

#include "common/numbers.h"

namespace sg {

// Mirrors `gpu::args::ReadArgs`.
struct ReadArgs {
  const u8* data;
  u64 vectors;
  // Always null, but the compiler cannot know, so it keeps the loads.
  u8* sink;
};

template <class C>
SG_DEVICE void read_only(const ReadArgs& args) {
  constexpr u32 kThreads = C::kWarps * kLanes, kInFlight = 4;
  launch_dependents();
  const u64 threads = u64(grid_x()) * kThreads;
  u32 digest = 0;
  for (u64 first = block_x() * kThreads + thread_index(); first < args.vectors; first += kInFlight * threads) {
    Vector v[kInFlight] = {};
    SG_UNROLL
    for (u32 i = 0; i < kInFlight; i++)
      if (first + i * threads < args.vectors)
        v[i] = load_constant<Vector>(args.data + (first + i * threads) * sizeof(Vector));
    SG_UNROLL
    for (u32 i = 0; i < kInFlight; i++) digest ^= v[i].word[0] ^ v[i].word[1] ^ v[i].word[2] ^ v[i].word[3];
  }
  grid_dependency_wait();
  if (digest == 1 && args.sink) store(args.sink, digest);
}

}  // namespace sg
