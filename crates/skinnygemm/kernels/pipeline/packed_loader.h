// A warp's ring of quantized weights in shared memory.
#pragma once

#include "format/dequantizer.h"

namespace sg {

// A slot holds the tiles of each strip, then their high bits, then the groups of each strip and span.
template <class C>
class PackedLoader {
  using P = Packed<C>;
  static constexpr u32 kTiles = C::kStep / P::kTileColumns, kCodeBytes = C::kStrips * kTiles * kTileBytes;
  static constexpr u32 kHighBytes = kTiles * P::kHighTileBytes, kGroupsAt = kCodeBytes + C::kStrips * kHighBytes;
  // A span is a run of columns that is sure to lie in one group.
  static constexpr u32 kSpans = C::kStep / C::kSpan;
  static constexpr u32 kScaleBytes = kStripRows * size_of(C::kScale), kZeroBytes = C::kHasZeros ? kStripRows : 0;
  static constexpr u32 kOffsetsAt = kScaleBytes + kZeroBytes;
  static constexpr u32 kOffsetBytes = C::kHasOffsets ? kStripRows * size_of(C::kOffset) : 0;
  static constexpr u32 kSupersAt = kOffsetsAt + kOffsetBytes, kSuperBytes = C::kPerSuper ? kStripRows * 2 : 0;
  static constexpr u32 kGroupBytes = kSupersAt + kSuperBytes * (C::kHasOffsets ? 2 : 1);
  static constexpr u32 kAllGroupBytes = C::kStrips * kSpans * kGroupBytes;
  // The lanes share the copying of those, a vector each to a pass.
  static constexpr u32 kGroupPasses = divide_up(kAllGroupBytes, kTileBytes);

  const LinearArgs& args;
  const u32 ring, lane, mine;
  const u8 *codes[C::kStrips], *highs[C::kStrips], *groups[kGroupPasses];

  SG_DEVICE u32 group_byte(u32 pass) const { return pass * kTileBytes + lane * sizeof(Vector); }

  static SG_DEVICE bool is_super(u32 within) { return C::kPerSuper && within >= kSupersAt; }

  // The bytes that a group has in the plane of its byte `within`.
  static SG_DEVICE u32 plane_bytes(u32 within) {
    if (is_super(within)) return kSuperBytes;
    return within < kScaleBytes ? kScaleBytes : within < kOffsetsAt ? kZeroBytes : kOffsetBytes;
  }

 public:
  // One strip of one slot. Its operands are those of `products.h`.
  struct Strip {
    using Span = Dequantizer<C>;
    static constexpr Type kType = C::kBytes ? Span::kByteType : C::kHalf;
    Tile<C> tiles[kTiles];
    u32 groups, quad;

    // With only the codes, of which the lane's first vector is at `mine`.
    static SG_DEVICE Strip at(u32 mine) {
      Strip strip = {};
      SG_UNROLL
      for (u32 t = 0; t < kTiles; t++) strip.tiles[t].take(shared<Vector>(mine + t * kTileBytes));
      return strip;
    }

    SG_DEVICE Span span(u32 index) const {
      const u32 at = groups + index * kGroupBytes;
      typename P::Group group = {};
      group.scales.bits = shared<decltype(group.scales.bits)>(at + quad * sizeof group.scales);
      if constexpr (C::kHasZeros) group.zeros = shared<u16>(at + kScaleBytes + quad * 2);
      if constexpr (C::kHasOffsets)
        group.offsets.bits = shared<decltype(group.offsets.bits)>(at + kOffsetsAt + quad * sizeof group.offsets);
      if constexpr (C::kPerSuper > 0) group.super_scales.bits = shared<u32>(at + kSupersAt + quad * 4);
      if constexpr (C::kPerSuper > 0 && C::kHasOffsets)
        group.super_offsets.bits = shared<u32>(at + kSupersAt + kSuperBytes + quad * 4);
      return Span(group);
    }

    static constexpr u32 kPerTile = P::kTileColumns / 16;

