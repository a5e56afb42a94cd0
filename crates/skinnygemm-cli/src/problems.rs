//! The arguments that say what to run, and the layers that they come to.

use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use skinnygemm::internal::Sketch;
use skinnygemm::{DType, Device, Format, Weight};
use skinnygemm_checkpoint::{Checkpoint, Layer};
use skinnygemm_profiler::bench::{self, LAYER_SHAPES, Settings};

use crate::outcome::{Failure, Outcome, inert};

/// More rows than this are surely a mistake, and would take hours.
const MOST_ROWS: usize = 10_000;

fn size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

#[derive(Args)]
pub struct Problems {
    /// A safetensors file, a folder, or a Hugging Face id [default: the layer shapes of Llama 3]
    #[arg(conflicts_with_all = ["n", "k"])]
    model: Option<PathBuf>,
    /// Rows of x
    #[arg(long, value_delimiter = ',', num_args = 1, default_value = "1,8,16", value_parser = size())]
    pub m: Vec<usize>,
    /// Rows of the weight; each is paired with each K
    #[arg(long, value_delimiter = ',', requires = "k", value_parser = size())]
    n: Vec<usize>,
    /// Columns of the weight
    #[arg(long, value_delimiter = ',', requires = "n", value_parser = size())]
    k: Vec<usize>,
    /// Weight formats, such as int4, int8-g32-asym or bf16
    #[arg(long, value_delimiter = ',', default_value = "int4")]
    pub format: Vec<Format>,
    /// The type of x: f16, bf16 or f32
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// The type of the result [default: that of x]
    #[arg(long)]
    out_dtype: Option<DType>,
    /// cpu, cuda or cuda:N [default: the first GPU, or else the CPU]
    #[arg(long)]
    device: Option<Device>,
    /// Use this kernel, as NAME or NAME:PARAMETER=VALUE,...
    #[arg(long)]
    kernel: Option<String>,
}

/// One distinct shape.
pub struct Shape {
    pub n: usize,
    pub k: usize,
    /// The model's layers of this shape. The first supplies the values.
    layers: Vec<Layer>,
}

impl Shape {
    pub fn name(&self) -> Option<&str> {
        self.layers.first().map(|layer| &*layer.name)
    }

    pub fn count(&self) -> usize {
        self.layers.len().max(1)
    }

    /// For a terminal. Empty without a model.
    pub fn label(&self) -> String {
        let others = if self.count() > 1 { format!(" and {} more", self.count() - 1) } else { String::new() };
        self.name().map_or(String::new(), |name| inert(name) + &others)
    }
}

pub struct Workload {
    checkpoint: Option<Checkpoint>,
    pub shapes: Vec<Shape>,
    pub rows: usize,
}

impl Workload {
    /// The model's own values if there is a model, or else random ones.
    pub fn weight(&self, shape: &Shape, format: Format, dtype: DType) -> Outcome<Weight> {
        match self.checkpoint.as_ref().zip(shape.layers.first()) {
            Some((checkpoint, layer)) => Weight::quantize(checkpoint.weight(layer), format)
                .map_err(|cause| Failure::input(format!("{:?}: {cause}", layer.name))),
            None => Ok(bench::random_weight(shape.n, shape.k, format, dtype)?),
        }
    }

    /// The type that the weight is quantized from.
    fn source_type(&self, shape: &Shape) -> Option<DType> {
        self.checkpoint.as_ref().zip(shape.layers.first()).map(|(checkpoint, layer)| checkpoint.weight(layer).dtype())
    }
}

impl Problems {
    pub fn settings(&self) -> Outcome<Settings> {
        let device = self.device.unwrap_or_else(Device::best);
        device.target().map_err(Failure::input)?;
        Ok(Settings {
            device,
            dtype: self.dtype,
            out_dtype: self.out_dtype.unwrap_or(self.dtype),
            kernel: self.kernel.clone(),
        })
    }

    pub fn workload(&self) -> Outcome<Workload> {
        let rows_of = |shapes: usize| {
            let rows = shapes.saturating_mul(self.m.len()).saturating_mul(self.format.len());
            if rows <= MOST_ROWS {
                Ok(rows)
            } else {
                Err(Failure::input(format!("that makes {rows} rows, and the limit is {MOST_ROWS}")))
            }
        };
        rows_of(self.n.len().saturating_mul(self.k.len()))?;
        let checkpoint = self.model.as_deref().map(Checkpoint::open).transpose().map_err(Failure::input)?;
        let bare = |[n, k]: [usize; 2]| Shape { n, k, layers: Vec::new() };
        let mut shapes: Vec<_> = self.n.iter().flat_map(|&n| self.k.iter().map(move |&k| bare([n, k]))).collect();
        for layer in checkpoint.iter().flat_map(Checkpoint::layers) {
            match shapes.iter_mut().find(|shape| [shape.n, shape.k] == layer.shape) {
                Some(shape) => shape.layers.push(layer.clone()),
                None => shapes.push(Shape { layers: vec![layer.clone()], ..bare(layer.shape) }),
            }
            rows_of(shapes.len())?;
        }
        if shapes.is_empty() {
            shapes.extend(LAYER_SHAPES.map(bare));
        }
        Ok(Workload { checkpoint, rows: rows_of(shapes.len())?, shapes })
    }

    /// Every row as a call without operands, in the order of the output.
    pub fn sketches<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = (&'a Shape, Sketch)> {
        let layers = workload.shapes.iter().flat_map(|shape| self.format.iter().map(move |&format| (shape, format)));
        layers.flat_map(move |(shape, format)| {
            let (dtype, out_dtype) = (self.dtype, self.out_dtype.unwrap_or(self.dtype));
            let format = skinnygemm::internal::format_for(format, workload.source_type(shape).unwrap_or(dtype));
            let sketch = move |&m| Sketch {
                sizes: [m, shape.n, shape.k],
                dtype,
                out_dtype,
                format,
                borrowed: false,
                kernel: self.kernel.clone(),
                strict: false,
            };
            self.m.iter().map(move |m| (shape, sketch(m)))
        })
    }
}
