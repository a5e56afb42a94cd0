// The producer of the warp-specialized kernel: one warp has TMA fill a ring of stages, each with a step of x and of the
// weight. It runs ahead into the next work tile. Each team of consumers has a producer and a ring of its own.
#pragma once

#include "arch/hopper.h"
#include "pipeline/scheduler.h"
#include "pipeline/weight_operands.h"

namespace sg {

// Mirrors `gpu::args::TmaArgs`. In the maps of a quantized weight, a row is a strip and an element has 8 bytes.
struct TmaArgs {
  TensorMap x, out, codes, high, scales, zeros, offsets, super_scales, super_offsets;
  GemmArgs gemm;
};

// Each stage has two mbarriers. One says that it is full, and the other that every consumer warp is done with it.
template <class C>
struct StageBarriers {
  using Barriers = typename C::Smem::Barriers;
  static constexpr u32 kPitch = Barriers::offset(1);

  static SG_DEVICE u32 full(u32 stage) { return shared_memory() + Barriers::at(stage, 0); }
  static SG_DEVICE u32 empty(u32 stage) { return shared_memory() + Barriers::at(stage, 1); }

  static SG_DEVICE void wait_until_full(PipelineState<C::kStages> state) {
    mbarrier_wait(full(state.stage), state.phase);
  }

  // A whole consumer warp calls this.
  static SG_DEVICE void release(u32 stage, u32 lane) {
    sync_warp();
    if (lane == 0) mbarrier_arrive(empty(stage));
  }
};

template <class C>
class Producer {
  using S = typename C::Smem;
  using Barriers = StageBarriers<C>;
  static constexpr Source kSource = C::kOwned ? Source::owned : Source::borrowed;

  const TmaArgs& args;
  TileScheduler<C> scheduler;
  const u32 team;
  // The stages that have their weights, and still lack x.
  u32 early = 0;

  // One plane of a quantized weight: where a slot has it, and the bytes and the columns of one of its entries.
  struct Plane {
    u32 start, entry_bytes, columns;
  };

  template <class Region>
  static SG_DEVICE Plane plane(u32 columns) {
    return {Region::at(), Region::offset(0, 1), columns};
  }

  // Calls `each(map, plane)` for those that go through the stages. The group of rows that have only one does not: it
  // stays in the consumers' registers.
  template <class Each>
  SG_DEVICE void for_each_plane(Each each) const {
    using P = Packed<C>;
    constexpr u32 kSuper = C::kGroup * C::kPerSuper;
    each(args.codes, plane<typename S::Codes>(P::kTileColumns));
    if constexpr (P::kHighBits > 0) each(args.high, plane<typename S::High>(P::kTileColumns / P::kHighBits));
    if constexpr (C::kGroup > 0) each(args.scales, plane<typename S::Scales>(C::kGroup));
    if constexpr (C::kGroup > 0 && C::kHasZeros) each(args.zeros, plane<typename S::Zeros>(C::kGroup));
    if constexpr (C::kGroup > 0 && C::kHasOffsets) each(args.offsets, plane<typename S::Offsets>(C::kGroup));
    if constexpr (kSuper > 0) each(args.super_scales, plane<typename S::SuperScales>(kSuper));
    if constexpr (kSuper > 0 && C::kHasOffsets) each(args.super_offsets, plane<typename S::SuperOffsets>(kSuper));
  }

  SG_DEVICE void load_weights(u32 stage, WorkTile<C> tile, u32 step) const {
    const LinearArgs& linear = args.gemm.linear;
    const u32 full = Barriers::full(stage);
    mbarrier_arrive_expect_tx(full, S::kStageBytes);
    SG_UNROLL
    for (u32 part = 0; part < kHalves<C>; part++) {
      const u32 slot = shared_memory() + S::Slots::at(stage, part);
      const u32 row = first_row_of<C>(linear, tile.first_strip + part) + tile.expert * linear.experts.rows;
      if constexpr (C::kElement == Element::dense) tma_load<kSource>(slot, args.codes, step * C::kStep, row, full);
      else
        for_each_plane([&](const TensorMap& map, Plane plane) {
          const u32 entry =
              C::kStep % plane.columns ? step * C::kStep / plane.columns : step * (C::kStep / plane.columns);
          tma_load<kSource>(slot + plane.start, map, entry * (plane.entry_bytes / 8), row / kStripRows, full);
        });
    }
  }

