//! Runs one case of a call on experts.
//!
//! The first projection is run alone, and checked. The reference for the whole layer then starts from those results, so
//! that their rounding does not loosen its bound.

use fastrand::Rng;
use skinnygemm::{
    DType, Device, DynamicQuantize, ErrorKind, Experts, GroupedLinear, Plan, Precision, Result, View, Weight,
};

use super::arrangement::Arrangement;
use super::case::{Bias, Case, Fill};
use super::exam::{Coverage, Exam};
use super::guarded::{Failure, Guarded, Placed};
use super::operands::{self, TestWeight};
use super::weights::{pack, random_codes};
use crate::data::{self, normal};
use crate::numbers::Value;
use crate::reference::{Projection, Reference, Values};

/// How the tokens choose their experts.
#[derive(Clone, Copy, Debug)]
pub enum Choices {
    /// Each takes different ones, all as likely.
    Even,
    /// All take the same.
    Same,
    /// Half go to one expert. Ids repeat, and some name no expert.
    Wild,
}

/// One call. Its `Debug` form holds all that is needed to repeat it.
#[derive(Clone, Debug)]
pub struct ExpertCase {
    /// The tokens, and one expert of the first projection. A bias there stands for one in each projection.
    pub first: Case,
    /// Those of the stacks.
    pub experts: usize,
    /// Those of a token.
    pub top_k: usize,
    /// The columns of the result of `experts`. With `None` the call is `grouped_linear`.
    pub down: Option<usize>,
    /// For `grouped_linear`: whether x has a row for each choice.
    pub x_per_pair: bool,
    /// The ids.
    pub choices: Choices,
    /// The type and the layout of the ids.
    pub ids: (DType, Arrangement),
    /// Likewise for the router's weights.
    pub weights: (DType, Arrangement),
    /// With an `expert_map`, the ids that it has.
    pub mapped: Option<usize>,
    /// The `weights_on_input` option.
    pub on_input: bool,
}

impl ExpertCase {
    /// A layer of `[experts, top_k, hidden, intermediate]` with SwiGLU, and contiguous operands.
    pub fn new(tokens: usize, [experts, top_k, hidden, inner]: [usize; 4], dtype: DType, format: &str) -> Self {
        let plain = Case::new([tokens, 2 * inner, hidden], dtype, format);
        let first = Case { activation: Some(skinnygemm::Activation::SwiGlu), out_dtype: dtype, ..plain };
        let (ids, weights) = ((DType::I32, Arrangement::default()), (DType::F32, Arrangement::default()));
        let (down, choices) = (Some(hidden), Choices::Even);
        Self { first, experts, top_k, down, x_per_pair: false, choices, ids, weights, mapped: None, on_input: false }
    }

    fn shape_with(&self, last: &[usize]) -> Vec<usize> {
        [&self.first.leading[..], last].concat()
    }

    fn ids(&self, rng: &mut Rng) -> Vec<i64> {
        let count = self.mapped.unwrap_or(self.experts) as i64;
        let far = if self.ids.0 == DType::I64 { 1 << 32 } else { i32::MIN.into() };
        let mut all = Vec::from_iter(0..count);
        rng.shuffle(&mut all);
        let of_token = |_| {
            if matches!(self.choices, Choices::Even) {
                rng.shuffle(&mut all);
            }
            Vec::from_iter((0..self.top_k).map(|j| match (self.choices, rng.u8(..16)) {
                (Choices::Wild, kind @ ..3) => [-1, count, far][usize::from(kind)],
                (Choices::Wild, ..10) => all[0],
                (Choices::Wild, _) => rng.i64(0..count),
                _ => all[j % all.len()],
            }))
        };
        (0..self.first.m()).flat_map(of_token).collect()
    }
}

struct Stack {
    weight: TestWeight,
    values: Vec<Values>,
    bias: Option<(Placed, Vec<f32>)>,
}

