// A warp's ring of quantized weights in shared memory, and their product with a step of tokens.
#pragma once

#include "decode/integers.h"
#include "decode/tokens.h"

namespace sg {

// A slot holds the tiles of each strip, then the scales and zero points of each strip and span.
template <class C>
class PackedRing {
  using P = Packed<C>;
  static constexpr u32 kTiles = C::kStep / P::kTileColumns, kCodeBytes = C::kStrips * kTiles * kTileBytes;
  // A span is a run of columns that is sure to lie in one group.
  static constexpr u32 kSpans = C::kStep / C::kSpan;
  static constexpr u32 kScaleBytes = kStripRows * size_of(C::kScale), kZeroBytes = C::kHasZeros ? kStripRows : 0;
  static constexpr u32 kGroupBytes = kScaleBytes + kZeroBytes, kAllGroupBytes = C::kStrips * kSpans * kGroupBytes;
  // The lanes share the copying of those, a vector each to a pass.
  static constexpr u32 kGroupPasses = divide_up(kAllGroupBytes, kTileBytes);
  static_assert(C::kWeightSlotBytes >= kCodeBytes + kAllGroupBytes);

  const LinearArgs& args;
  const u32 ring, lane, mine;
  const u8* codes[C::kStrips];
  const u8* groups[kGroupPasses];

  SG_DEVICE u32 group_byte(u32 pass) const { return pass * kTileBytes + lane * sizeof(Vector); }

  SG_DEVICE typename P::Group read_group(u32 slot, u32 s, u32 span) const {
    const u32 at = ring + slot * C::kWeightSlotBytes + kCodeBytes + (s * kSpans + span) * kGroupBytes;
    typename P::Group group = {};
    SG_UNROLL
    for (u32 i = 0; i < P::kScaleWords; i++) group.scales[i] = shared<u32>(at + (lane / 4 * P::kScaleWords + i) * 4);
    if constexpr (C::kHasZeros) group.zeros = shared<u16>(at + kScaleBytes + lane / 4 * 2);
    return group;
  }

 public:
  SG_DEVICE PackedRing(const LinearArgs& args, u32 ring, u32 first_strip, u32 lane)
      : args(args), ring(ring), lane(kept(lane)), mine(kept(ring + lane * u32(sizeof(Vector)))) {
    // Strips past N repeat the last one; their sums are never stored.
    const auto strip = [&](u32 s) { return min(first_strip + s, (args.n - 1) / kStripRows); };
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++)
      codes[s] = kept(args.weight.data + strip(s) * args.weight.row_stride + lane * sizeof(Vector));
    SG_UNROLL
    for (u32 pass = 0; pass < kGroupPasses; pass++) {
      const u64 first = u64(strip(group_byte(pass) / kGroupBytes / kSpans)) * args.groups;
      const u32 within = group_byte(pass) % kGroupBytes;
      groups[pass] = kept(within < kScaleBytes ? args.planes.scales + first * kScaleBytes + within
                                               : args.planes.zeros + first * kZeroBytes);
    }
  }

  // The last step may run past its strip, into the next or the slack behind the codes. It meets zeros of x there.
  SG_DEVICE void fetch(u32 slot, u32 step) const {
    const u32 to = mine + slot * C::kWeightSlotBytes;
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      const u8* from = kept(codes[s] + u64(step) * (kTiles * kTileBytes));
      SG_UNROLL
      for (u32 t = 0; t < kTiles; t++)
        copy_async<Source::owned>(to + (s * kTiles + t) * kTileBytes, from + t * kTileBytes, true, true);
    }
    SG_UNROLL
    for (u32 pass = 0; pass < kGroupPasses; pass++) {
      const u32 byte = group_byte(pass), span = byte / kGroupBytes % kSpans;
      const u32 group = C::kGroup == C::kStep ? step : P::group_of(args, step * C::kStep + span * C::kSpan);
      const u8* from = groups[pass] + u64(group) * (byte % kGroupBytes < kScaleBytes ? kScaleBytes : kZeroBytes);
      copy_async<Source::owned>(to + kCodeBytes + pass * kTileBytes, from, byte < kAllGroupBytes, true);
    }
  }

  // Each span sums exact products in f32, and its scale multiplies that sum.
  SG_DEVICE void multiply(u32 slot, const TokenOperands<C>& x, Sums<C>& sums) const {
    constexpr u32 kPerSpan = C::kSpan / 16, kPerTile = P::kTileColumns / 16;
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      Vector tiles[kTiles];
      SG_UNROLL
      for (u32 t = 0; t < kTiles; t++)
        tiles[t] = shared<Vector>(mine + slot * C::kWeightSlotBytes + (s * kTiles + t) * kTileBytes);
      SG_UNROLL
      for (u32 span = 0; span < kSpans; span++) {
        const typename P::Group group = read_group(slot, s, span);
        const IntegerDecoder<C> decoder(group);
        float partial[C::kTokenTiles][4] = {};
        SG_UNROLL
        for (u32 i = span * kPerSpan; i < (span + 1) * kPerSpan; i++)
          x.multiply(partial, decoder.decode(tiles[i / kPerTile], i % kPerTile), i);
        const float scales[2] = {group.scale(0) * decoder.kShrink, group.scale(1) * decoder.kShrink};
        SG_UNROLL
        for (u32 t = 0; t < C::kTokenTiles; t++) {
          SG_UNROLL
          for (u32 i = 0; i < 4; i++) sums[s][t][i] = fma(partial[t][i], scales[i / 2], sums[s][t][i]);
        }
      }
    }
  }
};

}  // namespace sg
