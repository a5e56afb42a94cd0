//! The operations on stacks of experts.

use super::options::{Options, during, option_setters, runners};
use super::projections;
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::experts::{ExpertOperands, Projection};
use crate::ops::{Activation, Scale, WeightRef};
use crate::plan::Plan;
use crate::target::Target;
use crate::tensor::{View, ViewMut};
use crate::weight::Format;

/// A mixture-of-experts layer: `y = Σ weights[j] · (down[e] · h + down_bias[e]) + residual`, over a token's choices j.
///
/// There `e` is `ids[j]`, and `h = activation(gate_up[e] · x + gate_up_bias[e])`, rounded to the type of x. An id that
/// names no expert contributes nothing. Ids are never read back from the device.
///
/// ```
/// use skinnygemm::{Activation, Experts, View, Weight};
///
/// let up = Weight::quantize(View::new(&[1f32, 0.0, 0.0, 1.0], &[2, 1, 2])?, "int8".parse()?)?;
/// let down = View::new(&[1f32, 1.0, 2.0, 3.0], &[2, 2, 1])?;
/// let y = Experts::input(View::new(&[4f32, 8.0], &[1, 2])?)
///     .stacks(&up, down)
///     .routing(View::new(&[0i32, 1], &[1, 2])?, View::new(&[0.75f32, 0.25], &[1, 2])?)
///     .activation(Activation::Relu)
///     .run()?;
/// assert_eq!(y.to_vec::<f32>()?.iter().map(|it| it.round()).collect::<Vec<_>>(), [7.0, 9.0]);
/// # Ok::<(), skinnygemm::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "call run, run_into or explain"]
pub struct Experts<'a> {
    operands: ExpertOperands<'a>,
    options: Options<'a>,
}

/// An [`Experts`] that has its input, and needs its stacks.
#[must_use = "call stacks"]
pub struct ExpertsInput<'a>(View<'a>);

/// An [`Experts`] that needs its routing.
#[must_use = "call routing"]
pub struct ExpertsStacks<'a>(View<'a>, [WeightRef<'a>; 2]);

impl<'a> ExpertsInput<'a> {
    /// Each is a [stack](crate::Weight::stack), or a tensor with any strides. `gate_up` is `[E, 2I, H]`, or `[E, I, H]`
    /// with an activation that is not gated, and `down` is `[E, H, I]`.
    pub fn stacks(self, gate_up: impl Into<WeightRef<'a>>, down: impl Into<WeightRef<'a>>) -> ExpertsStacks<'a> {
        ExpertsStacks(self.0, [gate_up.into(), down.into()])
    }
}

impl<'a> ExpertsStacks<'a> {
    /// Both are `[..., top_k]`. `ids` is i32 or i64, and `weights` f32, f16 or bf16.
    pub fn routing(self, ids: impl Into<View<'a>>, weights: impl Into<View<'a>>) -> Experts<'a> {
        let Self(x, [gate_up, down]) = self;
        let up = Projection {
            activation: Some(Activation::SwiGlu),
            ..Projection::new(["gate_up", "gate_up_bias"], gate_up)
        };
        let down = Projection { is_weighted: true, is_summed: true, ..Projection::new(["down", "down_bias"], down) };
        let operands =
            ExpertOperands { weights: Some(weights.into()), ..ExpertOperands::new(x, ids.into(), [up, down]) };
        Experts { operands, options: Options::default() }
    }
}

/// What both operations have.
macro_rules! routed_methods {
    () => {
        /// A vector of i32 or i64 that gives each id its expert in the stack, or a negative number for none.
        pub fn expert_map(mut self, map: impl Into<View<'a>>) -> Self {
            self.operands.map = Some(map.into());
            self
        }

        /// The type of the result: f32, f16 or bf16. By default it is that of `out`, or else that of x.
        pub fn out_dtype(mut self, dtype: DType) -> Self {
            self.operands.out_dtype = Some(dtype);
            self
        }

        /// Quantizes the input of each projection to int8 or FP8 first. This loses accuracy.
        pub fn quantize_x(mut self, format: Format) -> Self {
            self.operands.quantize_x = Some(format);
            self
        }

        /// Makes the bits of a token's result independent of the other tokens, and of their number.
        pub fn batch_invariant(mut self, invariant: bool) -> Self {
            self.operands.batch_invariant = invariant;
            self
        }

        option_setters!();
        runners!();

        fn plan(&self, out: Option<&View<'_>>, target: Option<Target>) -> Result<Plan> {
            projections::plan(&self.operands, &self.options, out, target)
        }

        fn launch(&self, out: &View<'_>) -> Result<()> {
            projections::launch(&self.operands, &self.options, out)
        }
    };
}