  // A box of x is one line of every token.
  SG_DEVICE void load_x(u32 stage, WorkTile<C> tile, u32 step) const {
    constexpr u32 kLineColumns = kLineBytes / size_of(C::kX);
    SG_UNROLL
    for (u32 line = 0; line < C::kStep / kLineColumns; line++)
      tma_load(shared_memory() + S::X::at(stage, 0, line), args.x, step * C::kStep + line * kLineColumns,
               tile.first_token, Barriers::full(stage));
  }

 public:
  SG_DEVICE Producer(const TmaArgs& args, u32 team) : args(args), scheduler(args.gemm), team(team) {}

  // Comes before the block's first barrier. The first steps of a `Weight` are read while the previous kernel still
  // runs. All else may be that kernel's output.
  SG_DEVICE void start() {
    if (elect_one()) {
      if constexpr (C::kElement == Element::dense) prefetch_tensor_map(args.codes);
      else for_each_plane([](const TensorMap& map, Plane) { prefetch_tensor_map(map); });
      prefetch_tensor_map(args.x);
      mbarrier_init<C::kStages, Barriers::kPitch>(Barriers::full(team * C::kStages), 1);
    }
    sync_warp();
    if constexpr (C::kEarlyStages == 0) return;
    const WorkTile<C> tile = scheduler.tile();
    SG_NO_UNROLL
    for (auto at = scheduler.all_steps(team); int(early) < int(C::kEarlyStages) && at.is_live(); at.advance(), early++)
      if (elect_one()) load_weights(team * C::kStages + early, tile, at.step);
    sync_warp();
  }

  SG_DEVICE void run() {
    grid_dependency_wait();
    PipelineState<C::kStages> next = {team * C::kStages};
    SG_NO_UNROLL
    for (; scheduler.is_live(); scheduler.advance()) {
      const WorkTile<C> tile = scheduler.tile();
      SG_NO_UNROLL
      for (auto at = scheduler.all_steps(team); at.is_live(); at.advance(), next.advance()) {
        mbarrier_wait(Barriers::empty(next.stage), next.phase ^ 1);
        if (elect_one()) {
          if (early == 0) load_weights(next.stage, tile, at.step);
          load_x(next.stage, tile, at.step);
        }
        early -= early > 0;
      }
    }
    // The next kernel starts no sooner, or its weights would queue ahead of this one's.
    launch_dependents();
    sync_warp();
  }
};

// A consumer warp's view of its own strips in the stages that the producer fills.
template <class C>
class StagedWeights {
  static constexpr bool kHasRowGroups = C::kElement != Element::dense && C::kGroup == 0;
  const u32 warp, lane;
  typename Packed<C>::Group of_rows[C::kStrips] = {};
  // The lane's first vector of each strip in stage 0.
  u32 mine[C::kStrips];

  SG_DEVICE u32 index(u32 s) const { return (warp * C::kStrips + s) / kHalves<C>; }
  SG_DEVICE u32 slot(u32 s) const { return shared_memory() + C::Smem::Slots::at(0, (warp * C::kStrips + s) % kHalves<C>); }

 public:
  SG_DEVICE StagedWeights(const LinearArgs& args, WorkTile<C> tile, u32 warp, u32 lane) : warp(warp), lane(lane) {
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      // Strips past N repeat the last one; their results are never stored.
      const u32 row = min(first_row_of<C>(args, tile.first_strip + warp * C::kStrips + s), args.n - 1);
      const u64 strip = strips_of_experts<C>(args, tile.expert) + row / kStripRows;
      if constexpr (kHasRowGroups) of_rows[s] = Packed<C>::load_group(args, strip, 0, lane / 4);
      mine[s] = kept(slot(s) + C::Smem::Codes::at(index(s)) + lane * u32(sizeof(Vector)));
    }
  }

  // The scale of rows that have only one.
  SG_DEVICE float row_scale(u32 s, u32 upper) const {
    if constexpr (kHasRowGroups) return Dequantizer<C>(of_rows[s]).scale(upper);
    else return 1;
  }

  SG_DEVICE Strip<C> strip(u32 stage, u32 step, u32 s) const {
    const u32 offset = C::Smem::Slots::offset(stage);
    if constexpr (C::kElement == Element::dense) return {slot(s) + offset, index(s), lane};
    else return {slot(s) + offset, mine[s] + offset, index(s), lane, step, of_rows[s]};
  }
};

}  // namespace sg
