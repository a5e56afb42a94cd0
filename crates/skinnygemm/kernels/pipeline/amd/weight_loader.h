// How a wave gets the operands of its own strips of the weight. The next steps are always on their way to registers.
//
// `fetch` starts the first round, and `start` follows that. Each step then has `take`, which gives its operands, and
// once those are multiplied `refill`. Both are told the step that comes a round later, if there is one.
#pragma once

#include "pipeline/amd/rows.h"

namespace sg::amd {

// A lane's columns of one step of a dense row.
template <class C>
struct DenseRow {
  static constexpr Type kType = C::kBytes ? C::kCode : C::kHalf;
  static constexpr u32 kTerms = 1, kVectors = Operands<C>::kOfStep * size_of(C::kCode) / sizeof(Vector);

  Words<4> vectors[kVectors];

  SG_DEVICE u32 word(u32 i, u32) const {
    if constexpr (kType == C::kCode) return vectors[i / 4].word[i % 4];
    else return widened<C::kCode, C::kHalf>(vectors[i / 8].word[i / 2 % 4]).word[i % 2];
  }
};

// The same of a quantized row, with an entry for each C::kGroupSpan columns.
template <class C>
struct PackedRow {
  static constexpr Type kType = Dequantizer<C>::kType;
  static constexpr u32 kTerms = Dequantizer<C>::kTerms, kEntries = C::kStep / C::kGroupSpan;

  Share<C> shares[Operands<C>::kOfStep / Share<C>::kCodes];
  Dequantizer<C> groups[kEntries];

  // That of one of the lane's own columns.
  SG_DEVICE const Dequantizer<C>& group(u32 column) const { return groups[column * kLaneGroups / C::kGroupSpan]; }

  SG_DEVICE u32 word(u32 i, u32 term) const {
    const u32 index = C::kBytes ? i : i / 2,
              codes = shares[index / Share<C>::kQuartets].quartet(index % Share<C>::kQuartets);
    if constexpr (C::kBytes) return group(4 * index).bytes(codes);
    else return group(4 * index).halves(codes, term).word[i % 2];
  }
};

// Each address is a scalar base plus an offset of the lane that never changes, so it takes no vector instruction.
template <class C>
class PackedLoader {
  using P = Packed<C>;
  using Share = amd::Share<C>;
  static constexpr u32 kShares = Operands<C>::kOfStep / Share::kCodes, kEntries = PackedRow<C>::kEntries;
  // Whether a step lies in one super-group.
  static constexpr bool kOneSuper = C::kGroup * C::kPerSuper % C::kStep == 0;
  // With many tokens, other blocks want the same strips from L2.
  static constexpr bool kStreams = C::kPipeline == Pipeline::skinny;

  // A group as it was loaded.
  struct Entry {
    u32 scale, offset, zero, super_scale, super_offset;
  };

  // These are copies, as the compiler would read an argument anew in every step.
  const Planes planes;
  const MorePlanes more;
  const u32 groups, last_step;
  u32 strips[C::kStrips];
  const u8* codes[C::kStrips];
  // Where the lane has its share of a code tile and of its high bits, and its row's field of 1, 2 and 4 bytes in a
  // group.
  const u32 row = Operands<C>::own_row(), share = Operands<C>::own_part() * kStripRows + row,
            place = row % 8 * 2 + row / 8;
  u32 codes_at = share * Share::kBytes, high_at = share * Share::kHighBytes,
      field_at[3] = {place, 2 * place, 4 * place};
  Share shares[C::kStages][C::kStrips][kShares];
  Entry entries[C::kStages][C::kStrips][kEntries], of_row[C::kStrips];

  // The compiler would otherwise add the offset to part of the base ahead of the loop, and then need vectors for the
  // rest.
  static SG_DEVICE const u8* at(const u8* base, u32& offset) { return await(offset), base + offset; }

  template <u32 kSize>
  SG_DEVICE u32 field(const u8* plane, u64 index) {
    return load_constant<Word<kSize>>(at(plane + index * (kStripRows * kSize), field_at[kSize / 2]));
  }

  SG_DEVICE Entry load_entry(u32 s, u32 group, bool with_super) {
    const u64 index = u64(strips[s]) * groups + group;
    Entry entry = {field<size_of(C::kScale)>(planes.scales, index)};
    if constexpr (C::kHasOffsets) entry.offset = field<size_of(C::kOffset)>(more.offsets, index);
    if constexpr (C::kHasZeros) entry.zero = field<1>(planes.zeros, index);
    if (C::kPerSuper && with_super) {
      const u64 super = u64(strips[s]) * (P::super_of(groups - 1) + 1) + P::super_of(group);
      entry.super_scale = field<2>(more.super_scales, super);
      if constexpr (C::kHasOffsets) entry.super_offset = field<2>(more.super_offsets, super);
    }
    return entry;
  }

