// The end of the kernel for a sum over experts. Each pair's products wait in `Smem::Terms`, and are then weighted and
// added in the order of the token's choices, as `experts/combine.h` does for many tokens.
#pragma once

#include "epilogue/split_k.h"
#include "pipeline/pairs.h"

namespace sg {

template <class C>
class ExpertSum {
  using Terms = typename C::Smem::Terms;
  static constexpr u32 kRuns = C::kStrips * kStripRows / 4;

  const LinearArgs& args;
  const u32 base, first_output, rank;
  const SplitKEpilogue<C> cluster;

  // Adds a pair's chains and weighs their sum, which takes the place of the first. One block of a cluster adds the bias.
  SG_DEVICE void weigh(u32 pair, u32 run) const {
    const u32 expert = ItemList<C>::expert_of(pair), at = base + Terms::at(pair, 0, 4 * run);
    const u32 first = first_output + 4 * run;
    Run<C, 4> term = {};
    if (expert != kNone) {
      const float weight = ItemList<C>::weight_of(pair);
      const Epilogue<C, 4, true> epilogue(args, expert, first);
      add_runs<C::kChains>(term[0], at, Terms::offset(0, 1));
      epilogue.scale(pair, epilogue.scale_of(pair) * weight, term);
      if (rank == 0) add_weighted_bias(args.bias, expert * args.experts.bias_stride, weight, first, args.n - first, term[0]);
    }
    shared<Vector>(at) = {{as_bits(term[0][0]), as_bits(term[0][1]), as_bits(term[0][2]), as_bits(term[0][3])}};
  }

 public:
  SG_DEVICE ExpertSum(const GemmArgs& gemm, u32 first_strip, u32 rank)
      : args(gemm.linear),
        base(shared_memory() + gemm.terms_at),
        first_output(first_strip * kStripRows),
        rank(rank),
        cluster(gemm, {first_strip, 0, 0, args.experts.routing.pairs / args.experts.routing.top_k}, rank) {}

  // Takes a warp's sums for one chain of an item, and clears them.
  SG_DEVICE void put(WorkTile<C> tile, u32 chain, u32 lane, Accumulators<C>& sums) const {
    SG_UNROLL
    for (u32 i = 0; i < 2; i++) {
      const u32 token = lane % 4 * 2 + i, at = base + Terms::at(tile.row(token), chain, lane / 4);
      SG_UNROLL
      for (u32 j = 0; j < 2 * C::kStrips; j++) {
        float& sum = sums[j / 2][0][j % 2 * 2 + i];
        if (token < tile.count) shared<float>(at + Terms::offset(0, 0, j * 8)) = sum;
        sum = 0;
      }
    }
  }

  SG_DEVICE void run() const {
    const Routing& routing = args.experts.routing;
    sync_block();
    SG_NO_UNROLL
    for (u32 i = thread_index(); i < routing.pairs * kRuns; i += C::kWarps * kLanes) weigh(i / kRuns, i % kRuns);
    cluster.reduce([&](u32 token, u32 run, u32, float(&total)[4]) {
      for (float& sum : total) sum = -0.0f;
      for (u32 pair = token * routing.top_k; pair < (token + 1) * routing.top_k; pair++) {
        const Vector term = shared<Vector>(base + Terms::at(pair, 0, 4 * run));
        SG_UNROLL
        for (u32 i = 0; i < 4; i++) total[i] += as_float(term.word[i]);
      }
    });
  }
};

}  // namespace sg
