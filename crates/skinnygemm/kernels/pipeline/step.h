// Multiplies a step of a warp's strips by a step of the block's tokens.
//
// The weight's scales come in at one of three places: with
// C::kRounds they are multiplied into its operands, with C::kInSpans into the f32 sum of each span, as in the skinny
// kernel, and otherwise a row has one at most, which waits for the end.
#pragma once

#include "pipeline/mma_skinny.h"
#include "pipeline/scheduler.h"

namespace sg {

template <class C, class Each>
SG_DEVICE void for_each_sum(Each each) {
  SG_UNROLL
  for (u32 j = 0; j < C::kStrips * C::kTokenFragments * 4; j++) each(j / 4 / C::kTokenFragments, j / 4 % C::kTokenFragments, j % 4);
}

// The scales of x's groups for one step. Each lane fetches a few, and the warp shares them through shared memory.
template <class C>
class TokenScales {
  static constexpr u32 kTokens = C::kTokenFragments * kFragmentTokens, kPasses = divide_up(kTokens, kLanes);
  static constexpr u32 kSpans = C::kStep / C::kSpan;

  const LinearArgs& args;
  const u32 base, first_token, lane;

 public:
  SG_DEVICE TokenScales(const TileArgs& args, u32 first_token, u32 warp, u32 lane)
      : args(args.linear),
        base(shared_memory() + args.scales_at + warp * kSpans * kPasses * kLanes * u32(sizeof(float))),
        first_token(first_token),
        lane(lane) {}

  SG_DEVICE void fetch(u32 step) const {
    if constexpr (C::kXGroup > 0) {
      sync_warp();
      SG_UNROLL
      for (u32 i = 0; i < kSpans * kPasses; i++) {
        const u8* row = args.x_scale.row(args.x_scale_axes, min(first_token + i % kPasses * kLanes + lane, args.m - 1));
        const u32 group = min(step * C::kStep + i / kPasses * C::kSpan, args.k - 1) / C::kXGroup;
        shared<float>(base + (i * kLanes + lane) * sizeof(float)) = args.x_scale.at(row, group);
      }
      sync_warp();
    }
  }

  // For sum `i` of a tile of tokens.
  SG_DEVICE float at(u32 span, u32 tile, u32 i) const {
    const u32 token = tile * kFragmentTokens + lane % 4 * 2 + i % 2;
    return C::kXGroup ? shared<float>(base + (span * kPasses * kLanes + token) * sizeof(float)) : 1.0f;
  }
};

// Calls `refill` once the slot has been read, while the last products run.
template <class C, class Ring, class Engine, class Refill>
SG_DEVICE void multiply_step(const Ring& weights, u32 slot, Engine& engine, const TokenScales<C>& x_scales, u32 step,
                             Accumulators<C>& sums, Refill refill) {
  using Slices = typename Ring::Slices;
  using Span = typename Ring::Strip::Span;
  constexpr u32 kSlice = C::kBytes ? 32 : 16, kSlices = C::kStep / kSlice, kPerSpan = C::kSpan / kSlice;
  // One batch is decoded while the one before it is multiplied.
  constexpr u32 kBatch = C::kInSpans ? min(kPerSpan, kSlices / 2) : kSlices / 2;
  Slices strips[C::kStrips];
  SG_UNROLL
  for (u32 s = 0; s < C::kStrips; s++) strips[s] = weights.slices(slot, s);

  Span spans[C::kStrips];
  Partial<C> partial[C::kStrips];
  SG_UNROLL
  for (u32 first = 0; first < kSlices; first += kBatch) {
    Vector a[C::kStrips][kBatch];
    SG_UNROLL
    for (u32 j = 0; j < C::kStrips * kBatch; j++) {
      const u32 s = j % C::kStrips, slice = first + j / C::kStrips;
      if (slice % kPerSpan == 0) spans[s] = strips[s].span(slice / kPerSpan);
      a[s][j / C::kStrips] = strips[s].operand(spans[s], slice);
    }
    if (first == 0) engine.acquire();
    if constexpr (C::kInSpans) engine.template start<Slices::kType>(partial, a, first, first % kPerSpan > 0);
    else engine.template start<Slices::kType>(sums, a, first, true);
    if (first + kBatch == kSlices) refill();
    engine.catch_up();
    if (first == 0) {
      engine.release();
      x_scales.fetch(step);
    }
    if (!C::kInSpans || (first + kBatch) % kPerSpan) continue;

    engine.settle(partial);
    SG_UNROLL
    for (u32 j = 0; j < C::kStrips * C::kTokenFragments * 4; j++) {
      const u32 s = j / 4 / C::kTokenFragments, t = j / 4 % C::kTokenFragments, i = j % 4;
      add_scaled<C, Span>(sums[s][t][i], partial[s][t][i], spans[s].scale(i / 2), x_scales.at(first / kPerSpan, t, i));
    }
  }
}

}  // namespace sg
