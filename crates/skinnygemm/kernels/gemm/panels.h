// The kernels around a BLAS call: operands into plain panels, and f32 results out through the epilogue.
#pragma once

#include "epilogue/epilogue.h"
#include "format/reader.h"

namespace sg {

// Mirrors `gpu::args::PanelArgs`.
struct PanelArgs {
  LinearArgs linear;
  u8* panel;
  i64 pitch;
  // The part of the problem that the panel covers: tokens for x, rows for the weight, both for the result.
  u32 first_token, tokens, first_row, rows;
  // From the sums of a gate to those that it multiplies.
  i64 part_bytes;
};

// Writes rows of x (C::kStagesX) or of the weight to a row-major panel of C::kPanel, a patch to a warp.
// The panel is whole patches wide and whole strips high.
template <class C>
SG_DEVICE void stage(const PanelArgs& args) {
  constexpr u32 kRowBytes = kPatchColumns * size_of(C::kPanel), kRowVectors = kRowBytes / sizeof(Vector);
  constexpr u32 kPitch = kRowBytes + sizeof(Vector);  // The padding spreads a column over the banks.
  const LinearArgs& linear = args.linear;
  const u32 lane = thread_index() % kLanes, warp = thread_index() / kLanes;
  const u32 first_column = (block_x() * C::kWarps + warp) * kPatchColumns, strip = block_y();
  grid_dependency_wait();
  if (first_column >= linear.k) return;

  Patch patch;
  if constexpr (C::kStagesX)
    patch = read_dense<C::kDense>(linear.x, linear.x_axes, linear.m, linear.k, args.first_token + strip * kStripRows,
                                  first_column, lane);
  else patch = read_weight<C, C::kPanel != Type::f32>(linear, args.first_row / kStripRows + strip, first_column, lane);

  if constexpr (C::kXGroup > 0) {
    SG_UNROLL
    for (u32 upper = 0; upper < 2; upper++) {
      const u32 token = min(args.first_token + strip * kStripRows + lane / 4 + 8 * upper, linear.m - 1);
      const u8* scales = linear.x_scale.row(linear.x_scale_axes, token);
      SG_UNROLL
      for (u32 i = 0; i < kPatchValues; i++)
        patch.value[upper][i] *=
            linear.x_scale.at(scales, min(first_column + patch_column(lane, i), linear.k - 1) / C::kXGroup);
    }
  }

  // Through shared memory, so that the stores are whole lines.
  const u32 rows = shared_memory() + warp * kStripRows * kPitch;
  SG_UNROLL
  for (u32 upper = 0; upper < 2; upper++) {
    SG_UNROLL
    for (u32 i = 0; i < kPatchValues; i += 2) {
      const u32 to = rows + (lane / 4 + 8 * upper) * kPitch + patch_column(lane, i) * size_of(C::kPanel);
      const float* pair = &patch.value[upper][i];
      if constexpr (C::kPanel == Type::f32) shared<u64>(to) = as_bits(pair[0]) | u64(as_bits(pair[1])) << 32;
      else shared<u32>(to) = to_halves<C::kPanel>(pair[0], pair[1]);
    }
  }
  sync_warp();
  u8* panel = args.panel + strip * kStripRows * args.pitch + u64(first_column) * size_of(C::kPanel);
  SG_UNROLL
  for (u32 pass = 0; pass < kStripRows * kRowVectors / kLanes; pass++) {
    const u32 i = pass * kLanes + lane, row = i / kRowVectors, offset = i % kRowVectors * sizeof(Vector);
    store(panel + row * args.pitch + offset, shared<Vector>(rows + row * kPitch + offset));
  }
}

// Finishes a panel of f32 sums, an element to a thread.
template <class C>
SG_DEVICE void finish_panel(const PanelArgs& args) {
  const u32 row = block_x() * C::kWarps * kLanes + thread_index(), token = block_y();
  grid_dependency_wait();
  if (row >= args.rows) return;
  Run<C, 1> sum;
  SG_UNROLL
  for (u32 part = 0; part < kParts<C>; part++)
    sum[part][0] = load<float>(args.panel + part * args.part_bytes + token * args.pitch + row * sizeof(float));
  finish<C>(args.linear, args.first_token + token, args.first_row + row, sum);
}

}  // namespace sg
