//! The vector operations that the kernels are written in.

use half::{bf16, f16};

use crate::dtype::DType;

pub(super) const LANES: usize = 8;

/// Eight lanes of 32 bits. Holding a value of an implementing type proves that the CPU has its instructions.
///
/// Every method, and every kernel function that calls one, is `#[inline(always)]`: they become vector instructions
/// only inside the entry point that enables the instruction set. For the same reason kernels use no closures.
/// Loads need no alignment, and their addresses must have the bytes that they read.
pub(super) trait Simd: Copy {
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn and(self, a: Self::Vector, bits: u32) -> Self::Vector;
    /// `a | set`, or `a >> 16 | set` if `high`.
    fn half_or(self, a: Self::Vector, high: bool, set: u32) -> Self::Vector;
    fn to_array(self, a: Self::Vector) -> [f32; LANES];

    unsafe fn load_f32(self, from: *const u8) -> Self::Vector;
    unsafe fn load_f16(self, from: *const u8) -> Self::Vector;
    unsafe fn load_bf16(self, from: *const u8) -> Self::Vector;
    /// Unsigned bytes, as floats.
    unsafe fn load_u8(self, from: *const u8) -> Self::Vector;

    /// A hint, for any address. Kernels fetch the next rows in the order of their addresses, because some processors
    /// read one long stream a third faster than several.
    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    unsafe fn load(self, dtype: DType, from: *const u8) -> Self::Vector {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            match dtype {
                DType::F16 => self.load_f16(from),
                DType::BF16 => self.load_bf16(from),
                _ => self.load_f32(from),
            }
        }
    }

    /// Adds the lanes in a fixed tree.
    #[inline(always)]
    fn sum(self, a: Self::Vector) -> f32 {
        let [a, b, c, d, e, f, g, h] = self.to_array(a);
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }
}

/// # Safety
/// `from` must hold one f32, f16 or bf16, as `dtype` says.
#[inline(always)]
pub(super) unsafe fn load_one(dtype: DType, from: *const u8) -> f32 {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        match dtype {
            DType::F16 => from.cast::<f16>().read_unaligned().to_f32(),
            DType::BF16 => from.cast::<bf16>().read_unaligned().to_f32(),
            _ => from.cast::<f32>().read_unaligned(),
        }
    }
}

/// Rounds to `dtype`, ties to even.
///
/// # Safety
/// `to` must have room for it.
#[inline(always)]
pub(super) unsafe fn store_one(dtype: DType, to: *mut u8, value: f32) {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        match dtype {
            DType::F16 => to.cast::<f16>().write_unaligned(f16::from_f32(value)),
            DType::BF16 => to.cast::<bf16>().write_unaligned(bf16::from_f32(value)),
            _ => to.cast::<f32>().write_unaligned(value),
        }
    }
}

/// Converts the elements that lie `stride` bytes apart.
///
/// # Safety
/// There must be `to.len()` of them.
#[inline(always)]
pub(super) unsafe fn widen<S: Simd>(simd: S, dtype: DType, from: *const u8, stride: isize, to: &mut [f32]) {
    let vectors = if stride == dtype.size() as isize { to.len() / LANES } else { 0 };
    // SAFETY: every index is below `to.len()`.
    unsafe {
        for (i, to) in to.as_chunks_mut().0[..vectors].iter_mut().enumerate() {
            *to = simd.to_array(simd.load(dtype, from.add(i * LANES * dtype.size())));
        }
        for (i, to) in to.iter_mut().enumerate().skip(vectors * LANES) {
            *to = load_one(dtype, from.offset(i as isize * stride));
        }
    }
}
