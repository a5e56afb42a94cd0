//! Runs one case on each kernel that accepts it.

use std::collections::{HashMap, HashSet};
use std::error::Error;

use skinnygemm::{DType, Device, ErrorKind, Linear, Plan, Tensor, bf16, f16};

use super::arrangement::Placement;
use super::case::{Case, Fill};
use super::operands::{self, Built};
use crate::reference::{Operands, Reference, round_to};

/// Elements on either side of the output that must stay as they are.
const GUARD: usize = 64;
/// In every type, bytes of this value are a NaN that no kernel produces.
const POISON: u8 = 0xff;

/// Which ways of running a case are tried.
#[derive(Clone, Copy, Debug)]
pub enum Coverage {
    /// The rule's choice, and the best configuration of each other kernel.
    Kernels,
    /// The best configuration of this kernel.
    Only(&'static str),
    /// Every `n`th configuration of every kernel, starting from the seed.
    Configurations(usize),
}

/// The name of each kernel that accepts a plan's call, best first.
pub fn kernels(plan: &Plan) -> Vec<String> {
    let mut seen = HashSet::new();
    plan.candidates
        .iter()
        .filter_map(|candidate| candidate.split(':').next())
        .filter(|&name| seen.insert(name))
        .map(String::from)
        .collect()
}

impl Coverage {
    fn choose(self, plan: &Plan, seed: u64) -> Vec<String> {
        match self {
            Coverage::Kernels => kernels(plan),
            Coverage::Only(kernel) => vec![kernel.into()],
            Coverage::Configurations(stride) => {
                let first = seed as usize % stride.min(plan.candidates.len());
                plan.candidates.iter().skip(first).step_by(stride).cloned().collect()
            }
        }
    }
}

type Failure = Box<dyn Error>;

/// The outputs, after a check that nothing else was written.
fn read_outputs(buffer: &Tensor, placement: &Placement) -> Result<Vec<f32>, Failure> {
    let (mut bytes, size) = (buffer.to_bytes()?, buffer.dtype().size());
    let mut outputs = Vec::new();
    for place in placement.places() {
        let element = &mut bytes[(GUARD + place) * size..][..size];
        outputs.push(match buffer.dtype() {
            DType::F16 => bytemuck::pod_read_unaligned::<f16>(element).to_f32(),
            DType::BF16 => bytemuck::pod_read_unaligned::<bf16>(element).to_f32(),
            _ => bytemuck::pod_read_unaligned(element),
        });
        element.fill(POISON);
    }
    match bytes.iter().position(|&byte| byte != POISON) {
        Some(at) => Err(format!(
            "element {} of the buffer, outside the view, was written",
            (at / size) as isize - GUARD as isize
        )
        .into()),
        None => Ok(outputs),
    }
}

struct Runner<'a> {
    case: &'a Case,
    built: &'a Built,
    device: Device,
    placement: Placement,
    references: HashMap<Option<DType>, Reference>,
}

impl<'a> Runner<'a> {
    fn call(&self) -> Linear<'a> {
        let call = Linear::input(self.built.x.view()).weight(self.built.weight.as_ref());
        match &self.built.bias {
            Some((bias, _)) => call.bias(bias.view()),
            None => call,
        }
    }

    fn poisoned(&self) -> skinnygemm::Result<Tensor> {
        let (len, dtype) = (self.placement.len + 2 * GUARD, self.case.out_dtype);
        Tensor::from_bytes(&vec![POISON; len * dtype.size()], dtype, &[len], self.device)
    }

    fn plan(&self, call: &Linear<'_>) -> skinnygemm::Result<Plan> {
        let Placement { shape, strides, offset, .. } = &self.placement;
        call.explain_into(&self.poisoned()?.strided(shape, strides, GUARD + offset)?, None)
    }

    fn outputs(&self, call: &Linear<'_>) -> Result<Vec<f32>, Failure> {
        let (mut buffer, Placement { shape, strides, offset, .. }) = (self.poisoned()?, &self.placement);
        call.run_into(buffer.strided_mut(shape, strides, GUARD + offset)?)?;
        read_outputs(&buffer, &self.placement)
    }

    /// Returns false where the device itself turns the candidate down.
    fn check(&mut self, candidate: &str) -> Result<bool, Failure> {
        let (call, case, built) = (self.call().kernel(candidate), self.case, self.built);
        let precision = match self.plan(&call) {
            Err(error) if error.kind() == ErrorKind::Declined => return Ok(false),
            plan => plan?.precision,
        };
        if precision.weight_rounded_to.is_some_and(|dtype| case.m() <= 16 || dtype != case.dtype) {
            return Err(format!("the contract does not allow \"{precision}\" here").into());
        }
        let outputs = self.outputs(&call)?;
        let bias = built.bias.as_ref().map(|(_, values)| &values[..]);
        let operands =
            Operands { sizes: [case.m(), case.n, case.k], x: &built.x_values, weight: &built.weight_values, bias };
        let rounded_to = precision.weight_rounded_to;
        let reference = self.references.entry(rounded_to).or_insert_with(|| Reference::new(operands, rounded_to));
        match case.fill {
            Fill::Random { .. } => reference.check(&outputs, case.out_dtype, precision),
            _ => reference.check_exact(&outputs, case.out_dtype),
        }
        .map_err(|mismatch| mismatch.to_string())?;
        if let Fill::Fixed(fixed) = case.fill
            && let Some(wrong) =
                outputs.iter().find(|&&got| f64::from(got) != round_to(fixed.expected.into(), case.out_dtype))
        {
            return Err(format!("an output is {wrong}, not {}", fixed.expected).into());
        }
        Ok(true)
    }
}

/// Returns the candidates that ran, the rule's choice first, or a report of every one that failed.
pub fn run(case: &Case, device: Device, coverage: Coverage) -> Result<Vec<String>, String> {
    let report = |what: String| format!("on {device}: {what}\n  {case:?}");
    let built = operands::build(case, device).map_err(|error| report(error.to_string()))?;
    let placement = case.out.place(&case.shape_with(case.n));
    let mut runner = Runner { case, built: &built, device, placement, references: HashMap::new() };
    let plan = runner.plan(&runner.call()).map_err(|error| report(error.to_string()))?;
    let (mut ran, mut failures) = (Vec::new(), Vec::new());
    for candidate in coverage.choose(&plan, case.seed) {
        match runner.check(&candidate) {
            Ok(true) => ran.push(candidate),
            Ok(false) => {}
            Err(failure) => failures.push(format!("{candidate}: {failure}")),
        }
    }
    if !failures.is_empty() {
        return Err(report(failures.join("\n  ")));
    }
    if ran.is_empty() { Err(report("no kernel ran".into())) } else { Ok(ran) }
}
