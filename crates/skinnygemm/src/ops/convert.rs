//! Casts and quantizers: each element of the result comes from one element of x.

use smallvec::SmallVec;

use super::common::{Output, Scale, check_axis, check_place, check_type};
use super::walk::{Blocked, OUT, SCALE, Walk, X, ZERO, parts};
use super::{MatrixClass, Operation};
use crate::dtype::DType::{self, *};
use crate::error::{Result, ensure, error};
use crate::tensor::{Device, Dims, View};

const CODES: [DType; 11] = [I4, U4, I8, U8, I16, U16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E2M1];
const SCALES: [DType; 6] = [F64, F32, F16, BF16, E4M3FN, E8M0];

/// What happens to an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conversion {
    pub x: DType,
    pub out: DType,
    /// The type of the codes and of the zero points. For a cast, that of the result.
    pub code: DType,
    /// `code = round(x / scale) + zero`, with the quotient first rounded to this type.
    pub quotient: Option<DType>,
    /// `out = (code - zero) * scale`.
    pub dequantizes: bool,
    /// `None` where the scale is a number.
    pub scale: Option<DType>,
    pub has_zero: bool,
    pub saturate: bool,
}

impl Conversion {
    pub(crate) fn is_cast(&self) -> bool {
        self.quotient.is_none() && !self.dequantizes
    }

