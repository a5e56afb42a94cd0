// Copies the row of x that each pair takes, and its scales, to the pair's place among the sorted rows.
#pragma once

#include "common/routing.h"

namespace sg {

// Mirrors `gpu::args::PermuteArgs`.
struct PermuteArgs {
  const u8* rows;
  // For an act-order stack, the `k` columns of x that each expert takes.
  const u8* columns;
  Matrix x, out, scales, out_scales;
  u32 k, groups, pairs_per_row, padding;
  RowAxes x_axes, scale_axes;
  Routing routing;
};

// Calls `each(pair, row)` for the block's pairs that have an expert.
template <class Each>
SG_DEVICE void for_each_row(const PermuteArgs& args, Each each) {
  for (u32 pair = block_x() * args.pairs_per_row; pair < (block_x() + 1) * args.pairs_per_row; pair++)
    if (const u32 row = load<u32>(args.rows + u64(pair) * sizeof(u32)); row != kNone) each(pair, row);
}

// A block takes one row of x.
template <class C>
SG_DEVICE void permute(const PermuteArgs& args) {
  constexpr u32 kThreads = C::kWarps * kLanes;
  using Item = Either<C::kVectors, Vector, Word<C::kSize>>;
  const u32 items = args.k / (sizeof(Item) / C::kSize);
  const u8* from = row_of(args.x, args.x_axes, block_x());
  const i64 stride = C::kVectors ? sizeof(Item) : args.x.column_stride;
  grid_dependency_wait();
  launch_dependents();

  for (u32 i = thread_index(); i < items; i += kThreads) {
    const Item item = C::kReorders ? Item{} : load<Item>(from + i * stride);
    for_each_row(args, [&](u32 pair, u32 row) {
      Item own = item;
      if constexpr (C::kReorders) {
        const u32 column = load_constant<u32>(args.columns + (u64(args.routing.expert_of(pair)) * args.k + i) * 4);
        if (column != kNone) own = load<Item>(from + column * stride);
      }
      store(args.out.data + row * args.out.row_stride + u64(i) * sizeof(Item), own);
    });
  }
  for (u32 i = thread_index(); i < args.groups; i += kThreads) {
    const float scale = Factor{args.scales}.at(row_of(args.scales, args.scale_axes, block_x()), i);
    for_each_row(args, [&](u32, u32 row) { store(args.out_scales.data + row * args.out_scales.row_stride + i * 4, scale); });
  }
}

}  // namespace sg
