// The tile kernel with a division of labour, for Hopper: one warp has the copy engine bring both operands, and groups
// of four warps do nothing but decode and multiply.
#pragma once

#include "arch/feeding.h"
#include "pipeline/producer.h"
#include "fed/weights.h"
#include "pipeline/consumers.h"
#include "epilogue/tma_store.h"
#include "epilogue/staged.h"

namespace sg {

// Brings what the epilogue reads into the caches, while the first stage is on its way.
template <class C>
SG_DEVICE void warm_epilogue(const LinearArgs& args, WorkTile<C> job) {
  constexpr u32 kOutputs = C::kWarps * C::kStrips * kStripRows / kParts<C>, kTokens = RingOfX<C>::kTokens;
  const u32 token = min(job.first_token + thread_index() % kTokens, args.m - 1);
  const u32 column = job.first_strip / kParts<C> * kStripRows + thread_index() * 4 % kOutputs;
  const Epilogue<C, 1, true> epilogue(args, column);
  Run<C, 1> run;
  run[0][0] = run[kParts<C> - 1][0] = 1;
  epilogue.scale(token, epilogue.scale_of(token), run);
  // The assembler would drop loads that nothing depends on.
  SG_UNROLL
  for (u32 part = 0; part < kParts<C>; part++)
    if (as_bits(run[part][0]) == 1) grid_dependency_wait();
}

template <class C>
SG_DEVICE void work(const FedArgs& fed, u32 warp, u32 lane) {
  const TileArgs& args = fed.tile;
  Either<C::kInSpans, SpanConsumer<C>, StepConsumer<C>> worker(lane);
  grid_dependency_wait();
  SG_NO_UNROLL
  for (TileScheduler<C> scheduler(args); scheduler.is_live(); scheduler.advance()) {
    const WorkTile<C> job = scheduler.job();
    const Either<C::kBits == 0, FedRows<C>, FedCodes<C>> weights(args, job.first_strip, warp, lane);
    if (scheduler.is_first()) warm_epilogue<C>(args.linear, job);
    Accumulators<C> sums = {};
    worker.run(weights, TokenScales<C>(args, job.first_token, warp, lane), scheduler.steps(), sums);

    // Accumulators that take the place of the rings wait until all are done with those.
    if (!C::kTmaStores || args.sums_at == 0) sync_workers<C>();
    if constexpr (C::kTmaStores) TmaEpilogue<C>(fed, warp, lane).run(sums, job);
    else StagedEpilogue<C>(args, job.first_strip).run(sums, job.first_token, scheduler.rank);
  }
  if constexpr (C::kTmaStores) TmaEpilogue<C>(fed, warp, lane).close();
}

// The helpers come behind the kWarps that work. Where they are a whole group, it hands its registers to the others.
template <class C>
SG_DEVICE void fed(const FedArgs& args) {
  const u32 lane = thread_index() % kLanes, warp = warp_uniform(thread_index() / kLanes);
  Producer<C> producer(args);
  if (warp == C::kWarps) producer.open();
  if (warp == 0 && elect_one()) mbarrier_init<C::kStages>(Stages<C>::empty(0), C::kWarps);
  if (C::kTmaStores && warp == 1 && elect_one()) prefetch_tensor_map(args.out_map);
  sync_block();
  if (warp < C::kWarps) {
    if constexpr (C::kProducerWarps == 4) setmaxnreg_inc<C::kConsumerRegisters>();
    work<C>(args, warp, lane);
  } else {
    if constexpr (C::kProducerWarps == 4) setmaxnreg_dec<C::kProducerRegisters>();
    if (warp == C::kWarps) producer.run();
    // The finisher's two barriers count every thread.
    if constexpr (C::kMostSplit > 1) cluster_arrive(), cluster_wait(), cluster_arrive(), cluster_wait();
  }
}

}  // namespace sg
