// The way to the products on any card, and for an x of any strides: all threads copy x, and each warp multiplies it.
#pragma once

#include "pipeline/scheduler.h"

namespace sg {

// The copies of x join the batches of the weight's. The ring has one stage more than that has slots, so a step refills
// the stage that everyone left before its one barrier.
template <class C>
class WarpEngine {
  static constexpr u32 kSize = size_of(C::kX), kTokens = C::kTokenFragments * kFragmentTokens, kPitch = C::kStep * kSize;
  static constexpr u32 kPassTokens = C::kWarps * kRowsPerPass, kPasses = divide_up(kTokens, kPassTokens);
  static_assert(C::kStages == C::kDepth + 1 && C::kTokenFragments % 2 == 0);

  const LinearArgs& args;
  const u32 lane, own_token;
  PipelineState<C::kStages> used, filled;
  u32 tokens = 0;
  const u8* rows[kPasses];

  SG_DEVICE u32 stage(PipelineState<C::kStages> place) const { return shared_memory() + place.index * kTokens * kPitch; }
  SG_DEVICE i64 column_stride() const { return C::kXVectors ? kSize : args.x.column_stride; }

 public:
  SG_DEVICE WarpEngine(const TileArgs& args, u32 warp, u32 lane, Cursor<C>)
      : args(args.linear), lane(lane), own_token(warp * kRowsPerPass + lane / 8) {}

  SG_DEVICE void open() const {}

  SG_DEVICE void begin(u32 first_token, Cursor<C>) {
    tokens = min(args.m - first_token, kTokens);
    SG_UNROLL
    for (u32 pass = 0; pass < kPasses; pass++)
      rows[pass] = row_of(args.x, args.x_axes, first_token + pass * kPassTokens + own_token) +
                   column_in_line(lane, kSize) * column_stride();
  }

  // Tokens past M are left as they are; their sums are never stored.
  SG_DEVICE void fetch(u32 step) {
    const u32 to = stage(filled) + own_token * kPitch + swizzled(own_token, lane % 8);
    filled.advance();
    SG_UNROLL
    for (u32 pass = 0; pass < kPasses; pass++)
      copy_lines<kSize, C::kStep, C::kXVectors, Source::activation>(
          to + pass * kPassTokens * kPitch, rows[pass] + step * (C::kStep * column_stride()), column_stride(),
          args.k - column_in_line(lane, kSize) - step * C::kStep, pass * kPassTokens + own_token < tokens);
  }

  SG_DEVICE void refill() const {}
  SG_DEVICE void acquire() const { sync_block(); }

  template <Type kA, class Sum, u32 kBatch>
  SG_DEVICE void start(Sum (&sums)[C::kStrips][C::kTokenFragments][4], const Vector (&a)[C::kStrips][kBatch], u32 first,
                       bool adds) const {
    const u32 token = stage(used) + (lane / 16 * kFragmentTokens + lane % 8) * kPitch;
    SG_UNROLL
    for (u32 i = 0; i < kBatch; i++) {
      const u32 at = token + (first + i) / 4 * kLineBytes + swizzled(lane % 8, (first + i) % 4 * 2 + lane / 8 % 2);
      SG_UNROLL
      for (u32 t = 0; t < C::kTokenFragments; t += 2) {
        const Vector b = ldmatrix(at + t * kFragmentTokens * kPitch);
        SG_UNROLL
        for (u32 j = 0; j < 2 * C::kStrips; j++) {
          Sum(&c)[4] = sums[j / 2][t + j % 2];
          if (!adds && i == 0) c[0] = c[1] = c[2] = c[3] = 0;
          if constexpr (C::kBytes) mma_bytes<kA, C::kX>(c, a[j / 2][i], b.word[j % 2 * 2], b.word[j % 2 * 2 + 1]);
          else mma<kA>(c, a[j / 2][i], b.word[j % 2 * 2], b.word[j % 2 * 2 + 1]);
        }
      }
    }
  }

  // Its products are done when `start` returns.
  SG_DEVICE void catch_up() const {}
  template <class Sum>
  SG_DEVICE void settle(Sum&) const {}
  SG_DEVICE void release() const {}

  SG_DEVICE void advance() { used.advance(); }
};

}  // namespace sg
