//! How a warp streams its strips of the weight through shared memory. The skinny and tile families share this.

use std::ops::RangeInclusive;

use super::{half_type, is_whole_vectors, with_epilogue, with_format, with_x_group};
use crate::dtype::DType;
use crate::jit::Source;
use crate::ops::{MatrixClass, Problem, WeightClass};
use crate::target::Gpu;
use crate::weight::{Element, Format, STRIP_ROWS};

pub(super) const TILE_TOKENS: u32 = 8;
/// Copies to shared memory run at full speed only to whole, aligned lines.
pub(super) const LINE_BYTES: u32 = 128;

#[derive(Clone, Copy)]
pub(super) struct Ring {
    pub problem: Problem,
    pub gpu: Gpu,
    /// The 16-bit type that operands are decoded to.
    pub half: DType,
    /// Whether operands are bytes instead.
    pub bytes: bool,
    /// Strips of 16 rows that a warp takes.
    pub strips: u32,
    /// Columns of a slot.
    pub step: u32,
}

fn check_groups(whose: &str, size: Option<usize>) -> Result<(), String> {
    match size {
        Some(size) if !size.is_multiple_of(16) => {
            Err(format!("{whose} groups of {size} are not a multiple of 16 columns"))
        }
        _ => Ok(()),
    }
}

impl Ring {
    /// The smallest that every problem allows, or why this one can have none. M has no say in that.
    pub(super) fn new(problem: &Problem, gpu: Gpu) -> Result<Self, String> {
        let half = half_type(problem)?;
        check_groups("x's", problem.x_group)?;
        match problem.weight {
            WeightClass::Dense { .. } => super::require_contiguous_weight(problem)?,
            WeightClass::Quantized { magnitudes, .. } if !magnitudes.leave_headroom => {
                return Err("a scale is too close to the largest f32".into());
            }
            WeightClass::Quantized { magnitudes, .. } if magnitudes.are_tiny && problem.x.dtype == DType::BF16 => {
                return Err("a sum could overflow before the weight's tiny scales".into());
            }
            WeightClass::Quantized { format, .. } => {
                check_groups("the weight's", format.group_size())?;
                super::require_gate_of_whole_strips(problem)?;
            }
        }
        Ok(Self { problem: *problem, gpu, half, bytes: false, strips: problem.parts() as u32, step: LINE_BYTES })
    }

    /// Those of `depths` that are of use. A copy that lands at once needs only one slot.
    pub(super) fn depths(&self, depths: RangeInclusive<u32>) -> RangeInclusive<u32> {
        if self.gpu.has_cp_async() { depths } else { 1..=1 }
    }

    pub(super) fn format(&self) -> Option<Format> {
        if let WeightClass::Quantized { format, .. } = self.problem.weight { Some(format) } else { None }
    }

    /// Whether a matrix instruction takes both operands as bytes.
    pub(super) fn has_byte_instruction(&self) -> bool {
        let is_fp8 = |dtype| self.gpu.has_fp8(dtype);
        let (x, element) = match self.problem.weight {
            WeightClass::Dense { matrix, .. } if matrix.dtype == DType::I8 => (self.problem.x.dtype, Element::Int(8)),
            WeightClass::Dense { matrix, .. } => (self.problem.x.dtype, Element::Float(matrix.dtype)),
            WeightClass::Quantized { format, .. } => (self.problem.x.dtype, format.element()),
        };
        let has_types = match element {
            Element::Int(bits) => x == DType::I8 || (is_fp8(x) && bits <= 4),
            Element::Float(dtype) | Element::Dense(dtype) => is_fp8(x) && is_fp8(dtype),
        };
        has_types && self.span() >= 32
    }

    pub(super) fn multiplies_fp8(&self) -> bool {
        self.bytes && self.problem.x.dtype != DType::I8
    }

    /// Rows of bytes go to shared memory in whole lines.
    pub(super) fn has_rows_of_bytes(&self) -> bool {
        self.problem.x.dtype.size() == 1 || self.borrowed().is_some_and(|matrix| matrix.dtype.size() == 1)
    }

    pub(super) fn is_legal(&self) -> bool {
        (!self.bytes || self.has_byte_instruction()) && (self.step == LINE_BYTES || !self.has_rows_of_bytes())
    }

    pub(super) fn steps(&self) -> u32 {
        (self.problem.k as u32).div_ceil(self.step)
    }

