// How the SIMT kernel gets a step on AMD's GPUs. The next one is on its way to registers while this one is multiplied.
//
// The weight and x take turns: while either is widened, the other is in flight. There is no branch, so the compiler can
// count which loads each must wait for. What lies past K is loaded from `zeros`, or repeats the end and is masked.
#pragma once

#include "epilogue/epilogue.h"
#include "pipeline/amd/columns.h"
#include "pipeline/simt_step.h"
#include "pipeline/x_row.h"

namespace sg::amd {

// A warp's patch of a dense weight. Rows past N repeat the last one.
template <class C>
class DensePatch {
  static constexpr u32 kRun = SimtStep<C>::kRun, kRuns = kPatchValues / kRun;
  using Run = LoadedColumns<C::kCode, kRun, C::kWeightVectors ? Columns::vectors : Columns::strided>;

  const u32 k, own;
  const i64 stride;
  const u8* rows[2];
  Run runs[2][kRuns];

 public:
  SG_DEVICE DensePatch(const LinearArgs& args, u32 thread, u32 expert, u32 strip)
      : k(args.k), own(thread % 4 * kRun), stride(args.weight.column_stride) {
    SG_UNROLL
    for (u32 upper = 0; upper < 2; upper++) {
      const u32 row = min(strip * kStripRows + thread % kLanes / 4 + upper * 8, args.n - 1);
      rows[upper] = args.weight.data + row * args.weight.row_stride + expert * args.experts.weight_stride;
    }
  }

  SG_DEVICE void fetch(u32 first_column) {
    const u32 first = not_hoisted(first_column + own);
    SG_UNROLL
    for (u32 j = 0; j < 2 * kRuns; j++)
      runs[j % 2][j / 2] = Run::template of_row<C::kOwned>(rows[j % 2], stride, first + j / 2 * 4 * kRun, k);
  }

  SG_DEVICE void arrive() {
    SG_UNROLL
    for (u32 j = 0; j < 2 * kRuns; j++) runs[j % 2][j / 2].arrive();
  }

  SG_DEVICE Patch widen(u32) const {
    Patch patch;
    SG_UNROLL
    for (u32 j = 0; j < 2 * kPatchValues; j++) patch.value[j % 2][j / 2] = runs[j % 2][j / 2 / kRun].value(j / 2 % kRun);
    return patch;
  }
};

// The same of a quantized weight. Strips past N repeat the last one.
template <class C>
class PackedPatch {
  using P = Packed<C>;
  using Group = typename P::Group;
  // This many consecutive values of a lane are sure to share a group.
  static constexpr u32 kRun = C::kGroup % kPatchColumns == 0 ? kPatchValues : C::kGroup % kPatchRun == 0 ? kPatchRun : 1;

  // A copy, as the compiler would read the original again after each barrier.
  const LinearArgs args;
  const u32 strip, lane;
  PatchCodes<C> codes;
  Group groups[kPatchValues / kRun];

  // A register is the least that can be awaited.
  template <class T>
  static SG_DEVICE void await_field(T& field) {
    Either<sizeof(T) == 8, u64, u32> bits = field;
    await(bits);
    field = bits;
  }

  SG_DEVICE u32 within_k(u32 first_column) const { return min(first_column, (args.k - 1) & -kPatchColumns); }

 public:
  SG_DEVICE PackedPatch(const LinearArgs& args, u32 thread, u32 expert, u32 strip)
      : args(args),
        strip(strips_of_experts<C>(args, expert) + min(strip, (args.n - 1) / kStripRows)),
        lane(thread % kLanes) {}

  SG_DEVICE void fetch(u32 first_column) {
    codes = PatchCodes<C>(args, strip, within_k(first_column), lane);
    SG_UNROLL
    for (u32 i = 0; i < kPatchValues / kRun; i++)
      groups[i] = P::load_group(args, strip, P::group_of(args, first_column + patch_column(lane, i * kRun)), lane / 4);
  }

  SG_DEVICE void arrive() {
    codes.arrive();
    SG_UNROLL
    for (Group& group : groups) {
      await_field(group.scales.bits);
      if constexpr (C::kHasOffsets) await_field(group.offsets.bits);
      if constexpr (C::kHasZeros) await_field(group.zeros);
      if constexpr (C::kPerSuper > 0) await_field(group.super_scales.bits);
      if constexpr (C::kPerSuper > 0 && C::kHasOffsets) await_field(group.super_offsets.bits);
    }
  }

  SG_DEVICE Patch widen(u32 first_column) const {
    Patch patch;
    SG_UNROLL
    for (u32 j = 0; j < 2 * kPatchValues; j++) {
      const u32 upper = j % 2, i = j / 2;
      const Group& group = groups[i / kRun];
      float steps;
      if constexpr (kIsCodebook<C::kElement>) steps = entry_of<C::kElement>(codes.quartet(upper, i / 4), i % 4);
      else steps = value_of<C>(codes.at(upper, i), group.zero(upper));
      const float value = dequantize<C, false>(steps, group.scale(upper), group.offset(upper));
      patch.value[upper][i] = first_column + patch_column(lane, i) < args.k ? value : 0.0f;
    }
    return patch;
  }
};

// A thread's share of a step of x: vectors of four columns of one token. Tokens past M repeat the last one.
template <class C>
class WidenedX {
  using Step = SimtStep<C>;
  using Four = LoadedColumns<C::kX, 4, C::kXVectors ? Columns::vectors : Columns::strided>;
  // Where a step has fewer vectors than the block has threads, the last threads repeat the first ones.
  static constexpr u32 kPerToken = min(Step::kThreads / C::kTileTokens, Step::kColumns / 4);
  static constexpr u32 kVectors = Step::kColumns / 4 / kPerToken;
  static constexpr u32 kScales = C::kXGroup == 0 ? 0 : C::kXGroup % 4 ? 4 : 1;

