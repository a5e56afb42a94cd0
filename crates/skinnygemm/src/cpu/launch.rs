//! Cuts a call into panels of tokens and blocks of rows, and hands the blocks to the threads.

use std::sync::OnceLock;

use super::dense::Dense;
use super::generic::Gather;
use super::packed::Packed;
use super::simd::{LANES, Simd, widen};
use super::work::{Routine, Task};
use crate::error::Result;
use crate::ops::{Call, CallWeight, Matrix};
use crate::plan::{Launcher, Method, Queue};
use crate::target::Level;
use crate::tensor::{Device, filled_vec};
use crate::threads::Pool;

/// A panel of this size stays in L2 while the weight streams past it.
const PANEL_BYTES: usize = 384 << 10;
/// Every kernel's tile of tokens, and of rows, divides these.
const TOKEN_UNIT: usize = 12;
const ROW_UNIT: usize = 32;
/// Multiply-adds below which a task costs more to hand out than to do.
const LEAST_TASK: usize = 64 << 10;
/// Enough to even out threads that start late or lose their core.
const TASKS_PER_THREAD: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub level: Level,
    pub generic: bool,
}

impl Method for Launch {
    fn load(&self, _: Device) -> Result<Box<dyn Launcher>> {
        Ok(Box::new(*self))
    }
}

/// Converts one token of x.
struct Widen<'a>(&'a Matrix, usize, &'a mut [f32]);

impl Routine for Widen<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let Widen(x, token, to) = self;
        // SAFETY: `to` is K long.
        unsafe { widen(simd, x.dtype, x.at(token, 0) as *const u8, x.column_stride, to) };
    }
}

impl Launch {
    /// # Safety
    /// The call's addresses must be valid.
    unsafe fn run(&self, task: &Task<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            match &task.call.weight {
                _ if self.generic => Gather::new(task)?.run_at(self.level),
                CallWeight::Dense { matrix, .. } => Dense { task, weight: matrix, first_row: 0 }.run_at(self.level),
                CallWeight::Quantized(weight) => Packed { task, weight }.run_at(self.level),
            }
        }
        Ok(())
    }
}

impl Launcher for Launch {
    unsafe fn launch(&self, call: &Call<'_>, _: &Queue<'_>) -> Result<()> {
        let (&Call { m, n, k, .. }, pool) = (call, Pool::get()?);
        // An odd number of cache lines keeps the tokens of a tile in different sets.
        let pitch = (k.div_ceil(2 * LANES) | 1) * 2 * LANES;
        let most_tokens = (PANEL_BYTES / (pitch * size_of::<f32>()) / TOKEN_UNIT).max(1) * TOKEN_UNIT;
        let panel_tokens = m.div_ceil(m.div_ceil(most_tokens)).next_multiple_of(TOKEN_UNIT).min(m);
        let mut panel = filled_vec(0f32, panel_tokens * pitch)?;
        let least_rows = LEAST_TASK.div_ceil(panel_tokens * pitch);
        let block_rows = n.div_ceil(pool.threads() * TASKS_PER_THREAD).max(least_rows).next_multiple_of(ROW_UNIT);
        let block_rows = if self.generic { ROW_UNIT } else { block_rows };

        for first in (0..m).step_by(panel_tokens) {
            let tokens = first..m.min(first + panel_tokens);
            for (token, to) in tokens.clone().zip(panel.chunks_mut(pitch)) {
                // SAFETY: the caller vouches for x.
                unsafe { Widen(&call.x, token, &mut to[..k]).run_at(self.level) };
            }
            let failure = OnceLock::new();
            pool.run(n.div_ceil(block_rows), &|block| {
                let rows = block * block_rows..n.min((block + 1) * block_rows);
                let task = Task { call, rows, tokens: tokens.clone(), panel: &panel, pitch };
                // SAFETY: the caller vouches for the addresses, and blocks write different outputs.
                if let Err(error) = unsafe { self.run(&task) } {
                    failure.get_or_init(|| error);
                }
            });
            failure.into_inner().map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}