    /// The strips of the whole weight. A gate has as many as the rows that it multiplies.
    pub(super) fn all_strips(&self) -> usize {
        self.problem.outputs().div_ceil(STRIP_ROWS) * self.problem.parts()
    }

    /// The longest run of columns that never crosses a group or a step.
    pub(super) fn span(&self) -> u32 {
        let of_weight = self.format().and_then(|format| format.group_size());
        1 << ((of_weight.unwrap_or(0) | self.problem.x_group.unwrap_or(0)) as u32 | self.step).trailing_zeros()
    }

    pub(super) fn spans(&self) -> u32 {
        self.step / self.span()
    }

    pub(super) fn slot_bytes(&self) -> u32 {
        let group_bytes = self.format().map_or(0, |format| {
            let multiplier = format.super_group_size().map_or(0, |_| DType::F16.size());
            let types = [format.scale_type(), format.addend_type()].into_iter().flatten();
            types.map(|dtype| (dtype.size() + multiplier) as u32).sum::<u32>() + u32::from(format.is_asymmetric())
        });
        let row_bytes = self.step * self.problem.weight.bits() as u32 / 8 + self.spans() * group_bytes;
        (self.strips * STRIP_ROWS as u32 * row_bytes).next_multiple_of(LINE_BYTES)
    }

    /// The bytes that a token has in a step.
    pub(super) fn token_bytes(&self) -> u32 {
        self.step * self.problem.x.dtype.size() as u32
    }

    /// The instructions that widen a byte, as a multiple of those for the types that have one of their own.
    pub(super) fn widening(&self, byte: DType) -> f64 {
        let is_native = byte == DType::E5M2 || self.gpu.has_fp8(byte);
        if is_native && self.half == DType::F16 { 1.0 } else { 3.0 }
    }

    /// The instructions that decode 16 columns of a strip, as a multiple of those that int4 takes.
    pub(super) fn decoding(&self) -> f64 {
        match self.format() {
            _ if self.bytes => 0.5,
            None if self.problem.weight.bits() == 8 => 1.5 * self.borrowed().map_or(1.0, |it| self.widening(it.dtype)),
            None => 0.0,
            Some(format) if format.float_code().is_some() => 2.0,
            Some(format) => 1.0 + format.high_bits() as f64,
        }
    }

    /// Shared memory of at least `bytes` that lets no more than `blocks` share a multiprocessor.
    ///
    /// A launch that starts early goes wherever there is room. With room for more than it needs, or twice that, some
    /// multiprocessors get more than their share.
    pub(super) fn crowding_out(&self, bytes: u32, blocks: u32) -> u32 {
        let enough =
            (self.gpu.shared_bytes / (blocks + 1) + LINE_BYTES).saturating_sub(self.gpu.reserved_shared_bytes());
        if self.gpu.is_amd() { bytes } else { bytes.max(enough) }
    }

    pub(super) fn x_has_vectors(&self) -> bool {
        is_whole_vectors(&self.problem, &self.problem.x)
    }

    fn borrowed(&self) -> Option<&MatrixClass> {
        super::borrowed(&self.problem)
    }

    pub(super) fn weight_has_vectors(&self) -> bool {
        super::weight_has_vectors(&self.problem)
    }

    /// Adds the constants of a warp's rings to those of [`Self::describe_steps`].
    pub(super) fn describe(&self, source: Source, [depth, early]: [u32; 2], token_tiles: u32) -> Source {
        (self.describe_steps(source, early, token_tiles))
            .number("kDepth", depth)
            .number("kWeightSlotBytes", self.slot_bytes())
    }

    /// Adds the constants of a step, the format and the epilogue.
    ///
    /// `early` slots are asked for before x, which would queue behind more.
    pub(super) fn describe_steps(&self, source: Source, early: u32, token_tiles: u32) -> Source {
        let early = if self.borrowed().is_some() { 0 } else { early };
        let source = with_x_group(with_epilogue(source, &self.problem), self.problem.x_group);
        with_format(source, &self.problem.weight)
            .dtype("kX", self.problem.x.dtype)
            .dtype("kHalf", self.half)
            .flag("kBytes", self.bytes)
            .flag("kXVectors", self.x_has_vectors())
            .flag("kOwned", self.borrowed().is_none())
            .flag("kWeightVectors", self.weight_has_vectors())
            .number("kStrips", self.strips)
            .number("kEarly", early)
            .number("kStep", self.step)
            .number("kSpan", self.span())
            .number("kTokenFragments", token_tiles)
    }
}
