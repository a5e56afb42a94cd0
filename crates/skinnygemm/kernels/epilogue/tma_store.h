// Finishes the accumulators of a work tile in their registers, and leaves the stores to TMA while the next tile runs.
// The result has 16 bits, the tokens share their bias, and a warp has both parts of a gate. A residual has the result's
// type, in rows of whole vectors.
#pragma once

#include "arch/hopper.h"
#include "epilogue/epilogue.h"
#include "pipeline/rows.h"
#include "pipeline/scheduler.h"

namespace sg {

// Each warpgroup works alone. In `Smem::OutBoxes` it has a box for each 64 of its rows, C::kChunkTokens high.
template <class C>
class TmaEpilogue {
  using Boxes = typename C::Smem::OutBoxes;
  using Scales = typename C::Smem::TokenScales;
  static constexpr u32 kThreads = 4 * kLanes, kBoxRows = kLineBytes / 2, kChunk = C::kChunkTokens / kFragmentTokens;
  // A lane's rows lie eight apart.
  static constexpr u32 kOutStrips = C::kStrips / kParts<C>;
  using Rows = Epilogue<C, 2 * kOutStrips, true, 8>;
  // Another expert's rows follow a work tile's last one, so those leave a few at a time, with a leader in each warp.
  static constexpr bool kIsSorted = C::kForm == Form::sorted;
  static constexpr bool kMayHaveResidual = C::kFused && C::kForm == Form::plain;

  const TensorMap& map;
  const LinearArgs& args;
  const u32 warp, lane, boxes, scales;

  SG_DEVICE bool leads() const { return thread_index() % (kIsSorted ? kLanes : kThreads) == 0; }
  // Barrier 1 is that of `sync_consumers`.
  SG_DEVICE void sync_warpgroup() const { named_barrier_sync(2 + warp / 4, kThreads); }

  SG_DEVICE bool has_residual() const { return kMayHaveResidual && args.residual.data; }
  SG_DEVICE u32 first_column(WorkTile<C> tile) const { return tile.first_output() + warp / 4 * kOutStrips * kBoxRows; }

  // For `stmatrix`, the lane names a token of two fragments, and half of a strip: one vector of the boxes.
  SG_DEVICE u32 own_token(u32 fragment) const { return (fragment + lane / 16) * kFragmentTokens + lane % 8; }
  SG_DEVICE u32 own_vector(u32 strip) const { return (warp % 4 * kOutStrips + strip) * 2 + lane / 8 % 2; }
  SG_DEVICE u32 own_place(u32 fragment, u32 strip) const {
    const u32 vector = own_vector(strip);
    return boxes + Boxes::offset(0, vector / 8, own_token(fragment)) + swizzled(own_token(0), vector % 8);
  }