  // The compiler would otherwise convert a value as soon as it is loaded, and wait for it there.
  static SG_DEVICE u32 arrived(u32 bits) { return C::kGroup ? not_hoisted(bits) : bits; }

  static SG_DEVICE Dequantizer<C> dequantizer(const Entry& own, const Entry& super) {
    typename P::Group group = {};
    group.scales.bits = arrived(own.scale);
    if constexpr (C::kHasOffsets) group.offsets.bits = arrived(own.offset);
    if constexpr (C::kHasZeros) group.zeros = arrived(own.zero);
    if constexpr (C::kPerSuper > 0) group.super_scales.bits = arrived(super.super_scale);
    if constexpr (C::kPerSuper > 0 && C::kHasOffsets) group.super_offsets.bits = arrived(super.super_offset);
    return Dequantizer<C>(group);
  }

 public:
  using Row = PackedRow<C>;

  // Strips past N repeat the last one; their results are never stored.
  SG_DEVICE PackedLoader(const LinearArgs& args, u32, u32 first_strip, u32 expert)
      : planes(args.planes), more(args.more), groups(args.groups), last_step((args.k - 1) / C::kStep) {
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      const u32 strip = min(first_row_of<C>(args, first_strip + s), args.n - 1) / kStripRows;
      strips[s] = strips_of_experts<C>(args, expert) + strip;
      codes[s] = args.weight.data + strips[s] * args.weight.row_stride;
      if constexpr (C::kGroup == 0) of_row[s] = load_entry(s, 0, true);
    }
  }

  // A step past K repeats the last one, which may itself run into the next strip or the slack behind the codes. Both
  // meet zeros of x.
  SG_DEVICE void fetch(u32 stage, u32 step, bool whole) {
    step = whole ? step : min(step, last_step);
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      SG_UNROLL
      for (u32 i = 0; C::kGroup && i < kEntries; i++) {
        const u32 group = (step * C::kStep + i * C::kGroupSpan) / max(C::kGroup, 1);
        entries[stage][s][i] = load_entry(s, whole ? group : min(group, groups - 1), i == 0 || !kOneSuper);
      }
      SG_UNROLL
      for (u32 i = 0; i < kShares; i++) {
        const u64 first = (u64(step) * kShares + i) * Share::kTileShares;
        const u8* high = more.high + strips[s] * more.high_pitch + first * Share::kHighBytes;
        shares[stage][s][i] = Share::template load<kStreams>(at(codes[s] + first * Share::kBytes, codes_at),
                                                             Share::kHighBytes ? at(high, high_at) : nullptr);
      }
    }
  }

  SG_DEVICE void start() {}

  SG_DEVICE void take(u32 stage, u32, bool, Row (&rows)[C::kStrips]) const {
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      SG_UNROLL
      for (u32 i = 0; i < kEntries; i++) {
        const Entry* own = entries[stage][s];
        rows[s].groups[i] = C::kGroup ? dequantizer(own[i], own[kOneSuper ? 0 : i]) : dequantizer(of_row[s], of_row[s]);
      }
      SG_UNROLL
      for (u32 i = 0; i < kShares; i++) rows[s].shares[i] = shares[stage][s][i], await(rows[s].shares[i].low);
    }
  }

  SG_DEVICE void refill(u32 stage, u32 next) { fetch(stage, next, true); }

  // For Scaling::last.
  SG_DEVICE float scale(u32 s) const { return dequantizer(of_row[s], of_row[s]).scale(); }
};

// Row `row` of a wave's strips. Rows past N repeat the last one; their results are never stored.
template <class C>
SG_DEVICE const u8* dense_row(const LinearArgs& args, u32 first_strip, u32 expert, u32 row) {
  const u32 own = min(first_row_of<C>(args, first_strip + row / kStripRows) + row % kStripRows, args.n - 1);
  return args.weight.data + own * args.weight.row_stride +
         (C::kForm == Form::plain ? 0 : expert * args.experts.weight_stride);
}

// A dense weight with a fold: what a lane loads is its operand.
template <class C>
class FoldedLoader {
  using O = Operands<C>;
  using Run = LoadedColumns<C::kCode, C::kRun, C::kWeightColumns>;
  static constexpr u32 kSize = size_of(C::kCode);

