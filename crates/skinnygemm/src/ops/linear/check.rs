//! Every check of a linear call. Nothing is compiled, launched or written before they pass.

use super::activation::Activation;
use super::call::{Call, CallWeight};
use super::matrix::Matrix;
use super::prologue::Prologue;
use super::scales::{self, Factor, Scales};
use super::weight_ref::{Source, WeightRef};
use crate::dtype::DType::{self, *};
use crate::error::{Result, ensure, error};
use crate::limits::MOST_SIZE;
use crate::ops::common::{Output, Scale, check_device, check_place, check_type};
use crate::ops::norm::RmsNorm;
use crate::ops::pieces::{Batch, narrow};
use crate::tensor::{Device, Dims, View};
use crate::weight::{Format, Scaling};

/// The types of x and of a borrowed weight.
pub(crate) const INPUTS: [DType; 8] = [F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, I8];
pub(crate) const OUTPUTS: [DType; 7] = [F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ];

/// A caller's operands, unchecked.
#[derive(Clone, Debug)]
pub(crate) struct Operands<'a> {
    pub x: View<'a>,
    pub weight: WeightRef<'a>,
    pub bias: Option<View<'a>>,
    pub out_dtype: Option<DType>,
    pub x_scale: Option<Scale<'a>>,
    pub x_group_size: Option<usize>,
    pub weight_scale: Option<Scale<'a>>,
    pub out_scale: Option<Scale<'a>>,
    pub rms_norm: Option<RmsNorm<'a>>,
    pub quantize_x: Option<Format>,
    pub activation: Option<Activation>,
    pub residual: Option<View<'a>>,
    pub batch_invariant: bool,
    /// Whether the weight may be a stack, for whose first expert the call is then checked.
    pub takes_stack: bool,
}

/// Whether a residual is the result itself. Each element is then read just before it is written, by the same thread.
pub(crate) fn is_same_view(it: &View<'_>, out: &View<'_>) -> bool {
    let moving = |view: &View<'_>| view.axes().filter(|axis| axis.0 > 1).collect::<Dims<_>>();
    (it.address, it.dtype, &it.shape) == (out.address, out.dtype, &out.shape) && moving(it) == moving(out)
}

/// A bias or a residual.
pub(crate) fn check_addend(name: &str, view: &View<'_>, shape: &Dims<usize>, home: Device) -> Result<Matrix> {
    let (n, wide) = (shape[shape.len() - 1], view.broadcast(shape).filter(|_| view.shape.len() <= shape.len()));
    let wide = wide.ok_or_else(|| {
        error!(InvalidArgument, "{name} has shape {:?}; it must be [{n}] or broadcast to {shape:?}", view.shape)
    })?;
    check_type(name, view.dtype, DType::COMPUTE)?;
    check_place(name, &wide, home)?;
    Matrix::new(name, &wide)
}

impl<'a> Batch for Operands<'a> {
    fn leading(&self) -> &[usize] {
        &self.x.shape[..self.x.shape.len() - 1]
    }

    fn cut(&self, behind: usize, start: usize, len: usize) -> Self {
        let cut = |view: &View<'a>| narrow(view, behind, start, len);
        let x_scale = self.x_scale.as_ref().map(|scale| scale.view().map_or(scale.clone(), |it| Scale::from(cut(it))));
        let (bias, residual) = (self.bias.as_ref().map(cut), self.residual.as_ref().map(cut));
        Self { x: cut(&self.x), bias, residual, x_scale, ..self.clone() }
    }
}

impl<'a> Operands<'a> {
    pub(crate) fn new(x: View<'a>, weight: WeightRef<'a>) -> Self {
        let (x_scale, x_group_size, weight_scale, out_scale) = (None, None, None, None);
        Self {
            x,
            weight,
            bias: None,
            out_dtype: None,
            x_scale,
            x_group_size,
            weight_scale,
            out_scale,
            rms_norm: None,
            quantize_x: None,
            activation: None,
            residual: None,
            batch_invariant: false,
            takes_stack: false,
        }
    }

    fn matrix(&self, name: &str, view: &View<'_>) -> Result<Matrix> {
        check_place(name, view, self.x.device)?;
        Matrix::new(name, view)
    }