  // Puts a chunk's residual where its results will go, from where it is read back in the layout of the accumulators.
  // Each warp brings only what it will overwrite itself.
  SG_DEVICE void fetch_residual(WorkTile<C> tile, u32 first_fragment) const {
    SG_NO_UNROLL
    for (u32 t = 0; t < kChunk; t += 2) {
      const u32 token = tile.first_token + own_token(first_fragment + t);
      SG_UNROLL
      for (u32 s = 0; s < kOutStrips; s++) {
        const u32 column = first_column(tile) + own_vector(s) * 8;
        const u8* from = args.residual.data + token * args.residual.row_stride + column * i64(2);
        cp_async<Source::activation>(own_place(t, s), from, token < args.m && column < outputs<C>(args), true);
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
    sync_warp();
  }

  // Gives, for each of the lane's rows, the results of its two tokens of a fragment. `pairs` brings their residual.
  SG_DEVICE void round(const Rows& rows, const Accumulators<C>& sums, u32 fragment,
                       u32 (&pairs)[2 * kOutStrips]) const {
    Run<C, 2 * kOutStrips> runs[2];
    SG_UNROLL
    for (u32 i = 0; i < 2; i++) {
      SG_UNROLL
      for (u32 j = 0; j < 2 * C::kStrips; j++)
        runs[i][j / 2 % kParts<C>][j / 2 / kParts<C> * 2 + j % 2] = sums[j / 2][fragment][j % 2 * 2 + i];
      const u32 token = fragment * kFragmentTokens + lane % 4 * 2 + i;
      rows.scale(0, C::kScaled ? shared<float>(scales + Scales::offset(0, token)) : 1.0f, runs[i]);
    }
    rows.conclude_with(runs, [&] {
      if (!has_residual()) return;
      SG_UNROLL
      for (u32 j = 0; j < 4 * kOutStrips; j++) runs[j % 2][0][j / 2] += from_pair(args.out.type, pairs[j / 2], j % 2);
    });
    SG_UNROLL
    for (u32 row = 0; row < 2 * kOutStrips; row++)
      pairs[row] = to_pair(args.out.type, runs[0][0][row], runs[1][0][row]);
  }

  SG_DEVICE void store_chunk(WorkTile<C> tile, u32 first) const {
    const u32 column = first_column(tile);
    const u32 end = kIsSorted ? min(tile.count - first, C::kChunkTokens) : 1;
    SG_NO_UNROLL
    for (u32 token = kIsSorted ? warp % 4 * kSortedRowUnit : 0; token < end; token += 4 * kSortedRowUnit) {
      SG_UNROLL
      for (u32 box = 0; box < kOutStrips; box++)
        tma_store(map, column + box * kBoxRows, tile.first_token + first + token, boxes + Boxes::offset(0, box, token));
    }
  }

 public:
  SG_DEVICE TmaEpilogue(const GemmArgs& gemm, const TensorMap& map, u32 warp, u32 lane)
      : map(map),
        args(gemm.linear),
        warp(warp),
        lane(lane),
        boxes(shared_memory() + gemm.staging_at + Boxes::at(warp / 4)),
        scales(shared_memory() + gemm.staging_at + Scales::at(warp / 4)) {
    static_assert(!C::kInterleaved && C::kMostSplit == 1 && kChunk % 2 == 0);
  }

  SG_DEVICE void run(const Accumulators<C>& sums, WorkTile<C> tile) const {
    const Rows rows(args, tile.expert, tile.first_output() + warp * kOutStrips * kStripRows + lane / 4);
    if constexpr (C::kScaled) {
      SG_UNROLL
      for (u32 pass = 0; pass < divide_up(C::kTileTokens, kThreads); pass++) {
        const u32 token = pass * kThreads + thread_index() % kThreads;
        if (token < C::kTileTokens)
          shared<float>(scales + Scales::offset(0, token)) = rows.scale_of(min(tile.first_token + token, args.m - 1));
      }
    }
    SG_UNROLL
    for (u32 first = 0; first < kFragments<C>; first += kChunk) {
      if (kIsSorted && first * kFragmentTokens >= tile.count) break;
      if (leads()) tma_store_wait();
      sync_warpgroup();
      if (has_residual()) fetch_residual(tile, first);
      SG_UNROLL
      for (u32 t = 0; t < kChunk; t += 2) {
        if (kIsSorted && (first + t) * kFragmentTokens >= tile.count) break;
        u32 low[2 * kOutStrips] = {}, high[2 * kOutStrips] = {};
        if (has_residual()) {
          SG_UNROLL
          for (u32 s = 0; s < kOutStrips; s++) {
            const Vector words = ldmatrix_trans(own_place(t, s));
            low[2 * s] = words.word[0], low[2 * s + 1] = words.word[1];
            high[2 * s] = words.word[2], high[2 * s + 1] = words.word[3];
          }
        }
        round(rows, sums, first + t, low);
        round(rows, sums, first + t + 1, high);
        SG_UNROLL
        for (u32 s = 0; s < kOutStrips; s++)
          stmatrix_trans(own_place(t, s), {{low[2 * s], low[2 * s + 1], high[2 * s], high[2 * s + 1]}});
      }
      fence_proxy_async();
      sync_warpgroup();
      if (leads()) store_chunk(tile, first * kFragmentTokens);
    }
    sync_warp();
  }

  // The block must not end before its boxes have left shared memory.
  SG_DEVICE void wait() const {
    if (leads()) tma_store_wait();
  }
};

}  // namespace sg
