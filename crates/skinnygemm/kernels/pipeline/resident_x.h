// The skinny kernel's other way to x: a block copies the whole of it to shared memory, where all its warps read it.
//
// That also lets the kernel fuse the prologue. It normalizes and quantizes x there while its first weights arrive, and
// gathers each step just before that is multiplied.
//
// The threads that copy a chunk also work on it, so only sums and maxima over whole rows need a barrier.
#pragma once

#include "common/quantizer.h"
#include "gemm/config.h"
#include "pipeline/rows.h"

namespace sg {

template <class C>
class ResidentX {
  using S = typename C::Smem;
  using Columns = LaneColumns<C::kGiven>;
  using Gains = LaneColumns<C::kGain>;
  static constexpr u32 kTokens = C::kResidentTokens, kChunkSteps = kChunkColumns / C::kStep;

  // The constants of `convert_one`.
  struct Quantizer {
    static constexpr Type kIn = C::kGiven, kOut = C::kX, kCode = C::kX, kQuotient = Type::f32;
    static constexpr bool kQuantizes = true, kDequantizes = false, kHasZeros = false, kSaturate = true;
  };

  const LinearArgs& args;
  // Where the memory of the prologue starts, and that of the warp.
  const u32 base, ring;
  // The lane among those that share a chunk, and among those that share a ring. They differ on AMD.
  const u32 lane = thread_index() % kLanes, ring_lane = fragment_thread() % kLanes;
  // The halves of a wave64 take as many chunks as each other.
  const u32 chunks = divide_up(args.k, kWarpsPerWave * kChunkColumns) * kWarpsPerWave;

  template <class Each>
  SG_DEVICE void for_own_chunks(Each each) const {
    SG_NO_UNROLL
    for (u32 chunk = thread_index() / kLanes; chunk < chunks; chunk += C::kWarps) each(chunk);
  }

  // A gather takes single elements, which are easier to find without the swizzle.
  SG_DEVICE u32 given_at(u32 chunk, u32 token) const {
    return base + S::Given::at(chunk, token, lane / 8) + swizzled(C::kGathers ? 0 : token, lane % 8);
  }

  SG_DEVICE Columns given(u32 chunk, u32 token) const { return {{{shared<Vector>(given_at(chunk, token))}}}; }

  // Combines what `of_lane` makes of each lane's columns, over whole rows. Lane i gets that of token i % kTokens.
  template <class OfLane, class Combine>
  SG_DEVICE float over_rows(u32 which, OfLane of_lane, Combine combine) const {
    for_own_chunks([&](u32 chunk) {
      float values[kTokens];
      SG_UNROLL
      for (u32 token = 0; token < kTokens; token++) values[token] = of_lane(given(chunk, token));
      const float value = across_lanes<kLanes>(values, combine);
      if (lane < kTokens) shared<float>(base + S::OfChunks::at(which, lane, chunk)) = value;
    });
    sync_block();
    float total = 0;
    SG_NO_UNROLL
    for (u32 first = 0; first < chunks; first += 4) {
      const Vector four = shared<Vector>(base + S::OfChunks::at(which, lane % kTokens, first));
      SG_UNROLL
      for (u32 i = 0; i < 4; i++) total = first + i < chunks ? combine(total, as_float(four.word[i])) : total;
    }
    return total;
  }

  static SG_DEVICE float of_token(float value, u32 token) {
    return kTokens > 1 ? as_float(shuffle(as_bits(value), token)) : value;
  }

