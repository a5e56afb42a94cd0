// The tile kernel for operands that the matrix instructions would narrow: f32 multiply-adds on any format.
//
// The block widens a step of x into shared memory. Each warp widens a patch of the weight into registers, and multiplies
// it by every token. kSplit warps take the patches of one strip in turn, and the order of summation depends on that alone.
#pragma once

#include "epilogue/epilogue.h"
#include "format/reader.h"

namespace sg {

// C supplies the weight's format, the epilogue's constants, kX, kXGroup, kOwned, kWeightVectors, kWarps, kSplit, kTokens
// and kChunkTokens.
template <class C>
class FloatTile {
  static constexpr u32 kThreads = C::kWarps * kLanes, kStrips = C::kWarps / C::kSplit, kRows = kStrips * kStripRows;
  static constexpr u32 kStep = C::kSplit * kPatchColumns, kShares = 4 * C::kSplit;
  // A thread widens columns of one token. The padding puts the tokens of a wave in different banks.
  static constexpr u32 kPerToken = kThreads / C::kTokens, kWidened = divide_up(kStep, kPerToken), kPitch = kStep + 8;

  const LinearArgs& args;
  const u32 first_output, first_token, thread, lane, own_strip, own_patch;

  // Shared memory has the totals, and behind them first x and then the lanes' shares of the sums.
  static SG_DEVICE float& total(u32 part, u32 token, u32 row) {
    return shared<float>(shared_memory() + ((part * C::kTokens + token) * kRows + row) * sizeof(float));
  }

  static SG_DEVICE u32 behind_totals(u32 index) {
    return shared_memory() + (kParts<C> * C::kTokens * kRows + index) * sizeof(float);
  }

  static SG_DEVICE float& partial(u32 share, u32 token, u32 row) {
    return shared<float>(behind_totals((share * C::kChunkTokens + token) * kRows + row));
  }

  // The neighbouring columns that a lane has. The four lanes of a quad take such runs in turn.
  static SG_DEVICE constexpr u32 run() {
    if constexpr (C::kBits == 0) return sizeof(Vector) / size_of(C::kDense);
    else return 2;
  }

  // Where shared memory has a column of the step, so that a vector there meets four values of a lane in their order.
  static SG_DEVICE u32 place(u32 column) {
    const u32 within = column % kPatchColumns, value = within / (4 * run()) * run() + within % run();
    return column - within + value / 4 * 16 + within / run() % 4 * 4 + value % 4;
  }

  // Rows past N repeat the last one.
  SG_DEVICE Patch read_rows(u32 strip, u32 first_column) const {
    constexpr u32 kSize = size_of(C::kDense);
    const i64 stride = C::kWeightVectors ? kSize : args.weight.column_stride;
    Patch patch;
    SG_UNROLL
    for (u32 j = 0; j < 2 * kPatchValues / run(); j++) {
      const u32 row = min(strip * kStripRows + lane / 4 + j % 2 * 8, args.n - 1);
      const u32 column = first_column + (j / 2 * 4 + lane % 4) * run();
      const u8* from = args.weight.data + row * args.weight.row_stride;
      Elements<kSize, run()> elements;
      if constexpr (C::kWeightVectors) {
        from += (column < args.k ? column : 0) * stride;
        elements.words = C::kOwned ? load_constant<Vector>(from) : load<Vector>(from);
      } else {
        SG_UNROLL
        for (u32 i = 0; i < run(); i++) elements.set(i, load<Word<kSize>>(from + min(column + i, args.k - 1) * stride));
      }
      SG_UNROLL
      for (u32 i = 0; i < run(); i++) {
        const bool exists = column + (C::kWeightVectors ? 0 : i) < args.k;
        patch.value[j % 2][j / 2 * run() + i] = exists ? to_float<C::kDense>(elements.get(i)) : 0.0f;
      }
    }
    return patch;
  }

  SG_DEVICE Patch read_patch(u32 strip, u32 first_column) const {
    if (first_column >= args.k || strip * kStripRows >= args.n) return {};
    if constexpr (C::kBits == 0) return read_rows(strip, first_column);
    else return read_packed<C, false>(args, strip, first_column, lane);
  }

