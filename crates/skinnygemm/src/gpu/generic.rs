//! The kernel that takes every problem.

use super::plain::Plain;
use super::rings::Ring;
use super::tile::multiplies_floats;
use super::{gpu_of, rates, with_epilogue, with_format, with_x_group};
use crate::driver::Grid;
use crate::error::Result;
use crate::jit::Source;
use crate::ops::{Problem, WeightClass};
use crate::plan::{Candidate, Config, Kernel, Precision};
use crate::target::Target;
use crate::weight::STRIP_ROWS;

const WARPS: u32 = 8;
/// Past this, blocks take several jobs each.
const MOST_BLOCKS: usize = 1 << 20;
/// A block's time for one column of its strip.
const DENSE_COLUMN_US: f64 = 0.006;
const PACKED_COLUMN_US: f64 = 0.0028;

pub(super) struct Generic;

impl Kernel for Generic {
    fn name(&self) -> &'static str {
        "generic"
    }

    fn is_fallback(&self) -> bool {
        true
    }

    /// The costs are not fitted to AMD's cards, so they cannot tell where it would win.
    fn comes_last(&self, target: &Target) -> bool {
        gpu_of(target).is_amd()
    }

    fn candidates(&self, problem: &Problem, target: &Target) -> Result<Vec<Candidate>, String> {
        if problem.invariant && Ring::new(problem, gpu_of(target)).is_ok() {
            return Err("the order of this batch-invariant call is the skinny kernel's".into());
        }
        if problem.invariant && multiplies_floats(problem, gpu_of(target)) {
            return Err("the order of this batch-invariant call is the tile kernel's".into());
        }
        let tokens: u32 = if problem.m == 1 { 1 } else { 4 };
        let passes = problem.m.div_ceil(tokens as usize);
        let source = Source::new("gemm/generic.h", "generic", "LinearArgs", WARPS);
        let source = with_x_group(with_epilogue(source, problem), problem.x_group);
        let source = with_format(source, &problem.weight).dtype("kX", problem.x.dtype).number("kTokens", tokens);
        let source = source.flag("kShrinks", super::has_tiny_global_scale(problem));
        let blocks = (problem.outputs().div_ceil(STRIP_ROWS) * passes).min(MOST_BLOCKS);
        let grid = Grid::new([blocks, 1], WARPS * 4 * tokens * STRIP_ROWS as u32 * 4);
        let at_once = target.multiprocessors() as usize * if tokens == 1 { 2 } else { 1 };
        let waves = (problem.n.div_ceil(STRIP_ROWS) * passes).div_ceil(at_once);
        let column_us = if let WeightClass::Dense { .. } = problem.weight { DENSE_COLUMN_US } else { PACKED_COLUMN_US };
        Ok(vec![Candidate {
            config: Config([("tokens", tokens)][..].into()),
            cost: rates::LAUNCH_US + waves as f64 * problem.k as f64 * column_us,
            precision: Precision::default(),
            copies: Vec::new(),
            method: Box::new(Plain { source, grid }),
        }])
    }
}
