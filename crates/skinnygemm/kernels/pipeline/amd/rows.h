// Rows of x or of a dense weight on their way to the matrix instruction: from memory to registers, and through LDS.
#pragma once

#include "pipeline/amd/columns.h"
#include "pipeline/amd/operands.h"

namespace sg::amd {

constexpr u32 kLineBytes = 128, kLineVectors = kLineBytes / sizeof(Vector);

template <class C>
SG_DEVICE constexpr bool is_resident() {
  if constexpr (C::kPipeline == Pipeline::skinny) return C::kResident;
  else return false;
}

// kRows rows in LDS, as [line][row]. Their columns are permuted so that a lane reads its operands as whole vectors:
// vector `v · kParts + part` of a row has the `v`th of that part. Within its line, a vector's place is XORed with the
// row, which spreads the rows that are read at once over all banks.
template <class C, Type kType, u32 kRows>
struct Staged {
  using O = Operands<C>;
  static constexpr u32 kSize = size_of(kType), kPerVector = sizeof(Vector) / kSize;
  static constexpr u32 kLines = C::kStep * kSize / kLineBytes, kStepBytes = kLines * kRows * kLineBytes;

  // Eight lanes read at once: usually eight rows. With a fold they are four parts of two rows, which on RDNA 3 are the
  // same four. With few rows they are two parts of each, which 0, 3, 5 and 6 keep apart, as they do the writes. A main
  // loop writes two lines of a lone row at once.
  static SG_DEVICE u32 swizzle(u32 row, u32 line) {
    if constexpr (C::kFold > 1) return kLaneGroups > 1 ? row : 4 * row;
    else if constexpr (kRows == 1) return is_resident<C>() ? 0 : line % 2;
    else return kRows >= 8 ? row : row % 2 * 3 ^ row / 2 * 5;
  }

  static SG_DEVICE u32 vector_at(u32 row, u32 index) {
    const u32 line = index / kLineVectors * kRows + row;
    return line * kLineBytes + (index ^ swizzle(row, line)) % kLineVectors * sizeof(Vector);
  }

  static SG_DEVICE u32 at(u32 row, u32 column) {
    const u32 part = column / C::kRun % O::kParts, own = column / (C::kRun * O::kParts) * C::kRun + column % C::kRun;
    return vector_at(row, own / kPerVector * O::kParts + part) + own % kPerVector * kSize;
  }

  // The first column of a vector, where a run fills at least one.
  static SG_DEVICE u32 column_of(u32 index) {
    const u32 own = index / O::kParts * kPerVector;
    return (own / C::kRun * O::kParts + index % O::kParts) * C::kRun + own % C::kRun;
  }

  // Moves an address on by a row and a vector that are constants, and share no bit with its own. All but the swizzle of
  // that fits the instruction's offset, so few addresses need registers. `own_bits` are those that the swizzle meets.
  static SG_DEVICE LdsAddress moved(u32 base, u32 own, u32 row, u32 index, u32 own_bits = kLineBytes - 1) {
    const u32 by = vector_at(row, index);
    return {base + (own ^ (by & own_bits)), by & ~own_bits};
  }

  // Vector `v` of the lane's operands, for the tokens of a fragment or the rows of a set. Rows past kRows repeat.
  static SG_DEVICE Words<4> read(u32 base, u32 fragment, u32 v) {
    const u32 own = vector_at(O::own_row() % kRows, O::own_part());
    const u32 own_bits = (kRows > 1 ? kLineVectors : min(O::kParts, kLineVectors)) * sizeof(Vector) - 1;
    return read_lds<Words<4>>(moved(base, own, fragment * O::kSide, v * O::kParts, own_bits));
  }
};

// kThreads threads bring steps of kRows rows to LDS. Eight lanes take a line, and each the columns of one staged
// vector.
template <class C, Type kFrom, Type kTo, Columns kColumns, u32 kRows, u32 kThreads>
class RowCopier {
  using To = Staged<C, kTo, kRows>;
  static constexpr u32 kPerVector = To::kPerVector, kSize = size_of(kFrom);
  static constexpr u32 kPassRows = min(kThreads / kLineVectors, kRows), kRowPasses = kRows / kPassRows;
  // Threads past the last line repeat the first ones.
  static constexpr u32 kPassLines = min(kThreads / kLineVectors / kPassRows, To::kLines);
  // A vector in memory is scattered over several in LDS if the runs are shorter than that.
  static constexpr u32 kPieces = divide_up(kPerVector, C::kRun);

  // A block that lists pairs has several work tiles, and would keep every address from one to the next.
  const u32 thread = (kListsPairs<C> ? not_hoisted(thread_index()) : thread_index()) % kThreads;
  const u32 row = thread / kLineVectors % kPassRows;
  const u32 index = thread / kLineVectors / kPassRows % kPassLines * kLineVectors + thread % kLineVectors;
  const i64 stride;
  const int columns_left;
  const u8* rows[kRowPasses];

  static SG_DEVICE u32 first_column(u32 index) { return kPieces > 1 ? index * kPerVector : To::column_of(index); }
  static SG_DEVICE u32 index_of(u32 pass) { return pass / kRowPasses * kPassLines * kLineVectors; }

 public:
  static constexpr u32 kPasses = kRowPasses * To::kLines / kPassLines;
  using Loaded = LoadedColumns<kFrom, kPerVector, kColumns>;

  // `start(i)` gives the address of row `i`.
  template <class Start>
  SG_DEVICE RowCopier(u32 k, i64 column_stride, Start start)
      : stride(kColumns == Columns::strided ? column_stride : kSize), columns_left(k - first_column(index)) {
    SG_UNROLL
    for (u32 pass = 0; pass < kRowPasses; pass++)
      rows[pass] = start(pass * kPassRows + row) + first_column(index) * stride;
  }

  SG_DEVICE Loaded fetch(u32 pass, u32 step, bool whole) const {
    const u32 column = step * C::kStep, within = first_column(index_of(pass));
    const u8* from = rows[pass % kRowPasses] + column * stride + within * stride;
    return Loaded::template load<false>(from, stride, whole, columns_left - column - within);
  }

  SG_DEVICE void put(u32 base, u32 pass, Loaded columns) const {
    if constexpr (kFrom != kTo || Loaded::kIsStrided) columns.arrive();
    const auto loaded = columns.joined();
    Words<4> vector;
    SG_UNROLL
    for (u32 i = 0; i < 4; i++) {
      if constexpr (kFrom == kTo) vector.word[i] = loaded.word[i];
      else vector.word[i] = widened<kFrom, kTo>(loaded.word[i / 2]).word[i % 2];
    }
    SG_UNROLL
    for (u32 piece = 0; piece < kPieces; piece++) {
      const u32 own = To::at(row, first_column(index) + piece * C::kRun);
      write_lds(To::moved(base, own, pass % kRowPasses * kPassRows, index_of(pass)),
                part_of<4 / kPieces>(vector, piece));
    }
  }
};

}  // namespace sg::amd
