//! Quantizing with scales that come from the values: a reduction, and then a conversion.

use smallvec::SmallVec;

use super::common::{Output, check_place, check_type};
use super::convert::{Conversion, ConvertCall};
use super::reduce::{Finish, Fold, ReduceProblem, check_count};
use super::walk::{Blocked, OUT, Walk, X, parts};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::tensor::{Dims, View};
use crate::weight::{Format, Scaling};

pub(crate) struct DynamicCall {
    pub scales: SmallVec<[(ReduceProblem, [usize; 2]); 1]>,
    pub codes: ConvertCall,
}

/// A caller's operands, unchecked.
#[derive(Clone, Debug)]
pub(crate) struct DynamicOperands<'a> {
    pub x: View<'a>,
    pub format: Format,
}

impl DynamicOperands<'_> {
    fn code_type(&self) -> Result<DType> {
        let format = self.format;
        ensure!(
            format.has_only_scales(),
            InvalidArgument,
            "{format} has more than codes and scales, which is all that activations can have"
        );
        let (element, has_codes) = (format.element(), format.dense_type().is_none());
        let dtype = element.tensor_type().filter(|_| has_codes);
        dtype.ok_or_else(|| error!(InvalidArgument, "the codes must be int4, int8, FP8 or e2m1, not {element}"))
    }

    /// The shape of the values that share a scale.
    fn blocks(&self) -> Result<Dims<usize>> {
        let (scaling, shape) = (self.format.scaling(), self.x.shape());
        let last: &[usize] = match scaling {
            Some(Scaling::Channel) => &[usize::MAX],
            Some(Scaling::Group(size)) => &[size],
            Some(Scaling::Block(size)) => &[size, size],
            _ => return Ok(shape.iter().map(|_| usize::MAX).collect()),
        };
        let leading = shape.len().checked_sub(last.len());
        let leading =
            leading.ok_or_else(|| error!(InvalidArgument, "x {shape:?} has too few dimensions for {}", self.format))?;
        Ok(std::iter::repeat_n(1, leading).chain(last.iter().copied()).collect())
    }

    /// The codes and the scales.
    pub(crate) fn outputs(&self) -> Result<[Output; 2]> {
        check_type("x", self.x.dtype, DType::COMPUTE)?;
        let codes = Output { shape: self.x.shape.clone(), dtype: self.code_type()? };
        let count = |(&size, block): (&usize, usize)| if block == usize::MAX { 1 } else { size.div_ceil(block) };
        let shape = match self.format.scaling() {
            Some(Scaling::Tensor) => Dims::new(),
            _ => self.x.shape.iter().zip(self.blocks()?).map(count).collect(),
        };
        Ok([codes, Output { shape, dtype: self.format.scale_type().unwrap_or(DType::F32) }])
    }

    pub(crate) fn check(&self, outs: Option<[&View<'_>; 2]>) -> Result<DynamicCall> {
        let (x, blocks, [codes, scales]) = (&self.x, self.blocks()?, self.outputs()?);
        check_place("x", x, x.device)?;
        check_count(x)?;
        let codes = codes.view(outs.map(|it| it[0]), x.device, &[("x", Some(x))])?;
        let mut scales =
            scales.view(outs.map(|it| it[1]), x.device, &[("x", Some(x)), ("itself", outs.map(|it| it[0]))])?;
        let largest =
            codes.dtype.integer_range().map_or_else(|| self.format.element().largest_value() as u32, |it| it.1 as u32);
        let is_needed = !scales.is_empty();
        scales.strides.resize(x.shape.len(), 0);

        let dimensions = x.axes().zip(&blocks).zip(&scales.strides).map(|(((size, stride), &block), &scale_stride)| {
            Blocked { size, block, element_strides: [stride, 0, 0, 0], block_strides: [0, scale_stride, 0, 0] }
        });
        let reductions = parts(dimensions).into_iter().filter(|_| is_needed).map(|part| {
            let addresses =
                [x.address.wrapping_add_signed(part.start[X]), scales.address.wrapping_add_signed(part.start[OUT])];
            let problem = ReduceProblem {
                fold: Fold::AbsMax,
                finish: Finish::Scale(largest),
                x: x.dtype,
                out: scales.dtype,
                kept: Walk::new(part.across, X)?,
                reduced: Walk::new(part.within, X)?,
                aligned: addresses[X].is_multiple_of(16),
            };
            Ok((problem, addresses))
        });
        let conversion = Conversion {
            x: x.dtype,
            out: codes.dtype,
            code: codes.dtype,
            quotient: Some(DType::F32),
            dequantizes: false,
            scale: Some(scales.dtype),
            has_zero: false,
            saturate: true,
        };
        Ok(DynamicCall {
            scales: reductions.collect::<Result<_>>()?,
            codes: ConvertCall::new(conversion, [Some(x), Some(&codes), Some(&scales), None], 1.0, &blocks)?,
        })
    }
}
