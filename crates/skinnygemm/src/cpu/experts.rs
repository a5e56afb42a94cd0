//! Sorts the pairs of a call on experts, copies x into that order, and brings the results back.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use super::elements::{CHUNK, Run, read_floats, write_floats};
use super::gather::gather_row;
use super::simd::{Lanes, load_one};
use super::work::{apart, with_lanes};
use super::{Kernels, candidate, level_of};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::experts::{CombineCall, CombineProblem, PermuteCall, PermuteProblem, SortCall, SortProblem};
use crate::ops::{Matrix, NO_ROW, Operation, Routing, SortedTile};
use crate::plan::{Candidate, Kernel, Launcher, Precision, Queue};
use crate::target::{Level, Target};
use crate::threads::Pool;

pub(crate) const SORT: Kernels<SortProblem> = Kernels { x86: &[&Rows], arm: &[&Rows] };
pub(crate) const PERMUTE: Kernels<PermuteProblem> = Kernels { x86: &[&Rows], arm: &[&Rows] };
pub(crate) const COMBINE: Kernels<CombineProblem> = Kernels { x86: &[&Rows], arm: &[&Rows] };

/// Elements that are worth a task.
const LEAST_TASK: usize = 8 << 10;

struct Rows;

#[derive(Clone, Copy)]
struct Ready(Level);

impl<P: Operation> Kernel<P> for Rows
where
    Ready: Launcher<P>,
{
    fn name(&self) -> &'static str {
        "rows"
    }

    fn candidates(&self, _: &P, target: &Target) -> Result<Vec<Candidate<P>>, String> {
        Ok(candidate(1.0, Precision::default(), Ready(level_of(target))))
    }
}

/// # Safety
/// The routing must have the pair, at valid addresses.
unsafe fn expert_of(routing: &Routing, pair: usize) -> Option<usize> {
    // SAFETY: the caller vouches for the id, and the map has an entry for any that is in range.
    let read = |matrix: &Matrix, row, column| unsafe {
        let at = matrix.at(row, column);
        let value = if matrix.dtype == DType::I64 {
            (at as *const i64).read_unaligned()
        } else {
            (at as *const i32).read_unaligned().into()
        };
        usize::try_from(value).ok()
    };
    let id = read(&routing.ids, pair, 0)?;
    let expert = routing.map.as_ref().map_or(Some(id), |(map, size)| if id < *size { read(map, 0, id) } else { None });
    expert.filter(|&expert| expert < routing.experts)
}

/// # Safety
/// As for [`expert_of`].
unsafe fn weight_of(routing: &Routing, pair: usize) -> f32 {
    // SAFETY: the caller vouches for the pair.
    routing.weights.as_ref().map_or(1.0, |it| unsafe { load_one(it.dtype, it.at(pair, 0) as *const u8) })
}

/// Calls `each` for `count` rows, on as many threads as rows of `len` elements are worth.
fn for_each_row(count: usize, len: usize, each: impl Fn(usize) + Sync) -> Result<()> {
    let rows = LEAST_TASK.div_ceil(len.max(1));
    Pool::get()
        .map(|pool| pool.run(count.div_ceil(rows), &|task| (task * rows..count.min((task + 1) * rows)).for_each(&each)))
}

/// # Safety
/// A sort must have written the pair's row there.
unsafe fn row_of(rows: usize, pair: usize) -> Option<usize> {
    // SAFETY: the caller vouches for it.
    Some(unsafe { *(rows as *const u32).add(pair) }).filter(|&row| row != NO_ROW).map(|row| row as usize)
}

