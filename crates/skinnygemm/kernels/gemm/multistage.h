// The kernel for many tokens, where gemm/warp_specialized.h cannot serve. The weight is still the A operand, from the same
// rings as in the skinny kernel.
//
// Each warp owns kStrips strips of 16 rows, and the block shares a ring of x. A cluster splits K. Without one, a block
// takes several jobs, and starts the copies of the next before it finishes the last. Where copies do not run in the
// background, it takes one.
#pragma once

#include "pipeline/dense_loader.h"
#include "pipeline/packed_loader.h"
#include "epilogue/staged.h"
#include "pipeline/step.h"
#include "pipeline/mma_sync.h"

#ifndef SG_AMD
#include "tile/group_engine.h"
#endif

namespace sg {

template <class C>
class GroupEngine;

template <class C, class Ring, class Engine>
SG_DEVICE void multiply_tiles(const TileArgs& args) {
  const u32 lane = fragment_thread() % kLanes, warp = warp_uniform(fragment_thread() / kLanes);
  const u32 cluster = C::kMostSplit == 1 ? block_x() : block_x() / args.split, jobs = args.row_tiles * args.token_tiles;
  const u32 rank = C::kMostSplit == 1 ? 0 : block_x() - cluster * args.split;
  const u32 ring = warp_uniform(shared_memory() + args.weights_at + warp * C::kDepth * C::kWeightSlotBytes);
  // The first slots of a `Weight` are read while the previous kernel still runs. All else may be that kernel's output.
  constexpr u32 kEarly = C::kInGroups ? C::kEarly : 0;
  const Cursor<C> start(args, rank);
  Engine engine(args, warp, lane, start);
  Accumulators<C> totals;
  constexpr bool kOneJob = kIsa != Isa::nvidia;

  SG_NO_UNROLL
  for (u32 index = cluster, done = jobs;; done = index, index += grid_x()) {
    const bool is_live = kOneJob || index < jobs;
    const WorkTile<C> job(args, is_live ? index : 0);
    const Ring weights(args.linear, ring, job.first_strip + warp * C::kStrips, lane);
    Cursor<C> next = start;
    const auto fetch = [&](u32 slot) {
      if (next.is_live()) {
        weights.fetch(slot, next.step);
        engine.fetch(next.step);
        next.advance();
      }
      cp_async_commit();
    };
    const auto fill = [&](u32 slot, u32 end) {
      SG_NO_UNROLL
      for (; slot != end; slot++) fetch(slot);
    };

    if (done < jobs) sync_block();
    if (is_live) {
      fill(0, kEarly);
      if (done == jobs) {
        engine.open();
        grid_dependency_wait();
        launch_dependents();
      }
      engine.begin(job.first_token, start);
      fill(kEarly, C::kDepth);
    }
    if (done < jobs) {
      const WorkTile<C> last(args, done);
      StagedEpilogue<C>(args, last.first_strip).run(totals, last.first_token, rank);
    }
    if (!is_live) break;

    const TokenScales<C> x_scales(args, job.first_token, warp, lane);
    PipelineState<C::kDepth> slot;
    SG_NO_UNROLL
    for (u32 worker = 0; worker < C::kChains; worker++) {
      Accumulators<C> sums = {};
      SG_NO_UNROLL
      for (u32 step = start.step + worker; step < start.steps; step += start.stride) {
        cp_async_wait<C::kDepth - 1>();
        sync_warp();
        multiply_step<C>(weights, slot.index, engine, x_scales, step, sums, [&] {
          sync_warp();
          fetch(slot.index);
          engine.refill();
        });
        engine.advance();
        slot.advance();
      }
      if constexpr (!C::kInSpans) engine.settle(sums);
      for_each_sum<C>([&](u32 s, u32 t, u32 i) {
        totals[s][t][i] = C::kChains == 1 || worker == 0 ? sums[s][t][i] : totals[s][t][i] + sums[s][t][i];
      });
    }
    // Every slot has the scale of the row.
    if constexpr (C::kBits > 0 && !C::kRounds && !C::kInSpans)
      for_each_sum<C>([&](u32 s, u32 t, u32 i) { totals[s][t][i] *= weights.slices(0, s).span(0).scale(i / 2); });
    if constexpr (kOneJob) {
      sync_block();
      return StagedEpilogue<C>(args, job.first_strip).run(totals, job.first_token, rank);
    }
  }
}

template <class C>
SG_DEVICE void tile(const TileArgs& args) {
  using Engine = Either<C::kInGroups, GroupEngine<C>, WarpEngine<C>>;
  multiply_tiles<C, Either<C::kBits == 0, DenseLoader<C>, PackedLoader<C>>, Engine>(args);
}

}  // namespace sg