  const u32 k, token, own;
  const i64 stride;
  const Matrix scale_matrix;
  const XRow<C> row;
  Four fours[kVectors];
  LoadedScale scales[kVectors][max(kScales, 1)];

  // From the thread's first vector to its `v`th.
  static SG_DEVICE u32 columns_before(u32 v) { return Step::column_at(v * kPerToken * 4); }

 public:
  SG_DEVICE WidenedX(const LinearArgs& args, u32 thread, u32 first_token)
      : k(args.k),
        token(thread / kPerToken % C::kTileTokens),
        own(thread % kPerToken * 4),
        stride(args.x.column_stride),
        scale_matrix(args.x_scale.values),
        row(XRow<C>::of(args, first_token + token)) {}

  SG_DEVICE void fetch(u32 first_column) {
    const u32 first = not_hoisted(first_column + Step::column_at(own));
    SG_UNROLL
    for (u32 v = 0; v < kVectors; v++) {
      const u32 column = first + columns_before(v);
      fours[v] = Four::template of_row<false>(row.values, stride, column, k);
      SG_UNROLL
      for (int i = 0; i < int(kScales); i++)
        scales[v][i] = LoadedScale::load(scale_matrix, row.scales, min(column + i, k - 1) / max(C::kXGroup, 1));
    }
  }

  SG_DEVICE void arrive() {
    SG_UNROLL
    for (Four& four : fours) four.arrive();
  }

  SG_DEVICE void store(u32 first_column) const {
    SG_UNROLL
    for (u32 v = 0; v < kVectors; v++) {
      const u32 column = first_column + Step::column_at(own) + columns_before(v);
      Words<4> widened;
      float scale = 1;
      SG_UNROLL
      for (u32 i = 0; i < 4; i++) {
        if (i < kScales) scale = scales[v][i].value(scale_matrix.type);
        // Zero times an infinite scale would be NaN.
        const float value = fours[v].value(i);
        widened.word[i] = as_bits(kScales == 0 ? value : column + i < k ? value * scale : 0.0f);
      }
      using X = typename C::Smem::X;
      write_lds({shared_memory() + X::at(0, token, own), X::offset(0, 0, v * kPerToken * 4)}, widened);
    }
  }
};

// It is used as NVIDIA's is. K must not be 0.
template <class C>
class SimtLoader {
  // What follows from the thread's index would otherwise hold registers from one work tile to the next.
  const u32 thread = not_hoisted(thread_index()), own_columns;
  Either<C::kElement == Element::dense, DensePatch<C>, PackedPatch<C>> weight;
  WidenedX<C> x;
  float shrinks[2];

 public:
  // On CDNA both sums of a token are one instruction, which cannot follow itself at once.
  static constexpr u32 kTokensTogether = min(C::kTileTokens, 2u);

  SG_DEVICE SimtLoader(const LinearArgs& args, u32 first_token, u32 expert, u32 strip, u32 own_patch)
      : own_columns(own_patch * kPatchColumns), weight(args, thread, expert, strip), x(args, thread, first_token) {
    SG_UNROLL
    for (u32 upper = 0; C::kShrinks && upper < 2; upper++) {
      const u32 row = min(strip * kStripRows + thread % kLanes / 4 + upper * 8, args.n - 1);
      shrinks[upper] = shrink_for(weight_scale_of(args, expert, row));
      await(shrinks[upper]);
    }
    weight.fetch(own_columns), x.fetch(0);
    weight.arrive(), x.arrive();
  }

  SG_DEVICE Patch take(u32 first_column) {
    const u32 next = first_column + SimtStep<C>::kColumns;
    weight.arrive();
    Patch patch = weight.widen(first_column + own_columns);
    SG_UNROLL
    for (u32 j = 0; j < 2 * kPatchValues; j++) {
      float& value = patch.value[j % 2][j / 2];
      if constexpr (C::kShrinks) value *= shrinks[j % 2];
      await(value);
    }
    keep_order(), weight.fetch(next + own_columns), keep_order();
    x.arrive(), x.store(first_column);
    keep_order(), x.fetch(next), keep_order();
    return patch;
  }

  static SG_DEVICE void sync() { sync_lds(); }

  // The compiler would otherwise put the multiply-adds behind the barrier, and spill all of x that waits for them.
  static SG_DEVICE void finish(float (&sums)[2]) {
    Words<2> both = {{as_bits(sums[0]), as_bits(sums[1])}};
    await(both);
    sums[0] = as_float(both.word[0]), sums[1] = as_float(both.word[1]);
  }

  static SG_DEVICE Words<4> read_x(u32 token, u32 own, u32 first) {
    using X = typename C::Smem::X;
    return read_lds<Words<4>>({shared_memory() + X::at(0, 0, own), X::offset(0, token, first)});
  }
};

}  // namespace sg::amd
