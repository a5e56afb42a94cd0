// Puts the columns of x in the order of an act-order weight, a column of a few rows to a thread.
#pragma once

#include "common/operands.h"

namespace sg {

// Mirrors `gpu::args::GatherArgs`.
struct GatherArgs {
  Matrix x, out;
  RowAxes x_axes;
  const u8* columns;
  u32 m, k;
};

template <class C>
SG_DEVICE void gather(const GatherArgs& args) {
  using Element = Word<C::kSize>;
  const u32 place = block_x() * C::kWarps * kLanes + thread_index();
  const u32 column = place < args.k ? load_constant<u32>(args.columns + u64(place) * 4) : 0;
  launch_dependents();
  grid_dependency_wait();
  for (u32 first = block_y() * C::kRows; first < args.m && place < args.k; first += grid_y() * C::kRows) {
    Element values[C::kRows] = {};
    SG_UNROLL
    for (u32 i = 0; i < C::kRows; i++)
      if (column != ~0u && first + i < args.m)
        values[i] = load<Element>(row_of(args.x, args.x_axes, first + i) + column * args.x.column_stride);
    SG_UNROLL
    for (u32 i = 0; i < C::kRows; i++)
      if (first + i < args.m) store(args.out.data + (first + i) * args.out.row_stride + u64(place) * C::kSize, values[i]);
  }
}

}  // namespace sg