  SG_DEVICE void normalize() const {
    const float factor =
        args.prologue.norm.factor(over_rows(0, [](const Columns& x) { return squares_of(x); }, Plus{}));
    float factors[kTokens];
    SG_UNROLL
    for (u32 token = 0; token < kTokens; token++) factors[token] = of_token(factor, token);
    for_own_chunks([&](u32 chunk) {
      Gains gains;
      SG_UNROLL
      for (u32 part = 0; part < Gains::kVectors; part++)
        gains.parts[part].words = shared<Vector>(base + S::Gains::at(chunk, part, lane));
      // The compiler would not move a load ahead of a store.
      constexpr u32 kTogether = min(kTokens, 4);
      SG_UNROLL
      for (u32 first = 0; first < kTokens; first += kTogether) {
        Columns x[kTogether];
        SG_UNROLL
        for (u32 i = 0; i < kTogether; i++) x[i] = given(chunk, first + i);
        SG_UNROLL
        for (u32 i = 0; i < kTogether; i++)
          shared<Vector>(given_at(chunk, first + i)) = normalized(x[i], factors[first + i], gains).parts[0].words;
      }
    });
  }

  struct Larger {
    SG_DEVICE float operator()(float a, float b) const { return greatest(a, b); }
  };

  static SG_DEVICE float peak_of(const Columns& x) {
    float most = 0;
    SG_UNROLL
    for (u32 i = 0; i < kLaneColumns; i++) most = greatest(most, magnitude_of(x[i]));
    return most;
  }

  static SG_DEVICE float scale_of(float peak) {
    constexpr float kLargest = C::kX == Type::i8         ? 127
                               : C::kX == Type::e4m3fn   ? 448
                               : C::kX == Type::e4m3fnuz ? 240
                                                         : 57344;
    return to_float<C::kXScale>(scale_for<C::kXScale>(peak, kLargest));
  }

  template <class Divide>
  static SG_DEVICE Elements<1, kLaneColumns> codes_of(const Columns& x, float scale, Divide divide) {
    Elements<1, kLaneColumns> codes;
    SG_UNROLL
    for (u32 i = 0; i < kLaneColumns; i++) codes.set(i, convert_one<Quantizer>(x.bits(i), {scale, 0}, divide));
    return codes;
  }

  SG_DEVICE void encode(u32 chunk, u32 token, float scale) const {
    const Columns x = given(chunk, token);
    const auto codes =
        Reciprocal::serves(scale) ? codes_of(x, scale, Reciprocal{1.0f / scale}) : codes_of(x, scale, Division{});
    const u32 at = base + S::X::at(chunk, token, lane / 16) + swizzled(token, lane % 16 / 2) + lane % 2 * kLaneColumns;
    shared<u64>(at) = codes.words.word[0] | u64(codes.words.word[1]) << 32;
  }

  SG_DEVICE void quantize() const {
    float of_row = 0;
    if constexpr (C::kXGroup == 0) {
      float most = over_rows(1, [](const Columns& x) { return peak_of(x); }, Larger{});
      if constexpr (C::kOneXScale) most = across_lanes<kTokens>({lane % kTokens < args.m ? most : 0}, Larger{});
      of_row = scale_of(most);
      if (thread_index() < kTokens) shared<float>(base + S::XScales::at(0, lane)) = of_row;
    }
    for_own_chunks([&](u32 chunk) {
      SG_NO_UNROLL
      for (u32 token = 0; token < kTokens; token++) {
        if constexpr (C::kXGroup == 0) {
          encode(chunk, token, of_token(of_row, token));
        } else {
          const u32 column = lane * kLaneColumns;
          const float scale =
              scale_of(across_lanes<C::kXGroup / kLaneColumns>({peak_of(given(chunk, token))}, Larger{}));
          if (column % C::kXGroup == 0) shared<float>(base + S::XScales::at(chunk, token, column / C::kXGroup)) = scale;
          encode(chunk, token, scale);
        }
      }
    });
  }

