// The RMS norm of x as a launch of its own. A block takes a row, and each of its warps a chunk at a time.
#pragma once

#include "common/norm.h"

namespace sg {

// Mirrors `gpu::args::NormArgs`. The rows of `out` are whole vectors.
struct NormArgs {
  Matrix x, out;
  // Contiguous, and of the type of x.
  const u8* residual;
  Norm norm;
  u32 k, padding;
  RowAxes x_axes;
};

// Columns past K are zero.
template <class C, Type kType>
SG_DEVICE LaneColumns<kType> load_columns(const u8* row, i64 stride, u32 first, u32 k) {
  LaneColumns<kType> columns;
  SG_UNROLL
  for (u32 part = 0; part < columns.kVectors; part++, first += columns.kPerVector) {
    if constexpr (!C::kVectors) columns.parts[part].gather(row + first * stride, stride, k - first);
    else if (first < k) columns.parts[part].load_from(row + first * u64(columns.kSize));
  }
  return columns;
}

template <class C>
SG_DEVICE void normalize(const NormArgs& args) {
  constexpr u32 kRoundColumns = C::kWarps * kChunkColumns;
  const u32 own = thread_index() * kLaneColumns;
  const Matrix& gains = args.norm.gain;
  const u8* row = row_of(args.x, args.x_axes, block_x());
  const auto load_x = [&](u32 first) { return load_columns<C, C::kX>(row, args.x.column_stride, first + own, args.k); };
  const auto load_gain = [&](u32 first) {
    return load_columns<C, C::kGain>(gains.data, gains.column_stride, first + own, args.k);
  };
  const auto load_residual = [&](u32 first) {
    constexpr u32 kSize = size_of(C::kX);
    if constexpr (!C::kResidual) return LaneColumns<C::kX>{};
    else return load_columns<C, C::kX>(args.residual + u64(block_x()) * args.k * kSize, kSize, first + own, args.k);
  };
  if (own < args.k) prefetch(gains.data + own * gains.column_stride);
  launch_dependents();
  grid_dependency_wait();

  // Most rows take one round, whose columns stay in registers.
  auto x = load_x(0), residual = load_residual(0);
  auto gain = load_gain(0);
  float squares = 0;
  SG_NO_UNROLL
  for (u32 first = 0; first < args.k; first += kRoundColumns) {
    const float of_chunk = across_lanes<kLanes>({squares_of(first ? load_x(first) : x)}, Plus{});
    if (first) sync_block();
    if (thread_index() % kLanes == 0) shared<float>(shared_memory() + thread_index() / kLanes * 4) = of_chunk;
    sync_block();
    SG_UNROLL
    for (u32 warp = 0; warp < C::kWarps; warp++) squares += shared<float>(shared_memory() + warp * 4);
  }

  const float factor = args.norm.factor(squares);
  u8* out = args.out.data + block_x() * args.out.row_stride;
  SG_NO_UNROLL
  for (u32 first = 0; first + own < args.k; first += kRoundColumns) {
    if (first) x = load_x(first), gain = load_gain(first), residual = load_residual(first);
    const auto sum = [&](u32 i) { return fma(x[i] * factor, gain[i], residual[i]); };
    const auto result = C::kResidual ? rounded_columns<C::kX>(sum) : normalized(x, factor, gain);
    SG_UNROLL
    for (u32 part = 0, column = first + own; part < x.kVectors; part++, column += x.kPerVector)
      if (column < args.k) result.parts[part].store_to(out + column * u64(x.kSize));
  }
}

}  // namespace sg
