//! Times the candidates that matter to a fit: those that the models rank first, and some others by chance.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::{OnceLock, mpsc};
use std::thread;

use fastrand::Rng;
use skinnygemm::internal::code::{self, Source};
use skinnygemm::internal::costs;
use skinnygemm::internal::planning::{Planner, Signature};
use skinnygemm::source::{self, Placement};
use skinnygemm::{DType, Device, Result, Stream, Target, Weight};

use super::problems::{layers, signature};
use super::times::{self, Times};
use crate::bench::Batch;
use crate::timing::{Effort, Operand, Rotation};
use crate::{data, parallel};

/// Each has a multiple of the best estimate. A kernel that comes within it has this many of its best candidates timed,
/// and this many more from among its first `POOL`.
const SHARES: [(f64, usize, usize); 2] = [(1.25, 4, 2), (1.8, 1, 0)];
const POOL: usize = 32;
/// The configurations of a kernel that have any of these count as a kernel of their own.
const FAMILIES: [&str; 5] = ["specialized=1", "teams=1", "resident=1", "prologue=1", "bytes=1"];
/// Up to this M, a call is also timed between calls on another layer, which has this N and K.
const MOST_TOKENS_IN_CHAIN: usize = 64;
const NEIGHBOUR: [usize; 2] = [5120, 2560];

/// A candidate to time, with its estimate and its device code.
struct Wanted {
    kernel: String,
    us: f64,
    sources: Vec<Source>,
}

/// The candidates of a problem that have no time yet.
fn wanted(call: &Signature, target: Target, known: &Times) -> Result<Vec<Wanted>> {
    let (table, known) = (costs::table(target)?, known.get(call));
    let mut all: Vec<_> =
        costs::models(call, target)?.into_iter().map(|(kernel, model)| (model(&table), kernel)).collect();
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut by_kernel = BTreeMap::<_, Vec<_>>::new();
    for candidate @ (_, name) in &all {
        by_kernel.entry((name.split(':').next(), FAMILIES.map(|it| name.contains(it)))).or_default().push(candidate);
    }
    let (rng, mut chosen) = (&mut Rng::with_seed(call.sizes.iter().sum::<usize>() as u64), Vec::new());
    for mut ranked in by_kernel.into_values() {
        let Some(&(_, best, others)) = SHARES.iter().find(|share| ranked[0].0 <= share.0 * all[0].0) else { continue };
        ranked.truncate(POOL);
        rng.shuffle(ranked.get_mut(best..).unwrap_or_default());
        chosen.extend(ranked.into_iter().take(best + others));
    }
    let is_due =
        |it: &&(f64, String)| known.and_then(|known| known.get(&it.1)).map_or(chosen.contains(it), Option::is_none);
    let describe = |(us, kernel): &(f64, String)| {
        let plan = Planner { kernel: Some(kernel), ..Planner::new(target) }.explain(call)?;
        Ok(Wanted { kernel: kernel.clone(), us: *us, sources: code::sources(&plan).to_vec() })
    };
    all.iter().filter(is_due).map(describe).collect()
}

fn random_operand(call: &Signature, device: Device) -> Result<Operand> {
    let ([_, n, k], borrowed) = (call.sizes, call.borrowed_type());
    let dtype = borrowed.unwrap_or(data::wide_type(call.dtype));
    let tensor = data::periodic_tensor(if dtype.size() == 1 { 2.0 } else { 0.02 }, dtype, &[n, k], Device::Cpu)?;
    if borrowed.is_some() {
        return Ok(Operand::Plain(tensor));
    }
    let (weight, place) = (Weight::quantize(&tensor, call.format)?, Placement::staged_for(device));
    let Some(routes) = call.traits.routes else { return Ok(Operand::Packed(weight)) };
    let expert = source::to_place(&weight, place)?;
    source::stack(routes.experts as usize, place, |_, _| Ok(expert.clone())).map(Operand::Packed)
}

/// Adds what is missing to the times in `file`, so that it goes on where it was stopped. Results are not checked here:
/// that is the work of `verify` and of the conformance suite.
pub fn sweep(device: Device, file: &Path, mut report: impl FnMut(&Signature, usize)) -> Result<()> {
    let (target, layers) = (device.target()?, layers()?);
    let known = times::append(file, &[]).and_then(|()| times::read(file))?;
    let of_layer =
        |calls: &Vec<Signature>| calls.iter().map(|call| wanted(call, target, &known)).collect::<Result<Vec<_>>>();
    let all = parallel::map(&layers, of_layer)?;

    // The other cores compile and quantize ahead of the card.
    let sources: Vec<_> = all.iter().flatten().flatten().flat_map(|it| &it.sources).collect();
    let compiled: HashMap<_, _> = sources.iter().map(|&source| (source, OnceLock::new())).collect();
    let compile =
        |source: &&Source| compiled[source].get_or_init(|| code::fill_cache(source, target).map(drop)).clone();
    thread::scope(|scope| {
        scope.spawn(|| parallel::map(&sources, compile));
        let due = || layers.iter().zip(&all).filter(|(_, wanted)| wanted.iter().any(|it| !it.is_empty()));
        let (sender, weights) = mpsc::sync_channel(2);
        scope.spawn(move || {
            due().try_for_each(|(calls, _)| sender.send(random_operand(&calls[0], device)).map_err(drop))
        });
        let other = signature([1, NEIGHBOUR[0], NEIGHBOUR[1]], DType::BF16, "int4", "none")?;
        let (others, mut other) =
            (Rotation::new(&random_operand(&other, device)?, device)?, Batch::for_timing(&other, device)?);
        let mut of_other = |weight: &Operand, stream: &Stream| other.run(weight, None, stream);
        others.once(&mut of_other)?;
        let alone = others.in_graph(Effort::FULL, &mut of_other)?;
        for ((calls, wanted), weight) in due().zip(weights) {
            let mut rotation = Rotation::new(&weight?, device)?;
            for (call, wanted) in calls.iter().zip(wanted) {
                let (mut batch, mut rows) = (Batch::for_timing(call, device)?, Vec::new());
                let effort = Effort::for_calls_of(wanted.first().map_or(1.0, |it| it.us));
                for Wanted { kernel, sources, .. } in wanted {
                    sources.iter().try_for_each(|source| compile(&source))?;
                    let mut run = |weight: &Operand, stream: &Stream| batch.run(weight, Some(kernel), stream);
                    rotation.once(&mut run)?;
                    let mut us = rotation.time(effort, [&mut run])?[0].mean();
                    if call.sizes[0] <= MOST_TOKENS_IN_CHAIN {
                        let mut copies = others.copies();
                        let mut both = |weight: &Operand, stream: &Stream| {
                            run(weight, stream)
                                .and_then(|()| of_other(copies.next().expect("they have no end"), stream))
                        };
                        us = (2.0 * us + rotation.in_graph(effort, &mut both)? - alone) / 3.0;
                    }
                    rows.push((call, &**kernel, us));
                }
                times::append(file, &rows)?;
            }
            report(&calls[0], wanted.iter().map(Vec::len).sum());
        }
        Ok(())
    })
}
