//! `skinnygemm devices`.

use serde_json::json;
use skinnygemm::Device;
use skinnygemm::internal::planning;

use crate::outcome::{Outcome, print};

pub fn run(json: bool) -> Outcome {
    let gpus = Device::gpus();
    let no_gpu = gpus.as_ref().err().map(ToString::to_string);
    let mut rows = Vec::new();
    for device in gpus.unwrap_or_default().into_iter().chain([Device::Cpu]) {
        let info = device.info()?;
        rows.push(json!({
            "device": device.to_string(), "name": info.name, "target": info.target.to_string(),
            "workers": info.workers, "free_bytes": info.free_bytes,
        }));
        if !json {
            let workers = if info.target.is_gpu() { "multiprocessors" } else { "threads" };
            let free = info
                .free_bytes
                .map_or(String::new(), |bytes| format!(", {:.1} GiB free", bytes as f64 / f64::from(1 << 30)));
            print(format_args!("{device:<7} {} ({}), {} {workers}{free}", info.name, info.target, info.workers))?;
        }
    }
    if json {
        print(json!({ "devices": rows, "no_gpu": no_gpu }))
    } else {
        let reasons = ["cuda", "hip"].into_iter().zip(planning::gpus_by_maker()).filter(|_| no_gpu.is_some());
        reasons
            .filter_map(|(kind, found)| Some((kind, found.err()?)))
            .try_for_each(|(kind, why)| print(format_args!("{kind:<7} {why}")))
    }
}
