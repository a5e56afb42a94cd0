//! Sorts the columns of an act-order weight by group, so that kernels see plain groups of one size.
//!
//! A group that is too long is cut, with its scale repeated, and one that is too short is padded with columns that meet
//! a zero in x.

use super::codes::{Codes, Outline};
use super::format::{Format, Scaling};
use crate::error::{Result, ensure};
use crate::limits::MOST_SIZE;
use crate::tensor::filled_vec;

/// Stands for a stored column that is padding.
pub(crate) const NO_COLUMN: u32 = u32::MAX;
/// The fast kernels take groups of any multiple of this.
pub(super) const UNIT: usize = 16;
/// About what a group's scale and zero point take, in columns of codes.
const GROUP_COST: usize = 8;

fn gather(from: &[u8], places: &[u32], rows: usize, to: &mut [u8]) {
    for (to, from) in to.chunks_mut(places.len().max(1)).zip(from.chunks((from.len() / rows).max(1))) {
        to.iter_mut().zip(places).for_each(|(code, &place)| *code = from.get(place as usize).copied().unwrap_or(0));
    }
}

pub(super) struct Sorting {
    /// What kernels see.
    pub stored: Outline,
    /// The column that each stored column comes from.
    pub columns: Vec<u32>,
}

/// The groups that kernels see.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub size: usize,
    pub count: usize,
}

/// Hands `visit` the columns of each of the weight's own groups.
fn with_members<T>(from: &Outline, visit: impl FnOnce(&[&[u32]]) -> T) -> Result<T> {
    let mut order = filled_vec(0u32, from.k)?;
    order.iter_mut().zip(0..).for_each(|(slot, column)| *slot = column);
    order.sort_by_key(|&column| from.group_index[column as usize]);
    Ok(visit(&Vec::from_iter(order.chunk_by(|&a, &b| from.group_index[a as usize] == from.group_index[b as usize]))))
}

impl Grouping {
    fn of_members(members: &[&[u32]], size: usize) -> Self {
        Self { size, count: members.iter().map(|columns| columns.len().div_ceil(size)).sum() }
    }

    pub(super) fn of_size(from: &Outline, size: usize) -> Result<Self> {
        with_members(from, |members| Self::of_members(members, size))
    }

    /// The one that takes the least memory.
    fn best(from: &Outline, members: &[&[u32]]) -> Self {
        let largest = from.format.group_len(from.k).next_multiple_of(UNIT);
        let sizes =
            std::iter::successors(Some(largest), |&size| (size > UNIT).then(|| (size / 2).next_multiple_of(UNIT)));
        let all = sizes.map(|size| Self::of_members(members, size));
        all.min_by_key(|it| it.count * (it.size + GROUP_COST)).expect("there is a size")
    }
}

impl Sorting {
    /// A `grouping` must have at least the groups that its size needs.
    pub(super) fn new(from: &Outline, grouping: Option<Grouping>) -> Result<Self> {
        with_members(from, |members| {
            Self::of(from, members, grouping.unwrap_or_else(|| Grouping::best(from, members)))
        })?
    }

    fn of(from: &Outline, members: &[&[u32]], Grouping { size, count }: Grouping) -> Result<Self> {
        let (groups, k) = (count, count * size);
        ensure!(
            k <= MOST_SIZE,
            InvalidArgument,
            "sorted by group, the weight has {k} columns; the limit is {MOST_SIZE}"
        );

        let mut columns = filled_vec(NO_COLUMN, k)?;
        for (to, members) in columns.chunks_mut(size).zip(members.iter().flat_map(|columns| columns.chunks(size))) {
            to[..members.len()].copy_from_slice(members);
        }
        let format = Format { scaling: Some(Scaling::Group(size)), ..from.format };
        Ok(Self { stored: Outline { format, n: from.n, k, groups, group_index: Vec::new() }, columns })
    }

    pub(super) fn sort(&self, from: &Codes) -> Result<Codes> {
        let mut to = self.stored.blank(from.n)?;
        for (group, columns) in self.columns.chunks(to.format.group_len(to.k)).enumerate() {
            // A group of nothing but padding takes any scale that the weight has.
            let own = from.group_of(if columns[0] == NO_COLUMN { 0 } else { columns[0] as usize });
            for row in 0..from.n {
                let (i, source) = (row * to.groups + group, row * from.groups + own);
                (to.scales[i], to.zeros[i]) = (from.scales[source], from.zeros[source]);
                to.offsets.get_mut(i).into_iter().for_each(|offset| *offset = from.offsets[source]);
            }
        }
        gather(&from.codes, &self.columns, from.n, &mut to.codes);
        to.globals.copy_from_slice(&from.globals);
        Ok(to)
    }
}

/// The place of each of `k` columns among the stored ones, from the plane that lists those.
pub(super) fn places(columns: &[u8], k: usize) -> Result<Vec<u32>> {
    let mut places = filled_vec(0, k)?;
    for (place, &column) in (0..).zip(columns.as_chunks().0) {
        places.get_mut(u32::from_ne_bytes(column) as usize).into_iter().for_each(|to| *to = place);
    }
    Ok(places)
}

/// Gives the same values as the rows that were sorted. The groups of `outline` are the stored ones.
pub(super) fn unsort(stored: Codes, places: &[u32], outline: &Outline) -> Result<Codes> {
    let mut codes = filled_vec(0, stored.n * outline.k)?;
    gather(&stored.codes, places, stored.n, &mut codes);
    Ok(Codes { format: outline.format, k: outline.k, codes, group_index: outline.group_index.clone(), ..stored })
}
