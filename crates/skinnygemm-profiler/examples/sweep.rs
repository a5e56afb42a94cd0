//! Verifies and times every configuration of a GPU kernel, which is the data that the cost rules are checked against.
//!
//! Each line of standard input is `FORMAT borrowed|owned M,M,... N K KERNEL`. The output is CSV: the candidates in the
//! rule's order, with microseconds chained and separated.

use std::error::Error;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use skinnygemm::{DType, Device, Plan, Stream, Weight, internal};
use skinnygemm_profiler::bench::{Layer, Settings, random_weight};

/// Compiles on every core.
fn preload(plans: &[Plan], device: Device) {
    let next = AtomicUsize::new(0);
    let work = || {
        std::iter::from_fn(|| plans.get(next.fetch_add(1, Ordering::Relaxed)))
            .try_for_each(|plan| internal::preload(plan, device))
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });
}

fn main() -> Result<(), Box<dyn Error>> {
    let settings = Settings { device: Device::gpus()?[0], dtype: DType::BF16, out_dtype: DType::BF16, kernel: None };
    println!("format,holder,m,n,k,chained,separated,candidate");
    for line in io::stdin().lines() {
        let line = line?;
        let [format, holder, batches, n, k, kernel] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("{line:?} is not FORMAT borrowed|owned M,M,... N K KERNEL").into());
        };
        let mut layer =
            Layer::new(&random_weight(n.parse()?, k.parse()?, format.parse()?, settings.dtype)?, &settings)?;
        let first = layer.rotation.weight().clone();
        // Stands in for the small kernel that follows a layer in a model.
        let separate = |stream: &Stream| internal::read_only(&first, 1024, internal::Reading::Plain, stream);
        let [separator] = layer.rotation.time([&mut |_, stream| separate(stream)])?;
        for m in batches.split(',') {
            let mut batch = layer.batch(m.parse()?)?;
            batch.borrows_weight = holder == "borrowed";
            let candidates = batch.plan(&first, Some(kernel).filter(|&kernel| kernel != "all"))?.candidates;
            let plans: Vec<_> = candidates.iter().map(|it| batch.plan(&first, Some(it))).collect::<Result<_, _>>()?;
            preload(&plans, settings.device);
            for (candidate, plan) in candidates.iter().zip(&plans) {
                layer
                    .verify(&mut batch, plan, Some(candidate))?
                    .map_err(|failure| format!("{line}: {candidate}: {failure}"))?;
                let mut call = |weight: &Weight, stream: &Stream| batch.run(weight, Some(candidate), stream);
                let [chained] = layer.rotation.time([&mut call])?;
                let [separated] = layer
                    .rotation
                    .time([&mut |weight, stream| call(weight, stream).and_then(|()| separate(stream))])?;
                println!("{format},{holder},{m},{n},{k},{chained:.2},{:.2},\"{candidate}\"", separated - separator);
            }
        }
    }
    Ok(())
}