impl<'a> Experts<'a> {
    /// Starts a call from its activations, `[..., H]` in f32, f16 or bf16.
    pub fn input(x: impl Into<View<'a>>) -> ExpertsInput<'a> {
        ExpertsInput(x.into())
    }

    /// What follows `gate_up`. The default is [`Activation::SwiGlu`].
    pub fn activation(mut self, activation: Activation) -> Self {
        self.operands.projections[0].activation = Some(activation);
        self
    }

    /// `[E, 2I]`, or `[E, I]`.
    pub fn gate_up_bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.operands.projections[0].bias = Some(bias.into());
        self
    }

    /// `[E, H]`.
    pub fn down_bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.operands.projections[1].bias = Some(bias.into());
        self
    }

    /// Has the router's weights multiply x instead of the experts' results, as in Llama 4.
    pub fn weights_on_input(mut self, on_input: bool) -> Self {
        self.operands.projections[0].is_weighted = on_input;
        self.operands.projections[1].is_weighted = !on_input;
        self
    }

    /// Adds a tensor that broadcasts to the result.
    pub fn residual(mut self, residual: impl Into<View<'a>>) -> Self {
        self.operands.residual = Some(residual.into());
        self
    }

    /// Runs into `out`, with what it holds as the [`residual`](Self::residual).
    pub fn add_into<'b>(&self, out: impl Into<ViewMut<'b>>) -> Result<()> {
        let out = out.into().0;
        during(self.name(), || {
            super::linear::check_no_residual(self.operands.residual.as_ref())?;
            self.clone().residual(out.clone()).launch(&out)
        })
    }

    routed_methods!();

    fn name(&self) -> &'static str {
        "experts"
    }
}

/// One projection of an expert layer: `y[..., j, :] = activation(stack[e] · x + bias[e])`, where `e` is `ids[..., j]`.
///
/// `x` is `[..., K]`, or `[..., top_k, K]` with a row for each choice. An id that names no expert gives zeros.
#[derive(Clone)]
#[must_use = "call run, run_into or explain"]
pub struct GroupedLinear<'a> {
    operands: ExpertOperands<'a>,
    options: Options<'a>,
}

/// A [`GroupedLinear`] that has its input, and needs its stack.
#[must_use = "call stack"]
pub struct GroupedLinearInput<'a>(View<'a>);

impl<'a> GroupedLinearInput<'a> {
    /// A [stack](crate::Weight::stack) or an `[E, N, K]` tensor with any strides, and `[..., top_k]` ids in i32 or i64.
    pub fn stack(self, stack: impl Into<WeightRef<'a>>, ids: impl Into<View<'a>>) -> GroupedLinear<'a> {
        let operands = ExpertOperands::new(self.0, ids.into(), [Projection::new(["stack", "bias"], stack.into())]);
        GroupedLinear { operands, options: Options::default() }
    }
}

impl<'a> GroupedLinear<'a> {
    /// Starts a call from its activations, in f32, f16 or bf16.
    pub fn input(x: impl Into<View<'a>>) -> GroupedLinearInput<'a> {
        GroupedLinearInput(x.into())
    }

    /// `[E, N]`.
    pub fn bias(mut self, bias: impl Into<View<'a>>) -> Self {
        self.operands.projections[0].bias = Some(bias.into());
        self
    }

    /// Applies a function after the bias. With a gated one, the result has N / 2 columns.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.operands.projections[0].activation = Some(activation);
        self
    }

    /// For the tools, which run each projection of a layer alone: the router's weights multiply x, or else the results,
    /// which are then `summed`. The ids must not be the output of a kernel that may still be running.
    #[doc(hidden)]
    pub fn weighted(mut self, weights: impl Into<View<'a>>, summed: bool) -> Self {
        self.operands.weights = Some(weights.into());
        (self.operands.projections[0].is_weighted, self.operands.projections[0].is_summed) = (true, summed);
        self
    }

    /// For the tools: the scales of an x that is quantized already, and the size of their groups.
    #[doc(hidden)]
    pub fn x_scale(mut self, scale: impl Into<Scale<'a>>, group_size: Option<usize>) -> Self {
        self.operands.x_scale = Some((scale.into(), group_size));
        self
    }

    routed_methods!();

    fn name(&self) -> &'static str {
        "grouped_linear"
    }
}
