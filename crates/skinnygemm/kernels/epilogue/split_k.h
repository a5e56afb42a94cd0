// The split-K reduction of the skinny kernel. It adds the accumulators of a block's warps, then of a cluster's blocks,
// in a fixed order, and finishes the sums.
#pragma once

#include "epilogue/epilogue.h"
#include "format/packed.h"
#include "pipeline/scheduler.h"

namespace sg {

// Adds kCount runs of four floats that lie `stride` bytes apart.
template <u32 kCount>
SG_DEVICE void add_runs(float (&total)[4], u32 first, u32 stride) {
  SG_UNROLL
  for (u32 run = 0; run < kCount; run++) {
    const Vector v = shared<Vector>(first + run * stride);
    SG_UNROLL
    for (u32 i = 0; i < 4; i++) total[i] = run ? total[i] + as_float(v.word[i]) : as_float(v.word[i]);
  }
}

// A run is four consecutive outputs of one token. Block `run % kSplit` of the cluster finishes it, and the others send
// their sums to its `Smem::Inbox`, where an mbarrier counts the bytes.
template <class C>
class SplitKEpilogue {
  using Sums = typename C::Smem::Sums;
  using Inbox = typename C::Smem::Inbox;
  static constexpr u32 kSplit = C::kMostSplit, kThreads = C::kWarps * kLanes;
  static constexpr u32 kRunsPerToken = C::kStrips * kStripRows / kParts<C> / 4;

  const GemmArgs& args;
  const WorkTile<C> tile;
  const u32 tokens, rank;

  SG_DEVICE u32 runs() const { return tokens * kRunsPerToken; }
  SG_DEVICE u32 mbarrier() const { return shared_memory() + args.staging_at + C::Smem::Barriers::at(); }
  SG_DEVICE u32 inbox(u32 run, u32 part, u32 sender) const {
    return shared_memory() + args.staging_at + Inbox::at(run / kSplit, part, sender);
  }

  SG_DEVICE void finish_run(u32 run, Run<C, 4>& totals) const {
    const u32 token = run / kRunsPerToken, place = run % kRunsPerToken;
    separate_parts<C>(totals);
    const u32 row = C::kForm == Form::summed ? token : tile.row(token);
    finish<C>(args.linear, tile.expert, row, tile.first_output() + place * 4, totals);
  }

 public:
  SG_DEVICE SplitKEpilogue(const GemmArgs& args, WorkTile<C> tile, u32 rank)
      : args(args), tile(tile), tokens(tile.tokens(args.linear)), rank(rank) {
    if constexpr (kSplit > 1) {
      if (thread_index() == 0) mbarrier_init(mbarrier(), 1);
      sync_warp();
      cluster_arrive();
    }
  }

  SG_DEVICE void run(const Accumulators<C>& sums) const {
    const u32 lane = fragment_thread() % kLanes, rings = shared_memory() + C::Smem::Rings::at();
    const u32 mine = rings + fragment_thread() / kLanes * args.warp_pitch;
    SG_UNROLL
    for (u32 t = 0; t < kFragments<C>; t++) {
      SG_UNROLL
      for (u32 i = 0; i < 4; i++) {
        const u32 token = t * kFragmentTokens + lane % 4 * 2 + i % 2, at = mine + Sums::at(token, lane / 4 + i / 2 * 8);
        SG_UNROLL
        for (u32 s = 0; s < C::kStrips; s++)
          if (token < tokens) shared<float>(at + Sums::offset(0, s * kStripRows)) = sums[s][t][i];
      }
    }
    reduce([&](u32 token, u32 place, u32 part, float(&total)[4]) {
      add_runs<C::kWarps>(total, rings + Sums::at(token, 4 * run_at<C>(place, part)), args.warp_pitch);
    });
  }

  // After a barrier, `add(token, place, part, total)` gives the block's sums for each run of a token.
  template <class Add>
  SG_DEVICE void reduce(Add add) const {
    const u32 thread = fragment_thread();
    if constexpr (kSplit > 1) cluster_wait();
    sync_block();
    if constexpr (kSplit > 1) {
      const u32 own_runs = (runs() + kSplit - 1 - rank) / kSplit;
      if (thread == kThreads - 1) mbarrier_arrive_expect_tx(mbarrier(), Inbox::offset(own_runs));
    }

    Run<C, 4> totals;
    SG_NO_UNROLL
    for (u32 run = thread; run < runs(); run += kThreads) {
      SG_UNROLL
      for (u32 part = 0; part < kParts<C>; part++) {
        float(&total)[4] = totals[part];
        add(run / kRunsPerToken, run % kRunsPerToken, part, total);
        if constexpr (kSplit > 1)
          st_async(run % kSplit, mbarrier(), inbox(run, part, rank),
                   Vector{{as_bits(total[0]), as_bits(total[1]), as_bits(total[2]), as_bits(total[3])}});
      }
      if constexpr (kSplit == 1) finish_run(run, totals);
    }
    if constexpr (kSplit > 1) {
      SG_NO_UNROLL
      for (u32 run = thread * kSplit + rank; run < runs(); run += kThreads * kSplit) {
        mbarrier_wait_cluster(mbarrier());
        SG_UNROLL
        for (u32 part = 0; part < kParts<C>; part++)
          add_runs<kSplit>(totals[part], inbox(run, part, 0), Inbox::offset(0, 0, 1));
        finish_run(run, totals);
      }
    }
  }
};

}  // namespace sg
