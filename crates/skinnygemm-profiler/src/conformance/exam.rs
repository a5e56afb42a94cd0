//! Runs a check on some of a plan's candidates, and keeps what became of each.

use std::collections::HashSet;

use fastrand::Rng;
use serde::Serialize;
use skinnygemm::{Device, Error, ErrorKind, Plan};

use super::guarded::Failure;
use crate::choice::{Choice, split};
use crate::parallel;

/// How the configurations of the warp-specialized kernel start.
pub const SPECIALIZED: &str = "tile:specialized=1";

/// How those end that fuse the prologue.
pub const FUSED: &str = "prologue=1";

/// Which ways of running a case are tried.
#[derive(Clone, Debug)]
pub enum Coverage {
    /// The rule's choice, and the best configuration of each other kernel. On a real card, each of the two kernels
    /// that are called `tile` counts. So does a kernel that fuses the prologue.
    Kernels,
    /// The best configuration of this kernel.
    Only(&'static str),
    /// The best configuration that has this text, and others that are spread by the seed, up to this many.
    Having(&'static str, usize),
    /// Every `n`th configuration of every kernel, starting from the seed.
    Configurations(usize),
    /// The rule's choice and others, spread by the seed, up to this many.
    Few(usize),
    /// What a command asks for. Kernels that decline get a verdict too.
    Chosen(Choice),
}

/// The name of each kernel that accepts a plan's call, best first.
pub fn kernels(plan: &Plan) -> Vec<String> {
    let mut seen = HashSet::new();
    plan.candidates
        .iter()
        .map(|candidate| split(candidate).0)
        .filter(|&name| seen.insert(name))
        .map(String::from)
        .collect()
}

/// The first candidate, and others by chance.
fn spread(mut all: Vec<String>, seed: u64, most: usize) -> Vec<String> {
    Rng::with_seed(seed).shuffle(all.get_mut(1..).unwrap_or_default());
    all.truncate(most);
    all
}

impl Coverage {
    fn choose(&self, plan: &Plan, seed: u64, device: Device) -> Vec<String> {
        let mut all = plan.candidates.clone();
        match *self {
            Coverage::Kernels => {
                let mut seen = HashSet::new();
                all.retain(|it| {
                    let is_specialized = matches!(device, Device::Cuda(_)) && it.starts_with(SPECIALIZED);
                    seen.insert((split(it).0.to_owned(), is_specialized, it.ends_with(FUSED)))
                });
                all
            }
            Coverage::Having(text, most) => {
                all.retain(|it| it.contains(text));
                spread(all, seed, most)
            }
            Coverage::Only(kernel) => vec![kernel.into()],
            Coverage::Configurations(stride) => {
                let first = seed as usize % stride.min(all.len());
                all.into_iter().skip(first).step_by(stride).collect()
            }
            Coverage::Few(most) => spread(all, seed, most),
            Coverage::Chosen(ref choice) => choice.candidates(plan),
        }
    }
}

/// What became of a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Its result is right.
    Passed,
    /// Its result is wrong, or it wrote outside its output.
    Incorrect,
    /// It could not be compiled or run.
    Failed,
    /// It declines the call.
    Unsupported,
}

/// A candidate, and what became of it.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// As the `kernel` option. `None` where no kernel was reached.
    pub kernel: Option<String>,
    /// In a word.
    pub status: Status,
    /// The worst element, the error or the reason.
    pub detail: Option<String>,
}

impl Verdict {
    fn of(kernel: Option<String>, outcome: Result<(), Failure>) -> Self {
        let status = match outcome.as_ref().map_err(|failure| failure.downcast_ref::<Error>().map(Error::kind)) {
            Ok(()) => Status::Passed,
            Err(None) => Status::Incorrect,
            Err(Some(ErrorKind::Declined)) => Status::Unsupported,
            Err(Some(ErrorKind::InvalidArgument | ErrorKind::InvalidType)) if kernel.is_none() => Status::Unsupported,
            Err(Some(_)) => Status::Failed,
        };
        Self { kernel, status, detail: outcome.err().map(|failure| failure.to_string()) }
    }

    /// Whether it must be mended.
    pub fn is_wrong(&self) -> bool {
        matches!(self.status, Status::Incorrect | Status::Failed)
    }
}

/// A device, and the verdicts on it so far.
pub struct Exam {
    /// Where the candidates run.
    pub device: Device,
    coverage: Coverage,
    verdicts: Vec<Verdict>,
    /// The operands, for a report.
    pub(super) subject: String,
}

impl Exam {
    /// With no verdict yet.
    pub fn new(device: Device, coverage: Coverage) -> Self {
        Self { device, coverage, verdicts: Vec::new(), subject: String::new() }
    }

    /// `plan` explains the call with a `kernel` option, and `check` runs it with one.
    pub(super) fn each(
        &mut self,
        seed: u64,
        plan: impl Fn(Option<&str>) -> skinnygemm::Result<Plan>,
        mut check: impl FnMut(&str) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let whole = plan(None)?;
        let candidates = self.coverage.choose(&whole, seed, self.device);
        if let Coverage::Chosen(choice) = &self.coverage {
            parallel::preload(&candidates.iter().flat_map(|it| plan(Some(it))).collect::<Vec<_>>(), self.device);
            let declined = |(kernel, why): (&str, _)| Verdict {
                kernel: Some(kernel.into()),
                status: Status::Unsupported,
                detail: Some(why),
            };
            self.verdicts.extend(choice.unsupported(&whole).into_iter().map(declined));
        }
        self.verdicts
            .extend(candidates.into_iter().map(|candidate| Verdict::of(Some(candidate.clone()), check(&candidate))));
        Ok(())
    }

    /// Every verdict of `work`. If it fails before any kernel is reached, that is one too.
    pub fn take(mut self, work: impl FnOnce(&mut Self) -> Result<(), Failure>) -> (Vec<Verdict>, String) {
        if let failure @ Err(_) = work(&mut self) {
            self.verdicts.push(Verdict::of(None, failure));
        }
        (self.verdicts, self.subject)
    }

    /// For tests: the candidates that passed, the rule's choice first, or a report of what went wrong.
    pub fn pass(self, work: impl FnOnce(&mut Self) -> Result<(), Failure>) -> Result<Vec<String>, String> {
        let (device, (verdicts, subject)) = (self.device, self.take(work));
        let line = |it: &Verdict| {
            format!("{}: {}", it.kernel.as_deref().unwrap_or("the call"), it.detail.as_deref().unwrap_or_default())
        };
        let faults: Vec<_> = verdicts.iter().filter(|it| it.is_wrong() || it.kernel.is_none()).map(line).collect();
        let passed: Vec<_> =
            verdicts.into_iter().filter(|it| it.status == Status::Passed).filter_map(|it| it.kernel).collect();
        match (faults.is_empty(), passed.is_empty()) {
            (true, false) => Ok(passed),
            (true, true) => Err(format!("on {device}: no kernel ran\n  {subject}")),
            (false, _) => Err(format!("on {device}: {}\n  {subject}", faults.join("\n  "))),
        }
    }
}
