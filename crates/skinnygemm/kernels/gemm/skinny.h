// The decode kernel: streams the weight once, as the A operand of the matrix instruction, against a few tokens.
//
// A cluster of kSplit blocks owns kStrips strips of 16 rows. Its warps take the steps of K in turn, each through
// rings of its own, so the main loop has no barrier wider than a warp. The order of summation depends on kStep,
// kWarps and kSplit alone.
#pragma once

#include "pipeline/dense_loader.h"
#include "pipeline/packed_loader.h"
#include "pipeline/mma_skinny.h"
#include "epilogue/split_k.h"

namespace sg {

// Mirrors `gpu::args::SkinnyArgs`.
struct SkinnyArgs {
  // Twins take as many steps as each other, so the last one may lie past K.
  u32 warp_bytes, steps;
  LinearArgs linear;
};

template <class C, class WeightRing>
SG_DEVICE void stream_weights(const SkinnyArgs& skinny) {
  constexpr u32 kStride = C::kSplit * C::kWarps, kTokens = C::kTokenFragments * kFragmentTokens;
  const LinearArgs& args = skinny.linear;
  const u32 lane = fragment_thread() % kLanes, warp = warp_uniform(fragment_thread() / kLanes);
  const u32 rank = block_x() % C::kSplit;
  const u32 first_strip = block_x() / C::kSplit * C::kStrips, first_step = rank * C::kWarps + warp;
  const u32 first_token = block_y() * kTokens, tokens = min(args.m - first_token, kTokens);
  const u32 rings = warp_uniform(shared_memory() + warp * skinny.warp_bytes);

  // The first slots of a `Weight` are read while the previous kernel still runs. All else may be that kernel's output.
  const WeightRing weights(args, rings, first_strip, lane);
  SG_UNROLL
  for (u32 slot = 0, step = first_step; slot < C::kDepth; slot++, step += kStride)
    if (int(slot) < int(C::kEarly) && step < skinny.steps) weights.fetch(slot, step);
  const SplitKEpilogue<C> reduction(skinny.warp_bytes, tokens, rank);
  const TokenRing<C> x(args, rings + C::kDepth * C::kWeightSlotBytes, first_token, tokens, lane);
  grid_dependency_wait();
  // Not sooner: the next kernel's weights would queue ahead of this one's x.
  launch_dependents();
  SG_UNROLL
  for (u32 slot = 0, step = first_step; slot < C::kDepth; slot++, step += kStride) {
    if (step < skinny.steps) {
      x.fetch(slot, step);
      if (int(slot) >= int(C::kEarly)) weights.fetch(slot, step);
    }
    cp_async_commit();
  }

  Accumulators<C> sums = {};
  SG_NO_UNROLL
  for (u32 phase = first_step; phase < skinny.steps; phase += C::kDepth * kStride) {
    SG_UNROLL
    for (u32 slot = 0; slot < C::kDepth; slot++) {
      const u32 step = phase + slot * kStride, next = step + C::kDepth * kStride;
      if (step >= skinny.steps) break;
      TokenOperands<C> operands;
      x.load_scales(step, operands);
      cp_async_wait<C::kDepth - 1>();
      sync_warp();
      x.read(slot, operands);
      multiply(weights, slot, operands, sums);
      sync_warp();
      if (next < skinny.steps) {
        x.fetch(slot, next);
        weights.fetch(slot, next);
      }
      cp_async_commit();
    }
  }

  reduction.run(args, sums, first_strip / kParts<C> * kStripRows, first_token);
}

template <class C>
SG_DEVICE void skinny(const SkinnyArgs& args) {
  if constexpr (C::kBits == 0) stream_weights<C, DenseLoader<C>>(args);
  else stream_weights<C, PackedLoader<C>>(args);
}

}  // namespace sg
