// The MMA engines of the warp-specialized kernel. A consumer warpgroup dequantizes its strips into registers, and
// `wgmma` multiplies those by x where it lies in the stage.
#pragma once

#include "pipeline/producer.h"
#include "pipeline/x_loader.h"

namespace sg {

template <u32 kStrips, u32 kCount>
SG_DEVICE void pin_operands(Vector (&a)[kStrips][kCount]) {
  SG_UNROLL
  for (u32 j = 0; j < kStrips * kCount * 4; j++) pin(a[j / 4 / kCount][j / 4 % kCount].word[j % 4]);
}

// Starts one batch of `wgmma`: kCount slices from `first` on. Without `adds`, the products replace the accumulators.
template <class C, class Sum, u32 kStrips, u32 kCount>
SG_DEVICE void start_batch(Sum (&sums)[kStrips][kFragments<C>][4], Vector (&a)[kStrips][kCount], u32 stage, u32 first,
                           bool adds) {
  using X = typename C::Smem::X;
  // A descriptor counts in vectors.
  const u32 x = wgmma_descriptor(shared_memory() + X::at()) + stage * (X::offset(1) / 16);
  pin_operands(a);
  wgmma_fence();
  SG_UNROLL
  for (u32 i = 0; i < kCount; i++) {
    const u32 b = x + X::offset(0, 0, (first + i) / 4) / 16 + (first + i) % 4 * 2;
    SG_UNROLL
    for (u32 s = 0; s < kStrips; s++) wgmma<Strip<C>::kType, C::kX>(sums[s], a[s][i], b, adds || i > 0);
  }
  wgmma_commit();
}

// Waits for accumulators that are in none of the newest kPending batches.
template <u32 kPending = 0, class Sum, u32 kStrips, u32 kCount>
SG_DEVICE void wait_for(Sum (&sums)[kStrips][kCount][4]) {
  wgmma_wait<kPending>();
  SG_UNROLL
  for (u32 i = 0; i < kStrips * kCount * 4; i++) pin(sums[i / 4 / kCount][i / 4 % kCount][i % 4]);
}

// The consumer where all products add up in one set of accumulators. It dequantizes half a step while the half before
// is multiplied, and so releases a stage during the next step.
template <class C>
class StepConsumer {
  using Barriers = StageBarriers<C>;
  static constexpr u32 kHalf = kSpans<C> * kSpanSlices<C> / 2, kNoStage = C::kTeams * C::kStages;

  const u32 lane;
  PipelineState<C::kStages> used;
  u32 previous = kNoStage;

  SG_DEVICE void release_previous() {
    if (previous < kNoStage) Barriers::release(previous, lane);
    previous = kNoStage;
  }

 public:
  SG_DEVICE StepConsumer(u32 team, u32 lane) : lane(lane), used{team * C::kStages} {}

  SG_DEVICE void run(const StagedWeights<C>& weights, const XScales<C>&, StepCursor<1> at, Accumulators<C>& sums) {
    SG_NO_UNROLL
    for (; at.is_live(); at.advance(), used.advance()) {
      Barriers::wait_until_full(used);
      Strip<C> strips[C::kStrips];
      SG_UNROLL
      for (u32 s = 0; s < C::kStrips; s++) strips[s] = weights.strip(used.stage, at.step, s);
      typename Strip<C>::Span spans[C::kStrips];
      SG_UNROLL
      for (u32 first = 0; first < 2 * kHalf; first += kHalf) {
        Vector a[C::kStrips][kHalf];
        read_operands<C>(strips, first, spans, a);
        start_batch<C>(sums, a, used.stage, first, true);
        wgmma_wait<1>();
        if (first == 0) release_previous();
      }
      previous = used.stage;
    }
    wait_for(sums);
    release_previous();
    undo_folded_shrink<C>(sums);
    if constexpr (C::kScaling == Scaling::last)
      for_each_accumulator<C>([&](u32 s, u32 t, u32 i) { sums[s][t][i] *= weights.row_scale(s, i / 2); });
  }
};

// A unit is one span of one strip: its operands, and the scales of their sums. The units of a step go strip by strip.
template <class C>
struct Unit {
  typename Strip<C>::Span span;
  Vector a[1][kSpanSlices<C>];

