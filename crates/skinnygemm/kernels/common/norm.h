// The arithmetic of the RMS norm. A kernel that fuses it and the one that does nothing else give the same bits.
//
// A lane has eight consecutive columns, and a warp a chunk of 256. The squares are added within each lane, then
// across the warp, and then chunk by chunk.
#pragma once

#include "common/matrix.h"

namespace sg {

constexpr u32 kLaneColumns = 8, kChunkColumns = kLanes * kLaneColumns;

// A lane's columns, as they are stored.
template <Type kType>
struct LaneColumns {
  static constexpr u32 kSize = size_of(kType), kPerVector = sizeof(Vector) / kSize,
                       kVectors = kLaneColumns / kPerVector;
  Elements<kSize, kPerVector> parts[kVectors];

  SG_DEVICE u32 bits(u32 i) const { return parts[i / kPerVector].get(i % kPerVector); }
  SG_DEVICE float operator[](u32 i) const { return to_float<kType>(bits(i)); }
};

// Combines each of kValues values over kCount neighbouring lanes. Lane i gets the result for value i % kValues, which
// does not depend on how many there are. Each exchange halves the values that a lane still has.
template <u32 kCount, u32 kValues, class Combine>
SG_DEVICE float across_lanes(const float (&values)[kValues], Combine combine, u32 bit = 1) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    const u32 lane = thread_index() % kLanes;
    float halved[divide_up(kValues, 2)];
    SG_UNROLL
    for (u32 i = 0; i < kValues; i += 2) {
      const float even = values[i], odd = values[(i + 1) % kValues];
      halved[i / 2] = combine(lane & bit ? odd : even, as_float(shuffle(as_bits(lane & bit ? even : odd), lane ^ bit)));
    }
    return across_lanes<kCount / 2>(halved, combine, 2 * bit);
  }
}

struct Plus {
  SG_DEVICE float operator()(float a, float b) const { return a + b; }
};

template <Type kType>
SG_DEVICE float squares_of(const LaneColumns<kType>& x) {
  float sum = 0;
  SG_UNROLL
  for (u32 i = 0; i < kLaneColumns; i++) sum = fma(x[i], x[i], sum);
  return sum;
}

// Mirrors `gpu::args::Norm`.
struct Norm {
  Matrix gain;
  // 1 / K.
  float share, eps;

  SG_DEVICE float factor(float squares) const { return inverse_root(fma(squares, share, eps)); }
};

// `value(i)` for each of a lane's columns.
template <Type kType, class Value>
SG_DEVICE LaneColumns<kType> rounded_columns(Value value) {
  LaneColumns<kType> result;
  SG_UNROLL
  for (u32 i = 0; i < 4 * result.kVectors; i++) {
    if constexpr (kType == Type::f32) result.parts[i / 4].words.word[i % 4] = as_bits(value(i));
    else result.parts[0].words.word[i] = to_halves<kType>(value(2 * i), value(2 * i + 1));
  }
  return result;
}

template <Type kType, Type kGain>
SG_DEVICE LaneColumns<kType> normalized(const LaneColumns<kType>& x, float factor, const LaneColumns<kGain>& gain) {
  return rounded_columns<kType>([&](u32 i) { return x[i] * factor * gain[i]; });
}

}  // namespace sg
