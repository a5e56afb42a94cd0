//! The types that values are combined in.

use crate::cpu::elements::{Carrier, Run, read, read_floats, write};
use crate::cpu::simd::Simd;
use crate::dtype::{DType, Scalar};
use crate::ops::reduce::{Finish, Fold, ReduceProblem};

pub(super) trait Accumulator: Carrier + Send + Sync {
    /// The type of x whose elements need no conversion.
    const OWN_TYPE: Option<DType>;

    /// The result over no values of `x`.
    fn identity(fold: Fold, x: DType) -> Self;

    /// `value` may be an element, or an earlier result.
    fn fold(self, fold: Fold, value: Self) -> Self;

    /// # Safety
    /// The run must have `to.len()` elements of `dtype`, which is at most `CHUNK`.
    #[inline(always)]
    unsafe fn read<S: Simd>(simd: S, dtype: DType, from: Run, to: &mut [Self]) {
        // SAFETY: the caller vouches for the elements.
        unsafe { read(simd, dtype, from, to) }
    }

    /// Finishes one result and writes it.
    ///
    /// # Safety
    /// `address` must have room for it.
    unsafe fn finish(self, problem: &ReduceProblem, address: usize);
}

/// # Safety
/// `address` must have room for an element of the output.
pub(super) unsafe fn store<C: Carrier>(value: C, problem: &ReduceProblem, address: usize) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        match problem.out {
            DType::F32 => (address as *mut f32).write_unaligned(value.to_f32()),
            DType::F16 | DType::BF16 => crate::cpu::simd::store_one(problem.out, address as *mut u8, value.to_odd()),
            // The scale of an infinity must show it.
            out => {
                let saturate = !matches!(problem.finish, Finish::Scale(_));
                write(crate::cpu::portable::Portable, &[value], out, saturate, Run { address, stride: 0 });
            }
        }
    }
}

macro_rules! floats {
    ($($type:ty { $($more:tt)* })*) => {$(
        impl Accumulator for $type {
            const OWN_TYPE: Option<DType> = Some(<$type as Scalar>::DTYPE);

            #[inline(always)]
            fn identity(fold: Fold, _: DType) -> Self {
                match fold {
                    Fold::Max => Self::NEG_INFINITY,
                    Fold::Min => Self::INFINITY,
                    Fold::Sum | Fold::AbsMax => 0.0,
                }
            }

            #[inline(always)]
            fn fold(self, fold: Fold, value: Self) -> Self {
                // All ones are a NaN. Choosing between two floats instead would become a masked store, which is slow.
                let nan = if value.is_nan() { !0 } else { 0 };
                let pick = |wins: bool, value: Self| Self::from_bits(if wins { value } else { self }.to_bits() | nan);
                match fold {
                    Fold::Sum => self + value,
                    Fold::Max => pick(value > self, value),
                    Fold::Min => pick(value < self, value),
                    Fold::AbsMax => pick(value.abs() > self, value.abs()),
                }
            }

            unsafe fn finish(self, problem: &ReduceProblem, address: usize) {
                let value = match problem.finish {
                    _ if self.is_nan() => f64::NAN,
                    Finish::Nothing => self.to_f64(),
                    Finish::Mean => self.to_f64() / problem.reduced.len() as f64,
                    Finish::Scale(largest) => match self.to_f32() / largest as f32 {
                        0.0 => 1.0,
                        scale if scale.is_finite() => {
                            let (_, largest) = problem.out.normal_range().expect("a scale is a float");
                            problem.out.round_up(f64::from(scale).min(largest))
                        }
                        scale => scale.into(),
                    },
                };
                // SAFETY: the caller vouches for the address.
                unsafe { store(value, problem, address) }
            }

            $($more)*
        }
    )*};
}

floats! {
    f32 {
        #[inline(always)]
        unsafe fn read<S: Simd>(simd: S, dtype: DType, from: Run, to: &mut [f32]) {
            // SAFETY: the caller vouches for the elements.
            unsafe { read_floats(simd, dtype, from, to) }
        }
    }
    f64 {}
}

/// # Safety
/// `address` must have room for an element of the output.
unsafe fn finish_integer(value: i128, problem: &ReduceProblem, address: usize) {
    let (is_mean, count) = (problem.finish == Finish::Mean, problem.reduced.len());
    // SAFETY: the caller vouches for the address.
    unsafe {
        match problem.out.integer_range() {
            None if is_mean => store(value as f64 / count as f64, problem, address),
            Some((low, high)) if is_mean => store((value / count.max(1) as i128).clamp(low, high), problem, address),
            Some((low, high)) if problem.fold != Fold::Sum => store(value.clamp(low, high), problem, address),
            _ => store(value, problem, address),
        }
    }
}

macro_rules! integers {
    ($($type:ty, $own:expr;)*) => {$(
        impl Accumulator for $type {
            const OWN_TYPE: Option<DType> = $own;

            #[inline(always)]
            fn identity(fold: Fold, x: DType) -> Self {
                let (low, high) = x.integer_range().expect("x is an integer");
                match fold {
                    Fold::Max => low as Self,
                    Fold::Min => high as Self,
                    Fold::Sum | Fold::AbsMax => 0,
                }
            }

            #[inline(always)]
            fn fold(self, fold: Fold, value: Self) -> Self {
                match fold {
                    Fold::Sum => self.wrapping_add(value),
                    Fold::Max => self.max(value),
                    Fold::Min => self.min(value),
                    Fold::AbsMax => self.max(value.abs()),
                }
            }

            unsafe fn finish(self, problem: &ReduceProblem, address: usize) {
                // SAFETY: the caller vouches for the address.
                unsafe { finish_integer(self.into(), problem, address) }
            }
        }
    )*};
}

integers! {
    i32, Some(DType::I32);
    i64, Some(DType::I64);
    i128, None;
}
