//! `skinnygemm inspect`.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use skinnygemm::internal::planning::{Planner, Signature};
use skinnygemm::{DType, Device, Target};

use crate::outcome::{Failure, Outcome, counted, inert, note, print};
use crate::sizes::size;
use crate::workload::open_model;

#[derive(Args)]
pub struct Options {
    /// A safetensors, GGUF or ONNX file, a folder, or a Hugging Face id
    model: PathBuf,
    /// Rows of x, for the choice of kernel
    #[arg(long, default_value = "1", value_parser = size)]
    m: usize,
    /// The type of x
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// cpu, cuda, cuda:N, hip or hip:N [default: the first GPU, or else the CPU]
    #[arg(long)]
    device: Option<Device>,
    /// Plan for a processor that need not be present, such as sm_90a
    #[arg(long, conflicts_with = "device")]
    target: Option<Target>,
}

#[derive(Serialize)]
struct Row<'a> {
    layer: &'a str,
    n: usize,
    k: usize,
    format: String,
    bytes: usize,
    bias: bool,
    kernel: &'static str,
    warning: Option<String>,
}

fn print_table(rows: &[Row<'_>]) -> Outcome {
    let width = rows.iter().map(|row| row.format.len()).fold("format".len(), usize::max);
    print(format_args!("{:>7} {:>6}  {:<width$} {:>12}  {:<14}  layer", "N", "K", "format", "bytes", "kernel"))?;
    for Row { layer, n, k, format, bytes, kernel, .. } in rows {
        print(format_args!("{n:>7} {k:>6}  {format:<width$} {bytes:>12}  {kernel:<14}  {}", inert(layer)))?;
    }
    let (bytes, weights) =
        rows.iter().fold((0.0, 0.0), |sums, row| (sums.0 + row.bytes as f64, sums.1 + (row.n * row.k) as f64));
    print(format_args!(
        "\n{}, {:.1} MiB, {:.2} bits a weight",
        counted(rows.len(), "layer"),
        bytes / f64::from(1 << 20),
        8.0 * bytes / weights
    ))
}

pub fn run(&Options { ref model, m, dtype, device, target }: &Options, json: bool) -> Outcome {
    let device = target.is_none().then(|| device.unwrap_or_else(Device::best));
    let target = target.map_or_else(|| device.expect("it is one or the other").target().map_err(Failure::input), Ok)?;
    let (checkpoint, out_dtype) = (open_model(model)?, if dtype.size() == 1 { DType::BF16 } else { dtype });
    let (mut rows, mut kernels) = (Vec::new(), HashMap::new());
    for layer in checkpoint.layers() {
        let ([n, k], format) = (layer.shape(), layer.format()?);
        let kernel = match kernels.get(&(n, k, format)) {
            Some(&kernel) => kernel,
            None => {
                let call = Signature::new([m, n, k], [dtype, out_dtype], format);
                *kernels
                    .entry((n, k, format))
                    .or_insert(Planner { device, ..Planner::new(target) }.explain(&call)?.kernel)
            }
        };
        let (bytes, bias, warning) = (layer.stored_bytes(), layer.bias()?.is_some(), layer.warning()?);
        warning.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        rows.push(Row { layer: layer.name(), n, k, format: format.to_string(), bytes, bias, kernel, warning });
    }
    if json {
        return print(serde_json::json!({ "target": target.to_string(), "m": m, "dtype": dtype.name(), "rows": rows }));
    }
    print(format_args!("Kernels are for {target}, with M = {m} and x in {dtype}.\n"))?;
    print_table(&rows)
}
