//! Every check of a call on experts. Nothing is compiled, launched or written before they pass.

use smallvec::SmallVec;

use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::limits::{MOST_EXPERTS, MOST_SIZE};
use crate::ops::common::{Output, Scale, check_device, check_place, check_type};
use crate::ops::linear::{INPUTS, check_addend, is_same_view};
use crate::ops::pieces::{Batch, narrow};
use crate::ops::{Activation, Matrix, Routing, WeightRef};
use crate::tensor::{Dims, View};
use crate::weight::Format;

const INDICES: [DType; 2] = [DType::I32, DType::I64];

/// One stack, with what is applied to its products.
#[derive(Clone, Debug)]
pub(crate) struct Projection<'a> {
    /// What the caller knows the stack and its bias as.
    pub names: [&'static str; 2],
    pub weight: WeightRef<'a>,
    pub bias: Option<View<'a>>,
    pub activation: Option<Activation>,
    /// Whether the router's weights multiply its products.
    pub is_weighted: bool,
    /// Whether the results of a token's pairs are added up. Only the last projection's can be.
    pub is_summed: bool,
}

/// A caller's operands, unchecked. A second projection takes the results of the first.
#[derive(Clone, Debug)]
pub(crate) struct ExpertOperands<'a> {
    pub x: View<'a>,
    /// The scales of an x that is quantized already, and the size of their groups.
    pub x_scale: Option<(Scale<'a>, Option<usize>)>,
    pub ids: View<'a>,
    pub weights: Option<View<'a>>,
    pub map: Option<View<'a>>,
    pub projections: Vec<Projection<'a>>,
    pub residual: Option<View<'a>>,
    pub out_dtype: Option<DType>,
    pub quantize_x: Option<Format>,
    pub batch_invariant: bool,
}

impl<'a> Projection<'a> {
    /// With no options.
    pub(crate) fn new(names: [&'static str; 2], weight: WeightRef<'a>) -> Self {
        Self { names, weight, bias: None, activation: None, is_weighted: false, is_summed: false }
    }

    /// E, N and K.
    pub(super) fn sizes(&self) -> Result<[usize; 3]> {
        let (name, shape) = (self.names[0], self.weight.shape());
        let hint = if self.weight.owned().is_some() { "; Weight.stack makes one of several weights" } else { "" };
        let sizes @ [experts, n, k] = shape[..].try_into().map_err(|_| {
            error!(InvalidArgument, "{name} must be a stack of experts, [E, N, K], but its shape is {shape:?}{hint}")
        })?;
        ensure!(
            (1..=MOST_EXPERTS).contains(&experts) && experts.saturating_mul(n).max(k) <= MOST_SIZE,
            InvalidArgument,
            "{name} is {sizes:?}, but E must be from 1 to {MOST_EXPERTS}, and E · N and K can be at most {MOST_SIZE}"
        );
        Ok(sizes)
    }

    /// The columns of its result.
    pub(super) fn outputs(&self) -> Result<usize> {
        let [_, n, _] = self.sizes()?;
        let Some(gated) = self.activation.filter(|it| it.is_gated()) else { return Ok(n) };
        ensure!(
            n.is_multiple_of(2),
            InvalidArgument,
            "{gated} takes the rows of the gate and as many more, but {} has N = {n}, which is odd",
            self.names[0]
        );
        Ok(n / 2)
    }

    fn check(&self, x: &View<'_>) -> Result<()> {
        let ([name, bias_name], [experts, n, _]) = (self.names, self.sizes()?);
        match self.weight.borrowed() {
            Some(view) => check_type(name, view.dtype, INPUTS).and_then(|()| check_place(name, view, x.device))?,
            None => check_device(name, self.weight.memory().device, x.device)?,
        }
        let Some(bias) = &self.bias else { return Ok(()) };
        ensure!(
            bias.shape() == [experts, n],
            InvalidArgument,
            "{bias_name} has shape {:?}; it must be [{experts}, {n}], a row for each expert",
            bias.shape()
        );
        check_type(bias_name, bias.dtype, DType::COMPUTE)?;
        check_place(bias_name, bias, x.device)
    }
}

/// A tensor with a row for each of its elements.
fn column_of(name: &str, view: &View<'_>) -> Result<Matrix> {
    let mut view = view.clone();
    view.shape.push(1);
    view.strides.push(0);
    Matrix::new(name, &view)
}

impl<'a> ExpertOperands<'a> {
    /// With no options.
    pub(crate) fn new(x: View<'a>, ids: View<'a>, projections: impl IntoIterator<Item = Projection<'a>>) -> Self {
        Self {
            x,
            x_scale: None,
            ids,
            weights: None,
            map: None,
            projections: projections.into_iter().collect(),
            residual: None,
            out_dtype: None,
            quantize_x: None,
            batch_invariant: false,
        }
    }

    pub(super) fn last(&self) -> &Projection<'a> {
        self.projections.last().expect("there is a projection")
    }

    pub(super) fn has_x_per_pair(&self) -> bool {
        self.x.shape.len() > self.ids.shape.len()
    }

