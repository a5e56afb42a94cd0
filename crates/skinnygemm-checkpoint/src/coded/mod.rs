//! A weight whose codes, scales and zero points are tensors of their own. Most dialects come down to this.

mod part;

use std::sync::Arc;

use skinnygemm::source::{self, Outline, Placement, Rows};
use skinnygemm::{DType, Element, Scaling, Weight};

use crate::error::{Result, require};
use crate::layer::{Description, Part, Source};
use crate::packed::Packing;
use crate::tensor::{Kind, SCALE_FLOATS, Tensor};
use crate::window::Window;

/// The rows and the columns that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sharing(pub [usize; 2]);

impl Sharing {
    pub(crate) const TENSOR: Self = Self([usize::MAX; 2]);
    pub(crate) const CHANNEL: Self = Self([1, usize::MAX]);

    /// The shape of the scales.
    pub(crate) fn grid(self, [n, k]: [usize; 2]) -> [usize; 2] {
        [n.div_ceil(self.0[0]), k.div_ceil(self.0[1])]
    }

    fn scaling(self) -> Scaling {
        match self.0 {
            [usize::MAX, usize::MAX] => Scaling::Tensor,
            [_, usize::MAX] => Scaling::Channel,
            [rows, columns] if rows == columns && rows > 1 => Scaling::Block(rows),
            [_, columns] => Scaling::Group(columns),
        }
    }
}

/// Zero points in the order of the scales.
pub(crate) enum ZeroPoints {
    /// Unsigned, with a warning if they are in doubt.
    Whole(Vec<u8>, Option<String>),
    Real(Vec<f32>, DType),
}

pub(crate) type ZeroReader = Arc<dyn Fn(&Tensor) -> Result<ZeroPoints> + Send + Sync>;

/// What an index of groups means to a dialect. One that is -1 throughout was never set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Index {
    /// Any other is taken as it is.
    Literal,
    /// Nor was one that is 0 throughout, where there are several groups. Without one, the groups are in order.
    Optional,
    /// The same, but the config says that they are not in order.
    Needed,
}

/// The dialect that makes one has checked that its tensors have the sizes that the fields imply.
pub(crate) struct Coded {
    pub element: Element,
    pub shape: [usize; 2],
    pub codes: Tensor,
    pub packing: Packing,
    pub sharing: Sharing,
    pub scales: Tensor,
    /// Whether the scales and zero points are `[groups, N]`.
    pub by_group: bool,
    pub zeros: Option<(Tensor, ZeroReader)>,
    pub group_index: Option<Tensor>,
    /// One value, and whether it divides.
    pub global: Option<(Tensor, bool)>,
    /// Whether zero points stay even if they say nothing. Those of a part do if its layer's do, so that the same
    /// part of each expert has the same format.
    pub keeps_zeros: bool,
}

impl Coded {
    /// With scales alone. Those of type u8 are powers of two.
    pub(crate) fn new(
        (element, packing): (Element, Packing),
        shape: [usize; 2],
        codes: Tensor,
        (mut scales, sharing): (Tensor, Sharing),
    ) -> Result<Self> {
        use DType::*;
        if scales.dtype(&[F32, F16, BF16, E4M3FN, E8M0, U8])? == U8 {
            scales.kind = Kind::Plain(E8M0);
        }
        let (by_group, zeros, group_index, global) = (false, None, None, None);
        Ok(Self {
            element,
            shape,
            codes,
            packing,
            sharing,
            scales,
            by_group,
            zeros,
            group_index,
            global,
            keeps_zeros: false,
        })
    }

    pub(crate) fn with_group_index(self, index: Option<Tensor>, rule: Index) -> Result<Self> {
        let (groups, what) = (self.grid()[1], "the config says that the columns are reordered");
        let is_needed = rule == Index::Needed && groups > 1;
        let Some(index) = index else {
            require!(self.codes, !is_needed, "{what}, but its index g_idx is missing");
            return Ok(self);
        };
        index.require_shape(&self.shape[1..], format_args!("a weight of {:?}", self.shape))?;
        let values = index.integers()?;
        index.release();
        let is_all = |group| values.iter().all(|&it| it == group);
        if is_all(-1) || (rule != Index::Literal && groups > 1 && is_all(0)) {
            require!(index, !is_needed, "{what}, but this index was never set: it is {} throughout", values[0]);
            return Ok(self);
        }
        for (column, group) in values.into_iter().enumerate() {
            let fits = (0..groups as i64).contains(&group);
            require!(index, fits, "column {column} is in group {group}, but the scales have {groups} groups");
        }
        Ok(Self { group_index: Some(index), ..self })
    }

    pub(crate) fn with_global(self, global: Tensor, divides: bool) -> Result<Self> {
        global.dtype(&SCALE_FLOATS)?;
        global.require_shape(&[1], "a global scale")?;
        Ok(Self { global: Some((global, divides)), ..self })
    }