    /// M, N and K.
    fn sizes(&self) -> Result<[usize; 3]> {
        let x = self.x.shape();
        let (&x_k, leading) =
            x.split_last().ok_or_else(|| error!(InvalidArgument, "x has no dimensions; its shape must be [..., K]"))?;
        let [n, k] = match &self.weight.0 {
            Source::Owned(weight) if weight.experts().is_none() || self.takes_stack => weight.shape(),
            Source::Owned(stack) => {
                return Err(error!(
                    InvalidArgument,
                    "{stack:?} is a stack; take one expert, or use experts or grouped_linear"
                ));
            }
            Source::Borrowed(view) => view.shape().try_into().map_err(|_| {
                error!(InvalidArgument, "weight must have two dimensions, [N, K], but its shape is {:?}", view.shape())
            })?,
        };
        let hint = if n == x_k { "; if the weight is stored as [K, N], pass its transpose" } else { "" };
        ensure!(
            x_k == k,
            InvalidArgument,
            "x {x:?} has K = {x_k} but weight [{n}, {k}] has K = {k}; they must be equal{hint}"
        );
        let m = leading.iter().fold(1usize, |rows, &size| rows.saturating_mul(size));
        ensure!(
            m.max(n).max(k) <= MOST_SIZE,
            InvalidArgument,
            "x is {x:?} and weight is [{n}, {k}], but M, N and K can each be at most {MOST_SIZE}"
        );
        Ok([m, n, k])
    }

    /// `out` is the type of the caller's own output, if there is one.
    pub(crate) fn output(&self, out: Option<DType>) -> Result<Output> {
        let [_, n, _] = self.sizes()?;
        check_type("x", self.x.dtype, INPUTS)?;
        let natural = if self.x.dtype.size() == 1 { BF16 } else { self.x.dtype };
        let dtype = Output::asked_type(self.out_dtype, out)?.unwrap_or(natural);
        check_type(if out.is_some() { "out" } else { "out_dtype" }, dtype, OUTPUTS)?;
        self.activation.map_or(Ok(()), Activation::check)?;
        let Some(gated) = self.activation.filter(|it| it.is_gated()) else {
            return Ok(Output { shape: self.shape_with(n), dtype });
        };
        ensure!(
            n.is_multiple_of(2),
            InvalidArgument,
            "{gated} takes the rows of the gate and then as many more, but the weight has N = {n}, which is odd"
        );
        Ok(Output { shape: self.shape_with(n / 2), dtype })
    }

    /// The leading dimensions of x, and then `columns`.
    fn shape_with(&self, columns: usize) -> Dims<usize> {
        let mut shape = self.x.shape.clone();
        *shape.last_mut().expect("the rank was checked") = columns;
        shape
    }

    fn check_out(&self, out: &View<'_>, output: &Output) -> Result<Matrix> {
        let weight = self.weight.memory();
        let [x_scale, weight_scale, out_scale] =
            [&self.x_scale, &self.weight_scale, &self.out_scale].map(|scale| scale.as_ref().and_then(Scale::view));
        let inputs = [
            ("residual without being the same view", self.residual.as_ref().filter(|it| !is_same_view(it, out))),
            ("x", Some(&self.x)),
            ("weight", Some(&weight)),
            ("bias", self.bias.as_ref()),
            ("rms_norm", self.rms_norm.as_ref().map(|it| &it.gain)),
            ("x_scale", x_scale),
            ("weight_scale", weight_scale),
            ("out_scale", out_scale),
        ];
        output.check(out, self.x.device, &inputs)?;
        Matrix::new("out", out)
    }

    fn check_quantize_x(&self, format: Format) -> Result<()> {
        let (x, element) = (self.x.dtype, format.element());
        ensure!(x.size() > 1, InvalidType, "x is {x} already, so quantize_x has nothing to do; pass its x_scale");
        ensure!(
            self.x_scale.is_none(),
            InvalidArgument,
            "quantize_x makes the scales of x, so x_scale cannot be given"
        );
        let plain = format.has_only_scales() && !matches!(format.scaling(), Some(Scaling::Block(_)));
        ensure!(
            plain && element.tensor_type().is_some_and(|codes| codes.bits() == 8),
            InvalidArgument,
            "quantize_x is {format}; it must be symmetric int8 or FP8, per tensor, channel or group, as in int8-g128"
        );
        ensure!(
            !self.batch_invariant || format.scaling() != Some(Scaling::Tensor),
            InvalidArgument,
            "quantize_x is {format}, whose one scale depends on every row; batch_invariant needs channel or groups"
        );
        check_type("the scale type of quantize_x", format.scale_type().unwrap_or(F32), scales::SCALE_TYPES)
    }