  SG_DEVICE void read(const StagedWeights<C>& weights, u32 stage, u32 step, u32 unit) {
    const Strip<C> strip = weights.strip(stage, step, unit / kSpans<C>);
    span = strip.span(unit % kSpans<C>);
    SG_UNROLL
    for (u32 i = 0; i < kSpanSlices<C>; i++) a[0][i] = strip.operand(span, unit % kSpans<C> * kSpanSlices<C> + i);
  }

  SG_DEVICE void start(u32 stage, u32 unit, Partial<C> (&partial)[1]) {
    start_batch<C>(partial, a, stage, unit % kSpans<C> * kSpanSlices<C>, false);
  }

  SG_DEVICE void add(const Partial<C> (&partial)[1], const XScales<C>& x_scales, u32 unit,
                     Accumulators<C>& sums) const {
    SG_UNROLL
    for (u32 j = 0; j < kFragments<C> * 4; j++)
      add_scaled<C>(sums[unit / kSpans<C>][j / 4][j % 4], partial[0][j / 4][j % 4], span.scale(j % 4 / 2),
                    x_scales.at(unit % kSpans<C>, j / 4, j % 4));
  }
};

// The consumer where the sums of each span are scaled. C::kLookahead says how much of the next unit overlaps that.
template <class C>
class SpanConsumer {
  using Barriers = StageBarriers<C>;
  static constexpr u32 kUnits = C::kStrips * kSpans<C>;

  const u32 lane;
  PipelineState<C::kStages> used;

  SG_DEVICE void run_in_turn(const StagedWeights<C>& weights, const XScales<C>& x_scales, StepCursor<1> at,
                             Accumulators<C>& sums) {
    Unit<C> now, next;
    now.read(weights, used.stage, at.step, 0);
    SG_NO_UNROLL
    while (at.is_live()) {
      const u32 stage = used.stage, step = at.step;
      used.advance(), at.advance();
      SG_UNROLL
      for (u32 unit = 0; unit < kUnits; unit++, now = next) {
        Partial<C> partial[1];
        now.start(stage, unit, partial);
        if (unit == 0) x_scales.fetch(step);
        // Behind the last step, this stage is read again. A branch would keep the reads apart from the scaling.
        const bool moves_on = unit + 1 == kUnits && at.is_live();
        if (moves_on) Barriers::wait_until_full(used);
        if constexpr (C::kLookahead == 0) wait_for(partial);
        next.read(weights, moves_on ? used.stage : stage, moves_on ? at.step : step, (unit + 1) % kUnits);
        if constexpr (C::kLookahead > 0) pin_operands(next.a), wait_for(partial);
        now.add(partial, x_scales, unit, sums);
      }
      Barriers::release(stage, lane);
    }
  }

  // With two sets of partial accumulators: one is scaled while `wgmma` fills the other.
  SG_DEVICE void run_overlapped(const StagedWeights<C>& weights, const XScales<C>& x_scales, StepCursor<1> at,
                                Accumulators<C>& sums) {
    static_assert(kUnits == 1 && C::kXGroup == 0);
    Unit<C> units[2];
    Partial<C> partials[2][1];
    const auto start = [&](u32 set) {
      units[set].read(weights, used.stage, at.step, 0);
      units[set].start(used.stage, 0, partials[set]);
    };
    // Finishes the step that is under way in a set, and says whether it started another.
    const auto finish = [&](u32 set) {
      const u32 stage = used.stage;
      used.advance(), at.advance();
      const auto add = [&] {
        Barriers::release(stage, lane);
        units[set].add(partials[set], x_scales, 0, sums);
      };
      if (!at.is_live()) return wait_for(partials[set]), add(), false;
      Barriers::wait_until_full(used);
      start(1 - set);
      return wait_for<1>(partials[set]), add(), true;
    };
    start(0);
    SG_NO_UNROLL
    while (finish(0) && finish(1)) {}
  }

 public:
  SG_DEVICE SpanConsumer(u32 team, u32 lane) : lane(lane), used{team * C::kStages} {}

  SG_DEVICE void run(const StagedWeights<C>& weights, const XScales<C>& x_scales, StepCursor<1> at,
                     Accumulators<C>& sums) {
    Barriers::wait_until_full(used);
    if constexpr (C::kLookahead == 2) run_overlapped(weights, x_scales, at, sums);
    else run_in_turn(weights, x_scales, at, sums);
  }
};

}  // namespace sg
