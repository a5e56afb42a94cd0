//! The times of a sweep beside their cost models, and how well a table does on them.

use std::fmt;
use std::path::Path;

use skinnygemm::internal::costs::{self, CostModel};
use skinnygemm::internal::planning::Signature;
use skinnygemm::{Result, Target};

use super::times;
use crate::parallel;

/// One problem of a sweep.
pub struct Cell {
    /// The problem.
    pub call: Signature,
    /// The model of each candidate that was timed, with the logarithm of its time.
    pub(super) candidates: Vec<(CostModel, f64)>,
}

/// The problems in the file of a sweep. Candidates that the card no longer has are left out.
pub fn cells(file: &Path, card: Target) -> Result<Vec<Cell>> {
    let mut all = Vec::from_iter(times::read(file)?);
    all.sort_by_cached_key(|(call, _)| call.to_string());
    let cells = parallel::map(&all, |(call, times)| {
        let timed = |(kernel, model): (String, _)| Some((model, (*times.get(&kernel)?)?.ln()));
        Ok(Cell { call: *call, candidates: costs::models(call, card)?.into_iter().filter_map(timed).collect() })
    })?;
    Ok(cells.into_iter().filter(|cell| !cell.candidates.is_empty()).collect())
}

impl Cell {
    /// The logarithm of each estimate.
    pub(super) fn estimates(&self, table: &[f64]) -> Vec<f64> {
        self.candidates.iter().map(|(model, _)| model(table).ln()).collect()
    }
}

/// How well a table does on some problems.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    /// The time of the model's choice over that of the fastest candidate that was timed, as a geometric mean.
    pub loss: f64,
    /// The same in the worst problem.
    pub worst_loss: f64,
    /// How far an estimate is from its time, as the median of the larger over the smaller.
    pub estimate: f64,
}

impl Errors {
    /// There must be a cell.
    pub fn of(cells: &[&Cell], table: &[f64]) -> Self {
        let (mut losses, mut misses) = (Vec::new(), Vec::new());
        for cell in cells {
            let pairs: Vec<_> = cell.estimates(table).into_iter().zip(cell.candidates.iter().map(|it| it.1)).collect();
            let chosen = pairs.iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("a cell has a candidate").1;
            losses.push(chosen - pairs.iter().fold(chosen, |least, it| least.min(it.1)));
            misses.extend(pairs.iter().map(|(estimate, time)| (estimate - time).abs()));
        }
        Self {
            loss: (losses.iter().sum::<f64>() / losses.len() as f64).exp(),
            worst_loss: losses.into_iter().fold(0.0, f64::max).exp(),
            estimate: crate::timing::median(misses).exp(),
        }
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [loss, worst, estimate] = [self.loss, self.worst_loss, self.estimate].map(|ratio| 100.0 * (ratio - 1.0));
        write!(f, "the choice loses {loss:.1}% ({worst:.0}% at worst), and the median estimate is {estimate:.1}% off")
    }
}