/// Dense experts that no token uses are NaN.
fn build_stack(case: &Case, used: &[bool], device: Device, rng: &mut Rng) -> Result<Stack> {
    let (Fill::Random { x, weight: deviation }, [count, n, k]) = (case.fill, [used.len(), case.n, case.k]) else {
        unreachable!("cases of experts have random values")
    };
    let place = |Bias { dtype, arrangement, .. }: &Bias| {
        Placed::of_floats(&[count, n], *arrangement, *dtype, device, |_| normal(rng) * x * deviation * 10.0)
    };
    let bias = case.bias.as_ref().map(place).transpose()?;
    let Some(dtype) = case.borrowed_type.or(case.format.dense_type()) else {
        let codes = Vec::from_iter((0..count).map(|_| random_codes(case, rng)));
        let weights = codes.iter().map(|codes| pack(codes, Device::Cpu)).collect::<Result<Vec<_>>>()?;
        let weight = TestWeight::Owned(Weight::stack(&weights)?.to_device(device)?);
        return Ok(Stack { weight, values: codes.into_iter().map(|it| Values::Coded(it.into())).collect(), bias });
    };
    let arrangement = case.borrowed.unwrap_or_default();
    let is_poisoned = |expert: usize| !used[expert] && arrangement.broadcast == 0 && dtype.is_float();
    let value = |i| {
        if is_poisoned(i / (n * k)) { f32::NAN } else { normal(rng) * if dtype == DType::I8 { 2.0 } else { deviation } }
    };
    let (placed, values) = Placed::of_floats(&[count, n, k], arrangement, dtype, device, value)?;
    let weight = match case.borrowed {
        Some(_) => TestWeight::Borrowed(placed),
        None => TestWeight::Owned(Weight::quantize(placed.view(), case.format)?),
    };
    Ok(Stack { weight, values: (0..count).map(|i| Values::Dense(values[i * n * k..][..n * k].into())).collect(), bias })
}

struct Runner<'a> {
    case: &'a ExpertCase,
    device: Device,
    x: Placed,
    x_values: Vec<f32>,
    ids: Placed,
    map: Option<Placed>,
    experts: Vec<Option<usize>>,
    weights: (Placed, Vec<f32>),
    stacks: Vec<Stack>,
    residual: Option<(Placed, Vec<f32>)>,
}

/// The values that a projection multiplies. The quantizer has tests of its own.
fn as_multiplied(case: &Case, x: View<'_>, values: &[f32]) -> Result<Vec<f32>> {
    let (Some(format), &k) = (case.quantize_x, x.shape().last().expect("x has columns")) else {
        return Ok(values.into());
    };
    let (codes, scales) = DynamicQuantize::new(x, format).run()?;
    let mut values = data::values(&codes)?;
    operands::apply(&mut values, &data::values(&scales)?, k, format.group_len(k));
    Ok(values)
}

impl<'a> Runner<'a> {
    fn new(case: &'a ExpertCase, device: Device) -> Result<Self> {
        let (first, shape, rng) = (&case.first, case.shape_with(&[case.top_k]), &mut Rng::with_seed(case.first.seed));
        let Fill::Random { x: deviation, .. } = first.fill else { unreachable!("cases of experts have random values") };
        let x_shape =
            if case.x_per_pair { case.shape_with(&[case.top_k, first.k]) } else { case.shape_with(&[first.k]) };
        let (x, x_values) = Placed::of_floats(&x_shape, first.x, first.dtype, device, |_| normal(rng) * deviation)?;
        let integers = |shape: &[usize], (dtype, arrangement), values: &[i64]| {
            let (placed, values) = Placed::new(shape, arrangement, dtype, device, |i| Value::Whole(values[i].into()))?;
            Ok::<_, skinnygemm::Error>((
                placed,
                Vec::from_iter(values.into_iter().map(|it| usize::try_from(it.real() as i64).ok())),
            ))
        };
        let (ids, named) = integers(&shape, case.ids, &case.ids(rng))?;
        let entries = |size| Vec::from_iter((0..size).map(|_| rng.i64(-2..=case.experts as i64)));
        let map = case.mapped.map(entries).map(|entries| integers(&[entries.len()], case.ids, &entries)).transpose()?;
        let expert =
            |id: Option<usize>| map.as_ref().map_or(id, |(_, map)| *map.get(id?)?).filter(|&it| it < case.experts);
        let experts = Vec::from_iter(named.into_iter().map(expert));
        let weights = Placed::of_floats(&shape, case.weights.1, case.weights.0, device, |_| rng.f32() * 1.2 - 0.2)?;

        let used = Vec::from_iter((0..case.experts).map(|expert| experts.contains(&Some(expert))));
        let down = case.down.map(|n| Case { n, k: first.outputs(), ..first.clone() });
        let stacks =
            [first].into_iter().chain(&down).map(|it| build_stack(it, &used, device, rng)).collect::<Result<_>>()?;
        let residual =
            first.residual.as_ref().zip(case.down).map(|(how, n)| operands::build_addend(first, how, n, device, rng));
        let (x_values, map) = (as_multiplied(first, x.view(), &x_values)?, map.map(|it| it.0));
        Ok(Self { case, device, x, x_values, ids, map, experts, weights, stacks, residual: residual.transpose()? })
    }