/// A tile is all the rows of an expert, and they follow those of the expert before without a gap.
impl Launcher<SortProblem> for Ready {
    unsafe fn launch(&self, SortCall { routing, to, .. }: &SortCall, _: &Queue<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the routing, and for room for a row for each pair and a tile for each expert.
        unsafe {
            let experts = Vec::from_iter((0..routing.pairs()).map(|pair| expert_of(routing, pair)));
            let (mut next, mut tiles, mut first_row) = (vec![0; routing.experts], vec![SortedTile::default()], 0);
            experts.iter().flatten().for_each(|&expert| next[expert] += 1);
            for (expert, count) in (0..).zip(&mut next).filter(|it| *it.1 > 0) {
                tiles.push(SortedTile { expert, first_row, rows: *count, first_tile: tiles.len() as u32 - 1 });
                (*count, first_row) = (first_row, first_row + *count);
            }
            tiles[0].rows = tiles.len() as u32 - 1;
            to.iter().for_each(|to| (to.tiles as *mut SortedTile).copy_from(tiles.as_ptr(), tiles.len()));
            let rows = from_raw_parts_mut(to[0].rows as *mut u32, experts.len());
            for (pair, (expert, row)) in experts.into_iter().zip(rows).enumerate() {
                *row = expert.map_or(NO_ROW, |expert| next[expert]);
                if let Some(expert) = expert {
                    next[expert] += 1;
                    *(to[0].weights as *mut f32).add(*row as usize) = weight_of(routing, pair);
                }
            }
        }
        Ok(())
    }
}

impl Launcher<PermuteProblem> for Ready {
    unsafe fn launch(&self, call: &PermuteCall, _: &Queue<'_>) -> Result<()> {
        let PermuteCall { routing, k, x, out, .. } = call;
        // SAFETY: the caller vouches for the addresses, and each pair has a row of its own.
        for_each_row(routing.pairs(), *k, |pair| unsafe {
            let (from, Some(row)) = (pair / call.pairs_per_row, row_of(call.rows, pair)) else { return };
            let columns = call.columns.zip(expert_of(routing, pair)).map(|(all, expert)| all + 4 * k * expert);
            gather_row(x, from, columns, *k, out.at(row, 0));
            let Some((scales, copy, groups)) = &call.scales else { return };
            for group in 0..*groups {
                *(copy.at(row, group) as *mut f32) = load_one(scales.dtype, scales.at(from, group) as *const u8);
            }
        })
    }
}

/// # Safety
/// The call's addresses must be valid, and no other thread may have this part of the result.
#[inline(always)]
unsafe fn combine<S: Lanes>(simd: S, call: &CombineCall, row: usize, columns: Range<usize>) {
    let CombineCall { routing, terms, out, .. } = call;
    let (mut totals, mut term, mut more) = ([0f32; CHUNK], [0f32; CHUNK], [0f32; CHUNK]);
    for first in columns.clone().step_by(CHUNK) {
        let len = CHUNK.min(columns.end - first);
        let (totals, term, more) = (&mut totals[..len], &mut term[..len], &mut more[..len]);
        totals.fill(-0.0);
        // SAFETY: the caller vouches for the elements.
        unsafe {
            for pair in row * call.pairs_per_row..(row + 1) * call.pairs_per_row {
                match row_of(call.rows, pair) {
                    Some(own) => read_floats(simd, terms.dtype, Run::in_row(terms, own, first), term),
                    None => term.fill(0.0),
                }
                if let Some((bias, expert)) = call.bias.as_ref().zip(expert_of(routing, pair)) {
                    read_floats(simd, bias.dtype, Run::in_row(bias, expert, first), more);
                    let weight = weight_of(routing, pair);
                    term.iter_mut().zip(&*more).for_each(|(term, bias)| *term += weight * bias);
                }
                totals.iter_mut().zip(&*term).for_each(|(total, term)| *total += term);
            }
            if let Some(residual) = &call.residual {
                read_floats(simd, residual.dtype, Run::in_row(residual, row, first), more);
                totals.iter_mut().zip(&*more).for_each(|(total, addend)| *total += addend);
            }
            write_floats(simd, totals, out.dtype, true, Run::in_row(out, row, first));
        }
    }
}

impl Launcher<CombineProblem> for Ready {
    unsafe fn launch(&self, call: &CombineCall, _: &Queue<'_>) -> Result<()> {
        let [rows, columns] = call.shape;
        // Rows are cut into pieces, so that threads share even a single token.
        let width = (LEAST_TASK / call.pairs_per_row.max(1)).min(columns).max(1).next_multiple_of(CHUNK);
        let pieces = columns.div_ceil(width);
        for_each_row(rows * pieces, width * call.pairs_per_row, |i| {
            let (row, first) = (i / pieces, i % pieces * width);
            // SAFETY: the caller vouches for the addresses, and each piece is visited once.
            with_lanes!(self.0, |simd| apart!(simd, unsafe {
                combine(simd, call, row, first..columns.min(first + width))
            }))
        })
    }
}
