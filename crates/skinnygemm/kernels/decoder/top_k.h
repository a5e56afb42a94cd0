// A router's choice: the greatest logits of a token, and their softmax.
//
// A block takes a token. Each thread finds the rank of an expert by counting those that beat it, so nothing is sorted.
#pragma once

#include "common/numbers.h"

namespace sg {

// Mirrors `gpu::args::TopKArgs`. All are contiguous.
struct TopKArgs {
  const u8* logits;
  u8 *ids, *weights;
  u32 top_k, renormalizes;
};

// Integers in the order of the floats, with every NaN on top. No two experts then have the same rank.
SG_DEVICE u32 order_of(float logit) {
  const u32 bits = logit == 0 ? 0 : as_bits(logit);
  return logit != logit ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

SG_DEVICE float logit_of(u32 order) { return as_float(order >> 31 ? order ^ 1u << 31 : ~order); }

// Shared memory has a word for each expert twice: its order, and then the logits by rank.
template <class C>
SG_DEVICE void top_k(const TopKArgs& args) {
  constexpr u32 kThreads = C::kWarps * kLanes;
  const auto order = [](u32 expert) -> u32& { return shared<u32>(shared_memory() + expert * 4); };
  const auto ranked = [](u32 rank) -> float& { return shared<float>(shared_memory() + (C::kExperts + rank) * 4); };
  const u8* logits = args.logits + u64(block_x()) * C::kExperts * size_of(C::kLogit);
  const u64 first_pair = u64(block_x()) * args.top_k;
  grid_dependency_wait();
  launch_dependents();

  for (u32 expert = thread_index(); expert < C::kExperts; expert += kThreads)
    order(expert) = order_of(load_as_float<C::kLogit>(logits + expert * size_of(C::kLogit)));
  sync_block();
  for (u32 expert = thread_index(); expert < C::kExperts; expert += kThreads) {
    const u32 own = order(expert);
    u32 rank = 0;
    for (u32 other = 0; other < C::kExperts; other++) rank += order(other) > own || (order(other) == own && other < expert);
    ranked(rank) = logit_of(own);
    if (rank < args.top_k) store(args.ids + (first_pair + rank) * 4, expert);
  }
  sync_block();
  for (u32 rank = thread_index(); rank < args.top_k; rank += kThreads) {
    float total = 0;
    for (u32 i = args.renormalizes ? args.top_k : C::kExperts; i-- > 0;) total += exponential(ranked(i) - ranked(0));
    store(args.weights + (first_pair + rank) * 4, exponential(ranked(rank) - ranked(0)) / total);
  }
}

}  // namespace sg
