// Adds up the sorted rows of each token's pairs, in the order of its choices, and rounds the sum.
#pragma once

#include "epilogue/epilogue.h"

namespace sg {

// Mirrors `gpu::args::CombineArgs`.
struct CombineArgs {
  const u8* rows;
  // The rows of `terms` are whole vectors. The bias has a row for each expert.
  Matrix terms, out, bias, residual;
  u32 n, pairs_per_row;
  RowAxes out_axes, residual_axes;
  Routing routing;
};

// A block takes a piece of one row of the result, and each thread a vector of the terms.
template <class C>
SG_DEVICE void combine(const CombineArgs& args) {
  constexpr u32 kSize = size_of(C::kTerm), kCount = sizeof(Vector) / kSize;
  const u32 first = (block_y() * C::kWarps * kLanes + thread_index()) * kCount, row = block_x();
  const u32 first_pair = row * args.pairs_per_row, end = first_pair + args.pairs_per_row;
  const int count = args.n - first;
  grid_dependency_wait();
  launch_dependents();
  if (count <= 0) return;

  float totals[kCount];
  for (float& total : totals) total = -0.0f;
  SG_NO_UNROLL
  for (u32 pair = first_pair; pair < end; pair += C::kTogether) {
    u32 rows[C::kTogether];
    Elements<kSize, kCount> terms[C::kTogether] = {};
    SG_UNROLL
    for (u32 j = 0; j < C::kTogether; j++) rows[j] = pair + j < end ? load<u32>(args.rows + u64(pair + j) * 4) : kNone;
    SG_UNROLL
    for (u32 j = 0; j < C::kTogether; j++)
      if (rows[j] != kNone) terms[j].load_from(args.terms.data + rows[j] * args.terms.row_stride + u64(first) * kSize);
    SG_UNROLL
    for (u32 j = 0; j < C::kTogether; j++) {
      if (pair + j >= end) break;
      float term[kCount];
      SG_UNROLL
      for (u32 i = 0; i < kCount; i++) term[i] = to_float<C::kTerm>(terms[j].get(i));
      if (args.bias.data && rows[j] != kNone) {
        const i64 offset = args.routing.expert_of(pair + j) * args.bias.row_stride;
        add_weighted_bias(args.bias, offset, args.routing.weight_of(pair + j), first, count, term);
      }
      SG_UNROLL
      for (u32 i = 0; i < kCount; i++) totals[i] += term[i];
    }
  }
  add_matrix<1, kCount>(args.residual, args.residual_axes, {row}, first, count, [&](u32 i) -> float& { return totals[i]; });

  const i64 stride = args.out.column_stride;
  u8* out = row_of(args.out, args.out_axes, row) + first * stride;
  if (stride == size_of(C::kOut) && count >= int(kCount) && u64(out) % (kCount * size_of(C::kOut)) == 0) {
    Elements<size_of(C::kOut), kCount> rounded = {};
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) rounded.set(i, from_float<C::kOut>(totals[i]));
    rounded.store_to(out);
  } else {
    store_rounded<C::kOut>(out, stride, count, totals);
  }
}

}  // namespace sg
