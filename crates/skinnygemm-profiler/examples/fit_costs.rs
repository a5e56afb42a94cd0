//! The program behind `scripts/fit-costs`, which says how to use it.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use skinnygemm::Device;
use skinnygemm::internal::costs;
use skinnygemm_profiler::costs::{Cell, Errors, cells, fit, is_held_out, sweep};

const STEPS: i32 = 300;
const COLUMNS: usize = 120;

/// Breaks lines only behind commas, and before each kernel's part.
fn wrapped(text: &str) -> String {
    let mut lines = vec![String::new()];
    for field in text.split_inclusive(", ") {
        let line = lines.last_mut().expect("there is a line");
        let starts_part = field.contains("Costs {") && !field.starts_with("dequantizer");
        if !line.is_empty() && (starts_part || line.len() + field.len() > COLUMNS) {
            lines.push(format!("{}{field}", if starts_part { "    " } else { "        " }));
        } else {
            line.push_str(field);
        }
    }
    lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n")
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [action, card] = &arguments[..] else { return Err("usage: fit_costs sweep|fit CARD".into()) };
    let cards = costs::cards("sm_90a".parse()?);
    let (_, target) = cards.iter().find(|it| it.0 == *card).ok_or_else(|| format!("there is no card {card:?}"))?;
    let times = format!("benches/costs/{card}.csv");
    if action == "sweep" {
        if Device::Cuda(0).target()? != *target {
            return Err(format!("cuda:0 is not an {card} with 132 multiprocessors").into());
        }
        return Ok(sweep(Device::Cuda(0), Path::new(&times), |call, count| eprintln!("{count:4} times for {call}"))?);
    }

    let all = cells(Path::new(&times), *target)?;
    let (held_out, fitted): (Vec<&Cell>, _) = all.iter().partition(|cell| is_held_out(&cell.call));
    let table = fit(&fitted, &costs::table(*target)?, STEPS)?;
    for (name, cells) in [("fitted", &fitted), ("held out", &held_out)].into_iter().filter(|it| !it.1.is_empty()) {
        println!("{} problems {name}: {}", cells.len(), Errors::of(cells, &table));
    }
    let text =
        format!("// `scripts/fit-costs {card}` wrote this, from {times}.\n{}\n", wrapped(&costs::table_text(&table)));
    Ok(fs::write(format!("crates/skinnygemm/src/gpu/cost/{card}.rs"), text)?)
}