    /// The rows and the groups of the scales.
    fn grid(&self) -> [usize; 2] {
        let rows = self.sharing.grid(self.shape)[0];
        [rows, self.scales.len() / rows]
    }

    /// Zero points that say nothing are left out.
    fn zero_points(&self) -> Result<(Option<ZeroPoints>, Option<String>)> {
        let middle = 1 << (self.element.bits() - 1);
        Ok(match self.zeros.as_ref().map(|(tensor, read)| read(tensor)).transpose()? {
            Some(ZeroPoints::Whole(zeros, warning)) => {
                let is_kept = self.keeps_zeros || zeros.iter().any(|&zero| zero != middle);
                (is_kept.then_some(ZeroPoints::Whole(zeros, None)), warning)
            }
            other => (other, None),
        })
    }

    fn outline(&self, zeros: Option<&ZeroPoints>) -> Result<Outline> {
        let (asym, real) = match zeros {
            Some(ZeroPoints::Whole(..)) => ("-asym", String::new()),
            Some(ZeroPoints::Real(_, dtype)) => ("", format!("-z{dtype}")),
            None => ("", String::new()),
        };
        let (element, scaling, scale_type) = (self.element, self.sharing.scaling(), self.scales.kind);
        let global = if self.global.is_some() { "-global" } else { "" };
        let index = self.group_index.as_ref().map(Tensor::integers).transpose()?;
        let outline = || {
            let format = format!("{element}-{scaling}{asym}-s{scale_type}{real}{global}").parse()?;
            let outline = Outline::new(format, self.shape[0], self.shape[1])?;
            let Some(index) = index else { return Ok(outline) };
            outline.indexed(self.grid()[1], index.into_iter().map(|group| group as u32).collect())
        };
        outline().map_err(|cause| self.codes.blame(cause))
    }

    /// Fills `to`, which is `[rows, groups]`. `read` fills a slice from an index of the stored grid on.
    fn spread<T: Copy + Default>(&self, first_row: usize, to: &mut [T], read: impl Fn(usize, &mut [T])) {
        let [rows, groups] = self.grid();
        if self.by_group {
            let mut run = vec![T::default(); to.len() / groups];
            for group in 0..groups {
                read(group * rows + first_row, &mut run);
                to[group..].iter_mut().step_by(groups).zip(&run).for_each(|(to, &value)| *to = value);
            }
        } else {
            (first_row..).zip(to.chunks_mut(groups)).for_each(|(row, to)| read(row / self.sharing.0[0] * groups, to));
        }
    }

    fn global_scale(&self) -> Result<f32> {
        let Some((tensor, divides)) = &self.global else { return Ok(1.0) };
        let stored = tensor.floats()?[0];
        let scale = if *divides { stored.recip() } else { stored };
        require!(
            tensor,
            stored.is_finite() && scale.is_finite(),
            "it is {stored}, which makes the weights infinite or NaN"
        );
        Ok(scale)
    }
}

impl Source for Coded {
    fn tensors(&self) -> Vec<&Tensor> {
        let more =
            [self.zeros.as_ref().map(|it| &it.0), self.group_index.as_ref(), self.global.as_ref().map(|it| &it.0)];
        [&self.codes, &self.scales].into_iter().chain(more.into_iter().flatten()).collect()
    }

    fn describe(&self) -> Result<Description> {
        let (zeros, warning) = self.zero_points()?;
        Ok(Description { format: self.outline(zeros.as_ref())?.format(), warning })
    }

    fn pack(&self, place: Placement) -> Result<Weight> {
        fn copier<T: Copy>(from: &[T]) -> impl Fn(usize, &mut [T]) {
            move |start, to| to.copy_from_slice(&from[start..][..to.len()])
        }
        let (zeros, global) = (self.zero_points()?.0, self.global_scale()?);
        let outline = self.outline(zeros.as_ref())?;
        let dtype = outline.format().scale_type().expect("the format names it");
        let fill = |to: Rows<'_>| {
            let first_row = to.rows.start;
            self.packing.read(self.codes.bytes(), self.element.bits(), self.shape, first_row, to.codes);
            self.spread(first_row, to.scales, |start, to| {
                source::read_floats(&self.scales.bytes()[start * dtype.size()..], dtype, to);
            });
            match &zeros {
                Some(ZeroPoints::Whole(zeros, _)) => self.spread(first_row, to.zeros, copier(zeros)),
                Some(ZeroPoints::Real(zeros, _)) => self.spread(first_row, to.offsets, copier(zeros)),
                None => {}
            }
            to.globals.fill(global);
            Ok(())
        };
        source::assemble(&outline, place, fill).map_err(|cause| self.codes.blame(cause))
    }

    fn around(&self, wanted: &Window) -> Result<Option<Part>> {
        let (part, window) = self.part(wanted)?;
        Ok(Some((Box::new(part), window)))
    }
}
