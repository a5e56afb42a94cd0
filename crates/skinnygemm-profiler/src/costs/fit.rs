//! Finds the table with which the models rank the candidates of a sweep best.
//!
//! What counts is the time that a plan loses by its choice. That jumps where the ranking changes, so the fit softens
//! it: each candidate is chosen with a probability that falls with its estimate. The squared errors of the estimates
//! are added, which keeps the values meaningful where the choice is not close. Adam then descends on the logarithms of
//! the values.

use skinnygemm::Result;
use skinnygemm::internal::costs::CostModel;

use super::cells::Cell;
use super::problems::weight;
use crate::parallel;

/// A candidate is chosen e times less often than one whose estimate is lower by this share.
const SOFTNESS: f64 = 0.025;
/// The weights of the estimates' errors: of their differences within a problem, and of what they have in common.
const SPREAD_WEIGHT: f64 = 4.0;
const LEVEL_WEIGHT: f64 = 0.4;
/// The error of a candidate that is slower than the best by this share counts half.
const HALF_WEIGHT_GAP: f64 = 0.25;
/// Holds a value that the times say little about near where it started.
const ANCHOR_WEIGHT: f64 = 1e-5;
/// The first step's size. It falls evenly to zero.
const FIRST_RATE: f64 = 0.04;
/// Derivatives are taken over this change of a logarithm.
const NUDGE: f64 = 1e-4;

/// The derivative of a problem's loss by the logarithm of each candidate's estimate.
fn slopes(cell: &Cell, estimates: &[f64]) -> Vec<f64> {
    let least = |values: &mut dyn Iterator<Item = f64>| values.fold(f64::INFINITY, f64::min);
    let shares = |weights: Vec<f64>| {
        let total: f64 = weights.iter().sum();
        weights.into_iter().map(|weight| weight / total).collect::<Vec<_>>()
    };
    let mean =
        |shares: &[f64], values: &[f64]| shares.iter().zip(values).map(|(share, value)| share * value).sum::<f64>();
    let times = || cell.candidates.iter().map(|it| it.1);
    let (best, lowest) = (least(&mut times()), least(&mut estimates.iter().copied()));
    let gaps: Vec<_> = times().map(|time| time - best).collect();
    let errors: Vec<_> = estimates.iter().zip(times()).map(|(estimate, time)| estimate - time).collect();
    let chances = shares(estimates.iter().map(|estimate| ((lowest - estimate) / SOFTNESS).exp()).collect());
    let weights = shares(gaps.iter().map(|gap| 1.0 / (1.0 + (gap / HALF_WEIGHT_GAP).powi(2))).collect());
    let (lost, level) = (mean(&chances, &gaps), mean(&weights, &errors));
    let of_error = |i: usize| 2.0 * weights[i] * (SPREAD_WEIGHT * (errors[i] - level) + LEVEL_WEIGHT * level);
    (0..gaps.len()).map(|i| chances[i] * (lost - gaps[i]) / SOFTNESS + of_error(i)).collect()
}

/// For each candidate, the places in the table that its estimate depends on.
fn dependencies(cell: &Cell, table: &[f64]) -> Vec<Vec<usize>> {
    let doubled = |place: usize| [&table[..place], &[2.0 * table[place]], &table[place + 1..]].concat();
    let tables: Vec<_> = (0..table.len()).map(doubled).collect();
    let of_model = |(model, _): &(CostModel, f64)| {
        let estimate = model(table);
        (0..table.len()).filter(|&place| model(&tables[place]) != estimate).collect()
    };
    cell.candidates.iter().map(of_model).collect()
}

/// The derivative of a problem's loss by the logarithm of each value.
fn gradient(cell: &Cell, dependencies: &[Vec<usize>], table: &[f64]) -> Vec<f64> {
    let (estimates, mut nudged, mut gradient) = (cell.estimates(table), table.to_vec(), vec![0.0; table.len()]);
    for (i, slope) in slopes(cell, &estimates).into_iter().enumerate() {
        for &place in &dependencies[i] {
            nudged[place] *= NUDGE.exp();
            gradient[place] += weight(&cell.call) * slope * (cell.candidates[i].0(&nudged).ln() - estimates[i]) / NUDGE;
            nudged[place] = table[place];
        }
    }
    gradient
}

/// Takes `steps` steps from the table `start`. The values that it gives have three digits.
pub fn fit(cells: &[&Cell], start: &[f64], steps: i32) -> Result<Vec<f64>> {
    let cells = parallel::map(cells, |cell| Ok((*cell, dependencies(cell, start))))?;
    let (mut table, mut moments) = (start.to_vec(), vec![[0.0; 2]; start.len()]);
    for step in 1..=steps {
        let gradients = parallel::map(&cells, |(cell, dependencies)| Ok(gradient(cell, dependencies, &table)))?;
        let rate = FIRST_RATE * f64::from(steps + 1 - step) / f64::from(steps);
        for (place, (value, [mean, square])) in table.iter_mut().zip(&mut moments).enumerate() {
            let of_times = gradients.iter().map(|it| it[place]).sum::<f64>() / cells.len() as f64;
            let slope = of_times + 2.0 * ANCHOR_WEIGHT * (*value / start[place]).ln();
            (*mean, *square) = (0.9 * *mean + 0.1 * slope, 0.99 * *square + 0.01 * slope * slope);
            let (mean, square) = (*mean / (1.0 - 0.9f64.powi(step)), *square / (1.0 - 0.99f64.powi(step)));
            *value *= (-rate * mean / (square.sqrt() + 1e-8)).exp();
        }
    }
    Ok(table.into_iter().map(|value| format!("{value:.2e}").parse().expect("it is a number")).collect())
}
