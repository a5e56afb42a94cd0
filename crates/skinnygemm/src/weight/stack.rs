//! Stacks: the weights of a layer's experts, one below the other in one buffer.

use std::sync::Arc;

use super::act_order::Grouping;
use super::blocks::{Unpacker, assemble_in};
use super::regroup::transfer;
use super::{Inner, Magnitudes, Packing, Placement, Weight};
use crate::driver::Access;
use crate::error::{Result, ensure, error};
use crate::limits::{MOST_EXPERTS, MOST_SIZE};
use crate::tensor::Buffer;

/// The same act-order weight in other groups.
fn regrouped(weight: &Weight, grouping: Grouping, place: Placement) -> Result<Weight> {
    let from = Unpacker::new(weight)?;
    assemble_in(&from.outline, Some(grouping), place, |first_row, codes| {
        let (rows, before) = from.rows(first_row..first_row + codes.n)?;
        transfer(&rows, before..rows.n, 0, codes, 0);
        Ok(())
    })
}

/// One size and count of groups that every one of these act-order weights can have, unless they have the same already.
fn common_grouping(weights: &[&Weight]) -> Result<Option<Grouping>> {
    let stored = |it: &Weight| (it.stored_format(), it.stored_k());
    if weights.iter().all(|it| stored(it) == stored(weights[0])) {
        return Ok(None);
    }
    let size = weights.iter().map(|it| it.stored_format().group_len(it.stored_k())).min().expect("there are weights");
    let counts = weights.iter().map(|it| Ok(Grouping::of_size(&Unpacker::new(it)?.outline, size)?.count));
    Ok(Some(Grouping { size, count: counts.collect::<Result<Vec<_>>>()?.into_iter().fold(0, usize::max) }))
}

impl Weight {
    /// The weights of a layer's experts as one, for [`Experts`](crate::Experts) and
    /// [`GroupedLinear`](crate::GroupedLinear). They must have the same shape, format and device. No value changes.
    pub fn stack<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> Result<Self> {
        let weights = Vec::from_iter(weights);
        let first = weights.first().ok_or_else(|| error!(InvalidArgument, "there are no weights; give at least one"));
        let stack = |first: &&Weight| {
            if let Some((i, stray)) = weights.iter().enumerate().find(|(_, it)| it.device() != first.device()) {
                return Err(error!(InvalidArgument, "weight {i} is {stray:?}, but the first is on {}", first.device()));
            }
            Self::stack_for(&weights, first.device().into())
        };
        first.and_then(stack).map_err(|cause| cause.during("stack"))
    }

    /// There is at least one weight. They may be anywhere.
    pub(crate) fn stack_for(weights: &[&Self], place: Placement) -> Result<Self> {
        let first = weights[0];
        for (i, weight) in weights.iter().enumerate() {
            ensure!(weight.experts().is_none(), InvalidArgument, "weight {i} is {weight:?}, which is a stack already");
            ensure!(
                (weight.shape(), weight.format()) == (first.shape(), first.format()),
                InvalidArgument,
                "weight {i} is {weight:?}, but the first is {first:?}; each needs the same shape and format"
            );
        }
        let grouping = common_grouping(weights)?;
        Self::build_stack(weights.len(), place, |expert, place| match grouping {
            Some(grouping) => regrouped(weights[expert], grouping, place),
            None => Ok(weights[expert].clone()),
        })
    }

    /// Asks `make` for one expert after the other, so that only one exists beside the stack. Each must have the first
    /// one's packing.
    pub(crate) fn build_stack(
        count: usize,
        place: Placement,
        make: impl Fn(usize, Placement) -> Result<Self>,
    ) -> Result<Self> {
        ensure!(
            (1..=MOST_EXPERTS).contains(&count),
            InvalidArgument,
            "there are {count} experts; a stack has from 1 to {MOST_EXPERTS}"
        );
        let mut first = Some(make(0, place.staged())?.readable_for(place.staged())?);
        let like = Packing { style: place.style()?, ..first.as_ref().expect("it was just made").packing().alone() };
        ensure!(like.experts().is_none(), InvalidArgument, "an expert cannot be a stack itself");
        let (mut packing, mut magnitudes) = (like.stack_of(count), Magnitudes::OF_NOTHING);
        ensure!(
            packing.buffer_rows <= MOST_SIZE,
            InvalidArgument,
            "{count} experts of {} rows are more than the {MOST_SIZE} rows that a stack can have",
            like.n
        );
        let buffer = Buffer::build(packing.buffer_bytes(), place.home, Access::Constant, |bytes| {
            (0..count).try_for_each(|expert| {
                let weight =
                    first.take().map_or_else(|| make(expert, place.staged()), Ok)?.readable_for(place.staged())?;
                ensure!(
                    like.overwritten_by(&weight.packing()).is_some(),
                    InvalidArgument,
                    "expert {expert} is {weight:?}, but the first is {} {:?}; each needs the same shape and format",
                    like.format,
                    like.shape()
                );
                magnitudes = magnitudes.and(weight.magnitudes());
                weight.copy_planes(&packing.expert(expert), bytes)
            })
        })?;
        packing.magnitudes = magnitudes;
        Ok(Self::owning(packing, buffer))
    }

    /// The number of its experts, if it is a stack. Its [`shape`](Self::shape) is then that of each.
    pub fn experts(&self) -> Option<usize> {
        self.0.packing.experts()
    }

    /// One expert of a stack, without a copy. It keeps the whole stack's memory.
    pub fn expert(&self, index: usize) -> Result<Self> {
        let count = self.experts().ok_or_else(|| error!(InvalidArgument, "expert: {self:?} is not a stack"))?;
        ensure!(index < count, InvalidArgument, "expert: there is no expert {index} among {count}");
        let packing = self.0.packing.expert(index);
        let (start, layout) = packing.layout();
        // SAFETY: the stack keeps its buffer valid.
        let buffer =
            unsafe { Buffer::lent(self.address() + start, layout.bytes(), self.device(), Box::new(self.clone())) }?;
        Ok(Self(Arc::new(Inner { packing, layout, start, buffer })))
    }

    /// Each expert of a stack, or else the weight itself.
    pub(super) fn matrices(&self) -> Result<Vec<Self>> {
        self.experts().map_or(Ok(vec![self.clone()]), |count| (0..count).map(|i| self.expert(i)).collect())
    }

    /// Makes a weight of what `change` makes of each of its matrices, which it gets with their index.
    pub(super) fn map_matrices(
        &self,
        place: Placement,
        change: impl Fn(usize, &Self, Placement) -> Result<Self>,
    ) -> Result<Self> {
        let Some(count) = self.experts() else { return change(0, self, place) };
        Self::stack_of_any(count, place, |expert, place| change(expert, &self.expert(expert)?, place))
    }

    /// As [`build_stack`](Self::build_stack), for experts that may be act-order, and then may differ in their groups.
    pub(crate) fn stack_of_any(
        count: usize,
        place: Placement,
        make: impl Fn(usize, Placement) -> Result<Self>,
    ) -> Result<Self> {
        let first = (count > 0).then(|| make(0, place.staged())).transpose()?;
        let make = |expert, place| first.clone().filter(|_| expert == 0).map_or_else(|| make(expert, place), Ok);
        if !first.as_ref().is_some_and(|it| it.format().is_act_order()) {
            return Self::build_stack(count, place, make);
        }
        let all = (0..count).map(|expert| make(expert, place.staged())).collect::<Result<Vec<_>>>()?;
        Self::stack_for(&Vec::from_iter(&all), place)
    }
}
