//! What the GEMM kernels ask of a problem, with the reason that a plan gives where it does not hold.

use crate::dtype::DType;
use crate::limits::MOST_EXACT_TOKENS;
use crate::ops::{MatrixClass, Operation, Problem, WeightClass};
use crate::target::Gpu;
use crate::weight::{Element, STRIP_ROWS};

pub(crate) fn require_products(problem: &Problem) -> Result<(), String> {
    if problem.is_empty() || problem.k == 0 { Err("the problem has no products".into()) } else { Ok(()) }
}

pub(crate) fn require_gate_of_whole_strips(problem: &Problem) -> Result<(), String> {
    match problem.outputs() {
        rows if problem.halves() > 1 && !rows.is_multiple_of(STRIP_ROWS) => {
            Err(format!("the gate has {rows} rows, which is not a multiple of {STRIP_ROWS}"))
        }
        _ => Ok(()),
    }
}

/// A batch-invariant call is exempt: gathering is slow, but keeps the order of summation.
pub(crate) fn require_contiguous_weight(problem: &Problem) -> Result<(), String> {
    match problem.weight {
        WeightClass::Dense { matrix, .. } if !problem.invariant => matrix.require_contiguous_rows("the weight"),
        _ => Ok(()),
    }
}

/// Whether a sum could overflow before the weight's global scale. Only the SIMT kernel makes room for that.
pub(crate) fn has_tiny_global_scale(problem: &Problem) -> bool {
    let WeightClass::Quantized { format, magnitudes } = problem.weight else { return false };
    format.has_global_scale() && magnitudes.are_tiny && matches!(problem.x.dtype, DType::BF16 | DType::F32)
}

/// The weight, unless it is a `Weight`.
pub(crate) fn borrowed(problem: &Problem) -> Option<&MatrixClass> {
    if let WeightClass::Dense { matrix, owned: false } = &problem.weight { Some(matrix) } else { None }
}

/// A `Weight` always has whole vectors, as its rows are padded with zeros.
pub(crate) fn weight_has_vectors(problem: &Problem) -> bool {
    borrowed(problem).is_none_or(|matrix| matrix.has_whole_vectors(problem.k))
}

/// Whether a kernel may round each value of a quantized weight to `half`, and can do so in one step.
pub(crate) fn may_round_weights(problem: &Problem, half: DType) -> bool {
    let WeightClass::Quantized { format, magnitudes } = problem.weight else { return false };
    let fits = if half == DType::F16 { magnitudes.fit_f16 } else { magnitudes.fit_bf16 };
    let rounds_once = format.addend_type().is_none() || format.has_exact_terms();
    let allowed = problem.m > MOST_EXACT_TOKENS && half == problem.x.dtype && !problem.invariant;
    allowed && fits && rounds_once && problem.x_group.is_none()
}

/// Whether each code times its scale is exactly a value of `half`, which one multiplication of the code's bits gives.
/// AMD has no such instruction for bf16.
pub(crate) fn may_fold_scales(problem: &Problem, half: DType, gpu: &Gpu) -> bool {
    let WeightClass::Quantized { format, magnitudes } = problem.weight else { return false };
    let is_exact = match format.scale_type() {
        Some(DType::E8M0) => magnitudes.leave_fp4_headroom && (half == DType::BF16 || magnitudes.fit_f16),
        other => other == Some(DType::E4M3FN),
    };
    let has_bare_groups = format.group_size().is_some() && format.addend_type().is_none() && problem.x_group.is_none();
    format.element() == Element::Float(DType::E2M1) && has_bare_groups && is_exact && !gpu.is_amd()
}

/// The 16-bit type that holds x, and a weight that is not packed, exactly.
pub(crate) fn half_type(problem: &Problem) -> Result<DType, String> {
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
