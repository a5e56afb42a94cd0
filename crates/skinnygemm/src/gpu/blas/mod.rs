//! Large batches through the vendor's BLAS.
//!
//! An operand that BLAS cannot read is first written to a panel of scratch memory. An epilogue that it cannot do with
//! one rounding takes f32 sums from a panel instead. Panels have a bounded size, so large problems go in pieces.
//!
//! That includes every bias. Some of cuBLASLt's algorithms round the sum before they add its bias vector, others
//! before they add its matrix C, and nothing tells which.

mod launch;
mod scheme;

use scheme::Scheme;

use super::{gpu_of, rates, require_gate_of_whole_strips, require_products};
use crate::dtype::DType;
use crate::ops::{Problem, WeightClass};
use crate::plan::{Candidate, Config, Kernel, Precision, WEIGHT_COPY};
use crate::target::{Gpu, Target};

/// What BLAS takes beyond the limits below.
const CALL_US: f64 = 2.8;
/// Its time for a column where M and N are small, up to the K from which it splits them.
const COLUMN_US: f64 = 0.0015;
const FP8_COLUMN_US: f64 = 0.0011;
const SPLIT_COLUMNS: f64 = 2800.0;
/// Where tiles of this side would leave half of the card idle, a split of a long K of FP8 takes a second launch.
const LEAST_TILE: f64 = 64.0;
/// The share of the bandwidth of memory that it reaches.
const MEMORY_SHARE: f64 = 0.96;
/// In f32, any batch of more than one token takes as long as this many.
const LEAST_FLOAT_TOKENS: f64 = 128.0;

pub(super) struct Blas;

impl Kernel for Blas {
    fn name(&self) -> &'static str {
        "blas"
    }

    fn candidates(&self, problem: &Problem, target: &Target) -> Result<Vec<Candidate>, String> {
        let gpu = gpu_of(target);
        if gpu.is_amd() {
            return Err("it needs cuBLASLt, which is for NVIDIA's GPUs".into());
        }
        require_products(problem)?;
        require_gate_of_whole_strips(problem)?;
        super::require_ordinary_global_scale(problem)?;
        if problem.invariant {
            return Err("its order of summation depends on M".into());
        }
        let scheme = Scheme::new(problem, &gpu)?;
        let (dtype, quantized) = (scheme.dtype, matches!(problem.weight, WeightClass::Quantized { .. }));
        let copies = [
            (scheme.x.is_none(), format!("x, to {dtype} panels")),
            (scheme.weight.is_none(), format!("{WEIGHT_COPY}, to {dtype} panels")),
            (scheme.out.is_none(), "the sums, through f32 panels".into()),
        ];
        let half = dtype != DType::F32;
        Ok(vec![Candidate {
            config: Config([("panel_tokens", scheme.tokens as u32), ("panel_rows", scheme.rows as u32)][..].into()),
            cost: cost(&gpu, &scheme),
            precision: Precision {
                tensor_cores: half,
                short_fp8_sums: dtype.is_fp8(),
                weight_rounded_to: (half && quantized).then_some(dtype),
                ..Precision::default()
            },
            copies: copies.into_iter().filter_map(|(made, what)| made.then_some(what)).collect(),
            method: Box::new(scheme),
        }])
    }
}

fn cost(gpu: &Gpu, scheme: &Scheme) -> f64 {
    let (problem, size) = (&scheme.problem, scheme.dtype.size() as f64);
    let [m, n, k] = [problem.m, problem.n, problem.k].map(|size| size as f64);
    let (row_panels, token_panels) = (problem.n.div_ceil(scheme.rows) as f64, problem.m.div_ceil(scheme.tokens) as f64);
    let pieces = row_panels * token_panels;
    let (rate, tokens) = match scheme.dtype {
        DType::F32 => (rates::FLOAT_PRODUCTS, if m > 1.0 { m.max(LEAST_FLOAT_TOKENS) } else { m }),
        dtype if dtype.is_fp8() => (rates::FP8_PRODUCTS, m),
        _ => (rates::TENSOR_PRODUCTS, m),
    };
    let pass = |needed: bool, launches: f64, bytes: f64| {
        if needed { launches * rates::LAUNCH_US + rates::memory_us(gpu, bytes) } else { 0.0 }
    };
    let limits = [
        rates::products_us(gpu, tokens * n * k, rate),
        rates::memory_us(gpu, (m + n) * k * size) / MEMORY_SHARE,
        k.min(SPLIT_COLUMNS) * if scheme.dtype.is_fp8() { FP8_COLUMN_US } else { COLUMN_US },
    ];
    let is_narrow = 2.0 * (m / LEAST_TILE).ceil() * (n / LEAST_TILE).ceil() <= f64::from(gpu.multiprocessors);
    pieces * CALL_US
        + if scheme.dtype.is_fp8() && is_narrow && k > 2.0 * SPLIT_COLUMNS { rates::LAUNCH_US } else { 0.0 }
        + limits.iter().map(|us| us.powi(6)).sum::<f64>().powf(1.0 / 6.0)
        + pass(scheme.weight.is_none(), row_panels, rates::weight_bytes(problem) + n * k * size)
        + pass(scheme.x.is_none(), pieces, 2.0 * m * k * size * row_panels)
        + pass(scheme.out.is_none(), pieces, 10.0 * m * n)
}
