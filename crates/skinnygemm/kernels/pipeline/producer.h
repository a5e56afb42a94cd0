// The warp that keeps the stages of a block full. It runs ahead into the next job.
#pragma once

#include "pipeline/stages.h"

namespace sg {

template <class C>
class Producer {
  using S = Stages<C>;
  static constexpr Source kSource = C::kOwned ? Source::owned : Source::borrowed;

  const FedArgs& args;
  TileScheduler<C> scheduler;
  // The stages that have their weights, and still lack x.
  u32 early = 0;

  SG_DEVICE void copy_weights(u32 stage, u32 first_strip, u32 step) const {
    const u32 gate = S::full(stage);
    mbarrier_arrive_expect_tx(gate, S::kBytes);
    SG_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      const u32 to = S::weight(stage, part), row = first_row_of<C>(args.tile.linear, first_strip + part);
      if constexpr (C::kBits == 0) {
        tma_load<kSource>(to, args.weight_map, step * C::kStep, row, gate);
      } else {
        const u32 strip = row / kStripRows, group = step * C::kStep / max(u32(C::kGroup), 1u);
        tma_load<kSource>(to, args.weight_map, step * (C::kStripBytes / 8), strip, gate);
        if constexpr (C::kScaleBytes > 0)
          tma_load<kSource>(to + S::kScalesAt, args.scales_map, group * (2 * size_of(C::kScale)), strip, gate);
        if constexpr (C::kZeroBytes > 0) tma_load<kSource>(to + S::kZerosAt, args.zeros_map, group * 2, strip, gate);
      }
    }
  }

 public:
  SG_DEVICE explicit Producer(const FedArgs& args) : args(args), scheduler(args.tile) {}

  // Comes before the block's first barrier. The first steps of a `Weight` are read while the previous kernel still
  // runs. All else may be that kernel's output.
  SG_DEVICE void open() {
    if (elect_one()) {
      prefetch_tensor_map(args.weight_map);
      prefetch_tensor_map(args.tile.x_map);
      if constexpr (C::kScaleBytes > 0) prefetch_tensor_map(args.scales_map);
      mbarrier_init<C::kStages>(S::full(0), 1);
    }
    sync_warp();
    const u32 first_strip = scheduler.job().first_strip;
    SG_NO_UNROLL
    for (Cursor<C> at = scheduler.steps(); int(early) < int(C::kEarly) && at.is_live(); at.advance(), early++)
      if (elect_one()) copy_weights(early, first_strip, at.step);
    sync_warp();
  }

  SG_DEVICE void run() {
    grid_dependency_wait();
    launch_dependents();
    PipelineState<C::kStages> next;
    SG_NO_UNROLL
    for (; scheduler.is_live(); scheduler.advance()) {
      const WorkTile<C> job = scheduler.job();
      SG_NO_UNROLL
      for (Cursor<C> at = scheduler.steps(); at.is_live(); at.advance(), next.advance()) {
        mbarrier_wait(S::empty(next.index), next.phase ^ 1);
        if (elect_one()) {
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