  // Tokens past M repeat the last one; their sums are never stored.
  SG_DEVICE void widen_tokens(u32 first_column) const {
    const u32 token = min(first_token + thread / kPerToken, args.m - 1);
    const u8* x = row_of(args.x, args.x_axes, token);
    const u8* scales = C::kXGroup ? args.x_scale.row(args.x_scale_axes, token) : nullptr;
    constexpr u32 kAtOnce = min(kWidened, C::kXGroup ? 2u : 8u);
    SG_NO_UNROLL
    for (u32 first = thread % kPerToken; first < kStep; first += kAtOnce * kPerToken) {
      float values[kAtOnce];
      SG_UNROLL
      for (u32 i = 0; i < kAtOnce; i++) {
        const u32 column = min(first_column + first + i * kPerToken, args.k - 1);
        values[i] = load_as_float<C::kX>(x + column * args.x.column_stride);
        if constexpr (C::kXGroup > 0) values[i] *= args.x_scale.at(scales, column / C::kXGroup);
      }
      SG_UNROLL
      for (u32 i = 0; i < kAtOnce; i++) {
        const u32 column = first + i * kPerToken;
        shared<float>(behind_totals(thread / kPerToken * kPitch + place(column))) =
            first_column + column < args.k ? values[i] : 0.0f;
      }
    }
  }

  SG_DEVICE void multiply(u32 strip, float (&sums)[C::kTokens][2]) const {
    SG_NO_UNROLL
    for (u32 first_column = 0; first_column < args.k; first_column += kStep) {
      const Patch patch = read_patch(strip, first_column + own_patch * kPatchColumns);
      widen_tokens(first_column);
      sync_block();
      SG_UNROLL
      for (u32 token = 0; token < C::kTokens; token++) {
        SG_UNROLL
        for (u32 first = 0; first < kPatchValues; first += 4) {
          const Vector x =
              shared<Vector>(behind_totals(token * kPitch + own_patch * kPatchColumns + (first + lane % 4) * 4));
          SG_UNROLL
          for (u32 j = 0; j < 8; j++)
            sums[token][j % 2] = fma(patch.value[j % 2][first + j / 2], as_float(x.word[j / 2]), sums[token][j % 2]);
        }
      }
      sync_block();
    }
  }

  // Adds up the shares. The block's first row is the total `first_place`, which wraps around if it comes before them.
  SG_DEVICE void reduce(const float (&sums)[C::kTokens][2], u32 part, u32 first_place) const {
    SG_UNROLL
    for (u32 first = 0; first < C::kTokens; first += C::kChunkTokens) {
      SG_UNROLL
      for (u32 j = 0; j < 2 * C::kChunkTokens; j++)
        partial(own_patch * 4 + lane % 4, j / 2, own_strip * kStripRows + lane / 4 + j % 2 * 8) =
            sums[first + j / 2][j % 2];
      sync_block();
      SG_NO_UNROLL
      for (u32 i = thread; i < C::kChunkTokens * kRows; i += kThreads) {
        float sum = 0;
        for (u32 share = 0; share < kShares; share++) sum += partial(share, i / kRows, i % kRows);
        if (first_place + i % kRows < kRows) total(part, first + i / kRows, first_place + i % kRows) = sum;
      }
      sync_block();
    }
  }

 public:
  SG_DEVICE FloatTile(const LinearArgs& args, u32 row_tile, u32 token_tile)
      : args(args),
        first_output(row_tile * kRows),
        first_token(token_tile * C::kTokens),
        thread(thread_index()),
        lane(thread % kLanes),
        own_strip(thread / kLanes / C::kSplit),
        own_patch(thread / kLanes % C::kSplit) {}

  SG_DEVICE void compute() const {
    const u32 rows = min(outputs<C>(args) - first_output, kRows);
    SG_NO_UNROLL
    for (u32 part = 0; part < kParts<C>; part++) {
      // The rows that a gate multiplies may start within a strip, and then take a second pass.
      const u32 first_row = first_output + part * outputs<C>(args);
      SG_NO_UNROLL
      for (u32 strip = first_row / kStripRows; strip * kStripRows < first_row + rows; strip += kStrips) {
        float sums[C::kTokens][2] = {};
        multiply(strip + own_strip, sums);
        reduce(sums, part, strip * kStripRows - first_row);
        if constexpr (!C::kGated) break;
      }
    }
    SG_NO_UNROLL
    for (u32 i = thread; i < C::kTokens * kRows; i += kThreads) {
      if (i % kRows >= rows || first_token + i / kRows >= args.m) continue;
      Run<C, 1> totals;
      SG_UNROLL
      for (u32 part = 0; part < kParts<C>; part++) totals[part][0] = total(part, i / kRows, i % kRows);
      finish<C>(args, first_token + i / kRows, first_output + i % kRows, totals);
    }
  }
};

// A block takes one job. Those that share rows of the weight follow one another.
template <class C>
SG_DEVICE void float_tile(const LinearArgs& args) {
  const u32 token_tiles = divide_up(args.m, C::kTokens);
  const u64 job = u64(block_y()) * grid_x() + block_x(), row_tile = job / token_tiles;
  grid_dependency_wait();
  if (row_tile < divide_up(outputs<C>(args), C::kWarps / C::kSplit * kStripRows))
    FloatTile<C>(args, row_tile, job - row_tile * token_tiles).compute();
}

}  // namespace sg
