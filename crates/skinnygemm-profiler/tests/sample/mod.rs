//! Which of the tests run for a target that is not there. All of them take about two hours.
//!
//! `SKINNYGEMM_TEST_SET` is one of these. The other tests are reported as ignored.
//!
//! - `sample`, the default: one test in 64. `SKINNYGEMM_TEST_ROTATION`, a number, says which.
//! - `core`: those that CI runs on every commit.
//! - `all`, which a filter and `SKINNYGEMM_TEST_FULL` imply.

use std::env;

use libtest_mimic::{Arguments, Trial};
use skinnygemm::Target;

const ONE_IN: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Set {
    Sample,
    Core,
    All,
}

impl Set {
    pub fn chosen(arguments: &Arguments) -> Self {
        match env::var("SKINNYGEMM_TEST_SET").as_deref() {
            Ok("core") => Set::Core,
            Ok("all") => Set::All,
            Ok("sample") => Set::Sample,
            Ok(other) => panic!("SKINNYGEMM_TEST_SET is {other:?}; it must be sample, core or all"),
            Err(_) if arguments.filter.is_some() || env::var_os("SKINNYGEMM_TEST_FULL").is_some() => Set::All,
            Err(_) => Set::Sample,
        }
    }

    /// Marks the trials of a target that are not in the set as ignored. `is_core` gets a trial's name, and its place plus
    /// the rotation.
    pub fn select(self, trials: Vec<Trial>, target: Target, is_core: impl Fn(&str, usize) -> bool) -> Vec<Trial> {
        let rotation = env::var("SKINNYGEMM_TEST_ROTATION")
            .map_or(0, |text| text.parse::<usize>().expect("SKINNYGEMM_TEST_ROTATION must be a number"));
        // The targets start at different tests.
        let place_of_target = Target::all().iter().position(|&it| it == target).unwrap_or(0);
        let first = (rotation % ONE_IN + 5 * place_of_target) % ONE_IN;
        let mark = |(place, trial): (usize, Trial)| {
            let is_sampled = place % ONE_IN == first;
            let runs = match self {
                Set::Sample => is_sampled,
                // For the GPUs, the sample has run before.
                Set::Core => {
                    is_core(trial.name(), place + place_of_target + rotation) || (is_sampled && !target.is_gpu())
                }
                Set::All => true,
            };
            if runs { trial } else { trial.with_ignored_flag(true) }
        };
        trials.into_iter().enumerate().map(mark).collect()
    }
}
