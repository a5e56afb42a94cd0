//! Finds the configuration that runs a problem fastest, and decides whether it really beats the rule.

use std::ops::RangeInclusive;

use skinnygemm::internal::planning::Signature;
use skinnygemm::{ErrorKind, Result, Stream};

use crate::bench::{Batch, Layer};
use crate::choice::{Choice, split};
use crate::parallel;
use crate::timing::{Effort, Operand, median};

/// The fastest of the first look, which then meet the rule's choice in turn.
const FINALISTS: usize = 3;
const ROUNDS: usize = 7;
/// A smaller gain does not outlast a change of temperature or of driver.
const LEAST_GAIN: f64 = 0.02;
/// A candidate whose single call takes this many times the rule's, and this long besides, is not timed further.
const HOPELESS: (f64, f64) = (4.0, 200.0);

/// The batch sizes that share a row of the table with `m`.
pub fn bucket(m: usize) -> RangeInclusive<usize> {
    match m {
        ..=1 => 1..=1,
        2..=4 => 2..=4,
        _ => m.next_power_of_two() / 2 + 1..=m.next_power_of_two(),
    }
}

/// What the candidates of one problem came to.
#[derive(Clone, Debug, Default)]
pub struct Tuned {
    /// The rule's choice.
    pub rule: String,
    /// Its microseconds. `None` if its result is wrong, and then nothing was timed.
    pub rule_us: Option<f64>,
    /// What beats it, as the `kernel` option, with its microseconds.
    pub winner: Option<(String, f64)>,
    /// The candidates that were verified.
    pub tried: usize,
    /// Those that gave a wrong result, with what was wrong.
    pub refused: Vec<(String, String)>,
}

/// The share of the rule's time that a candidate saves, if that is more than noise. Each pair is from one round.
fn gain(pairs: &[[f64; 2]]) -> Option<f64> {
    let gains: Vec<_> = pairs.iter().map(|[rule, candidate]| 1.0 - candidate / rule).collect();
    let middle = median(gains.clone());
    let noise = median(gains.iter().map(|gain| (gain - middle).abs()).collect());
    (gains.iter().all(|&gain| gain > 0.0) && middle > LEAST_GAIN.max(3.0 * noise)).then_some(middle)
}

struct Trial<'a> {
    layer: &'a mut Layer,
    batch: &'a mut Batch,
}

impl Trial<'_> {
    fn once(&mut self, candidate: &str) -> Result<f64> {
        self.layer.rotation.once(&mut |weight, stream| self.batch.run(weight, Some(candidate), stream))
    }

    fn time<const COUNT: usize>(&mut self, candidates: [&str; COUNT]) -> Result<[f64; COUNT]> {
        let batch = &std::cell::RefCell::new(&mut *self.batch);
        let mut works = candidates
            .map(|it| move |weight: &Operand, stream: &Stream| batch.borrow_mut().run(weight, Some(it), stream));
        Ok(self.layer.rotation.time(Effort::BRIEF, works.each_mut().map(|work| work as _))?.map(|times| times.mean()))
    }

    /// Verifies each candidate, and gives the time of those that are right and not hopeless, fastest first.
    fn screen(&mut self, candidates: &[String], tuned: &mut Tuned) -> Result<Vec<(String, f64)>> {
        let (mut times, mut limit) = (Vec::new(), f64::INFINITY);
        for candidate in candidates {
            match self.layer.verify(self.batch, Some(candidate)) {
                Err(cause) if cause.kind() == ErrorKind::Declined => continue,
                verdict => tuned.refused.extend(verdict?.err().map(|wrong| (candidate.clone(), wrong))),
            }
            tuned.tried += 1;
            if tuned.refused.iter().any(|(refused, _)| [candidate, &tuned.rule].contains(&refused)) {
                continue;
            }
            let single = self.once(candidate)?.min(self.once(candidate)?);
            if *candidate == tuned.rule {
                limit = HOPELESS.0 * single + HOPELESS.1;
            }
            if single <= limit {
                times.push((candidate.clone(), self.time([candidate])?[0]));
            }
        }
        times.sort_by(|a, b| a.1.total_cmp(&b.1));
        Ok(times)
    }
}

/// No table may be loaded, as the first candidate is taken for the rule's.
pub fn tune(layer: &mut Layer, batch: &mut Batch, choice: &Choice) -> Result<Tuned> {
    let plan = batch.plan(layer.rotation.first(), None)?;
    let mut tuned = Tuned { rule: plan.candidates[0].clone(), ..Tuned::default() };
    let mut candidates = choice.candidates(&plan);
    candidates.retain(|candidate| *candidate != tuned.rule);
    candidates.insert(0, tuned.rule.clone());
    let plans: Vec<_> = candidates.iter().flat_map(|it| batch.plan(layer.rotation.first(), Some(it))).collect();
    parallel::preload(&plans, layer.rotation.device());

    let mut trial = Trial { layer, batch };
    let times = trial.screen(&candidates, &mut tuned)?;
    tuned.rule_us = times.iter().find(|(candidate, _)| *candidate == tuned.rule).map(|time| time.1);
    let mut best_gain = 0.0;
    for (candidate, _) in times.iter().take_while(|(candidate, _)| *candidate != tuned.rule).take(FINALISTS) {
        let pairs: Vec<_> = (0..ROUNDS).map(|_| trial.time([&tuned.rule, candidate])).collect::<Result<_>>()?;
        if let Some(gain) = gain(&pairs).filter(|&gain| gain > best_gain) {
            // The parameters of a kernel's only configuration follow from M.
            let is_alone = plan.candidates.iter().filter(|it| split(it).0 == split(candidate).0).count() == 1;
            let (kernel, rule_us) =
                (if is_alone { split(candidate).0 } else { candidate }, median(pairs.iter().map(|it| it[0]).collect()));
            (best_gain, tuned.rule_us, tuned.winner) =
                (gain, Some(rule_us), Some((kernel.into(), rule_us * (1.0 - gain))));
        }
    }
    Ok(tuned)
}

/// Of calls that differ only in M, the largest of each bucket.
pub fn representatives(calls: &[Signature]) -> Vec<Signature> {
    let mut calls = calls.to_vec();
    calls.sort_by_key(|call| call.sizes[0]);
    calls.chunk_by(|a, b| bucket(a.sizes[0]) == bucket(b.sizes[0])).map(|alike| alike[alike.len() - 1]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_hold_every_m_once() {
        assert_eq!(
            [1, 2, 4, 5, 8, 9, 33, 64].map(|m| bucket(m).into_inner()),
            [(1, 1), (2, 4), (2, 4), (5, 8), (5, 8), (9, 16), (33, 64), (33, 64)]
        );
        assert!((1..5000).all(|m| bucket(m).contains(&m) && bucket(m) == bucket(*bucket(m).start())));
    }

    #[test]
    fn only_a_gain_beyond_the_noise_counts() {
        let against_100 =
            |times: [f64; ROUNDS]| gain(&times.map(|time| [100.0, time])).map(|gain| (gain * 100.0).round());
        assert_eq!(against_100([90.0, 91.0, 89.0, 90.0, 92.0, 90.0, 88.0]), Some(10.0));
        assert_eq!(against_100([99.0; ROUNDS]), None, "too small");
        assert_eq!(against_100([90.0, 90.0, 90.0, 101.0, 90.0, 90.0, 90.0]), None, "it lost a round");
        assert_eq!(against_100([99.0, 80.0, 98.0, 93.0, 85.0, 97.0, 88.0]), None, "within the noise");
    }
}
