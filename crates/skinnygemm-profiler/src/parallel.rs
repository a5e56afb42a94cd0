//! Work on every core.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use skinnygemm::internal::planning;
use skinnygemm::{Device, Plan, Result};

/// The results, in order. An error stops the items that have not begun.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&i| i < items.len());
        let results: Result<Vec<_>> = places.map(|i| Ok((i, work(&items[i])?))).collect();
        results.inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    let mut results = thread::scope(|scope| {
        let count = thread::available_parallelism().map_or(1, usize::from).min(items.len());
        let workers: Vec<_> = (0..count).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().map(|it| it.join().expect("the work does not panic")).collect::<Result<Vec<_>>>()
    })?
    .into_iter()
    .flatten()
    .collect::<Vec<_>>();
    results.sort_by_key(|result| result.0);
    Ok(results.into_iter().map(|result| result.1).collect())
}

/// Compiles the plans side by side. One that fails does so again when it is run, which is where that is reported.
pub fn preload(plans: &[Plan], device: Device) {
    if device != Device::Cpu {
        let _ = map(plans, |plan| Ok(planning::preload(plan, device).is_ok()));
    }
}
