//! The GPU kernel families: what each supports, what it costs, and its launcher.

mod args;
mod blas;
mod convert;
mod fields;
mod floor;
mod gather;
mod generic;
mod plain;
mod rates;
mod reduce;
mod rings;
mod skinny;
mod tile;

pub(crate) use args::fields_of;
pub(crate) use convert::CONVERT;
pub use fields::Field;
pub(crate) use floor::read_only;
pub(crate) use gather::{GATHER, gather_grid};
pub(crate) use reduce::REDUCE;

use crate::dtype::DType;
use crate::jit::Source;
use crate::ops::{MatrixClass, Operation, Problem, WeightClass};
use crate::plan::Kernel;
use crate::target::{Gpu, Target};
use crate::weight::STRIP_ROWS;

pub(crate) const LINEAR: &[&dyn Kernel] = &[&skinny::Skinny, &tile::Tile, &blas::Blas, &generic::Generic];

/// The columns that `kernels/format/reader.h` reads at a time.
const PATCH_COLUMNS: usize = 64;
/// The contract lets a weight be rounded to 16 bits only above this M.
const MOST_EXACT_TOKENS: usize = 16;

fn gpu_of(target: &Target) -> Gpu {
    target.gpu().expect("these kernels are offered only for a GPU")
}

fn require_products(problem: &Problem) -> Result<(), String> {
    if problem.is_empty() || problem.k == 0 { Err("the problem has no products".into()) } else { Ok(()) }
}

fn require_gate_of_whole_strips(problem: &Problem) -> Result<(), String> {
    match problem.outputs() {
        rows if problem.gated && !rows.is_multiple_of(STRIP_ROWS) => {
            Err(format!("the gate has {rows} rows, which is not a multiple of {STRIP_ROWS}"))
        }
        _ => Ok(()),
    }
}

/// A batch-invariant call is exempt: gathering is slow, but keeps the order of summation.
fn require_contiguous_weight(problem: &Problem) -> Result<(), String> {
    match problem.weight {
        WeightClass::Dense { matrix, .. } if !problem.invariant => matrix.require_contiguous_rows("the weight"),
        _ => Ok(()),
    }
}

/// A sum could overflow before such a scale. Only the generic kernel makes room for it.
fn has_tiny_global_scale(problem: &Problem) -> bool {
    let WeightClass::Quantized { format, magnitudes } = problem.weight else { return false };
    format.has_global_scale() && magnitudes.are_tiny && matches!(problem.x.dtype, DType::BF16 | DType::F32)
}

fn require_ordinary_global_scale(problem: &Problem) -> Result<(), String> {
    if has_tiny_global_scale(problem) {
        Err("a sum could overflow before the weight's tiny global scale".into())
    } else {
        Ok(())
    }
}

/// The weight, unless it is a `Weight`.
fn borrowed(problem: &Problem) -> Option<&MatrixClass> {
    if let WeightClass::Dense { matrix, owned: false } = &problem.weight { Some(matrix) } else { None }
}

fn is_whole_vectors(problem: &Problem, matrix: &MatrixClass) -> bool {
    matrix.has_vector_rows() && (problem.k * matrix.dtype.size()).is_multiple_of(16)
}

/// The rows of a `Weight` are padded with zeros.
fn weight_has_vectors(problem: &Problem) -> bool {
    borrowed(problem).is_none_or(|matrix| is_whole_vectors(problem, matrix))
}

/// Whether a kernel may round each value of a quantized weight to `half`, and can do so in one step.
fn may_round_weights(problem: &Problem, half: DType) -> bool {
    let WeightClass::Quantized { format, magnitudes } = problem.weight else { return false };
    let fits = if half == DType::F16 { magnitudes.fit_f16 } else { magnitudes.fit_bf16 };
    let rounds_once = format.addend_type().is_none() || format.has_exact_terms();
    let allowed = problem.m > MOST_EXACT_TOKENS && half == problem.x.dtype && !problem.invariant;
    allowed && fits && rounds_once && problem.x_group.is_none()
}

/// Adds the constants for a dense operand of `dtype`.
fn with_dense(source: Source, dtype: DType) -> Source {
    source.number("kBits", 0).dtype("kDense", dtype)
}

/// Adds the constants that describe a weight's format.
fn with_format(source: Source, weight: &WeightClass) -> Source {
    match weight {
        WeightClass::Dense { matrix, .. } => with_dense(source, matrix.dtype),
        WeightClass::Quantized { format, .. } => source
            .number("kBits", format.element().bits() as u32)
            .number("kGroup", format.group_size().unwrap_or(0) as u32)
            .dtype("kScale", format.scale_type().expect("codes have scales"))
            .dtype("kCode", format.float_code().unwrap_or(DType::U8))
            .flag("kHasZeros", format.is_asymmetric())
            .flag("kHasOffsets", format.addend_type().is_some())
            .flag("kRealZeros", format.zero_type().is_some())
            .dtype("kOffset", format.addend_type().unwrap_or(DType::F16))
            .number("kPerSuper", format.groups_per_super().unwrap_or(0) as u32),
    }
}

/// Adds the constants of `kernels/epilogue/epilogue.h`.
fn with_epilogue(source: Source, problem: &Problem) -> Source {
    let out = problem.out.dtype;
    let source = source.flag("kScaled", problem.scaled).flag("kFused", problem.fused).flag("kGated", problem.gated);
    source.dtype("kByteOut", if out.is_fp8() { out } else { DType::F32 })
}

fn with_x_group(source: Source, size: Option<usize>) -> Source {
    source.number("kXGroup", size.unwrap_or(0) as u32)
}

/// The 16-bit type that holds x, and a weight that is not packed, exactly.
fn half_type(problem: &Problem) -> Result<DType, String> {
    let weight = if let WeightClass::Dense { matrix, .. } = problem.weight { matrix.dtype } else { DType::I8 };
    match (problem.x.dtype, weight) {
        (DType::F32, _) => Err("x is f32, which tensor cores would narrow".into()),
        (x, weight) if weight == DType::F32 || (x != weight && x.size() + weight.size() == 4) => {
            Err(format!("x is {x} but the weight is {weight}"))
        }
        // These widen to f16 in one instruction.
        (DType::E4M3FN | DType::E5M2, weight) if weight.size() == 1 => Ok(DType::F16),
        (x, weight) => Ok([x, weight].into_iter().find(|dtype| dtype.size() == 2).unwrap_or(DType::BF16)),
    }
}
