// The tile scheduler, which tells every GEMM kernel what a block works on, and in which order.
#pragma once

#include "gemm/config.h"

namespace sg {

// Up to C::kTileStrips strips of the weight, against up to C::kTileTokens tokens.
template <class C>
struct WorkTile {
  u32 first_strip, first_token;

  SG_DEVICE u32 first_output() const { return first_strip / kParts<C> * kStripRows; }
  SG_DEVICE u32 tokens(const LinearArgs& args) const { return min(args.m - first_token, C::kTileTokens); }
};

// Walks steps of K. A chain is the steps that add up in one set of accumulators: every `stride`-th from its first on.
// The cursor goes through kChains chains, one after the other.
template <u32 kChains>
struct StepCursor {
  u32 step, first, stride, end;

  SG_DEVICE bool is_live() const { return step < end; }

  SG_DEVICE void advance() {
    step += stride;
    if (kChains > 1 && step >= end && (first + 1) % kChains) step = ++first;
  }
};

// A band is this many tiles of tokens wide. The work tiles that run at once then share rows and tokens in L2.
constexpr u32 kBandTiles = 16;

// The blocks of a cluster take the same work tiles, and split K. A persistent block takes one tile after another.
template <class C>
class TileScheduler {
  using Index = Either<C::kRaster == Raster::rows, u64, u32>;

  const GemmArgs& args;
  Index index;

 public:
  // The block's place in its cluster.
  const u32 rank;

  SG_DEVICE explicit TileScheduler(const GemmArgs& args)
      : args(args), index(block_x() / split(args)), rank(block_x() % split(args)) {}

  static SG_DEVICE u32 split(const GemmArgs& args) { return C::kFixedSplit ? C::kMostSplit : args.split; }

  SG_DEVICE bool is_live() const { return index < Index(args.row_tiles) * args.token_tiles; }
  SG_DEVICE bool is_first() const { return index < grid_x(); }
  SG_DEVICE void advance() { index = C::kPersistent ? index + grid_x() : ~Index(0); }

  SG_DEVICE WorkTile<C> tile() const {
    if constexpr (C::kRaster == Raster::grid) return {u32(index) * C::kTileStrips, block_y() * C::kTileTokens};
    if constexpr (C::kRaster == Raster::rows)
      return {u32(index / args.token_tiles) * C::kTileStrips, u32(index % args.token_tiles) * C::kTileTokens};
    if (args.token_tiles == 1) return {u32(index) * C::kTileStrips, 0};
    const u32 band = index / (kBandTiles * args.row_tiles) * kBandTiles;
    const u32 within = index - band * args.row_tiles, width = min(kBandTiles, args.token_tiles - band);
    return {within / width * C::kTileStrips, (band + within % width) * C::kTileTokens};
  }

  // One of the block's C::kChains chains, or kCount from that one on.
  template <u32 kCount = 1>
  SG_DEVICE StepCursor<kCount> chain(u32 which) const {
    const u32 first = rank * C::kChains + which;
    return {first, first, C::kChains * split(args), args.steps};
  }

  SG_DEVICE StepCursor<C::kChains> all_steps() const { return chain<C::kChains>(0); }

  // Has `run(steps, accumulators)` multiply each chain, and adds up their results in turn. The warps of the skinny
  // kernel take a chain each, so this keeps that kernel's order of summation.
  template <class Totals, class Run>
  SG_DEVICE void sum_chains(Totals& totals, Run run) const {
    SG_NO_UNROLL
    for (u32 which = 0; which < C::kChains; which++) {
      Totals sums = {};
      if (C::kChains == 1 || chain(which).is_live()) run(chain(which), sums);
      for_each_accumulator<C>([&](u32 s, u32 t, u32 i) {
        totals[s][t][i] = C::kChains == 1 || which == 0 ? sums[s][t][i] : totals[s][t][i] + sums[s][t][i];
      });
    }
  }
};

// A stage of a ring in shared memory, and the parity of the number of times that the ring has wrapped.
template <u32 kStages>
struct PipelineState {
  u32 stage = 0, phase = 0;

  SG_DEVICE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

}  // namespace sg
