//! Cuts a call into panels of tokens and blocks of rows, and hands the blocks to the threads.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::block::{BLOCK_ROWS, PerRow};
use super::epilogue::Epilogue;
use crate::cpu::simd::Lanes;
use crate::cpu::work::apart;
use crate::error::Result;
use crate::ops::Call;
use crate::tensor::filled_vec;
use crate::threads::Pool;

/// A panel of this size stays in L2 while the weight streams past it.
pub(super) const NEAR_PANEL_BYTES: usize = 384 << 10;
/// No panel is larger, unless one token is.
pub(super) const MOST_PANEL_BYTES: usize = 8 << 20;
/// The sums of a panel that wait for a gated activation.
const WAITING_BYTES: usize = 4 << 20;
/// Every kernel's tile of tokens divides this.
const TOKEN_UNIT: usize = 12;
const MOST_TOKENS: usize = 22 * TOKEN_UNIT;
/// Outputs of a gated activation that are worth a task.
const LEAST_GATES: usize = 2048;
/// Multiply-adds below which a task costs more to hand out than to do.
const LEAST_TASK: usize = 64 << 10;
/// Enough to even out threads that start late or lose their core.
const TASKS_PER_THREAD: usize = 32;

/// Some tokens of x, in the form that a kernel reads.
pub(super) trait Panel<S: Lanes>: Sync {
    /// Adds the products with a block of rows to the `sums` of each token. Those of rows past the block mean nothing.
    ///
    /// # Safety
    /// The call's addresses must be valid.
    unsafe fn multiply(&self, simd: S, rows: Range<usize>, sums: &mut [PerRow]);
}

/// Runs a call on panels of at most `most_tokens`, which `prepare` makes.
///
/// # Safety
/// The call's addresses must be valid.
pub(super) unsafe fn run<S: Lanes, P: Panel<S>>(
    simd: S,
    call: &Call<'_>,
    most_tokens: usize,
    prepare: impl Fn(Range<usize>) -> Result<P>,
) -> Result<()> {
    let (&Call { m, n, .. }, pool) = (call, Pool::get()?);
    let waiting_columns = if call.is_gated() { n } else { 0 };
    let most = most_tokens.min(WAITING_BYTES / size_of::<f32>() / waiting_columns.max(1)).clamp(1, MOST_TOKENS);
    let unit = if most < TOKEN_UNIT { 1 } else { TOKEN_UNIT };
    let panel_tokens = m.div_ceil(m.div_ceil(most / unit * unit)).next_multiple_of(unit).min(m);
    let mut waiting = filled_vec(0f32, panel_tokens * waiting_columns)?;
    let waiting = call.is_gated().then_some(waiting.as_mut_ptr() as usize);
    for first in (0..m).step_by(panel_tokens) {
        let epilogue = &Epilogue { call, tokens: first..m.min(first + panel_tokens), waiting };
        let (panel, count) = (prepare(epilogue.tokens.clone())?, epilogue.tokens.len());
        let (blocks, least_rows) = (n.div_ceil(BLOCK_ROWS), LEAST_TASK.div_ceil(count * call.k.max(1)));
        let tasks = (n / least_rows).min(blocks).clamp(1, pool.threads() * TASKS_PER_THREAD);
        // With equal shares, no thread takes rows that wait in another's cache.
        let tasks = if tasks > pool.threads() { tasks / pool.threads() * pool.threads() } else { tasks };
        let start = |task: usize| n.min(task * blocks / tasks * BLOCK_ROWS);
        // SAFETY: the caller vouches for the addresses, and tasks write different outputs.
        pool.run(tasks, &|task| unsafe { run_task(simd, &panel, epilogue, start(task)..start(task + 1)) });
        if waiting.is_some() {
            let columns = LEAST_GATES.div_ceil(count).next_multiple_of(BLOCK_ROWS);
            // SAFETY: as above, and every row has been finished.
            let open = |task| apart!(simd, unsafe { epilogue.open_gates(simd, piece(task, columns, n / 2)) });
            pool.run((n / 2).div_ceil(columns), &open);
        }
    }
    Ok(())
}

/// One of the pieces of `len` that `0..end` is cut into.
#[inline(always)]
pub(super) fn piece(index: usize, len: usize, end: usize) -> Range<usize> {
    index * len..end.min((index + 1) * len)
}

unsafe fn run_task<S: Lanes>(simd: S, panel: &dyn Panel<S>, epilogue: &Epilogue<'_>, rows: Range<usize>) {
    let mut room = [const { MaybeUninit::<PerRow>::uninit() }; MOST_TOKENS];
    let room = &mut room[..epilogue.tokens.len()];
    for first in rows.clone().step_by(BLOCK_ROWS) {
        let block = first..rows.end.min(first + BLOCK_ROWS);
        room.fill(MaybeUninit::new(PerRow::default()));
        // SAFETY: the sums were just written, and the caller vouches for the rest.
        unsafe {
            let sums = room.assume_init_mut();
            panel.multiply(simd, block.clone(), sums);
            apart!(simd, epilogue.finish(simd, block, sums));
        }
    }
}
