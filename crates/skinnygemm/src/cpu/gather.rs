//! Puts the columns of x in the order of an act-order weight.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::{Kernels, candidate};
use crate::error::Result;
use crate::ops::Matrix;
use crate::ops::gather::{GatherCall, GatherProblem};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::Target;
use crate::threads::Pool;
use crate::weight::NO_COLUMN;

pub(crate) const GATHER: Kernels<GatherProblem> = Kernels { x86: &[&Gather], arm: &[&Gather] };

#[derive(Clone)]
struct Gather;

impl Kernel<GatherProblem> for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn candidates(&self, _: &GatherProblem, _: &Target) -> Result<Vec<Candidate<GatherProblem>>, String> {
        Ok(candidate(1.0, Precision::default(), Gather))
    }
}

unsafe fn gather<T: Copy + Default>(from: *const T, stride: isize, columns: Option<&[u32]>, to: &mut [T]) {
    for (i, to) in (0..).zip(to) {
        let column = columns.map_or(i, |columns| columns[i as usize]);
        *to = if column == NO_COLUMN {
            T::default()
        } else {
            // SAFETY: the caller vouches for the columns.
            unsafe { from.byte_offset(column as isize * stride).read_unaligned() }
        };
    }
}

/// Copies `k` elements of a row of x to `to`: the first, or those that the u32 at `columns` name.
///
/// # Safety
/// The addresses must be valid, and `to` aligned for an element.
pub(super) unsafe fn gather_row(x: &Matrix, row: usize, columns: Option<usize>, k: usize, to: usize) {
    let (from, stride, size) = (x.at(row, 0), x.column_stride, x.dtype.size());
    // SAFETY: the caller vouches for all of it.
    unsafe {
        match (columns.map(|columns| from_raw_parts(columns as *const u32, k)), size) {
            _ if k == 0 => {}
            (None, _) if stride == size as isize => {
                (to as *mut u8).copy_from_nonoverlapping(from as *const u8, k * size)
            }
            (columns, 1) => gather(from as *const u8, stride, columns, from_raw_parts_mut(to as *mut u8, k)),
            (columns, 2) => gather(from as *const u16, stride, columns, from_raw_parts_mut(to as *mut u16, k)),
            (columns, _) => gather(from as *const u32, stride, columns, from_raw_parts_mut(to as *mut u32, k)),
        }
    }
}

impl Launcher<GatherProblem> for Gather {
    unsafe fn launch(&self, call: &GatherCall, _: &Queue<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the call.
        Pool::get()?.run(call.m, &|i| unsafe { gather_row(&call.x, i, Some(call.columns), call.k, call.out.at(i, 0)) });
        Ok(())
    }
}
