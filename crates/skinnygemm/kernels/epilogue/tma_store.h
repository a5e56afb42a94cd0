// Finishes a job's sums in their registers, and leaves the stores to the copy engine while the next job runs.
// The result has 16 bits, the tokens share their bias, and there is no activation or residual.
#pragma once

#include "epilogue/epilogue.h"
#include "pipeline/stages.h"

namespace sg {

// Each group of four warps works alone. It has a box for each 64 of its rows, a chunk of tokens high, and behind the
// boxes of all groups it has the scales of the tokens.
template <class C>
class TmaEpilogue {
  static constexpr u32 kThreads = 4 * kLanes, kTokens = RingOfX<C>::kTokens, kBoxRows = kLineBytes / 2;
  static constexpr u32 kBoxBytes = C::kChunkFragments * kFragmentTokens * kLineBytes;
  // A lane's rows lie eight apart.
  using Rows = Epilogue<C, 2 * C::kStrips, true, 8>;

  const FedArgs& fed;
  const LinearArgs& args;
  const u32 warp, lane, boxes, scales;

  SG_DEVICE bool leads() const { return thread_index() % kThreads == 0; }
  // Barrier 1 is that of `sync_workers`.
  SG_DEVICE void sync_group() const { named_barrier_sync(2 + warp / 4, kThreads); }

  // For each of the lane's rows, its two tokens of a tile.
  SG_DEVICE void round(const Rows& rows, const Accumulators<C>& sums, u32 tile, u32 (&pairs)[2 * C::kStrips]) const {
    Run<C, 2 * C::kStrips> runs[2];
    SG_UNROLL
    for (u32 i = 0; i < 2; i++) {
      SG_UNROLL
      for (u32 row = 0; row < 2 * C::kStrips; row++) runs[i][0][row] = sums[row / 2][tile][row % 2 * 2 + i];
      rows.scale(0, C::kScaled ? shared<float>(scales + (tile * kFragmentTokens + lane % 4 * 2 + i) * 4) : 1.0f, runs[i]);
    }
    rows.conclude({0, 0}, runs);
    SG_UNROLL
    for (u32 row = 0; row < 2 * C::kStrips; row++)
      pairs[row] = to_pair(args.out.type, runs[0][0][row], runs[1][0][row]);
  }

 public:
  SG_DEVICE TmaEpilogue(const FedArgs& fed, u32 warp, u32 lane)
      : fed(fed),
        args(fed.tile.linear),
        warp(warp),
        lane(lane),
        boxes(shared_memory() + fed.tile.sums_at + warp / 4 * C::kStrips * kBoxBytes),
        scales(shared_memory() + fed.tile.sums_at + C::kWarps / 4 * C::kStrips * kBoxBytes + warp / 4 * kTokens * 4) {
    static_assert(!C::kFused && C::kMostSplit == 1 && C::kChunkFragments % 2 == 0);
  }

  SG_DEVICE void run(const Accumulators<C>& sums, WorkTile<C> job) const {
    const Rows rows(args, (job.first_strip + warp * C::kStrips) * kStripRows + lane / 4);
    if constexpr (C::kScaled) {
      SG_UNROLL
      for (u32 pass = 0; pass < divide_up(kTokens, kThreads); pass++) {
        const u32 token = pass * kThreads + thread_index() % kThreads;
        if (token < kTokens)
          shared<float>(scales + token * 4) = rows.scale_of(min(job.first_token + token, args.m - 1));
      }
    }
    // The lane names a token of two tiles, and half of a strip.
    const u32 token = lane / 16 * kFragmentTokens + lane % 8, first_vector = warp % 4 * C::kStrips * 2 + lane / 8 % 2;
    SG_UNROLL
    for (u32 first = 0; first < C::kTokenFragments; first += C::kChunkFragments) {
      if (leads()) tma_store_wait();
      sync_group();
      SG_UNROLL
      for (u32 t = 0; t < C::kChunkFragments; t += 2) {
        u32 low[2 * C::kStrips], high[2 * C::kStrips];
        round(rows, sums, first + t, low);
        round(rows, sums, first + t + 1, high);
        SG_UNROLL
        for (u32 s = 0; s < C::kStrips; s++) {
          const u32 vector = first_vector + 2 * s, line = (t * kFragmentTokens + token) * kLineBytes;
          stmatrix_trans(boxes + vector / 8 * kBoxBytes + line + swizzled(token, vector % 8),
                           {{low[2 * s], low[2 * s + 1], high[2 * s], high[2 * s + 1]}});
        }
      }
      fence_proxy_async();
      sync_group();
      if (leads()) {
        const u32 column = job.first_strip * kStripRows + warp / 4 * C::kStrips * kBoxRows;
        SG_UNROLL
        for (u32 box = 0; box < C::kStrips; box++)
          tma_store(fed.out_map, column + box * kBoxRows, job.first_token + first * kFragmentTokens,
                    boxes + box * kBoxBytes);
      }
    }
    sync_warp();
  }

  SG_DEVICE void close() const {
    if (leads()) tma_store_wait();
  }
};

}  // namespace sg
