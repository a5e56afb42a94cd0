//! Puts the columns of x in the order of an act-order weight.

use super::{Kernels, candidate};
use crate::error::Result;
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

/// # Safety
/// The call's addresses must be valid, and its elements the size of `T`.
unsafe fn gather<T: Copy + Default>(call: &GatherCall, row: usize) {
    let (from, to) = (call.x.at(row, 0) as *const T, call.out.at(row, 0) as *mut T);
    // SAFETY: the columns are within x.
    unsafe {
        for (i, &column) in std::slice::from_raw_parts(call.columns as *const u32, call.k).iter().enumerate() {
            let read = || from.byte_offset(column as isize * call.x.column_stride).read_unaligned();
            to.add(i).write(if column == NO_COLUMN { T::default() } else { read() });
        }
    }
}

impl Launcher<GatherProblem> for Gather {
    unsafe fn launch(&self, call: &GatherCall, _: &Queue<'_>) -> Result<()> {
        let row = match call.x.dtype.size() {
            1 => gather::<u8>,
            2 => gather::<u16>,
            _ => gather::<u32>,
        };
        // SAFETY: the caller vouches for the call.
        Pool::get()?.run(call.m, &|i| unsafe { row(call, i) });
        Ok(())
    }
}
