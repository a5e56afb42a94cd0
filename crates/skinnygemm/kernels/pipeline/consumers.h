// The two ways in which the warps of a fed block go through the steps of a job.
#pragma once

#include "pipeline/stages.h"
#include "pipeline/wgmma.h"
#include "pipeline/step.h"

namespace sg {

// Where the products add up in one set of sums. It is the engine of `multiply_step`, and gives a stage back during the
// step behind it.
template <class C>
class StepConsumer : public Wgmma<C> {
  const u32 lane;
  PipelineState<C::kStages> used;
  u32 previous = C::kStages;

 public:
  SG_DEVICE explicit StepConsumer(u32 lane) : lane(lane) {}

  SG_DEVICE void acquire() const {}

  template <Type kA, u32 kBatch>
  SG_DEVICE void start(Accumulators<C>& sums, Vector (&a)[C::kStrips][kBatch], u32 first, bool adds) const {
    Wgmma<C>::template start_in<kA>(used.index, sums, a, first, adds);
  }

  SG_DEVICE void release() {
    if (previous < C::kStages) Stages<C>::release(previous, lane);
    previous = C::kStages;
  }

  template <class Weights>
  SG_DEVICE void run(const Weights& weights, const TokenScales<C>& x_scales, Cursor<C> at, Accumulators<C>& sums) {
    SG_NO_UNROLL
    for (; at.is_live(); at.advance(), used.advance()) {
      Stages<C>::await(used);
      multiply_step<C>(weights, used.index, *this, x_scales, at.step, sums, [] {});
      previous = used.index;
    }
    this->settle(sums);
    release();
    if constexpr (C::kBits > 0 && !C::kRounds)
      for_each_sum<C>([&](u32 s, u32 t, u32 i) { sums[s][t][i] *= weights.row(s).scale(i / 2); });
  }
};

// The operands and the sums of a span of one strip. The units of a step go strip by strip.
template <class C, class Weights>
struct Unit {
  static constexpr u32 kSlices = C::kSpan / (C::kBytes ? 32 : 16), kSpans = C::kStep / C::kSpan;
  using Span = typename Weights::Strip::Span;
  Span span;
  Vector a[1][kSlices];

  SG_DEVICE void read(const Weights& weights, u32 stage, u32 unit) {
    const typename Weights::Slices strip = weights.slices(stage, unit / kSpans);
    span = strip.span(unit % kSpans);
    SG_UNROLL
    for (u32 i = 0; i < kSlices; i++) a[0][i] = strip.operand(span, unit % kSpans * kSlices + i);
  }

  SG_DEVICE void start(u32 stage, u32 unit, Partial<C> (&partial)[1]) {
    Wgmma<C>::template start_in<Weights::Slices::kType>(stage, partial, a, unit % kSpans * kSlices, false);
  }

  SG_DEVICE void add(const Partial<C> (&partial)[1], const TokenScales<C>& x_scales, u32 unit, Accumulators<C>& sums) const {
    SG_UNROLL
    for (u32 j = 0; j < C::kTokenFragments * 4; j++)
      add_scaled<C, Span>(sums[unit / kSpans][j / 4][j % 4], partial[0][j / 4][j % 4], span.scale(j % 4 / 2),
                          x_scales.at(unit % kSpans, j / 4, j % 4));
  }
};

// Where the sums of each span are scaled. C::kLead is how far the registers let the next unit get before that: with 0
// it is read during the scaling, with 1 during the products, and with 2 it is multiplied during the scaling.
template <class C>
class SpanConsumer {
  using P = Wgmma<C>;
  static constexpr u32 kUnits = C::kStrips * C::kStep / C::kSpan;

  const u32 lane;
  PipelineState<C::kStages> used;

  template <class Weights>
  SG_DEVICE void run_in_turn(const Weights& weights, const TokenScales<C>& x_scales, Cursor<C> at, Accumulators<C>& sums) {
    Unit<C, Weights> now, next;
    now.read(weights, used.index, 0);
    SG_NO_UNROLL
    while (at.is_live()) {
      const u32 stage = used.index, step = at.step;
      used.advance(), at.advance();
      SG_UNROLL
      for (u32 unit = 0; unit < kUnits; unit++, now = next) {
        Partial<C> partial[1];
        now.start(stage, unit, partial);
        if (unit == 0) x_scales.fetch(step);
        // Behind the last step, this stage is read again. A branch would keep the reads apart from the scaling.
        const bool moves_on = unit + 1 == kUnits && at.is_live();
        if (moves_on) Stages<C>::await(used);
        if constexpr (C::kLead == 0) P::settle(partial);
        next.read(weights, moves_on ? used.index : stage, (unit + 1) % kUnits);
        if constexpr (C::kLead > 0) P::pin_operands(next.a), P::settle(partial);
        now.add(partial, x_scales, unit, sums);
      }
      Stages<C>::release(stage, lane);
    }
  }

  template <class Weights>
  SG_DEVICE void run_overlapped(const Weights& weights, const TokenScales<C>& x_scales, Cursor<C> at, Accumulators<C>& sums) {
    static_assert(kUnits == 1 && C::kXGroup == 0);
    Unit<C, Weights> units[2];
    Partial<C> partials[2][1];
    const auto start = [&](u32 set) {
      units[set].read(weights, used.index, 0);
      units[set].start(used.index, 0, partials[set]);
    };
    // Finishes the step that is under way in a set, and says whether it started another.
    const auto finish = [&](u32 set) {
      const u32 stage = used.index;
      used.advance(), at.advance();
      const auto add = [&] {
        Stages<C>::release(stage, lane);
        units[set].add(partials[set], x_scales, 0, sums);
      };
      if (!at.is_live()) return P::settle(partials[set]), add(), false;
      Stages<C>::await(used);
      start(1 - set);
      return P::template settle<1>(partials[set]), add(), true;
    };
    start(0);
    SG_NO_UNROLL
    while (finish(0) && finish(1)) {}
  }

 public:
  SG_DEVICE explicit SpanConsumer(u32 lane) : lane(lane) {}

  template <class Weights>
  SG_DEVICE void run(const Weights& weights, const TokenScales<C>& x_scales, Cursor<C> at, Accumulators<C>& sums) {
    Stages<C>::await(used);
    if constexpr (C::kLead == 2) run_overlapped(weights, x_scales, at, sums);
    else run_in_turn(weights, x_scales, at, sums);
  }
};

}  // namespace sg
