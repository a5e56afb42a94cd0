// What a block of the tile kernel works on, and in which order.
#pragma once

#include "arch/hopper.h"
#include "pipeline/x_loader.h"

namespace sg {

// Mirrors `gpu::args::TileArgs`.
struct TileArgs {
  TensorMap x_map;
  // The blocks of a cluster split the steps of K. A job is a tile of rows by a tile of tokens.
  u32 steps, split, row_tiles, token_tiles;
  // Places in shared memory, which starts with the ring of x.
  u32 weights_at, scales_at, sums_at, gates_at;
  LinearArgs linear;
};

// The jobs that run at once share rows and tokens, and so find them in L2.
constexpr u32 kBandTiles = 16;

template <class C>
struct WorkTile {
  u32 first_strip, first_token;

  SG_DEVICE WorkTile(const TileArgs& args, u32 index) {
    first_strip = index * (C::kWarps * C::kStrips), first_token = 0;
    if (args.token_tiles == 1) return;
    const u32 band = index / (kBandTiles * args.row_tiles) * kBandTiles, within = index - band * args.row_tiles;
    const u32 width = min(kBandTiles, args.token_tiles - band);
    first_strip = within / width * (C::kWarps * C::kStrips);
    first_token = (band + within % width) * (C::kTokenFragments * kFragmentTokens);
  }
};

// Walks a block's steps. It takes in turn those that each of kChains warps of the skinny kernel would, and so can
// keep that kernel's order of summation.
template <class C>
struct Cursor {
  u32 step, first, stride, steps;

  SG_DEVICE Cursor(const TileArgs& args, u32 rank)
      : step(rank * C::kChains),
        first(step),
        stride(C::kChains * (C::kMostSplit == 1 ? 1 : args.split)),
        steps(args.steps) {}

  SG_DEVICE bool is_live() const { return step < steps; }

  SG_DEVICE void advance() {
    step += stride;
    if (C::kChains > 1 && step >= steps && (first + 1) % C::kChains) step = ++first;
  }
};

// A place in a ring, and the parity of the laps before it.
template <u32 kPlaces>
struct PipelineState {
  u32 index = 0, phase = 0;

  SG_DEVICE void advance() {
    if (++index == kPlaces) index = 0, phase ^= 1;
  }
};

}  // namespace sg
