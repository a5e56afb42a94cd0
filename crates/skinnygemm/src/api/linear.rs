//! The linear operation.

use super::options::{Options, during, option_setters, runners};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ops::norm::RmsNorm;
use crate::ops::{Activation, Batch, Call, FusedCall, Matrix, Operands, Scale, WeightRef};
use crate::plan::{self, Plan, PrologueLaunches};
use crate::target::Target;
use crate::tensor::{View, ViewMut};
use crate::weight::Format;

/// `y = (activation(x_scale · weight_scale · x · Wᵀ + bias) + residual) · out_scale`, in f32 and rounded once.
///
/// `x` is `[..., K]`, the weight `[N, K]` and `y` `[..., N]`, or `[..., N / 2]` with a gated activation.
///
/// ```
/// use skinnygemm::{Linear, View, Weight};
///
/// let dense = [1f32, 2.0, 7.0, -8.0, 0.0, 4.0];
/// let weight = Weight::quantize(View::new(&dense, &[2, 3])?, "int4".parse()?)?;
/// let y = Linear::input(View::new(&[1f32, 1.0, 2.0], &[1, 3])?).weight(&weight).run()?;
/// assert_eq!(y.to_vec::<f32>()?, [17.0, 0.0]);
/// # Ok::<(), skinnygemm::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "call run, run_into or explain"]
pub struct Linear<'a> {
    operands: Operands<'a>,
    options: Options<'a>,
}

/// A [`Linear`] that has its input, and needs its weight.
#[must_use = "call weight"]
pub struct LinearInput<'a>(View<'a>);

impl<'a> LinearInput<'a> {
    /// A [`Weight`](crate::Weight), or an `[N, K]` tensor of any type that x can have, with any strides.
    pub fn weight(self, weight: impl Into<WeightRef<'a>>) -> Linear<'a> {
        Linear { operands: Operands::new(self.0, weight.into()), options: Options::default() }
    }
}

pub(super) fn check_no_residual(residual: Option<&View<'_>>) -> Result<()> {
    ensure!(residual.is_none(), InvalidArgument, "add_into takes out as the residual; give no other");
    Ok(())
}

impl<'a> Linear<'a> {
    /// Starts a call from its activations: f32, f16, bf16, an FP8 type or i8.
    pub fn input(x: impl Into<View<'a>>) -> LinearInput<'a> {
        LinearInput(x.into())
    }

    /// Adds a tensor that is `[N]` or broadcasts to `[..., N]`.
    pub fn bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.operands.bias = Some(bias.into());
        self
    }

    /// The type of the result: f32, f16, bf16, or an FP8 type, which saturates. By default it is that of `out`, or else
    /// that of `x`, and bf16 for an `x` of one byte.
    pub fn out_dtype(mut self, dtype: DType) -> Self {
        self.operands.out_dtype = Some(dtype);
        self
    }

    /// Multiplies x: by one value, by `[..., 1]` for each row, or by `[..., groups]` for groups of columns.
    pub fn x_scale(mut self, scale: impl Into<Scale<'a>>) -> Self {
        self.operands.x_scale = Some(scale.into());
        self
    }

    /// The columns of a group of [`x_scale`](Self::x_scale). By default it is the weight's group size if that gives
    /// their number, and otherwise K over their number or the power of two that gives it. If both do, it must be given.
    pub fn x_group_size(mut self, size: usize) -> Self {
        self.operands.x_group_size = Some(size);
        self
    }

    /// Multiplies a borrowed weight: by one value, or by `[N]` or `[N, 1]` for each row.
    pub fn weight_scale(mut self, scale: impl Into<Scale<'a>>) -> Self {
        self.operands.weight_scale = Some(scale.into());
        self
    }

    /// Multiplies the result by one value, just before the rounding.
    pub fn out_scale(mut self, scale: impl Into<Scale<'a>>) -> Self {
        self.operands.out_scale = Some(scale.into());
        self
    }

    /// First replaces each row of x with `x · gain / sqrt(mean(x²) + eps)`, in f32 and rounded once to the type of x.
    /// `gain` is `[K]`.
    pub fn rms_norm(mut self, gain: impl Into<View<'a>>, eps: f32) -> Self {
        self.operands.rms_norm = Some(RmsNorm { gain: gain.into(), eps });
        self
    }

    /// Quantizes x, after any norm, to int8 or FP8, as [`DynamicQuantize`](crate::DynamicQuantize) does. This loses accuracy.
    pub fn quantize_x(mut self, format: Format) -> Self {
        self.operands.quantize_x = Some(format);
        self
    }

