//! Fits the cost models of the GPU kernels to a card: a sweep times candidates, and a fit makes the card's table of
//! those.

mod cells;
mod fit;
mod problems;
mod sweep;
mod times;

pub use cells::{Cell, Errors, cells};
pub use fit::fit;
pub use problems::is_held_out;
pub use sweep::sweep;

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use skinnygemm::internal::costs::{cards, table};

    use super::*;

    fn file(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../benches/costs/{name}.csv"))
    }

    /// A change to a model, or to the candidates of a kernel, fails this until the tables are fitted again.
    #[test]
    fn each_table_chooses_well_among_its_times() {
        for (name, card) in cards("sm_90a".parse().unwrap()) {
            let all = cells(&file(&name), card).unwrap();
            let stored: usize = times::read(&file(&name)).unwrap().values().map(|times| times.len()).sum();
            assert_eq!(all.iter().map(|cell| cell.candidates.len()).sum::<usize>(), stored, "{name} has stale times");
            let errors = Errors::of(&Vec::from_iter(&all), &table(card).unwrap());
            // The H100 has times for only some of the kernels.
            let least = if name == "h100" { 500 } else { 1000 };
            assert!(all.len() > least && errors.loss < 1.025 && errors.estimate < 1.07, "{name}: {errors}");
        }
    }

    #[test]
    fn a_fit_mends_a_spoiled_table() {
        let (name, card) = cards("sm_90a".parse().unwrap()).remove(1);
        let all = cells(&file(&name), card).unwrap();
        let [some, others] = [0, 6].map(|first| all.iter().skip(first).step_by(13).collect::<Vec<_>>());
        let rng = &mut fastrand::Rng::with_seed(1);
        let spoiled: Vec<_> = table(card).unwrap().iter().map(|value| value * (rng.f64() - 0.5).exp()).collect();
        let [before, after] = [&spoiled, &fit(&some, &spoiled, 40).unwrap()].map(|table| Errors::of(&others, table));
        assert!(after.loss < before.loss && after.estimate < before.estimate, "from {before}\nto {after}");
    }
}