  // Writes a step of each token to the warp's own `Smem::X`.
  SG_DEVICE void gather(u32 stage, u32 step) const {
    constexpr u32 kCount = C::kStep / kLanes;
    struct alignas(4 * kCount) Places {
      u32 of[kCount];
    };
    const Places columns = shared<Places>(ring + S::Order::at(stage, ring_lane * kCount));
    const u32 byte = ring_lane * kCount * 2;
    Word<2 * kCount> values[kTokens] = {};
    SG_UNROLL
    for (u32 i = 0; i < kCount; i++) {
      const u32 column = columns.of[i], at = base + S::Given::at(column / kChunkColumns) + column % kChunkColumns * 2;
      const bool exists = column != ~0u && step * C::kStep + ring_lane * kCount < args.k;
      SG_UNROLL
      for (u32 token = 0; token < kTokens; token++)
        values[token] |= Word<2 * kCount>(exists ? shared<u16>(at + S::Given::offset(0, token)) : 0) << 16 * i;
    }
    SG_UNROLL
    for (u32 token = 0; token < kTokens; token++) {
      const u32 line = ring + S::X::at(0, token, byte / kLineBytes);
      shared<Word<2 * kCount>>(line + swizzled(token, byte % kLineBytes / 16) + byte % 16) = values[token];
    }
    sync_warp();
  }

 public:
  SG_DEVICE ResidentX(const GemmArgs& gemm, u32 ring)
      : args(gemm.linear), base(shared_memory() + gemm.resident_at), ring(ring) {}

  // Like the weight, the gain comes from DRAM. The previous kernel may still be writing it.
  SG_DEVICE void prefetch_gain() const {
    const u32 at = thread_index() * kLineBytes;
    if (C::kNormalizes && at < (C::kGathers ? args.prologue.k : args.k) * Gains::kSize)
      prefetch(args.prologue.norm.gain.data + at);
  }

  // Where `Smem::X` counts from.
  SG_DEVICE u32 x_base() const { return C::kGathers ? ring : base; }

  // Starts to copy a step of an act-order weight's order of columns, which goes through the ring with its codes.
  SG_DEVICE void fetch_order(u32 stage, u32 step) const {
    const u32 own = ring_lane * 4, first = step * C::kStep + own;
    if constexpr (C::kGathers)
      cp_async<Source::owned>(ring + S::Order::at(stage, own), args.prologue.columns + first * u64(4), own < C::kStep,
                              first < args.k);
  }

  // Starts to copy x and the gain. Tokens past M and columns past K are zeros.
  SG_DEVICE void fetch_all() const {
    for_own_chunks([&](u32 chunk) {
      const u32 column = chunk * kChunkColumns + lane * kLaneColumns;
      const bool exists = column < (C::kGathers ? args.prologue.k : args.k);
      SG_UNROLL
      for (u32 token = 0; token < kTokens; token++)
        cp_async<Source::activation>(given_at(chunk, token), args.x.data + token * args.x.row_stride + column * 2, true,
                                     exists && token < args.m);
      SG_UNROLL
      for (u32 part = 0; C::kNormalizes && part < Gains::kVectors; part++)
        cp_async<Source::activation>(base + S::Gains::at(chunk, part, lane),
                                     args.prologue.norm.gain.data + column * Gains::kSize + part * sizeof(Vector), true,
                                     exists);
    });
  }

  // The whole block calls this, once those copies have landed.
  SG_DEVICE void run() const {
    if constexpr (C::kNormalizes) normalize();
    if constexpr (C::kQuantizes) quantize();
    sync_block();
  }

  // Makes a step ready, and gives its offset in `Smem::X`.
  SG_DEVICE u32 offset_of(u32 stage, u32 step) const {
    if constexpr (C::kGathers) return gather(stage, step), 0;
    else return S::X::offset(step / kChunkSteps, 0, step % kChunkSteps * (C::kStep * size_of(C::kX) / kLineBytes));
  }

  // The scale of a column's group, or of the row, that `quantize` found.
  static SG_DEVICE float scale(const GemmArgs& gemm, u32 token, u32 column) {
    const u32 at = C::kXGroup
                       ? S::XScales::at(column / kChunkColumns, token, column % kChunkColumns / max(C::kXGroup, 1))
                       : S::XScales::at(0, token);
    return shared<float>(shared_memory() + gemm.resident_at + at);
  }
};

}  // namespace sg