    /// Applies a function after the bias. With a gated one, the result has N / 2 columns.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.operands.activation = Some(activation);
        self
    }

    /// Adds a tensor that broadcasts to the result, after the activation.
    pub fn residual(mut self, residual: impl Into<View<'a>>) -> Self {
        self.operands.residual = Some(residual.into());
        self
    }

    /// Sums in an order that depends only on N, K, the formats and the target, so that the bits of a row depend neither
    /// on M nor on its place in the batch.
    pub fn batch_invariant(mut self, invariant: bool) -> Self {
        self.operands.batch_invariant = invariant;
        self
    }

    /// Runs into `out`, with what it holds as the [`residual`](Self::residual).
    pub fn add_into<'b>(&self, out: impl Into<ViewMut<'b>>) -> Result<()> {
        let out = out.into().0;
        during(self.name(), || {
            check_no_residual(self.operands.residual.as_ref())?;
            self.clone().residual(out.clone()).launch(&out)
        })
    }

    option_setters!();
    runners!();

    fn name(&self) -> &'static str {
        "linear"
    }

    /// No kernel fuses the prologue of a mere part of the call, whose scale may depend on the other parts.
    fn check_piece(&self, piece: &Operands<'a>, out: Option<&View<'_>>) -> Result<Call<'a>> {
        let call = piece.check(out)?;
        let is_whole = piece.x.shape == self.operands.x.shape;
        Ok(if is_whole { call } else { Call { prologue: call.prologue.with_plain_x(None), ..call } })
    }

    /// A call that goes in pieces has the plan of its first.
    fn plan(&self, out: Option<&View<'_>>, target: Option<Target>) -> Result<Plan> {
        let mut call = self.operands.check(out)?;
        if !call.prologue.is_empty() {
            let most_rows = plan::most_staged_rows(&self.operands, &call)?;
            self.operands.for_each_piece(out, most_rows, &mut |piece, out| {
                self.check_piece(piece, out).map(|first| call = first).map(|()| false)
            })?;
        }
        self.options.explain(&call.problem(), call.device, target)
    }

    fn launch(&self, out: &View<'_>) -> Result<()> {
        let call = self.operands.check(Some(out))?;
        if !call.prologue.is_empty() {
            return self.launch_with_prologue(call, out);
        }
        // SAFETY: the plan is loaded for the call's problem, and the views vouch for the addresses.
        unsafe { self.options.launch(&self.options.load(call.problem(), call.device)?, &call, call.device) }
    }

    fn launch_with_prologue(&self, whole: Call<'_>, out: &View<'_>) -> Result<()> {
        let (device, most_rows) = (whole.device, plan::most_staged_rows(&self.operands, &whole)?);
        self.options.with_queue(device, |queue| {
            let mut prologue = PrologueLaunches::new(&self.options, queue, &self.operands.x);
            if whole.m <= most_rows {
                return self.launch_piece(&self.operands, whole, &mut prologue);
            }
            // A call that is refused launches nothing.
            self.operands.for_each_piece(Some(out), most_rows, &mut |piece, out| {
                self.options.load(self.check_piece(piece, out)?.problem(), device).map(|_| false)
            })?;
            prologue.prepare_pieces(&self.operands, most_rows)?;
            let mut run = |piece: &Operands<'a>, out: Option<&View<'_>>| {
                self.launch_piece(piece, self.check_piece(piece, out)?, &mut prologue).map(|()| true)
            };
            self.operands.for_each_piece(Some(out), most_rows, &mut run).map(drop)
        })
    }

    fn launch_piece(
        &self,
        piece: &Operands<'_>,
        mut call: Call<'_>,
        prologue: &mut PrologueLaunches<'_, Options<'_>>,
    ) -> Result<()> {
        // The plan comes first, so that a call that is refused launches nothing.
        let loaded = self.options.load(call.problem(), call.device)?;
        let Some(ready) = &loaded else { return Ok(()) };
        let _staged = if ready.launcher.fuses_prologue() {
            let norm = piece.rms_norm.as_ref().map(|it| it.check(&piece.x)).transpose()?;
            call.fused = Some(Box::new(FusedCall { k: piece.x.shape[piece.x.shape.len() - 1], norm }));
            call.x = Matrix::new("x", &piece.x)?;
            None
        } else {
            // SAFETY: the call is that of the piece, and is not empty.
            Some(unsafe { prologue.queue(piece, &mut call) }?)
        };
        // SAFETY: the views vouch for the addresses, and the staged ones live until the kernel is queued.
        unsafe { self.options.launch(&loaded, &call, call.device) }
    }
}
