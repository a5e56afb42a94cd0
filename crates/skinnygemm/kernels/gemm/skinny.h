// The kernel for few tokens: it streams the weight once, as the A operand of `mma.sync`.
//
// A cluster has one work tile. Its warps split K: each takes a chain of steps through rings of its own, so the main
// loop has no barrier wider than a warp. The order of summation depends on the step, the warps and the split alone.
#pragma once

#include "epilogue/split_k.h"
#include "pipeline/mma_skinny.h"

namespace sg {

template <class C>
SG_DEVICE void skinny(const GemmArgs& gemm) {
  const LinearArgs& args = gemm.linear;
  const u32 lane = fragment_thread() % kLanes, warp = warp_uniform(fragment_thread() / kLanes);
  const TileScheduler<C> scheduler(gemm);
  const WorkTile<C> tile = scheduler.tile();
  const StepCursor<1> chain = scheduler.chain(warp);
  const u32 base = warp_uniform(shared_memory() + warp * gemm.warp_pitch);

  // The first stages of a `Weight` are read while the previous kernel still runs. All else may be that kernel's output.
  const WeightLoader<C> weights(args, base + C::Smem::Slots::at(), tile.first_strip, lane);
  SG_UNROLL
  for (u32 stage = 0, step = chain.first; stage < C::kStages; stage++, step += chain.stride)
    if (int(stage) < int(C::kEarlyStages) && step < chain.end) weights.fetch(stage, step);
  const SplitKEpilogue<C> epilogue(gemm, tile, scheduler.rank);
  const XLoader<C, 1> x(args, base, tile, 0, lane);
  const XReader<C> reader(args, base, tile, lane);
  grid_dependency_wait();
  // Not sooner: the next kernel's weights would queue ahead of this one's x.
  launch_dependents();
  SG_UNROLL
  for (u32 stage = 0, step = chain.first; stage < C::kStages; stage++, step += chain.stride) {
    if (step < chain.end) {
      x.fetch(stage, step);
      if (int(stage) >= int(C::kEarlyStages)) weights.fetch(stage, step);
    }
    cp_async_commit();
  }

  Accumulators<C> sums = {};
  SG_NO_UNROLL
  for (u32 first = chain.first; first < chain.end; first += C::kStages * chain.stride) {
    SG_UNROLL
    for (u32 stage = 0; stage < C::kStages; stage++) {
      const u32 step = first + stage * chain.stride, next = step + C::kStages * chain.stride;
      if (step >= chain.end) break;
      XOperands<C> operands;
      reader.load_scales(step, operands);
      cp_async_wait<C::kStages - 1>();
      sync_warp();
      reader.read(stage, operands);
      multiply<C>(weights, stage, operands, sums);
      sync_warp();
      if (next < chain.end) {
        x.fetch(stage, next);
        weights.fetch(stage, next);
      }
      cp_async_commit();
    }
  }

  epilogue.run(sums);
}

}  // namespace sg
