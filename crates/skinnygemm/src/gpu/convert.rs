//! Casts and quantizers.

use super::args::{ConvertArgs, Loaded, Walk};
use crate::driver::Grid;
use crate::dtype::DType;
use crate::error::Result;
use crate::jit::{Source, constants};
use crate::ops::convert::{ConvertCall, ConvertProblem};
use crate::plan::{Candidate, Kernel, Launcher, Method, Precision, Queue};
use crate::target::Target;
use crate::tensor::Device;

pub(crate) const CONVERT: &[&dyn Kernel<ConvertProblem>] = &[&Convert];

const WARPS: usize = 8;
const UNROLLS: [usize; 3] = [4, 2, 1];
/// A thread takes more items only while each multiprocessor still gets this many blocks.
const LEAST_BLOCKS: usize = 8;

constants! {
    struct Constants {
        kWarps: u32,
        /// The types of x, of the result, and of the codes that come between.
        kIn: DType,
        kOut: DType,
        kCode: DType,
        /// Whether x is divided by a scale, and the type that the quotient is rounded to.
        kQuantizes: bool,
        kQuotient: DType,
        /// Whether the codes are multiplied by a scale.
        kDequantizes: bool,
        /// Whether the scale is an operand and not a number, and its type.
        kHasScales: bool,
        kScale: DType,
        kHasZeros: bool,
        /// Whether a value past the range of a small float becomes its largest.
        kSaturate: bool,
        /// Whether a line has one scale, and whether there is also only one line, which is contiguous.
        kUniform: bool,
        kFlat: bool,
        /// The elements of an item, and the items of a thread.
        kWidth: u32,
        kUnroll: u32,
    }
}

struct Convert;

impl Kernel<ConvertProblem> for Convert {
    fn name(&self) -> &'static str {
        "convert"
    }

    fn candidates(&self, problem: &ConvertProblem, target: &Target) -> Result<Vec<Candidate<ConvertProblem>>, String> {
        let widths = problem.has_vectors.then_some(problem.conversion.vector_len()).into_iter().chain([1]);
        let candidate = |(width, unroll): (usize, usize)| {
            let blocks = (1usize << problem.magnitude.saturating_sub(1)) / (width * unroll * WARPS * 32);
            let fills = unroll == 1 || blocks >= LEAST_BLOCKS * target.multiprocessors() as usize;
            let cost = (1.0 + 4.0 / width as f64) * if fills { 1.0 + 0.1 / unroll as f64 } else { 1.2 };
            let (config, precision) = ([("width", width as u32), ("unroll", unroll as u32)], Precision::default());
            Candidate::new(
                &config,
                cost,
                Precision { elementwise: true, ..precision },
                Shape { problem: *problem, width, unroll },
            )
        };
        Ok(widths.flat_map(|width| UNROLLS.map(|unroll| (width, unroll))).map(candidate).collect())
    }
}

#[derive(Clone, Copy)]
struct Shape {
    problem: ConvertProblem,
    width: usize,
    unroll: usize,
}

impl Method<ConvertProblem> for Shape {
    fn sources(&self) -> Vec<Source> {
        let conversion = self.problem.conversion;
        let constants = Constants {
            kWarps: WARPS as u32,
            kIn: conversion.x,
            kOut: conversion.out,
            kCode: conversion.code,
            kQuantizes: conversion.quotient.is_some(),
            kQuotient: conversion.quotient.unwrap_or(DType::F32),
            kDequantizes: conversion.dequantizes,
            kHasScales: conversion.scale.is_some(),
            kScale: conversion.scale.unwrap_or(DType::F32),
            kHasZeros: conversion.has_zero,
            kSaturate: conversion.saturate || conversion.code.size() > 1 || !conversion.code.is_float(),
            kUniform: self.problem.uniform || self.width == 1,
            kFlat: self.problem.uniform && self.problem.one_line && self.width > 1,
            kWidth: self.width as u32,
            kUnroll: self.unroll as u32,
        };
        vec![Source::new("convert/convert.h", "convert", "ConvertArgs", WARPS as u32).with(constants)]
    }

    fn load(&self, device: Device) -> Result<Box<dyn Launcher<ConvertProblem>>> {
        Ok(Box::new(Ready { shape: *self, kernel: Loaded::new(&self.sources()[0], device)? }))
    }
}

struct Ready {
    shape: Shape,
    kernel: Loaded,
}

impl Launcher<ConvertProblem> for Ready {
    unsafe fn launch(&self, call: &ConvertCall, queue: &Queue<'_>) -> Result<()> {
        for (data, walk) in &call.parts {
            let (line, (walk, items)) = (walk.inner().size, Walk::new(walk, self.shape.width));
            let args = ConvertArgs { data: *data, items, line, scale: call.number, padding: 0, walk };
            let grid = Grid::new([items.div_ceil(self.shape.unroll * WARPS * 32), 1], 0);
            // SAFETY: the caller vouches for the call.
            unsafe { self.kernel.launch(grid, &args, queue.stream) }?;
        }
        Ok(())
    }
}