    SG_DEVICE u32 bytes(const Span& span, u32 i, u32 upper) const {
      return span.bytes(tiles[i / kPerTile], i % kPerTile, upper);
    }

    SG_DEVICE Vector operand(const Span& span, u32 slice) const {
      const u32 i = C::kBytes ? 2 * slice : slice;
      if constexpr (!C::kBytes) return span.halves(tiles[i / kPerTile], i % kPerTile);
      else return {{bytes(span, i, 0), bytes(span, i, 1), bytes(span, i + 1, 0), bytes(span, i + 1, 1)}};
    }
  };

  // The same for the tile kernel, which cannot permute x. Its bytes are in the order of the columns, so a lane takes
  // them from the shares of two neighbours.
  struct Slices {
    using Span = Dequantizer<C>;
    static constexpr Type kType = !C::kBytes ? C::kHalf : Span::kHasZero ? Type::i8 : Span::kByteType;
    Strip shares[C::kBytes ? 2 : 1];
    // Whether the lane takes the later columns of those shares, and what undoes the order in which it read them.
    bool is_late;
    u32 swap;

    // As `Strip::at`, for another lane's share. Of wide codes as bytes, `lane` gets only the two words that it needs.
    static SG_DEVICE Strip at(u32 theirs, u32 lane) {
      if constexpr (!C::kBytes || P::kWordBits < 8) return Strip::at(theirs);
      Strip strip = {};
      SG_UNROLL
      for (u32 t = 0; t < kTiles; t++) {
        const u64 both = shared<u64>(theirs + lane % 4 / 2 * 8 + t * kTileBytes);
        strip.tiles[t].words = {{u32(both), u32(both >> 32)}};
      }
      return strip;
    }

    // `share` gives that of any lane. Every other pair of quads starts with the right one, to use the other banks.
    template <class Share>
    static SG_DEVICE Slices of(u32 lane, Share share) {
      const u32 first = lane / 4 * 4 + lane % 2 * 2 + lane / 8 % 2;
      if constexpr (!C::kBytes) return {{share(lane)}};
      else return {{share(first), share(first ^ 1)}, lane % 4 >= 2, lane / 8 % 2 * 0x4444};
    }

    SG_DEVICE Span span(u32 index) const { return shares[0].span(index); }

    SG_DEVICE Vector operand(const Span& span, u32 slice) const {
      if constexpr (C::kRounds) return span.rounded(shares[0].tiles[slice / Strip::kPerTile], slice % Strip::kPerTile);
      else if constexpr (!C::kBytes) return shares[0].operand(span, slice);
      else {
        Vector a;
        SG_UNROLL
        for (u32 i = 0; i < 4; i++) {
          // A word of wide codes has both rows, and one of narrow codes, once widened, both early and late columns.
          const auto word = [&](const Strip& share) {
            if constexpr (P::kWordBits < 8) return share.bytes(span, 2 * slice + i / 2, i % 2);
            else return share.tiles[slice].words.word[i / 2];
          };
          const u32 selector = ((P::kWordBits < 8 ? is_late : i % 2) ? 0x7531 : 0x6420) ^ swap;
          a.word[i] = span.centered(select_bytes(word(shares[0]), word(shares[1]), selector), i % 2);
        }
        return a;
      }
    }
  };

