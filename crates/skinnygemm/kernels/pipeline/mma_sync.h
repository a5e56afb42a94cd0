// The MMA engine of the multistage kernel: each warp multiplies its own strips by the block's x, with `mma.sync`.
#pragma once

#include "pipeline/weight_loader.h"
#include "pipeline/x_loader.h"

namespace sg {

// Multiplies kCount slices from `first` on. Without `adds`, the products replace the accumulators.
template <class C, class Sum, u32 kCount>
SG_DEVICE void multiply_slices(Sum (&sums)[C::kStrips][kFragments<C>][4], const Vector (&a)[C::kStrips][kCount],
                               u32 x_stage, u32 first, bool adds, u32 lane) {
  using X = typename C::Smem::X;
  static_assert(kFragments<C> % 2 == 0, "`ldmatrix` loads two fragments");
  const u32 token = shared_memory() + X::at(x_stage, lane / 16 * kFragmentTokens + lane % 8);
  SG_UNROLL
  for (u32 i = 0; i < kCount; i++) {
    const u32 at = token + X::offset(0, 0, (first + i) / 4) + swizzled(lane % 8, (first + i) % 4 * 2 + lane / 8 % 2);
    SG_UNROLL
    for (u32 t = 0; t < kFragments<C>; t += 2) {
      const Vector b = ldmatrix(at + X::offset(0, t * kFragmentTokens));
      SG_UNROLL
      for (u32 j = 0; j < 2 * C::kStrips; j++) {
        Sum(&c)[4] = sums[j / 2][t + j % 2];
        const u32 b0 = b.word[j % 2 * 2], b1 = b.word[j % 2 * 2 + 1];
        if (!adds && i == 0) c[0] = c[1] = c[2] = c[3] = 0;
        if constexpr (C::kBytes) mma_bytes<Strip<C>::kType, C::kX>(c, a[j / 2][i], b0, b1);
        else mma<Strip<C>::kType>(c, a[j / 2][i], b0, b1);
      }
    }
  }
}

// Multiplies one step, half a step or a span at a time. Its one barrier makes sure of x. It calls `refill` once it has
// read the weights.
template <class C, class Refill>
SG_DEVICE void multiply_step(const WeightLoader<C>& weights, u32 stage, u32 x_stage, const XScales<C>& x_scales,
                             u32 step, u32 lane, Accumulators<C>& sums, Refill refill) {
  constexpr bool kInSpans = C::kScaling == Scaling::spans;
  constexpr u32 kSlices = kSpans<C> * kSpanSlices<C>;
  constexpr u32 kBatch = kInSpans ? min(kSpanSlices<C>, kSlices / 2) : kSlices / 2;
  Strip<C> strips[C::kStrips];
  SG_UNROLL
  for (u32 s = 0; s < C::kStrips; s++) strips[s] = weights.strip(stage, s);

  typename Strip<C>::Span spans[C::kStrips];
  Partial<C> partial[C::kStrips];
  SG_UNROLL
  for (u32 first = 0; first < kSlices; first += kBatch) {
    Vector a[C::kStrips][kBatch];
    read_operands<C>(strips, first, spans, a);
    if (first == 0) sync_block();
    if constexpr (kInSpans) multiply_slices<C>(partial, a, x_stage, first, first % kSpanSlices<C> > 0, lane);
    else multiply_slices<C>(sums, a, x_stage, first, true, lane);
    if (first + kBatch == kSlices) refill();
    if (first == 0) x_scales.fetch(step);
    if (kInSpans && (first + kBatch) % kSpanSlices<C> == 0)
      for_each_accumulator<C>([&](u32 s, u32 t, u32 i) {
        const float x_scale = x_scales.at(first / kSpanSlices<C>, t, i);
        add_scaled<C>(sums[s][t][i], partial[s][t][i], spans[s].scale(i / 2), x_scale);
      });
  }
}

}  // namespace sg
