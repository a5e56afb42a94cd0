// The tile scheduler, which tells every GEMM kernel what a block works on, and in which order.
#pragma once

#include "gemm/config.h"

namespace sg {

// Up to C::kTileStrips strips of the weight, against up to C::kTileTokens tokens.
template <class C>
struct WorkTile {
  // With `kListsPairs`, `first_token` is where shared memory lists the pairs, a byte for each.
  u32 first_strip, first_token;
  // For a stack: whose strips these are, and how many tokens there are.
  u32 expert = 0, count = 0;

  SG_DEVICE u32 first_output() const { return first_strip / kParts<C> * kStripRows; }

  SG_DEVICE u32 tokens(const LinearArgs& args) const {
    return C::kForm == Form::plain ? min(args.m - first_token, C::kTileTokens) : count;
  }

  // The row that token `i` of the tile has in the products, and in x. Past the last, it is some other row.
  SG_DEVICE u32 row(u32 i) const { return kListsPairs<C> ? shared<u8>(first_token + min(i, count - 1)) : first_token + i; }
  SG_DEVICE u32 x_row(const LinearArgs& args, u32 i) const { return x_row_of<C>(args, row(i)); }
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

  SG_DEVICE SortedTile sorted(u32 entry) const {
    return load<SortedTile>(args.linear.experts.tiles + u64(entry) * sizeof(SortedTile));
  }

  // Work tile `index` of a matrix that has `token_tiles`.
  SG_DEVICE WorkTile<C> in_bands(u32 index, u32 token_tiles) const {
    if (token_tiles == 1) return {index * C::kTileStrips, 0};
    const u32 band = index / (kBandTiles * args.row_tiles) * kBandTiles;
    const u32 within = index - band * args.row_tiles, width = min(kBandTiles, token_tiles - band);
    return {within / width * C::kTileStrips, (band + within % width) * C::kTileTokens};
  }

  // The experts come one after the other, and each is cut as a matrix of its own would be.
  SG_DEVICE WorkTile<C> of_expert() const {
    const SortedTile its = sorted(1 + (C::kRaster == Raster::grid ? block_y() : u32(index) / args.row_tiles));
    const WorkTile<C> own = C::kRaster == Raster::grid
                                ? WorkTile<C>{first_strip(), (block_y() - its.first_tile) * C::kTileTokens}
                                : in_bands(index - its.first_tile * args.row_tiles, divide_up(its.rows, C::kTileTokens));
    return {own.first_strip, its.first_row + own.first_token, its.expert, min(its.rows - own.first_token, C::kTileTokens)};
  }

 public:
  // The block's place in its cluster.
  const u32 rank;

  SG_DEVICE explicit TileScheduler(const GemmArgs& args)
      : args(args), index(block_x() / split(args)), rank(block_x() % split(args)) {}

  static SG_DEVICE u32 split(const GemmArgs& args) { return C::kFixedSplit ? C::kMostSplit : args.split; }

  // With sorted pairs, this and `tile` read a table, and so come after the grid dependency wait.
  SG_DEVICE bool is_live() const {
    const u32 token_tiles = C::kForm == Form::sorted ? sorted(0).rows : args.token_tiles;
    return C::kRaster == Raster::grid ? block_y() < token_tiles : index < Index(args.row_tiles) * token_tiles;
  }

  SG_DEVICE bool is_first() const { return index < grid_x(); }
  SG_DEVICE void advance() { index = C::kPersistent ? index + grid_x() : ~Index(0); }

  // Only for Raster::grid.
  SG_DEVICE u32 first_strip() const { return u32(index) * C::kTileStrips; }

  SG_DEVICE WorkTile<C> tile() const {
    if constexpr (C::kForm == Form::sorted) return of_expert();
    if constexpr (C::kRaster == Raster::grid) return {first_strip(), block_y() * C::kTileTokens};
    if constexpr (C::kRaster == Raster::rows)
      return {u32(index / args.token_tiles) * C::kTileStrips, u32(index % args.token_tiles) * C::kTileTokens};
    return in_bands(index, args.token_tiles);
  }

  // One of the block's C::kChains chains, or kCount from that one on.
  template <u32 kCount = 1>
  SG_DEVICE StepCursor<kCount> chain(u32 which) const {
    const u32 first = rank * C::kChains + which;
    return {first, first, C::kChains * split(args), args.steps};
  }

  // The steps of a team of warps. It takes its chains in turn.
  SG_DEVICE auto all_steps(u32 team = 0) const { return chain<C::kChains / C::kTeams>(team); }

  // Has `run(steps, accumulators)` multiply each chain, and adds up their results in turn. The warps of the skinny
  // kernel take a chain each, so this keeps that kernel's order of summation.
  template <class Totals, class Run>
  SG_DEVICE void sum_chains(Totals& totals, u32 team, Run run) const {
    constexpr u32 kInTurn = C::kChains / C::kTeams;
    SG_NO_UNROLL
    for (u32 which = 0; which < kInTurn; which++) {
      Totals sums = {};
      if (kInTurn == 1 || chain(which).is_live()) run(chain(team + which), sums);
      for_each_accumulator<C>([&](u32 s, u32 t, u32 i) {
        totals[s][t][i] = kInTurn == 1 || which == 0 ? sums[s][t][i] : totals[s][t][i] + sums[s][t][i];
      });
    }
  }
};

// A stage of a ring in shared memory, and the parity of the number of times that the ring has wrapped. A ring
// starts at the stage `first`.
template <u32 kStages>
struct PipelineState {
  u32 first = 0, stage = first, phase = 0;

  SG_DEVICE void advance() {
    if (++stage == first + kStages) stage = first, phase ^= 1;
  }
};

}  // namespace sg