  const int columns_left;
  const u8* starts[O::kRowSets];
  DenseRow<C> ring[C::kStages][O::kRowSets];

 public:
  using Row = DenseRow<C>;

  SG_DEVICE FoldedLoader(const LinearArgs& args, u32, u32 first_strip, u32 expert)
      : columns_left(args.k - O::own_part() * C::kRun) {
    static_assert(C::kRun * kSize == sizeof(Vector) && C::kWeightColumns != Columns::strided);
    SG_UNROLL
    for (u32 set = 0; set < O::kRowSets; set++)
      starts[set] =
          dense_row<C>(args, first_strip, expert, set * O::kSide + O::own_row()) + O::own_part() * sizeof(Vector);
  }

  SG_DEVICE void fetch(u32 stage, u32 step, bool whole) {
    SG_UNROLL
    for (u32 j = 0; j < O::kRowSets * Row::kVectors; j++) {
      const u32 set = j / Row::kVectors, column = step * C::kStep, within = j % Row::kVectors * O::kParts * C::kRun;
      const u8* from = starts[set] + u64(column) * kSize + within * kSize;
      ring[stage][set].vectors[j % Row::kVectors] =
          Run::template load<true>(from, kSize, whole, columns_left - column - within).words;
    }
  }

  SG_DEVICE void start() {}

  SG_DEVICE void take(u32 stage, u32, bool, Row (&rows)[O::kRowSets]) const {
    SG_UNROLL
    for (u32 set = 0; set < O::kRowSets; set++) rows[set] = ring[stage][set];
  }

  SG_DEVICE void refill(u32 stage, u32 next) { fetch(stage, next, true); }
};

// Two stages of a `RowCopier`: one step is in LDS, and the next on its way to registers.
template <class Copier>
struct DoubleBuffer {
  const Copier copier;
  typename Copier::Loaded loaded[2][Copier::kPasses];

  SG_DEVICE void fetch(u32 stage, u32 step, bool whole) {
    SG_UNROLL
    for (u32 pass = 0; pass < Copier::kPasses; pass++) loaded[stage][pass] = copier.fetch(pass, step, whole);
  }

  // Writes what a stage has loaded, and if it `refills` loads `next` there. It goes vector by vector, so that the
  // others stay in flight.
  SG_DEVICE void pass_on(u32 stage, u32 to, u32 next, bool refills) {
    SG_UNROLL
    for (u32 pass = 0; pass < Copier::kPasses; pass++) {
      copier.put(to, pass, loaded[stage][pass]);
      if (refills) loaded[stage][pass] = copier.fetch(pass, next, true), keep_order();
    }
  }
};

// A dense weight without a fold is loaded in whole lines, and turned into operands in the wave's own LDS.
template <class C>
class StagedLoader {
  static constexpr u32 kRows = C::kStrips * kStripRows;
  using Copier = RowCopier<C, C::kCode, C::kCode, C::kWeightColumns, kRows, kWave>;

  const u32 slot;
  DoubleBuffer<Copier> buffer;

 public:
  using Row = DenseRow<C>;

  SG_DEVICE StagedLoader(const LinearArgs& args, u32 slot, u32 first_strip, u32 expert)
      : slot(slot), buffer{Copier(args.k, args.weight.column_stride, [&](u32 row) {
          return dense_row<C>(args, first_strip, expert, row);
        })} {
    static_assert(C::kStages == 2);
  }

  SG_DEVICE void fetch(u32 stage, u32 step, bool whole) { buffer.fetch(stage, step, whole); }

  SG_DEVICE void start() {
    sync_warp();
    buffer.pass_on(0, slot, 0, false);
  }

  SG_DEVICE void take(u32 stage, u32 next, bool refills, Row (&rows)[C::kStrips]) {
    sync_warp();
    SG_UNROLL
    for (u32 j = 0; j < C::kStrips * Row::kVectors; j++)
      rows[j / Row::kVectors].vectors[j % Row::kVectors] =
          Staged<C, C::kCode, kRows>::read(slot, j / Row::kVectors, j % Row::kVectors);
    sync_warp();
    if (refills || stage == 0) buffer.pass_on(1, slot, next, refills);
  }

  SG_DEVICE void refill(u32, u32) {}
};

template <class C>
using WeightLoader =
    Either<C::kElement != Element::dense, PackedLoader<C>, Either<C::kFold == 1, StagedLoader<C>, FoldedLoader<C>>>;

}  // namespace sg::amd
