// How a reduction combines values, and what it makes of the result.
#pragma once

#include "common/quantizer.h"

namespace sg {

// The values of kFold and kFinish, as `ops::reduce` orders them.
enum : u32 { kSum, kMax, kMin, kAbsMax };
enum : u32 { kNothing, kMean, kScale, kPartial };

// No sum of up to 2^40 values overflows once they are multiplied by this.
constexpr float kShrink = 0x1p-41f;

template <class C>
struct Folder {
  static constexpr bool kIntegers = C::kTotal == Type::i128;
  using Total = Either<kIntegers, i128, Either<C::kTotal == Type::f64, double, float>>;

  static SG_DEVICE Total identity() {
    if constexpr (C::kFold == kSum || C::kFold == kAbsMax) return 0;
    else if constexpr (kIntegers) return C::kFold == kMax ? kLowest<C::kIn> : kHighest<C::kIn>;
    else return as_float(C::kFold == kMax ? 0xff800000 : 0x7f800000);
  }

  // NaN propagates.
  static SG_DEVICE Total fold(Total a, Total b) {
    if constexpr (C::kFold == kSum) return a + b;
    else if constexpr (C::kTotal == Type::f32) return C::kFold == kMin ? least(a, b) : greatest(a, b);
    else return (C::kFold == kMin ? b < a : b > a) || b != b ? b : a;
  }

  // Kahan's summation: `excess` is what rounding has added to `total`. An infinite total has none.
  static SG_DEVICE void fold_carefully(Total& total, Total& excess, Total next) {
    if constexpr (C::kFold != kSum || kIntegers) {
      total = fold(total, next);
    } else {
      const Total term = next - excess, sum = total + term, added = sum - total - term;
      total = sum;
      excess = is_finite(added) ? added : 0;
    }
  }

  template <u32 kSize, u32 kCount>
  static SG_DEVICE Total value(const Elements<kSize, kCount>& item, u32 i) {
    const u32(&word)[4] = item.words.word;
    Total value;
    if constexpr (kSize == 16) value = i128(i64(word[2] | u64(word[3]) << 32)) << 64 | (word[0] | u64(word[1]) << 32);
    else value = to_value<C::kIn>(item.get(i));
    if constexpr (C::kFold != kAbsMax) return value;
    else if constexpr (C::kTotal == Type::f32) return as_float(as_bits(value) & 0x7fffffff);
    else return value < 0 ? -value : value;
  }

  // With kShrunk, the values were multiplied by kShrink.
  template <bool kShrunk>
  static SG_DEVICE auto finished(Total total, u64 count, double mean_factor, float largest_code) {
    constexpr bool kSaturate = true;
    constexpr double kUnit = kShrunk ? kShrink : 1;
    if constexpr (C::kFinish == kPartial && C::kMayOverflow) return double(total) * (mean_factor / kUnit);
    else if constexpr (C::kFinish == kPartial) return total;
    else if constexpr (C::kFinish == kScale) return Word<size_of(C::kOut)>(scale_for<C::kOut>(total, largest_code));
    else if constexpr (is_float(C::kOut)) {
      if constexpr (C::kFinish == kMean) return from_value<C::kOut, kSaturate>(double(total) / (mean_factor * kUnit));
      else return from_value<C::kOut, kSaturate>(total);
    } else {
      if (C::kFinish == kMean && count > 0) total /= i128(count);
      const i128 clamped = total < kLowest<C::kOut>    ? kLowest<C::kOut>
                           : total > kHighest<C::kOut> ? kHighest<C::kOut>
                                                       : total;
      return from_value<C::kOut, kSaturate>(C::kFold == kSum && C::kFinish == kNothing ? total : clamped);
    }
  }
};

}  // namespace sg
