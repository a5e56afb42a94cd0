//! Runs one case on each kernel that accepts it.

use std::cell::RefCell;
use std::collections::HashMap;

use skinnygemm::{Activation, DType, Device, Linear, Plan};

use super::case::{Case, Fill};
use super::exam::{Coverage, Exam};
use super::guarded::{Failure, Guarded};
use super::operands::{self, Built};
use crate::reference::{Operands, Reference, round_to};

struct Runner<'a> {
    case: &'a Case,
    built: &'a Built,
    device: Device,
    references: RefCell<HashMap<Option<DType>, Reference>>,
}

impl<'a> Runner<'a> {
    fn call(&self) -> Linear<'a> {
        let (Built { x, weight, bias, residual, scales, .. }, case) = (self.built, self.case);
        let mut call = Linear::input(x.view()).weight(weight.as_ref()).batch_invariant(case.batch_invariant);
        for (scales, set) in scales.iter().zip([Linear::x_scale, Linear::weight_scale, Linear::out_scale]) {
            call = scales.iter().fold(call, |call, scales| set(call, scales.scale()));
        }
        call = bias.iter().fold(call, |call, (bias, _)| call.bias(bias.view()));
        call = residual.iter().fold(call, |call, (residual, _)| call.residual(residual.view()));
        call =
            self.built.gain.iter().zip(case.rms_norm).fold(call, |call, (gain, it)| call.rms_norm(gain.view(), it.eps));
        call = case.activation.into_iter().fold(call, Linear::activation);
        call = case.x_group().into_iter().fold(call, Linear::x_group_size);
        case.quantize_x.into_iter().fold(call, Linear::quantize_x)
    }

    fn poisoned(&self) -> skinnygemm::Result<Guarded> {
        Guarded::new(&self.case.shape_with(self.case.outputs()), self.case.out, self.case.out_dtype, self.device)
    }

    fn plan(&self, call: &Linear<'_>) -> skinnygemm::Result<Plan> {
        call.explain_into(&self.poisoned()?.view_mut().view(), None)
    }

    fn outputs(&self, call: &Linear<'_>) -> Result<Vec<f32>, Failure> {
        let mut out = self.poisoned()?;
        call.run_into(out.view_mut())?;
        out.read_floats()
    }

    fn check(&self, candidate: &str) -> Result<(), Failure> {
        let (call, case, built) = (self.call().kernel(candidate), self.case, self.built);
        let precision = self.plan(&call)?.precision;
        if precision
            .weight_rounded_to
            .is_some_and(|dtype| case.m() <= 16 || case.batch_invariant || dtype != case.dtype)
        {
            return Err(format!("the contract does not allow \"{precision}\" here").into());
        }
        let outputs = self.outputs(&call)?;
        let bias = built.bias.as_ref().map(|(_, values)| &values[..]);
        let [_, weight_scale, out_scale] = built.scales.each_ref().map(|it| it.as_ref().map(|scales| &scales.values));
        let weight_scale: Option<Vec<_>> = weight_scale.map(|it| it.iter().copied().cycle().take(case.n).collect());
        let operands = Operands {
            bias,
            activation: case.activation,
            residual: built.residual.as_ref().map(|(_, values)| &values[..]),
            weight_scale: weight_scale.as_deref(),
            out_scale: out_scale.map_or(1.0, |values| values[0]),
            ..Operands::new([case.m(), case.n, case.k], &built.x_values, &built.weight_values)
        };
        let rounded_to = precision.weight_rounded_to;
        let mut references = self.references.borrow_mut();
        let reference = references.entry(rounded_to).or_insert_with(|| Reference::new(operands, rounded_to));
        let is_smooth = case.activation.is_some_and(|activation| activation != Activation::Relu);
        match case.fill {
            Fill::Random { .. } => reference.check(&outputs, case.out_dtype, precision),
            _ if is_smooth || case.rms_norm.is_some() => reference.check(&outputs, case.out_dtype, precision),
            // Short FP8 sums too: 128 products of our integers take 13 bits at most.
            _ => reference.check_exact(&outputs, case.out_dtype),
        }
        .map_err(|mismatch| mismatch.to_string())?;
        if let Fill::Fixed(fixed) = case.fill
            && let Some(wrong) =
                outputs.iter().find(|&&got| f64::from(got) != round_to(fixed.expected.into(), case.out_dtype))
        {
            return Err(format!("an output is {wrong}, not {}", fixed.expected).into());
        }
        Ok(())
    }
}

/// Gives `exam` a verdict on each candidate that it covers.
pub fn examine(case: &Case, exam: &mut Exam) -> Result<(), Failure> {
    exam.subject = format!("{case:?}");
    let built = operands::build(case, exam.device)?;
    let runner = Runner { case, built: &built, device: exam.device, references: RefCell::default() };
    let plan = |kernel: Option<&str>| runner.plan(&kernel.into_iter().fold(runner.call(), Linear::kernel));
    exam.each(case.seed, plan, |candidate| runner.check(candidate))
}

/// Returns the candidates that ran, the rule's choice first, or a report of every one that failed.
pub fn run(case: &Case, device: Device, coverage: Coverage) -> Result<Vec<String>, String> {
    Exam::new(device, coverage).pass(|exam| examine(case, exam))
}
