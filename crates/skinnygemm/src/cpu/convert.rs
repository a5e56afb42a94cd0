//! Casts and quantizers: a chunk of a line at a time, through a buffer.

use std::ops::Range;

use super::elements::{CHUNK, Carrier, Run, read, read_floats, write, write_floats};
use super::simd::Simd;
use super::work::Routine;
use super::{Kernels, candidate, require_level, slowdown};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::convert::{Conversion, ConvertCall, ConvertProblem};
use crate::ops::walk::{OUT, SCALE, Walk, X, ZERO};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::{Level, Target};
use crate::threads::Pool;

pub(crate) const CONVERT: Kernels<ConvertProblem> = Kernels {
    x86: &[&Convert(Level::Avx2), &Convert(Level::Portable)],
    arm: &[&Convert(Level::Neon), &Convert(Level::Portable)],
};

/// The least elements of a task, and how many tasks even out the threads.
const LEAST_TASK: usize = 32 << 10;
const TASKS_PER_THREAD: usize = 8;

#[derive(Clone, Copy)]
struct Convert(Level);

impl Kernel<ConvertProblem> for Convert {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn candidates(&self, _: &ConvertProblem, target: &Target) -> Result<Vec<Candidate<ConvertProblem>>, String> {
        require_level(self.0, target)?;
        Ok(candidate(slowdown(self.0), Precision { elementwise: true, ..Precision::default() }, *self))
    }
}

impl Launcher<ConvertProblem> for Convert {
    unsafe fn launch(&self, call: &ConvertCall, _: &Queue<'_>) -> Result<()> {
        let pool = Pool::get()?;
        for (addresses, walk) in &call.parts {
            let each = walk.len().div_ceil(pool.threads() * TASKS_PER_THREAD).next_multiple_of(CHUNK).max(LEAST_TASK);
            pool.run(walk.len().div_ceil(each), &|i| {
                let task = Task { call, addresses, walk, elements: i * each..walk.len().min((i + 1) * each) };
                // SAFETY: the caller vouches for the addresses, and tasks write different elements.
                unsafe { task.run_at(self.0) };
            });
        }
        Ok(())
    }
}

struct Task<'a> {
    call: &'a ConvertCall,
    addresses: &'a [usize; 4],
    walk: &'a Walk,
    elements: Range<usize>,
}

impl Task<'_> {
    /// Takes the next chunk: a run of each operand, and its length.
    #[inline(always)]
    fn next<S: Simd>(&mut self, simd: S) -> Option<([Run; 4], usize)> {
        let (offsets, left) = self.walk.offsets(self.elements.start);
        let (len, strides) = (self.elements.len().min(left).min(CHUNK), self.walk.inner().strides);
        let run = |i: usize| Run { address: self.addresses[i].wrapping_add_signed(offsets[i]), stride: strides[i] };
        run(X).prefetch_after(simd, len);
        self.elements.start += len;
        (len > 0).then(|| ([X, OUT, SCALE, ZERO].map(run), len))
    }

    #[inline(always)]
    unsafe fn cast<S: Simd, C: Carrier>(mut self, simd: S) {
        let (Conversion { x, out, saturate, .. }, mut buffer) = (self.call.conversion, [C::default(); CHUNK]);
        while let Some((runs, len)) = self.next(simd) {
            // SAFETY: the caller vouches for the addresses.
            unsafe {
                read(simd, x, runs[X], &mut buffer[..len]);
                write(simd, &buffer[..len], out, saturate, runs[OUT]);
            }
        }
    }

    #[inline(always)]
    unsafe fn through_floats<S: Simd>(mut self, simd: S) {
        let conversion @ Conversion { x, out, code, saturate, .. } = self.call.conversion;
        // Adding -0 changes no value, not even -0.
        let (mut values, mut grids) = ([0.0; CHUNK], [[self.call.number; CHUNK], [-0.0; CHUNK]]);
        let types = [conversion.scale, conversion.has_zero.then_some(code)];
        while let Some((runs, len)) = self.next(simd) {
            let values = &mut values[..len];
            // SAFETY: the caller vouches for the addresses.
            unsafe {
                read_floats(simd, x, runs[X], values);
                for ((grid, dtype), run) in grids.iter_mut().zip(types).zip([runs[SCALE], runs[ZERO]]) {
                    let Some(dtype) = dtype else { continue };
                    read_floats(simd, dtype, run, &mut grid[..if run.stride == 0 { 1 } else { len }]);
                    let first = grid[0];
                    grid[..if run.stride == 0 { len } else { 0 }].fill(first);
                }
                if conversion.quotient.is_some() {
                    quantize(simd, &conversion, values, &grids);
                }
                if conversion.dequantizes {
                    let zero = |zero: f32| if conversion.has_zero { zero } else { 0.0 };
                    let grid = grids[0].iter().zip(&grids[1]);
                    values.iter_mut().zip(grid).for_each(|(value, (scale, &it))| *value = (*value - zero(it)) * scale);
                }
                write_floats(simd, values, out, saturate, runs[OUT]);
            }
        }
    }
}

/// Rounds values to a float type of at most two bytes.
#[inline(always)]
fn round<S: Simd>(simd: S, values: &mut [f32], dtype: DType, saturate: bool) {
    let mut storage = std::mem::MaybeUninit::<[u16; CHUNK]>::uninit();
    let run = Run { address: storage.as_mut_ptr() as usize, stride: dtype.size() as isize };
    assert!(values.len() <= CHUNK && dtype.size() <= 2);
    // SAFETY: the storage has room, and is written before it is read.
    unsafe {
        write_floats(simd, values, dtype, saturate, run);
        read_floats(simd, dtype, run, values);
    }
}

/// Leaves the values of the codes. Float codes are rounded only if they will be dequantized: writing them does it too.
#[inline(always)]
fn quantize<S: Simd>(simd: S, conversion: &Conversion, values: &mut [f32], [scales, zeros]: &[[f32; CHUNK]; 2]) {
    values.iter_mut().zip(scales).for_each(|(value, scale)| *value /= scale);
    if let Some(dtype) = conversion.quotient.filter(|&dtype| dtype != DType::F32) {
        round(simd, values, dtype, false);
    }
    let Some((low, high)) = conversion.code.integer_range().map(|(low, high)| (low as i32 as f32, high as i32 as f32))
    else {
        values.iter_mut().zip(zeros).for_each(|(value, zero)| *value += zero);
        if conversion.dequantizes {
            round(simd, values, conversion.code, conversion.saturate);
        }
        return;
    };
    // Adding 1.5 × 2²³ rounds to the nearest integer, ties to even.
    const ROUNDER: f32 = (3 << 22) as f32;
    for (value, zero) in values.iter_mut().zip(zeros) {
        let steps = if value.is_nan() { 0.0 } else { *value };
        let steps = if steps < low - zero { low - zero } else { steps };
        *value = if steps > high - zero { high - zero } else { steps } + ROUNDER - (ROUNDER - zero);
    }
}

impl Routine for Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let conversion = self.call.conversion;
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            match conversion.x {
                _ if !conversion.is_cast() => self.through_floats(simd),
                DType::F64 => self.cast::<S, f64>(simd),
                DType::U64 => self.cast::<S, u64>(simd),
                DType::U32 | DType::I64 => self.cast::<S, i64>(simd),
                x if x.is_float() || (x.size() <= 2 && conversion.out.is_float()) => self.through_floats(simd),
                _ => self.cast::<S, i32>(simd),
            }
        }
    }
}
