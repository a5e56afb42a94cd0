//! `skinnygemm inspect`.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use skinnygemm::internal::planning::{Planner, Routes, Signature, Traits};
use skinnygemm::{DType, Device, Format, Target};
use skinnygemm_checkpoint::{Layer, Stack};

use crate::model;
use crate::outcome::{Failure, Outcome, counted, inert, note, print};
use crate::sizes::size;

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

/// A layer, or those experts of a stack that have one shape and format.
#[derive(Serialize)]
struct Row {
    layer: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    experts: Option<usize>,
    n: usize,
    k: usize,
    format: String,
    bytes: usize,
    bias: bool,
    kernel: &'static str,
    warning: Option<String>,
}

/// Makes rows. It plans each different call once.
struct Describer<'a> {
    planner: Planner<'a>,
    m: usize,
    /// Of x and of the result.
    types: [DType; 2],
    top_k: usize,
    kernels: HashMap<Signature, &'static str>,
}

impl Describer<'_> {
    fn kernel(&mut self, [n, k]: [usize; 2], format: Format, routes: Option<Routes>) -> Outcome<&'static str> {
        let traits = Traits { routes, ..Traits::default() };
        let call = Signature { traits, ..Signature::new([self.m, n, k], self.types, format) };
        if !self.kernels.contains_key(&call) {
            self.kernels.insert(call, self.planner.explain(&call)?.kernel);
        }
        Ok(self.kernels[&call])
    }

    fn layer(&mut self, layer: &Layer) -> Outcome<Row> {
        let (shape @ [n, k], format) = (layer.shape(), layer.format()?);
        let (bytes, bias, warning) = (layer.stored_bytes(), layer.bias()?.is_some(), layer.warning()?);
        let kernel = self.kernel(shape, format, None)?;
        Ok(Row {
            layer: layer.name().into(),
            experts: None,
            n,
            k,
            format: format.to_string(),
            bytes,
            bias,
            kernel,
            warning,
        })
    }

    /// Its kernel is that of `grouped_linear`.
    fn group(&mut self, group: &Stack) -> Outcome<Row> {
        let (shape @ [n, k], format, count) = (group.shape(), group.format()?, group.indices().len());
        let (bytes, bias, warning) = (group.stored_bytes(), group.bias()?.is_some(), group.warning()?);
        let routes = model::routes(group, self.top_k);
        let (layer, kernel) = (group.name().into(), self.kernel(shape, format, Some(routes))?);
        Ok(Row { layer, experts: Some(count), n, k, format: format.to_string(), bytes, bias, kernel, warning })
    }
}

fn print_table(rows: &[Row]) -> Outcome {
    let width = rows.iter().map(|row| row.format.len()).fold("format".len(), usize::max);
    print(format_args!("{:>7} {:>6}  {:<width$} {:>12}  {:<14}  layer", "N", "K", "format", "bytes", "kernel"))?;
    for Row { layer, experts, n, k, format, bytes, kernel, .. } in rows {
        let count = experts.map(|count| format!(" ({})", counted(count, "expert"))).unwrap_or_default();
        print(format_args!("{n:>7} {k:>6}  {format:<width$} {bytes:>12}  {kernel:<14}  {}{count}", inert(layer)))?;
    }
    let bytes: f64 = rows.iter().map(|row| row.bytes as f64).sum();
    let weights: f64 = rows.iter().map(|row| (row.experts.unwrap_or(1) * row.n * row.k) as f64).sum();
    let stacks = rows.iter().filter(|row| row.experts.is_some()).count();
    let counts = [(rows.len() - stacks, "layer"), (stacks, "stack")].into_iter().filter(|&(count, _)| count > 0);
    print(format_args!(
        "\n{}, {:.1} MiB, {:.2} bits a weight",
        Vec::from_iter(counts.map(|(count, what)| counted(count, what))).join(" and "),
        bytes / f64::from(1 << 20),
        8.0 * bytes / weights
    ))
}

pub fn run(&Options { ref model, m, dtype, device, target }: &Options, json: bool) -> Outcome {
    let device = target.is_none().then(|| device.unwrap_or_else(Device::best));
    let target = target.map_or_else(|| device.expect("it is one or the other").target().map_err(Failure::input), Ok)?;
    let (checkpoint, out_dtype) = (model::open(model)?, if dtype.size() == 1 { DType::BF16 } else { dtype });
    let (planner, top_k) = (Planner { device, ..Planner::new(target) }, checkpoint.top_k().unwrap_or(1));
    let mut describer = Describer { planner, m, types: [dtype, out_dtype], top_k, kernels: HashMap::new() };

    // A stack is listed where its first expert would be, and its other experts not at all.
    let mut stacked = HashMap::new();
    for stack in checkpoint.stacks() {
        stacked.extend(stack.layers().flatten().enumerate().map(|(i, it)| (it.name(), (i == 0).then_some(stack))));
    }
    let mut rows = Vec::new();
    for layer in checkpoint.layers() {
        match stacked.get(layer.name()) {
            None => rows.push(describer.layer(layer)?),
            Some(Some(stack)) => {
                for group in stack.groups()? {
                    rows.push(describer.group(&group)?);
                }
            }
            Some(None) => {}
        }
    }
    rows.iter().flat_map(|row| &row.warning).for_each(|warning| note(format_args!("warning: {warning}")));
    if json {
        return print(serde_json::json!({ "target": target.to_string(), "m": m, "dtype": dtype.name(), "rows": rows }));
    }
    print(format_args!("Kernels are for {target}, with M = {m} and x in {dtype}.\n"))?;
    print_table(&rows)
}
