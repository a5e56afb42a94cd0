// Casts and quantizers. A thread takes kUnroll items of kWidth elements, and has all their loads in flight at once.
#pragma once

#include "common/quantizer.h"
#include "common/walk.h"

namespace sg {

// Mirrors `gpu::args::ConvertArgs`. The operands are x, the result, the scale and the zero point.
struct ConvertArgs {
  u8* data[4];
  u64 items, line;
  // The scale, where that is a number and no operand.
  float scale;
  u32 padding;
  Walk<4> walk;
};

template <class C>
SG_DEVICE Grid load_grid(const ConvertArgs& args, const i64 (&at)[4], u32 element) {
  const auto place = [&](u32 i) {
    return args.data[i] + at[i] + element * (args.walk.axes[0].strides[i] / i64(C::kWidth));
  };
  Grid grid = {args.scale, 0.0f};
  if constexpr (C::kHasScales) grid.scale = load_as_float<C::kScale>(place(2));
  if constexpr (C::kHasZeros) grid.zero = load_as_float<C::kCode>(place(3));
  return grid;
}

// Converts element by element what is rare: the end of a line, or an extreme scale.
template <class C>
SG_DEVICE void convert_singly(const ConvertArgs& args, const i64 (&at)[4], u32 count) {
  constexpr u32 kIn = size_of(C::kIn), kOut = size_of(C::kOut);
  SG_NO_UNROLL
  for (u32 i = 0; i < count; i++) {
    const auto bits = load<Word<kIn>>(args.data[0] + at[0] + i * kIn);
    store(args.data[1] + at[1] + i * kOut, convert_one<C>(bits, load_grid<C>(args, at, i)));
  }
}

template <class C>
SG_DEVICE void convert(const ConvertArgs& args) {
  constexpr u32 kThreads = C::kWarps * kLanes, kIn = size_of(C::kIn), kOut = size_of(C::kOut);
  constexpr bool kSharesScale = C::kQuantizes && C::kUniform && C::kWidth > 1;
  const u64 first = u64(block_x()) * kThreads * C::kUnroll + thread_index();
  launch_dependents();
  grid_dependency_wait();

  Elements<kIn, C::kWidth> in[C::kUnroll];
  Grid grids[C::kUnroll];
  i64 at[C::kUnroll][4] = {};
  u32 counts[C::kUnroll] = {};
  if constexpr (C::kFlat) grids[0] = load_grid<C>(args, at[0], 0);
  SG_UNROLL
  for (u32 u = 0; u < C::kUnroll; u++) {
    u64 place = first + u * kThreads;
    if (place >= args.items) break;
    if constexpr (C::kFlat) at[u][0] = place * (kIn * C::kWidth), at[u][1] = place * (kOut * C::kWidth);
    else place = args.walk.advance(place, at[u]);
    const u64 left = args.line - place * C::kWidth;
    counts[u] = C::kWidth == 1 || left >= C::kWidth ? C::kWidth : left;
    if (counts[u] == C::kWidth) in[u].load_from(args.data[0] + at[u][0]);
    if constexpr (C::kUniform && !C::kFlat) grids[u] = load_grid<C>(args, at[u], 0);
  }

  Reciprocal reciprocal = {};
  SG_UNROLL
  for (u32 u = 0; u < C::kUnroll; u++) {
    if (counts[u] == 0) break;
    const Grid& grid = grids[C::kFlat ? 0 : u];
    if (kSharesScale && (u == 0 || !C::kFlat)) reciprocal = {1.0f / grid.scale};
    if (counts[u] < C::kWidth || (kSharesScale && !Reciprocal::serves(grid.scale))) {
      convert_singly<C>(args, at[u], counts[u]);
      continue;
    }
    Elements<kOut, C::kWidth> out;
    SG_UNROLL
    for (u32 i = 0; i < C::kWidth; i++) {
      if constexpr (kSharesScale) out.set(i, convert_one<C>(in[u].get(i), grid, reciprocal));
      else out.set(i, convert_one<C>(in[u].get(i), C::kUniform ? grid : load_grid<C>(args, at[u], i)));
    }
    out.store_to(args.data[1] + at[u][1]);
  }
}

}  // namespace sg
