//! Casts, and ONNX's linear quantizers.

use super::options::{Options, during, option_setters, runners};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::Scale;
use crate::ops::convert::{ConvertOperands, Kind};
use crate::plan::Plan;
use crate::target::Target;
use crate::tensor::View;

/// Converts each element of a tensor, as ONNX's Cast, QuantizeLinear and DequantizeLinear do at opset 24.
///
/// ```
/// use skinnygemm::{Convert, DType, View};
///
/// let x = View::new(&[448f32, 465.0, -1.0], &[3])?;
/// assert_eq!(Convert::cast(x.clone(), DType::E4M3FN).run()?.to_bytes()?, [0x7e, 0x7e, 0xb8]);
/// assert_eq!(Convert::quantize(x, 2.0, DType::I8).run()?.to_vec::<i8>()?, [127, 127, 0]);
/// # Ok::<(), skinnygemm::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "call run, run_into or explain"]
pub struct Convert<'a> {
    operands: ConvertOperands<'a>,
    options: Options<'a>,
}

impl<'a> Convert<'a> {
    fn new(kind: Kind, x: View<'a>, scale: Scale<'a>) -> Self {
        Self { operands: ConvertOperands::new(kind, x, scale), options: Options::default() }
    }

    /// From any type to any other, with one rounding.
    pub fn cast(x: impl Into<View<'a>>, dtype: DType) -> Self {
        Self::new(Kind::Cast(dtype), x.into(), 1.0.into())
    }

    /// `saturate(round(x / scale) + zero_point)`, as codes of `dtype`.
    ///
    /// The scale is one value, a vector along [`axis`](Self::axis), a tensor that broadcasts to x with the same rank,
    /// or one value for each block of [`block_size`](Self::block_size).
    pub fn quantize(x: impl Into<View<'a>>, scale: impl Into<Scale<'a>>, dtype: DType) -> Self {
        Self::new(Kind::Quantize(dtype), x.into(), scale.into())
    }

    /// `(codes - zero_point) * scale`. By default the result has the scale's type if that is f16 or bf16, or else f32.
    pub fn dequantize(codes: impl Into<View<'a>>, scale: impl Into<Scale<'a>>) -> Self {
        Self::new(Kind::Dequantize, codes.into(), scale.into())
    }

    /// [`quantize`](Self::quantize) and [`dequantize`](Self::dequantize) in one pass, by default to the type of x.
    pub fn fake_quantize(x: impl Into<View<'a>>, scale: impl Into<Scale<'a>>, dtype: DType) -> Self {
        Self::new(Kind::FakeQuantize(dtype), x.into(), scale.into())
    }

    /// With the shape of the scale and the type of the codes.
    pub fn zero_point(mut self, zero_point: impl Into<View<'a>>) -> Self {
        self.operands.zero_point = Some(zero_point.into());
        self
    }

    /// The axis of a vector of scales, or of the blocks. The default is 1, and -1 is the last.
    pub fn axis(mut self, axis: isize) -> Self {
        self.operands.axis = Some(axis);
        self
    }

    /// The elements along the axis that share a scale. The default, 0, means that there are no blocks.
    pub fn block_size(mut self, block_size: usize) -> Self {
        self.operands.block_size = block_size;
        self
    }

    /// Whether a value past the range of an FP8 type becomes its largest, as by default, or else infinity or NaN.
    pub fn saturate(mut self, saturate: bool) -> Self {
        self.operands.saturate = saturate;
        self
    }

    /// The type of a dequantized result: f32, f16 or bf16.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.operands.out_dtype = Some(dtype);
        self
    }

    option_setters!();
    runners!();

    fn name(&self) -> &'static str {
        match self.operands.kind {
            Kind::Cast(_) => "cast",
            Kind::Quantize(_) => "quantize_linear",
            Kind::Dequantize | Kind::Multiply => "dequantize_linear",
            Kind::FakeQuantize(_) => "fake_quantize",
        }
    }

    fn plan(&self, out: Option<&View<'_>>, target: Option<Target>) -> Result<Plan> {
        let call = self.operands.check(out)?;
        self.options.explain(&call.problem(), call.device, target)
    }

    fn launch(&self, out: &View<'_>) -> Result<()> {
        let call = self.operands.check(Some(out))?;
        // SAFETY: the views vouch for the addresses.
        unsafe { self.options.launch(&self.options.load(call.problem(), call.device)?, &call, call.device) }
    }
}
