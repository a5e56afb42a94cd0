// The warp that keeps the stages of a block full. It runs ahead into the next job.
#pragma once

#include "fed/stages.h"

namespace sg {

template <class C>
class Feeder {
  using S = Stages<C>;
  static constexpr Source kSource = C::kOwned ? Source::owned : Source::borrowed;

  const FedArgs& args;
  Rota<C> rota;
  // The stages that have their weights, and still lack x.
  u32 early = 0;

  SG_DEVICE void copy_weights(u32 stage, u32 first_strip, u32 step) const {
    const u32 gate = S::full(stage);
    arrive_with_bytes(gate, S::kBytes);
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      const u32 to = S::weight(stage, part), row = first_row_of<C>(args.tile.linear, first_strip + part);
      if constexpr (C::kBits == 0) {
        copy_box<kSource>(to, args.weight_map, step * C::kStep, row, gate);
      } else {
        const u32 strip = row / kStripRows, group = step * C::kStep / max(u32(C::kGroup), 1u);
        copy_box<kSource>(to, args.weight_map, step * (C::kStripBytes / 8), strip, gate);
        if constexpr (C::kScaleBytes > 0)
          copy_box<kSource>(to + S::kScalesAt, args.scales_map, group * (2 * size_of(C::kScale)), strip, gate);
        if constexpr (C::kZeroBytes > 0) copy_box<kSource>(to + S::kZerosAt, args.zeros_map, group * 2, strip, gate);
      }
    }
  }

 public:
  SG_DEVICE explicit Feeder(const FedArgs& args) : args(args), rota(args.tile) {}

  // Comes before the block's first barrier. The first steps of a `Weight` are read while the previous kernel still
  // runs. All else may be that kernel's output.
  SG_DEVICE void open() {
    if (is_elected()) {
      prefetch_map(args.weight_map);
      prefetch_map(args.tile.x_map);
      if constexpr (C::kScaleBytes > 0) prefetch_map(args.scales_map);
      open_gates<C::kStages>(S::full(0), 1);
    }
    sync_warp();
    const u32 first_strip = rota.job().first_strip;
    SG_NO_UNROLL
    for (Cursor<C> at = rota.steps(); int(early) < int(C::kEarly) && at.is_live(); at.advance(), early++)
      if (is_elected()) copy_weights(early, first_strip, at.step);
    sync_warp();
  }

  SG_DEVICE void run() {
    await_producer();
    release_dependents();
    Place<C::kStages> next;
    SG_NO_UNROLL
    for (; rota.is_live(); rota.advance()) {
      const Job<C> job = rota.job();
      SG_NO_UNROLL
      for (Cursor<C> at = rota.steps(); at.is_live(); at.advance(), next.advance()) {
        await_gate(S::empty(next.index), next.lap ^ 1);
        if (is_elected()) {
          if (early == 0) copy_weights(next.index, job.first_strip, at.step);
          RingOfX<C>::fill(next.index, args.tile.x_map, at.step, job.first_token, S::full(next.index));
        }
        early -= early > 0;
      }
    }
    sync_warp();
  }
};

}  // namespace sg
