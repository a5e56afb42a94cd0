// Adds the partial sums of a block's warps, then of a cluster's blocks, in a fixed order, and finishes them.
#pragma once

#include "epilogue/epilogue.h"
#include "format/packed.h"
#include "pipeline/x_loader.h"

namespace sg {

// Adds `count` runs of four floats that lie `stride` bytes apart.
template <u32 kCount>
SG_DEVICE void add_runs(float (&total)[4], u32 first, u32 stride) {
  SG_UNROLL
  for (u32 run = 0; run < kCount; run++) {
    const Vector v = shared<Vector>(first + run * stride);
    SG_UNROLL
    for (u32 i = 0; i < 4; i++) total[i] = run ? total[i] + as_float(v.word[i]) : as_float(v.word[i]);
  }
}

// A run is four consecutive outputs of one token. Block `run % kSplit` of the cluster finishes it.
//
// Shared memory holds `warp_bytes` for each warp and then, in a cluster, the mailbox and an inbox of
// [run / kSplit][part][sender].
template <class C>
class SplitKEpilogue {
  static constexpr u32 kThreads = C::kWarps * kLanes, kRunsPerToken = C::kStrips * kStripRows / kParts<C> / 4;
  static_assert(C::kSumPitch >= kRunsPerToken * kParts<C> * sizeof(Vector));

  const u32 warp_bytes, tokens, rank;

  SG_DEVICE u32 runs() const { return tokens * kRunsPerToken; }
  SG_DEVICE u32 mailbox() const { return shared_memory() + C::kWarps * warp_bytes; }
  SG_DEVICE u32 inbox(u32 run, u32 part, u32 sender) const {
    return mailbox() + (1 + (run / C::kSplit * kParts<C> + part) * C::kSplit + sender) * sizeof(Vector);
  }

 public:
  SG_DEVICE SplitKEpilogue(u32 warp_bytes, u32 tokens, u32 rank) : warp_bytes(warp_bytes), tokens(tokens), rank(rank) {
    if constexpr (C::kSplit > 1) {
      if (thread_index() == 0) open_mailbox(mailbox());
      sync_warp();
      cluster_arrive();
    }
  }

  SG_DEVICE void run(const LinearArgs& args, const Accumulators<C>& sums, u32 first_row, u32 first_token) const {
    const u32 thread = fragment_thread(), lane = thread % kLanes, mine = shared_memory() + thread / kLanes * warp_bytes;
    SG_UNROLL
    for (u32 t = 0; t < C::kTokenFragments; t++) {
      SG_UNROLL
      for (u32 i = 0; i < 4; i++) {
        const u32 token = t * kFragmentTokens + lane % 4 * 2 + i % 2;
        const u32 at = mine + token * C::kSumPitch + (lane / 4 + i / 2 * 8) * sizeof(float);
        SG_UNROLL
        for (u32 s = 0; s < C::kStrips; s++)
          if (token < tokens) shared<float>(at + s * kStripRows * sizeof(float)) = sums[s][t][i];
      }
    }
    if constexpr (C::kSplit > 1) cluster_wait();
    sync_block();
    if constexpr (C::kSplit > 1) {
      const u32 own_runs = (runs() + C::kSplit - 1 - rank) / C::kSplit;
      if (thread == kThreads - 1) expect_bytes(mailbox(), own_runs * kParts<C> * C::kSplit * sizeof(Vector));
    }

    Run<C, 4> totals;
    SG_NO_UNROLL
    for (u32 run = thread; run < runs(); run += kThreads) {
      const u32 token = run / kRunsPerToken, place = run % kRunsPerToken;
      SG_UNROLL
      for (u32 part = 0; part < kParts<C>; part++) {
        float(&total)[4] = totals[part];
        const u32 first = shared_memory() + token * C::kSumPitch + run_at<C>(place, part) * sizeof(Vector);
        add_runs<C::kWarps>(total, first, warp_bytes);
        if constexpr (C::kSplit > 1)
          st_async(run % C::kSplit, mailbox(), inbox(run, part, rank),
               Vector{{as_bits(total[0]), as_bits(total[1]), as_bits(total[2]), as_bits(total[3])}});
      }
      if constexpr (C::kSplit == 1) finish<C>(args, first_token + token, first_row + place * 4, totals);
    }
    if constexpr (C::kSplit > 1) {
      SG_NO_UNROLL
      for (u32 run = thread * C::kSplit + rank; run < runs(); run += kThreads * C::kSplit) {
        mbarrier_wait_cluster(mailbox());
        SG_UNROLL
        for (u32 part = 0; part < kParts<C>; part++)
          add_runs<C::kSplit>(totals[part], inbox(run, part, 0), sizeof(Vector));
        finish<C>(args, first_token + run / kRunsPerToken, first_row + run % kRunsPerToken * 4, totals);
      }
    }
  }
};

}  // namespace sg