  SG_DEVICE PackedLoader(const LinearArgs& args, u32 ring, u32 first_strip, u32 lane)
      : args(args), ring(ring), lane(kept(lane)), mine(kept(ring + lane * u32(sizeof(Vector)))) {
    static_assert(C::kWeightSlotBytes >= kGroupsAt + kAllGroupBytes);
    // Strips past N repeat the last one; their sums are never stored.
    const auto strip = [&](u32 s) { return min(first_row_of<C>(args, first_strip + s), args.n - 1) / kStripRows; };
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      codes[s] = kept(args.weight.data + strip(s) * args.weight.row_stride + lane * sizeof(Vector));
      if constexpr (kHighBytes > 0)
        highs[s] = kept(args.more.high + strip(s) * args.more.high_pitch + lane * sizeof(Vector));
    }
    SG_UNROLL
    for (u32 pass = 0; pass < kGroupPasses; pass++) {
      const u32 within = group_byte(pass) % kGroupBytes, count = is_super(within) ? P::supers(args) : args.groups;
      const u64 first = u64(strip(group_byte(pass) / kGroupBytes / kSpans)) * count;
      const u8* plane = within < kScaleBytes  ? args.planes.scales + within
                        : within < kOffsetsAt ? args.planes.zeros
                                              : args.more.offsets + (within - kOffsetsAt);
      if (is_super(within))
        plane = (within < kSupersAt + kSuperBytes ? args.more.super_scales : args.more.super_offsets) +
                (within - kSupersAt) % (kStripRows * 2);
      groups[pass] = kept(plane + first * plane_bytes(within));
    }
  }

  // The last step may run past its strip, into the next or the slack behind the codes. It meets zeros of x there, as
  // does a twin's step past K.
  SG_DEVICE void fetch(u32 slot, u32 step) const {
    if constexpr (kWarpsPerWave > 1) step = min(step, (args.k - 1) / C::kStep);
    const u32 to = mine + slot * C::kWeightSlotBytes;
    SG_UNROLL
    for (u32 s = 0; s < C::kStrips; s++) {
      const u8* from = kept(codes[s] + u64(step) * (kTiles * kTileBytes));
      SG_UNROLL
      for (u32 t = 0; t < kTiles; t++)
        cp_async<Source::owned>(to + (s * kTiles + t) * kTileBytes, from + t * kTileBytes, true, true);
      if constexpr (kHighBytes > 0)
        cp_async<Source::owned>(to + kCodeBytes + s * kHighBytes, highs[s] + u64(step) * kHighBytes,
                                  lane * sizeof(Vector) < kHighBytes, true);
    }
    SG_UNROLL
    for (u32 pass = 0; pass < kGroupPasses; pass++) {
      const u32 byte = group_byte(pass), span = byte / kGroupBytes % kSpans;
      const u32 group = C::kGroup == C::kStep ? step : P::group_of(args, step * C::kStep + span * C::kSpan);
      const u32 within = byte % kGroupBytes;
      const u8* from = groups[pass] + u64(is_super(within) ? P::super_of(group) : group) * plane_bytes(within);
      cp_async<Source::owned>(to + kGroupsAt + pass * kTileBytes, from, byte < kAllGroupBytes, true);
    }
  }

  SG_DEVICE Strip strip(u32 slot, u32 s) const { return completed(Strip::at(mine + codes_at(slot, s)), slot, s, lane); }

  SG_DEVICE Slices slices(u32 slot, u32 s) const {
    return Slices::of(lane, [&](u32 owner) {
      const u32 theirs = C::kBytes ? ring + owner * u32(sizeof(Vector)) : mine;
      return completed(Slices::at(theirs + codes_at(slot, s), lane), slot, s, owner);
    });
  }

 private:
  static SG_DEVICE u32 codes_at(u32 slot, u32 s) { return slot * C::kWeightSlotBytes + s * kTiles * kTileBytes; }

  // Adds the groups and the high bits to the codes of a lane of this quad.
  SG_DEVICE Strip completed(Strip strip, u32 slot, u32 s, u32 lane) const {
    const u32 at = slot * C::kWeightSlotBytes;
    strip.groups = ring + at + kGroupsAt + s * kSpans * kGroupBytes, strip.quad = this->lane / 4;
    SG_UNROLL
    for (u32 t = 0; t < kTiles; t++) {
      SG_UNROLL
      for (int bit = 0; bit < int(P::kHighBits); bit++)
        strip.tiles[t].high[bit] =
            shared<u32>(ring + at + kCodeBytes + s * kHighBytes + ((t * P::kHighBits + bit) * kLanes + lane) * 4);
    }
    return strip;
  }
};

}  // namespace sg
