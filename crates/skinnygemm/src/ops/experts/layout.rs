//! Turns checked operands into the linear calls of their projections, in either of the two layouts of the pairs.

use smallvec::SmallVec;

use super::check::{ExpertOperands, Projection};
use super::sorting::CombineCall;
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::linear::{check_addend, sorted_row_unit};
use crate::ops::{Call, GPU_ROW_UNIT, Matrix, Operands, Routed, RoutedCall, Routes, Routing, Sorted, staged_view};
use crate::target::Target;
use crate::tensor::View;
use crate::weight::Scaling;

/// The order of the rows that the kernels multiply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// That of the pairs. Each kernel finds its own in the ids.
    Unsorted,
    /// By expert, for the kernels of this target.
    Sorted(Target),
}

/// One projection, without the addresses of its scratch memory.
pub(crate) struct Stage<'a> {
    /// Its x, for the steps of the prologue, and its options.
    pub operands: Operands<'a>,
    pub call: Call<'a>,
    /// With sorted rows, what brings its results back into the order of the pairs, unless they stay sorted.
    pub combine: Option<CombineCall>,
}

pub(crate) type Calls<'a> = SmallVec<[Stage<'a>; 2]>;

impl<'a> ExpertOperands<'a> {
    /// The projections of a call that has been checked with this `out`. The x of a second has no address yet.
    pub(crate) fn calls(&self, routing: &Routing, out: &View<'a>, layout: Layout) -> Result<Calls<'a>> {
        let (first, per_pair) = (&self.projections[0], self.has_x_per_pair());
        let (x_scale, x_group_size) = self.x_scale.clone().map_or((None, None), |(scale, size)| (Some(scale), size));
        let operands = Operands { x_scale, x_group_size, ..self.operands_of(first, self.x.clone()) };
        let [_, second] = &self.projections[..] else {
            return Ok([self.stage(first, operands, routing, [per_pair, false], out, layout)?].into_iter().collect());
        };
        // Rows that no pair has would spoil a scale of the whole tensor, and an order of columns needs a copy anyway.
        let is_per_tensor = self.quantize_x.is_some_and(|format| format.scaling() == Some(Scaling::Tensor));
        let is_act_order = second.weight.owned().is_some_and(|weight| weight.format().is_act_order());
        let (stays_sorted, rows) = match layout {
            Layout::Sorted(target) if !is_per_tensor && !is_act_order => {
                (true, self.routes(routing, second, true).most_rows(routing.tokens, sorted_row_unit(target)))
            }
            _ => (false, routing.pairs()),
        };
        let (hidden, _) = staged_view(self.x.dtype, &[rows, first.outputs()?], out.device)?;
        let mut up = self.stage(first, operands, routing, [per_pair, false], &hidden, layout)?;
        up.combine.take_if(|_| stays_sorted);
        let down = self.stage(second, self.operands_of(second, hidden), routing, [true, stays_sorted], out, layout)?;
        Ok([up, down].into())
    }

    fn operands_of(&self, projection: &Projection<'a>, x: View<'a>) -> Operands<'a> {
        let (activation, quantize_x, batch_invariant) = (projection.activation, self.quantize_x, self.batch_invariant);
        let plain = Operands::new(x, projection.weight.first_expert());
        Operands { activation, quantize_x, batch_invariant, takes_stack: true, ..plain }
    }

    fn routes(&self, routing: &Routing, projection: &Projection<'a>, x_per_pair: bool) -> Routes {
        let choices = routing.map.as_ref().map_or(routing.experts, |(_, size)| routing.experts.max(*size));
        let [experts, choices, top_k] = [routing.experts, choices, routing.top_k].map(|it| it as u32);
        Routes { experts, choices, top_k, x_per_pair, summed: projection.is_summed }
    }

    fn stage(
        &self,
        projection: &Projection<'a>,
        operands: Operands<'a>,
        routing: &Routing,
        [x_per_pair, x_is_sorted]: [bool; 2],
        out: &View<'a>,
        layout: Layout,
    ) -> Result<Stage<'a>> {
        let (mut call, routes) = (operands.check(None)?, self.routes(routing, projection, x_per_pair));
        let residual = self.residual.as_ref().filter(|_| routes.summed);
        call.residual = residual.map(|it| check_addend("residual", it, &out.shape, out.device)).transpose()?;
        let biases = projection.bias.as_ref().map(|bias| Matrix::new(projection.names[1], bias)).transpose()?;
        call.bias = biases.clone().map(|biases| Matrix { row_axes: SmallVec::new(), ..biases });
        call.out = Matrix::new("out", out)?;
        // A sum must weigh each expert's results, even if only by one.
        call.scales.is_weighted = projection.is_weighted || routes.summed;
        let weights = routing.weights.clone().filter(|_| projection.is_weighted);
        let (routing, weight_stride) = (Routing { weights, ..routing.clone() }, projection.weight.expert_stride());
        call.routed = Some(Box::new(RoutedCall {
            class: Routed { routes, is_sorted: false, result: out.dtype, weight_stride },
            routing: routing.clone(),
            bias_stride: biases.as_ref().and_then(Matrix::row_stride).unwrap_or(0),
            sorted: Sorted::default(),
        }));
        let Layout::Sorted(target) = layout else { return Ok(Stage { operands, call, combine: None }) };
        let (residual, result) = (call.residual.clone(), call.out.clone());
        let call = call.into_sorted(x_is_sorted, target);
        let [rows, pairs_per_row] = if routes.summed { [routing.tokens, routing.top_k] } else { [routing.pairs(), 1] };
        let (shape, bias) = ([rows, projection.outputs()?], biases.filter(|_| routes.summed));
        let terms = call.out.clone();
        let combine = CombineCall { routing, rows: 0, pairs_per_row, shape, terms, bias, residual, out: result };
        Ok(Stage { operands, call, combine: Some(combine) })
    }

    /// More than the scratch memory that this many of its tokens take in the sorted layout, which takes the most.
    pub(crate) fn scratch_bytes(&self, routing: &Routing, tokens: usize) -> Result<usize> {
        let rows = self.routes(routing, self.last(), true).most_rows(tokens, GPU_ROW_UNIT);
        let mut row_bytes = 64;
        for projection in &self.projections {
            let ([_, _, k], weight, size) = (projection.sizes()?, projection.weight.owned(), self.x.dtype.size());
            let reordered = weight.filter(|weight| weight.format().is_act_order()).map(|weight| weight.stored_k());
            let quantized = self.quantize_x.map_or(0, |format| k + 2 * format.groups(k) * DType::F32.size());
            let x = reordered.map_or(k * size, |stored| (k + stored) * DType::F32.size());
            row_bytes += quantized + x + projection.outputs()? * DType::F32.size() + 128;
        }
        Ok(rows.saturating_mul(row_bytes))
    }
}