    fn check_scales(&self, n: usize) -> Result<Scales> {
        let (home, owned) = (self.x.device, self.weight.owned());
        let mut result = Scales::default();
        self.quantize_x.map_or(Ok(()), |format| self.check_quantize_x(format))?;
        ensure!(
            self.x_group_size.is_none() || self.x_scale.is_some(),
            InvalidArgument,
            "x_group_size needs an x_scale"
        );
        if let Some(scale) = &self.x_scale {
            let sizes = [self.x_group_size, owned.and_then(|weight| weight.format().group_size())];
            (result.x, result.x_group) = scales::x_scale(scale, &self.x, sizes).map(|(x, group)| (Some(x), group))?;
        }
        if let Some(scale) = &self.weight_scale {
            ensure!(
                owned.is_none(),
                InvalidArgument,
                "weight_scale is for a borrowed array; a Weight has its own scales"
            );
            result.weight = Some(scales::weight_scale(scale, n, home)?);
        }
        if let Some(weight) = owned.filter(|weight| weight.format().has_global_scale()) {
            let (address, pitch) =
                (weight.address() + weight.layout().globals.start, weight.packing().expert_rows() * 4);
            result.weight = Some(Factor::Matrix(Matrix::row_major(address, F32, weight.experts().unwrap_or(1), pitch)));
        }
        result.out = self.out_scale.as_ref().map(|scale| scales::out_scale(scale, home)).transpose()?;
        Ok(result)
    }

    /// Without `out`, the call's output is a dense matrix that has no address yet.
    pub(crate) fn check(&self, out: Option<&View<'_>>) -> Result<Call<'a>> {
        let is_act_order = matches!(self.weight.0, Source::Owned(weight) if weight.format().is_act_order());
        // A call is large, so the usual one is returned without being moved.
        if self.rms_norm.is_none() && self.quantize_x.is_none() && !is_act_order {
            return self.check_as_given(out);
        }
        let call = self.check_as_given(out)?;
        let norm = self.rms_norm.as_ref().map(|it| it.check(&self.x)).transpose()?;
        Ok(call.with_prologue(norm.map(|it| it.gain), self.quantize_x))
    }

    /// The call with the caller's own x, whatever must happen to that first.
    fn check_as_given(&self, out: Option<&View<'_>>) -> Result<Call<'a>> {
        let ([m, n, k], output) = (self.sizes()?, self.output(out.map(View::dtype))?);
        let weight = match self.weight.0 {
            Source::Borrowed(ref view) => {
                let hint = |cause| error!(InvalidType, "{cause} (other codes go through Weight.from_codes)");
                check_type("weight", view.dtype, INPUTS).map_err(hint)?;
                CallWeight::Dense { matrix: self.matrix("weight", view)?, owned: false }
            }
            Source::Owned(weight) => {
                check_device("weight", weight.device(), self.x.device)?;
                ensure!(!weight.is_staged(), InvalidArgument, "weight is on cpu, but packed for a GPU; move it to one");
                match weight.format().dense_type() {
                    Some(dtype) => CallWeight::Dense {
                        matrix: Matrix::row_major(weight.address(), dtype, n, weight.layout().pitch),
                        owned: true,
                    },
                    None => CallWeight::Quantized(weight),
                }
            }
        };
        let bias = self
            .bias
            .as_ref()
            .map(|bias| check_addend("bias", bias, &self.shape_with(n), self.x.device))
            .transpose()?;
        let residual =
            self.residual.as_ref().map(|it| check_addend("residual", it, &output.shape, self.x.device)).transpose()?;
        let (x, scales) = (self.matrix("x", &self.x)?, self.check_scales(n)?);
        let out = match out {
            Some(out) => self.check_out(out, &output)?,
            None => Matrix::row_major(0, output.dtype, m, output.shape[output.shape.len() - 1] * output.dtype.size()),
        };
        let (device, activation, invariant) = (self.x.device, self.activation, self.batch_invariant);
        let prologue = Prologue::NONE;
        Ok(Call {
            device,
            m,
            n,
            k,
            x,
            weight,
            bias,
            scales,
            activation,
            residual,
            invariant,
            prologue,
            fused: None,
            out,
            routed: None,
            next_codes: None,
        })
    }
}
