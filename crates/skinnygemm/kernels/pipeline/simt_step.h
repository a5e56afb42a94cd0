// The shape of a step of the SIMT kernel, which its loaders share.
#pragma once

#include "format/reader.h"

namespace sg {

// The block widens a step of x into shared memory, and each warp a patch of the weight into registers.
template <class C>
struct SimtStep {
  static constexpr u32 kThreads = C::kWarps * kLanes, kColumns = C::kStripWarps * kPatchColumns;
  // The neighbouring columns that a lane has. The four lanes of a quad take such runs in turn.
  static constexpr u32 kRun = C::kElement == Element::dense ? sizeof(Vector) / size_of(C::kCode) : kPatchRun;

  // Where shared memory has a column of the step, so that a vector there meets four values of a lane in their order.
  static SG_DEVICE u32 place(u32 column) {
    const u32 within = column % kPatchColumns, value = within / (4 * kRun) * kRun + within % kRun;
    return column - within + value / 4 * 16 + within / kRun % 4 * 4 + value % 4;
  }

  // The way back.
  static SG_DEVICE u32 column_at(u32 place) {
    const u32 within = place % kPatchColumns, value = within / 16 * 4 + within % 4;
    return place - within + (value / kRun * 4 + within / 4 % 4) * kRun + value % kRun;
  }
};

}  // namespace sg
