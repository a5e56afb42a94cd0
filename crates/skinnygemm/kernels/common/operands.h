// The arguments of the linear kernels. These structs mirror `gpu::args`; strides are in bytes.
#pragma once

#include "common/norm.h"
#include "common/routing.h"

namespace sg {

// The planes of a quantized `Weight` beside its codes (see `weight::layout`).
struct Planes {
  const u8* scales;
  const u8* zeros;
};

// The planes that few formats have. They come later among the arguments.
struct MorePlanes {
  const u8* offsets;
  const u8* high;
  i64 high_pitch;
  const u8* super_scales;
  const u8* super_offsets;
};

// In the order of `ops::Curve`.
enum class Activation : u32 { none, relu, gelu, gelu_tanh, silu, relu2 };

// For an activation that has no such numbers, these change nothing.
struct Swiglu {
  float alpha, beta, limit, padding;
};

// What a call on a stack of experts has beside the operands of the first expert.
struct ExpertArgs {
  // From one expert to the next: the bytes of its codes or rows, and of its bias, and the rows of its stack.
  i64 weight_stride, bias_stride;
  u32 rows;
  // The pairs that take the same row of x.
  u32 pairs_per_row;
  // Once the pairs are sorted: the table of `SortedTile`s, and the router weight of each row if that multiplies it.
  const u8 *tiles, *row_weights;
  Routing routing;
};

// What a kernel that fuses the prologue has beside the caller's x.
struct PrologueArgs {
  Norm norm;
  // For an act-order weight: the column of x that each of its own meets, as u32.
  const u8* columns;
  // The columns of that x.
  u32 k, padding;
};

// What every call reads comes first, to share cache lines. `m` is the rows of x. For a quantized weight, `weight.data` is the codes and
// `weight.row_stride` the distance between strips.
struct LinearArgs {
  u32 m, n, k, groups;
  Planes planes;
  Matrix weight, x, out, bias;
  MorePlanes more;
  // The columns of x that share a scale, or 0 where a row has one.
  u32 x_group;
  Activation activation;
  Matrix residual;
  Factor x_scale, weight_scale, out_scale;
  RowAxes x_axes, out_axes, bias_axes, x_scale_axes, residual_axes;
  Swiglu swiglu;
  PrologueArgs prologue;
  ExpertArgs experts;
};

}  // namespace sg
