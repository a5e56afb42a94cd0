//! The GPU kernel families: what each supports, what it costs, and its launcher.

mod args;
mod blas;
mod floor;
mod generic;
mod rates;
mod skinny;

pub(crate) use floor::read_only;

use crate::dtype::DType;
use crate::jit::Source;
use crate::ops::WeightClass;
use crate::plan::Kernel;
use crate::target::{Nvidia, Processor, Target};

pub(crate) const KERNELS: &[&dyn Kernel] = &[&skinny::Skinny, &blas::Blas, &generic::Generic];

/// The columns that `kernels/linear/reader.h` reads at a time.
const PATCH_COLUMNS: usize = 64;

fn nvidia(target: &Target) -> Result<Nvidia, String> {
    if let Processor::Nvidia(gpu) = target.0 { Ok(gpu) } else { Err(format!("{target} is not an NVIDIA GPU")) }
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
            .flag("kHasZeros", format.is_asymmetric()),
    }
}
