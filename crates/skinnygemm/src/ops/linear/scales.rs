//! The multipliers of a linear call.

use super::matrix::Matrix;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::common::{Scale, check_place, check_type};
use crate::tensor::{Device, View};

pub(super) const SCALE_TYPES: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::E8M0];

/// A number, or an element of a matrix.
#[derive(Clone, Debug)]
pub(crate) enum Factor {
    Number(f32),
    Matrix(Matrix),
}

/// `y = round((x · weight · acc + bias) · out)`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scales {
    /// `[m, groups]`.
    pub x: Option<Factor>,
    /// The columns of x that share a scale. `None` where a row has one.
    pub x_group: Option<usize>,
    /// `[1, n]`, or a row for each expert.
    pub weight: Option<Factor>,
    /// `[1, 1]`.
    pub out: Option<Factor>,
    /// Whether a router's weights may multiply the sums of a routed call.
    pub is_weighted: bool,
    /// `[m, 1]`: those weights, in the plain call that the CPU makes for one expert.
    pub router: Option<Factor>,
}

impl Scales {
    pub(crate) fn any(&self) -> bool {
        self.x.is_some() || self.weight.is_some() || self.out.is_some() || self.is_weighted
    }

    /// Whether each operand has at most a number or one aligned f32, and the result has none.
    pub(crate) fn are_per_tensor(&self) -> bool {
        let is_single = |factor: &Factor, has_columns: bool| match factor {
            Factor::Number(_) => true,
            Factor::Matrix(it) => {
                let is_constant = it.row_stride() == Some(0) && (!has_columns || it.column_stride == 0);
                is_constant && it.dtype == DType::F32 && it.class().has_full_alignment()
            }
        };
        self.out.is_none()
            && !self.is_weighted
            && self.x.as_ref().is_none_or(|x| self.x_group.is_none() && is_single(x, false))
            && self.weight.as_ref().is_none_or(|weight| is_single(weight, true))
    }
}

/// `spread` gives a tensor the shape of its matrix.
fn factor<'a>(
    name: &str,
    scale: &Scale<'a>,
    home: Device,
    spread: impl FnOnce(&View<'a>) -> Result<View<'a>>,
) -> Result<Factor> {
    let Some(view) = scale.view() else { return Ok(Factor::Number(scale.number())) };
    check_type(name, view.dtype, SCALE_TYPES)?;
    check_place(name, view, home)?;
    Matrix::new(name, &spread(view)?).map(Factor::Matrix)
}

fn shape_error(name: &str, view: &View<'_>, expected: &str) -> crate::Error {
    error!(InvalidArgument, "{name} has shape {:?}; it must be one value{expected}", view.shape())
}

pub(super) fn out_scale(scale: &Scale<'_>, home: Device) -> Result<Factor> {
    factor("out_scale", scale, home, |view| view.broadcast(&[1]).ok_or_else(|| shape_error("out_scale", view, "")))
}

pub(super) fn weight_scale(scale: &Scale<'_>, n: usize, home: Device) -> Result<Factor> {
    factor("weight_scale", scale, home, |view| {
        let row = if view.shape() == [n, 1] { view.clone().transposed() } else { view.clone() };
        row.broadcast(&[1, n]).ok_or_else(|| shape_error("weight_scale", view, &format!(", [{n}] or [{n}, 1]")))
    })
}

/// The size of `groups` groups of K columns, of which the last may be short.
fn group_size(k: usize, groups: usize, asked: Option<usize>, of_weight: Option<usize>) -> Result<usize> {
    let fits = |size: &usize| *size > 0 && k.div_ceil(*size) == groups;
    if let Some(size) = asked {
        ensure!(fits(&size), InvalidArgument, "x_group_size is {size}, but x_scale has {groups} groups for K = {k}");
        return Ok(size);
    }
    let least = k.div_ceil(groups.max(1));
    let (equal, power) =
        (Some(least).filter(|size| fits(size) && size * groups == k), Some(least.next_power_of_two()).filter(fits));
    match (of_weight.filter(fits), equal, power) {
        (Some(size), ..) | (_, Some(size), None) | (_, None, Some(size)) => Ok(size),
        (_, Some(size), Some(power)) if size == power => Ok(size),
        (_, Some(size), Some(power)) => Err(error!(
            InvalidArgument,
            "x_scale has {groups} groups for K = {k}, which could have {size} or {power} columns; give x_group_size"
        )),
        _ => {
            Err(error!(InvalidArgument, "x_scale has {groups} groups, which do not divide K = {k}; give x_group_size"))
        }
    }
}

/// Also gives the size of its groups. `sizes` are the one that the caller gave, and the weight's.
pub(super) fn x_scale(scale: &Scale<'_>, x: &View<'_>, sizes: [Option<usize>; 2]) -> Result<(Factor, Option<usize>)> {
    let (mut shape, groups) = (x.shape.clone(), scale.view().and_then(|view| view.shape.last().copied()).unwrap_or(1));
    let k = std::mem::replace(shape.last_mut().expect("the rank was checked"), groups);
    let factor = factor("x_scale", scale, x.device, |view| {
        // A vector [M] must not pass for the groups of every row.
        let ranked = view.shape.len() == shape.len() || view.shape.iter().all(|&size| size == 1);
        let expected = || format!(", or [..., 1] or [..., groups] with the leading dimensions of x {:?}", x.shape);
        view.broadcast(&shape).filter(|_| ranked).ok_or_else(|| shape_error("x_scale", view, &expected()))
    })?;
    let grouped = k > 0 && (groups != 1 || sizes[0].is_some());
    let size = grouped.then(|| group_size(k, groups, sizes[0], sizes[1])).transpose()?;
    Ok(if groups == 0 { (Factor::Number(1.0), None) } else { (factor, size.filter(|_| groups > 1)) })
}
