//! The arguments that say what to run.

use std::path::PathBuf;

use clap::Args;
use skinnygemm::{DType, Device, Format};
use skinnygemm_profiler::choice::Choice;
use skinnygemm_profiler::conformance::reductions::Axis;
use skinnygemm_profiler::verify::{Op, Options};

use crate::outcome::{Failure, Outcome};
use crate::sizes::{Sizes, size};

#[derive(Args)]
pub struct Problems {
    /// A safetensors, GGUF or ONNX file, a folder, a Hugging Face id, or a file as for --shapes
    #[arg(conflicts_with_all = ["n", "k", "shapes"])]
    pub model: Option<PathBuf>,
    /// A CSV list of problems: your own, AITER's, or one that SKINNYGEMM_RECORD wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["n", "k"])]
    pub shapes: Option<PathBuf>,
    /// Rows of x, as a list of numbers and ranges, such as 1,8 or 1:64:8 or 1:4096:x2
    #[arg(long, value_delimiter = ',')]
    pub m: Vec<Sizes>,
    /// Rows of the weight; each is paired with each K
    #[arg(long, value_delimiter = ',', requires = "k")]
    pub n: Vec<Sizes>,
    /// Columns of x and of the weight
    #[arg(long, value_delimiter = ',')]
    pub k: Vec<Sizes>,
    /// Weight formats, such as int4, int8-g32-asym, fp8, mxfp4, q4_k or bf16
    #[arg(long, value_delimiter = ',')]
    pub format: Vec<Format>,
    /// Types of x, such as f16, bf16, f32, an FP8 type or int8
    #[arg(long, value_delimiter = ',')]
    pub dtype: Vec<DType>,
    /// Types of the result
    #[arg(long, value_delimiter = ',')]
    pub out_dtype: Vec<DType>,
    /// Sets of options, such as none,bias+scales: borrowed, bias, scales, row-scales, x-gN, fused, gated, interleaved,
    /// normed, invariant, and for a stack of experts topK-of-E
    #[arg(long, value_delimiter = ',')]
    pub options: Vec<Options>,
    /// cpu, cuda, cuda:N, hip or hip:N [default: the first GPU, or else the CPU]
    #[arg(long)]
    pub device: Option<Device>,
}

impl Problems {
    pub fn device(&self) -> Outcome<Device> {
        let device = self.device.unwrap_or_else(Device::best);
        device.target().map(|_| device).map_err(Failure::input)
    }

    /// Whether a model or a file says what the layers are.
    pub fn has_source(&self) -> bool {
        self.model.is_some() || self.shapes.is_some()
    }
}

#[derive(Args)]
pub struct Kernels {
    /// Only this kernel, as NAME or NAME:PARAMETER=VALUE,... A * in the name stands for anything. It can be repeated
    #[arg(long)]
    kernel: Vec<skinnygemm_profiler::choice::Filter>,
    /// How many configurations of each kernel, in the rule's order: a number, or all
    #[arg(long, value_name = "COUNT", value_parser = |text: &str| if text == "all" { Ok(usize::MAX) } else { size(text) })]
    configs: Option<usize>,
}

impl Kernels {
    pub fn choice(&self, default_configs: usize) -> Choice {
        Choice { filters: self.kernel.clone(), configs: self.configs.unwrap_or(default_configs) }
    }

    /// `None` if neither option was given.
    pub fn asked(&self) -> Option<Choice> {
        (!self.kernel.is_empty() || self.configs.is_some()).then(|| self.choice(1))
    }
}

#[derive(Args)]
pub struct Operations {
    /// linear, cast, reduce, or one of reduce_sum, reduce_mean, reduce_max, reduce_min and reduce_absmax; verify has
    /// quantize too
    #[arg(long, value_delimiter = ',')]
    op: Vec<Op>,
    /// What a reduction of an M × K matrix goes over: 0, 1 or all
    #[arg(long, value_delimiter = ',')]
    pub axis: Vec<Axis>,
}

impl Operations {
    /// Refuses an option that none of them has a use for.
    pub fn list(&self, problems: &Problems, default: &[Op]) -> Outcome<Vec<Op>> {
        let of_linear = [
            ("a model or --shapes", problems.has_source()),
            ("--n", !problems.n.is_empty()),
            ("--format", !problems.format.is_empty()),
            ("--options", !problems.options.is_empty()),
        ];
        let (of_linear, of_reduce) = (of_linear.into_iter().find(|it| it.1).map(|it| it.0), !self.axis.is_empty());
        let implied = [of_linear.map(|_| Op::Linear), of_reduce.then_some(Op::Reduce(None))];
        let lists = [self.op.clone(), implied.into_iter().flatten().collect(), default.into()];
        let ops = lists.into_iter().find(|list| !list.is_empty()).expect("there is a default");
        let unused = match of_linear {
            Some(option) if !ops.contains(&Op::Linear) => format!("{option} is for linear"),
            _ if of_reduce && ops.iter().all(|op| op.kinds().is_empty()) => "--axis is for reductions".into(),
            _ => return Ok(ops),
        };
        Err(Failure::input(format!("{unused}, which --op leaves out")))
    }
}
