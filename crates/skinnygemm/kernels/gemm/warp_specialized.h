// The kernel for many tokens on Hopper. A producer warp has TMA bring both operands, and consumer warpgroups do nothing
// but dequantize and multiply. Where a work tile has too few rows to keep a multiprocessor busy, several such teams
// split K.
#pragma once

#include "epilogue/staged.h"
#include "epilogue/tma_store.h"
#include "pipeline/mma_wgmma.h"

namespace sg {

// Brings what the epilogue reads into the caches, while the first stage is on its way.
template <class C>
SG_DEVICE void warm_epilogue(const LinearArgs& args, WorkTile<C> tile) {
  constexpr u32 kOutputs = C::kTileStrips * kStripRows / kParts<C>;
  const u32 token = min(tile.first_token + thread_index() % C::kTileTokens, args.m - 1);
  const Epilogue<C, 1, true> epilogue(args, tile.expert, tile.first_output() + thread_index() * 4 % kOutputs);
  Run<C, 1> run;
  run[0][0] = run[kParts<C> - 1][0] = 1;
  epilogue.scale(token, epilogue.scale_of(token), run);
  // The assembler would drop loads that nothing depends on.
  SG_UNROLL
  for (u32 part = 0; part < kParts<C>; part++)
    if (as_bits(run[part][0]) == 1) grid_dependency_wait();
}

template <class C>
constexpr u32 kTeamWarps = C::kWarps / C::kTeams;

template <class C>
SG_DEVICE void consume(const TmaArgs& tma, u32 warp, u32 lane) {
  const GemmArgs& args = tma.gemm;
  const u32 team = C::kTeams > 1 ? warp / kTeamWarps<C> : 0;
  Either<C::kScaling == Scaling::spans, SpanConsumer<C>, StepConsumer<C>> consumer(team, lane);
  grid_dependency_wait();
  SG_NO_UNROLL
  for (TileScheduler<C> scheduler(args); scheduler.is_live(); scheduler.advance()) {
    const WorkTile<C> tile = scheduler.tile();
    const StagedWeights<C> weights(args.linear, tile, warp - team * kTeamWarps<C>, lane);
    if (scheduler.is_first()) warm_epilogue<C>(args.linear, tile);
    const XScales<C> x_scales(args.linear, tile, warp, lane);
    Accumulators<C> totals;
    scheduler.sum_chains(totals, team,
                         [&](StepCursor<1> at, Accumulators<C>& sums) { consumer.run(weights, x_scales, at, sums); });

    // Results that take the place of the stages wait until every consumer is done with those.
    if (!C::kTmaStores || args.staging_at == 0) sync_consumers<C>();
    if constexpr (C::kTmaStores) TmaEpilogue<C>(args, tma.out, warp, lane).run(totals, tile);
    else StagedEpilogue<C>(args, tile, scheduler.rank).run(totals);
  }
  if constexpr (C::kTmaStores) TmaEpilogue<C>(args, tma.out, warp, lane).wait();
}

// The producers are the first warps behind the consumers. Where they have a whole warpgroup, that hands its registers
// to those.
template <class C>
SG_DEVICE void warp_specialized(const TmaArgs& args) {
  using Barriers = StageBarriers<C>;
  const u32 lane = thread_index() % kLanes, warp = warp_uniform(thread_index() / kLanes);
  const bool produces = warp - C::kWarps < C::kTeams;
  Producer<C> producer(args, C::kTeams > 1 ? warp - C::kWarps : 0);
  if (produces) producer.start();
  if (warp == 0 && elect_one())
    mbarrier_init<C::kTeams * C::kStages, Barriers::kPitch>(Barriers::empty(0), kTeamWarps<C>);
  if (C::kTmaStores && warp == 1 && elect_one()) prefetch_tensor_map(args.out);
  sync_block();
  if (warp < C::kWarps) {
    if constexpr (C::kProducerWarps == 4) setmaxnreg_inc<C::kConsumerRegisters>();
    consume<C>(args, warp, lane);
  } else {
    if constexpr (C::kProducerWarps == 4) setmaxnreg_dec<C::kProducerRegisters>();
    if (produces) producer.run();
    // The cluster barrier of the staged epilogue counts every thread.
    if constexpr (C::kMostSplit > 1) cluster_arrive(), cluster_wait();
  }
}

}  // namespace sg