    fn first(&self, kernel: Option<&str>) -> GroupedLinear<'_> {
        let (case, stack) = (&self.case.first, &self.stacks[0]);
        let mut call = GroupedLinear::input(self.x.view()).stack(stack.weight.as_ref(), self.ids.view());
        call = stack.bias.iter().fold(call, |call, (bias, _)| call.bias(bias.view()));
        call = self.map.iter().fold(call, |call, map| call.expert_map(map.view()));
        call = case.activation.into_iter().fold(call, GroupedLinear::activation);
        call = case.quantize_x.into_iter().fold(call, GroupedLinear::quantize_x);
        call = if self.case.on_input { call.weighted(self.weights.0.view(), false) } else { call };
        kernel.into_iter().fold(call, GroupedLinear::kernel).batch_invariant(case.batch_invariant)
    }

    fn layer(&self, kernel: Option<&str>) -> Experts<'_> {
        let (case, [up, down]) = (&self.case.first, [&self.stacks[0], &self.stacks[1]]);
        let call = Experts::input(self.x.view()).stacks(up.weight.as_ref(), down.weight.as_ref());
        let mut call = call.routing(self.ids.view(), self.weights.0.view()).weights_on_input(self.case.on_input);
        call = up.bias.iter().fold(call, |call, (bias, _)| call.gate_up_bias(bias.view()));
        call = down.bias.iter().fold(call, |call, (bias, _)| call.down_bias(bias.view()));
        call = self.residual.iter().fold(call, |call, (residual, _)| call.residual(residual.view()));
        call = self.map.iter().fold(call, |call, map| call.expert_map(map.view()));
        call = case.quantize_x.into_iter().fold(call, Experts::quantize_x);
        let call =
            call.activation(case.activation.expect("a layer has an activation")).batch_invariant(case.batch_invariant);
        kernel.into_iter().fold(call, Experts::kernel)
    }

    fn poisoned(&self, last: &[usize], dtype: DType) -> Result<Guarded> {
        Guarded::new(&self.case.shape_with(last), self.case.first.out, dtype, self.device)
    }

    fn plan(&self, kernel: Option<&str>) -> Result<Plan> {
        let ExpertCase { first, top_k, down, .. } = self.case;
        match down {
            Some(n) => self.layer(kernel).explain_into(&self.poisoned(&[*n], first.out_dtype)?.view_mut().view(), None),
            None => self
                .first(kernel)
                .explain_into(&self.poisoned(&[*top_k, first.outputs()], first.out_dtype)?.view_mut().view(), None),
        }
    }

    /// The plan of the call, with the candidates of every kernel that takes it when it is named. In a layer, each has
    /// a configuration for each projection.
    fn widest_plan(&self) -> Result<Plan> {
        let (mut plan, mut all) = (self.plan(None)?, Vec::new());
        let both = |plan: &Plan| {
            let (ups, Some(down)) = (&plan.candidates, &plan.down) else { return plan.candidates.clone() };
            let both =
                ups.iter().cycle().zip(down.candidates.iter().cycle()).take(ups.len().max(down.candidates.len()));
            both.map(|(up, down)| format!("{up};{down}")).collect()
        };
        all.push(both(&plan).remove(0));
        for name in [plan.kernel].into_iter().chain(plan.rejected.iter().map(|it| it.kernel)) {
            match self.plan(Some(name)) {
                Err(cause) if cause.kind() == ErrorKind::Declined => {}
                named => all.extend(both(&named?)),
            }
        }
        plan.candidates = all;
        Ok(plan)
    }

    fn reference(&self, index: usize, sizes: [usize; 2], x: &[f32], precision: Precision) -> Reference {
        let (stack, is_first) = (&self.stacks[index], index == 0);
        let projection = Projection {
            sizes,
            top_k: self.case.top_k,
            x,
            x_per_pair: !is_first || self.case.x_per_pair,
            stack: &Vec::from_iter(&stack.values),
            experts: &self.experts,
            weights: (is_first == self.case.on_input).then_some(&self.weights.1),
            bias: stack.bias.as_ref().map(|(_, values)| &values[..]),
            activation: self.case.first.activation.filter(|_| is_first),
            summed: (!is_first).then(|| (self.case.first.m(), self.residual.as_ref().map(|(_, values)| &values[..]))),
        };
        Reference::of_projection(projection, precision)
    }

    fn check(&self, candidate: &str) -> Result<(), Failure> {
        let (ExpertCase { first: case, top_k, down, .. }, plan) = (self.case, self.plan(Some(candidate))?);
        for precision in [Some(plan.precision), plan.down.as_ref().map(|it| it.precision)].into_iter().flatten() {
            let rounds = precision.weight_rounded_to.or(precision.terms_rounded_to).is_some();
            if rounds && (case.m() <= 16 || case.batch_invariant) {
                return Err(format!("the contract does not allow \"{precision}\" here").into());
            }
        }
        let (shape, dtype) = ([*top_k, case.outputs()], if down.is_some() { case.dtype } else { case.out_dtype });
        let mut out = if down.is_some() {
            Guarded::new(&self.case.shape_with(&shape), Arrangement::default(), dtype, self.device)?
        } else {
            self.poisoned(&shape, dtype)?
        };
        self.first(candidate.split(';').next()).run_into(out.view_mut())?;
        let hidden = out.read_floats()?;
        let reference = self.reference(0, [case.n, case.k], &self.x_values, plan.precision);
        reference
            .check(&hidden, dtype, plan.precision)
            .map_err(|mismatch| format!("in the first projection, {mismatch}"))?;

        let (&Some(n), Some(plan)) = (down, plan.down) else { return Ok(()) };
        let hidden = as_multiplied(case, out.view_mut().view(), &hidden)?;
        let mut out = self.poisoned(&[n], case.out_dtype)?;
        self.layer(Some(candidate)).run_into(out.view_mut())?;
        let reference = self.reference(1, [n, case.outputs()], &hidden, plan.precision);
        Ok(reference
            .check(&out.read_floats()?, case.out_dtype, plan.precision)
            .map(drop)
            .map_err(|it| it.to_string())?)
    }
}

/// Gives `exam` a verdict on each candidate that it covers.
pub fn examine(case: &ExpertCase, exam: &mut Exam) -> Result<(), Failure> {
    exam.subject = format!("{case:?}");
    let runner = Runner::new(case, exam.device)?;
    let plan = |kernel: Option<&str>| if kernel.is_some() { runner.plan(kernel) } else { runner.widest_plan() };
    exam.each(case.first.seed, plan, |candidate| runner.check(candidate))
}

/// Returns the candidates that ran, the rule's choice first, or a report of every one that failed.
pub fn run(case: &ExpertCase, device: Device, coverage: Coverage) -> Result<Vec<String>, String> {
    Exam::new(device, coverage).pass(|exam| examine(case, exam))
}