    fn check_shapes(&self) -> Result<()> {
        let (x, ids, first) = (self.x.shape(), self.ids.shape(), &self.projections[0]);
        let (&top_k, leading) = ids
            .split_last()
            .ok_or_else(|| error!(InvalidArgument, "ids has no dimensions; it must be [..., top_k]"))?;
        let (may_be_per_pair, rows) = (self.projections.len() == 1, x.split_last().map(|it| it.1));
        ensure!(
            rows == Some(leading) || (may_be_per_pair && rows == Some(ids)),
            InvalidArgument,
            "x is {x:?} and ids is {ids:?}; ids must be [..., top_k], and x [..., K]{} with the same leading dimensions",
            if may_be_per_pair { " or [..., top_k, K]" } else { "" }
        );
        let pairs = ids.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        ensure!(
            top_k <= MOST_EXPERTS && pairs <= MOST_SIZE,
            InvalidArgument,
            "ids is {ids:?}, but top_k can be at most {MOST_EXPERTS}, and all ids at most {MOST_SIZE}"
        );
        let (sizes @ [experts, n, k], x_k) = (first.sizes()?, x[x.len() - 1]);
        let hint = if n == x_k { "; if it is stored as [E, K, N], swap its last two dimensions" } else { "" };
        let name = first.names[0];
        ensure!(x_k == k, InvalidArgument, "x {x:?} has K = {x_k} but {name} {sizes:?} has K = {k}{hint}");
        let [_, second] = &self.projections[..] else { return Ok(()) };
        let (has, needs) = (second.sizes()?, first.outputs()?);
        ensure!(
            [has[0], has[2]] == [experts, needs],
            InvalidArgument,
            "{} is {has:?}, but after {name} {sizes:?} and {} it must be [{experts}, N, {needs}]",
            second.names[0],
            first.activation.map_or("no activation".into(), |it| it.to_string())
        );
        Ok(())
    }

    /// `out` is the type of the caller's own output, if there is one.
    pub(crate) fn output(&self, out: Option<DType>) -> Result<Output> {
        self.check_shapes()?;
        check_type(
            "x",
            self.x.dtype,
            if self.x_scale.is_some() { &INPUTS[..] } else { &DType::COMPUTE }.iter().copied(),
        )?;
        let natural = if self.x.dtype.size() == 1 { DType::BF16 } else { self.x.dtype };
        let dtype = Output::asked_type(self.out_dtype, out)?.unwrap_or(natural);
        check_type(if out.is_some() { "out" } else { "out_dtype" }, dtype, DType::COMPUTE)?;
        let mut shape: Dims<usize> = self.ids.shape[..self.ids.shape.len() - usize::from(self.last().is_summed)].into();
        shape.push(self.last().outputs()?);
        Ok(Output { shape, dtype })
    }

    /// Checks all but the options that a plain linear call also has. Gives `out`, or a view that stands for it.
    pub(crate) fn check(&self, out: Option<&View<'a>>) -> Result<View<'a>> {
        let (output, home) = (self.output(out.map(View::dtype))?, self.x.device);
        self.projections.iter().try_for_each(|projection| projection.check(&self.x))?;
        self.routing()?;
        self.residual.iter().try_for_each(|it| check_addend("residual", it, &output.shape, home).map(drop))?;
        let stacks = self.projections.iter().map(|it| it.weight.memory()).collect::<SmallVec<[_; 2]>>();
        let residual = self.residual.as_ref().filter(|it| !out.is_some_and(|out| is_same_view(it, out)));
        let mut inputs = SmallVec::<[_; 10]>::from_iter([
            ("residual without being the same view", residual),
            ("x", Some(&self.x)),
            ("ids", Some(&self.ids)),
            ("weights", self.weights.as_ref()),
            ("expert_map", self.map.as_ref()),
        ]);
        for (projection, stack) in self.projections.iter().zip(&stacks) {
            inputs.extend(projection.names.into_iter().zip([Some(stack), projection.bias.as_ref()]));
        }
        output.view(out, home, &inputs)
    }

    pub(crate) fn routing(&self) -> Result<Routing> {
        let (ids, home) = (&self.ids, self.x.device);
        check_type("ids", ids.dtype, INDICES)?;
        check_place("ids", ids, home)?;
        let weights = self.weights.as_ref().map(|weights| {
            ensure!(
                weights.shape == ids.shape,
                InvalidArgument,
                "weights has shape {:?}; it must have that of ids, {:?}",
                weights.shape,
                ids.shape
            );
            check_type("weights", weights.dtype, DType::COMPUTE)?;
            check_place("weights", weights, home)?;
            column_of("weights", weights)
        });
        let map = self.map.as_ref().map(|map| {
            let &[size @ 1..=MOST_SIZE] = map.shape() else {
                return Err(error!(
                    InvalidArgument,
                    "expert_map has shape {:?}; it must be a vector with an entry for each id", map.shape
                ));
            };
            check_type("expert_map", map.dtype, INDICES)?;
            check_place("expert_map", map, home)?;
            Ok((Matrix::new("expert_map", map)?, size))
        });
        Ok(Routing {
            tokens: self.leading().iter().product(),
            top_k: ids.shape[ids.shape.len() - 1],
            experts: self.projections[0].sizes()?[0],
            ids: column_of("ids", ids)?,
            weights: weights.transpose()?,
            map: map.transpose()?,
        })
    }
}

impl<'a> Batch for ExpertOperands<'a> {
    fn leading(&self) -> &[usize] {
        &self.ids.shape[..self.ids.shape.len() - 1]
    }

    fn cut(&self, behind: usize, start: usize, len: usize) -> Self {
        let cut = |view: &View<'a>, more: bool| narrow(view, behind + usize::from(more), start, len);
        let of_x = |view: &View<'a>| cut(view, self.has_x_per_pair());
        let x_scale = self
            .x_scale
            .as_ref()
            .map(|(scale, size)| (scale.view().map_or(scale.clone(), |it| of_x(it).into()), *size));
        let [weights, residual] = [&self.weights, &self.residual].map(|it| it.as_ref().map(|it| cut(it, false)));
        Self { x: of_x(&self.x), x_scale, ids: cut(&self.ids, false), weights, residual, ..self.clone() }
    }
}