    /// The elements that fill 16 bytes on the wider side.
    pub(crate) fn vector_len(&self) -> usize {
        MatrixClass::FULL_ALIGNMENT / self.x.size().max(self.out.size())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvertProblem {
    pub conversion: Conversion,
    /// Whether x and the result are contiguous and aligned along every line.
    pub has_vectors: bool,
    /// Whether the scale and the zero point stay the same along every line.
    pub uniform: bool,
    /// Whether there is only one line.
    pub one_line: bool,
    /// The bits that it takes to count the elements.
    pub magnitude: u32,
}

impl Operation for ConvertProblem {
    type Call<'a> = ConvertCall;

    fn is_empty(&self) -> bool {
        self.magnitude == 0
    }

    fn uses(&self, dtype: DType) -> bool {
        let Conversion { x, out, code, scale, .. } = self.conversion;
        [x, out, code].contains(&dtype) || scale == Some(dtype)
    }

    fn title(&self) -> String {
        let Conversion { x, out, code, quotient, dequantizes, .. } = self.conversion;
        match (quotient, dequantizes) {
            (None, false) => format!("cast {x} -> {out}"),
            (Some(_), false) => format!("quantize_linear {x} -> {out}"),
            (None, true) => format!("dequantize_linear {x} -> {out}"),
            (Some(_), true) => format!("fake_quantize {x} -> {code} -> {out}"),
        }
    }

    fn extent(call: &ConvertCall) -> String {
        format!(" {:?}", call.shape)
    }
}

pub(crate) struct ConvertCall {
    pub device: Device,
    shape: Dims<usize>,
    pub conversion: Conversion,
    /// The scale, where it is a number.
    pub number: f32,
    /// Each with the first address of every operand.
    pub parts: SmallVec<[([usize; 4], Walk); 1]>,
}

impl ConvertCall {
    /// The scale and the zero point have one value for each block of `blocks`.
    pub(super) fn new(
        conversion: Conversion,
        views: [Option<&View<'_>>; 4],
        number: f32,
        blocks: &[usize],
    ) -> Result<Self> {
        let x = views[X].expect("there is an x");
        let dimensions = x.shape.iter().zip(blocks).enumerate().map(|(axis, (&size, &block))| {
            let stride = |operand: usize| views[operand].map_or(0, |view| view.strides[axis]);
            let (element_strides, block_strides) =
                ([stride(X), stride(OUT), 0, 0], [0, 0, stride(SCALE), stride(ZERO)]);
            Blocked { size, block, element_strides, block_strides }
        });
        let parts = parts(dimensions).into_iter().map(|part| {
            let address = |i: usize| views[i].map_or(0, |view| view.address.wrapping_add_signed(part.start[i]));
            Ok(([X, OUT, SCALE, ZERO].map(address), Walk::new(part.across.iter().chain(&part.within).copied(), OUT)?))
        });
        Ok(Self { device: x.device, shape: x.shape.clone(), conversion, number, parts: parts.collect::<Result<_>>()? })
    }

    pub(crate) fn problem(&self) -> ConvertProblem {
        let conversion = self.conversion;
        let has_vectors = self.parts.iter().all(|(addresses, walk)| {
            [(X, conversion.x.size()), (OUT, conversion.out.size())].into_iter().all(|(operand, size)| {
                let bits = addresses[operand] | walk.stride_bits(operand, 1);
                walk.inner().strides[operand] == size as isize && bits.is_multiple_of(size * conversion.vector_len())
            })
        });
        let uniform = self.parts.iter().all(|(_, walk)| walk.inner().strides[SCALE..] == [0, 0]);
        let one_line = self.parts.iter().all(|(_, walk)| walk.0.len() == 1);
        let len: usize = self.parts.iter().map(|(_, walk)| walk.len()).sum();
        ConvertProblem { conversion, has_vectors, uniform, one_line, magnitude: usize::BITS - len.leading_zeros() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Cast(DType),
    Quantize(DType),
    Dequantize,
    FakeQuantize(DType),
    /// Dequantizes whatever x is.
    Multiply,
}

/// A caller's operands, unchecked.
#[derive(Clone, Debug)]
pub(crate) struct ConvertOperands<'a> {
    pub kind: Kind,
    pub x: View<'a>,
    pub scale: Scale<'a>,
    pub zero_point: Option<View<'a>>,
    pub axis: Option<isize>,
    pub block_size: usize,
    pub saturate: bool,
    pub out_dtype: Option<DType>,
}

impl<'a> ConvertOperands<'a> {
    pub(crate) fn new(kind: Kind, x: View<'a>, scale: Scale<'a>) -> Self {
        Self { kind, x, scale, zero_point: None, axis: None, block_size: 0, saturate: true, out_dtype: None }
    }

    /// x of any type times the scales of its groups along the last axis, which broadcast along the others.
    pub(crate) fn multiply(x: View<'a>, scales: &View<'a>, group: usize) -> Self {
        let mut shape = x.shape.clone();
        shape.last_mut().into_iter().for_each(|k| *k = k.div_ceil(group));
        let scales = scales.broadcast(&shape).expect("the scales were checked");
        Self { axis: Some(-1), block_size: group, ..Self::new(Kind::Multiply, x, scales.into()) }
    }

    pub(crate) fn output(&self, out: Option<DType>) -> Result<Output> {
        let asked = Output::asked_type(self.out_dtype, out)?;
        let dtype = match self.kind {
            Kind::Cast(dtype) | Kind::Quantize(dtype) => {
                let asked = asked.unwrap_or(dtype);
                ensure!(asked == dtype, InvalidType, "dtype is {dtype} but the output is {asked}; they must be equal");
                dtype
            }
            _ => {
                let natural = if self.kind == Kind::Dequantize { self.scale.view() } else { Some(&self.x) };
                let natural = natural.map(View::dtype).filter(|dtype| DType::COMPUTE.contains(dtype));
                let dtype = asked.or(natural).unwrap_or(F32);
                check_type(if out.is_some() { "out" } else { "out_dtype" }, dtype, DType::COMPUTE).map(|()| dtype)?
            }
        };
        Ok(Output { shape: self.x.shape.clone(), dtype })
    }

    fn conversion(&self, out: DType) -> Result<Conversion> {
        let (x, scale, zero) = (self.x.dtype, self.scale.view().map(View::dtype), self.zero_point.as_ref());
        let (code, quantizes) = match self.kind {
            Kind::Cast(dtype) => {
                let plain = zero.is_none() && self.axis.is_none() && self.block_size == 0;
                ensure!(plain, InvalidArgument, "a cast has no zero point, axis or block size");
                (dtype, false)
            }
            Kind::Multiply => (x, false),
            Kind::Dequantize => (check_type("x", x, CODES.into_iter().chain([I32])).map(|()| x)?, false),
            Kind::Quantize(code) | Kind::FakeQuantize(code) => {
                check_type("x", x, [F32, F16, BF16, I32])?;
                (check_type("dtype", code, CODES).map(|()| code)?, true)
            }
        };
        scale.map_or(Ok(()), |scale| check_type("scale", scale, SCALES))?;
        let zero_type = zero.map_or(code, View::dtype);
        ensure!(zero_type == code, InvalidType, "zero_point is {zero_type}; it must be {code}, as the codes are");
        Ok(Conversion {
            x,
            out,
            code,
            quotient: quantizes.then_some(if scale == Some(x) { x } else { F32 }),
            dequantizes: matches!(self.kind, Kind::Dequantize | Kind::FakeQuantize(_) | Kind::Multiply),
            scale,
            has_zero: zero.is_some(),
            saturate: self.saturate,
        })
    }

    /// The shape of a block of x that shares one of `values`, and `values` with the rank of x.
    fn spread<'b>(&self, name: &str, values: &View<'b>) -> Result<(Dims<usize>, View<'b>)> {
        check_place(name, values, self.x.device)?;
        let (shape, own, mut wide) = (self.x.shape(), values.shape(), values.clone());
        let axis = || check_axis(self.axis.unwrap_or(1), shape);
        let mismatch = |need: String| error!(InvalidArgument, "{name} has shape {own:?}, but x {shape:?} needs {need}");
        let mut blocks: Dims<usize> = shape.iter().map(|_| usize::MAX).collect();
        (wide.shape, wide.strides) = shape.iter().map(|_| (1, 0)).unzip();
        if self.block_size > 0 {
            let (axis, mut need) = (axis()?, shape.to_vec());
            need[axis] = shape[axis].div_ceil(self.block_size);
            if own != need {
                return Err(mismatch(format!("{need:?} for blocks of {} along axis {axis}", self.block_size)));
            }
            blocks.fill(1);
            (blocks[axis], wide) = (self.block_size, values.clone());
        } else if own.iter().all(|&size| size == 1) {
            // One value serves all.
        } else if own.len() == shape.len() && own.iter().zip(shape).all(|(own, size)| own == size || *own == 1) {
            (blocks, wide) = (own.iter().map(|&own| if own == 1 { usize::MAX } else { 1 }).collect(), values.clone());
        } else {
            let axis = axis()?;
            if own != [shape[axis]] {
                return Err(mismatch(format!("one value, or [{}] for axis {axis}, or a block_size", shape[axis])));
            }
            (blocks[axis], wide.strides[axis]) = (1, values.strides[0]);
        }
        Ok((blocks, wide))
    }

    pub(crate) fn check(&self, out: Option<&View<'_>>) -> Result<ConvertCall> {
        let (x, scale, zero) = (&self.x, self.scale.view(), self.zero_point.as_ref());
        let output = self.output(out.map(View::dtype))?;
        let conversion = self.conversion(output.dtype)?;
        check_place("x", x, x.device)?;
        ensure!(self.block_size == 0 || scale.is_some(), InvalidArgument, "block_size needs a scale for each block");
        let scales = scale.map(|scale| self.spread("scale", scale)).transpose()?;
        let zeros = zero.map(|zero| self.spread("zero_point", zero)).transpose()?;
        let whole = || x.shape.iter().map(|_| usize::MAX).collect();
        let blocks: Dims<usize> = scales.as_ref().map_or_else(whole, |(blocks, _)| blocks.clone());
        ensure!(
            zeros.as_ref().is_none_or(|(own, _)| *own == blocks),
            InvalidArgument,
            "zero_point has shape {:?} but scale has {:?}; they must be equal",
            zero.map_or(&[][..], View::shape),
            scale.map_or(&[][..], View::shape)
        );
        let out = output.view(out, x.device, &[("x", Some(x)), ("scale", scale), ("zero_point", zero)])?;
        let views = [Some(x), Some(&out), scales.as_ref().map(|it| &it.1), zeros.as_ref().map(|it| &it.1)];
        ConvertCall::new(conversion, views, self.scale.number(), &blocks)
    }
}
