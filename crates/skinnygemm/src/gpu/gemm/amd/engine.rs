//! The shape of a wave's work in one step of K. `kernels/pipeline/amd` is the device's side.

use crate::dtype::DType;
use crate::gpu::gemm::config::{AmdConstants, MainloopConstants};
use crate::gpu::gemm::element::Dequantizer;
use crate::gpu::gemm::mainloop::{Mainloop, Scaling};
use crate::gpu::gemm::requirements::{borrowed, weight_has_vectors};
use crate::gpu::gemm::shared_layout::{LINE_BYTES, VECTOR_BYTES};
use crate::jit::{Enumerator, Region, Source};
use crate::ops::MatrixClass;
use crate::target::Isa;
use crate::weight::{Element, STRIP_ROWS};

/// The tokens and the rows of a matrix instruction.
const SIDE: u32 = STRIP_ROWS as u32;
/// The only fold there is beside 1: four lanes load 64 adjacent bytes.
pub(crate) const FOLD: u32 = 4;
/// The operands of a span of one strip stay in registers while every token meets them.
const MOST_SPAN_REGISTERS: u32 = 32;

/// [`AmdConstants`] explains the fields, and the methods that have the names of constants.
#[derive(Clone, Copy)]
pub(crate) struct Engine {
    pub mainloop: Mainloop,
    pub fold: u32,
    /// The tokens of a work tile, which is a power of two.
    pub tokens: u32,
    pub stages: u32,
}

fn columns_of(matrix: &MatrixClass, has_vectors: bool) -> Enumerator {
    let rest = if matrix.has_contiguous_rows() { "contiguous" } else { "strided" };
    Enumerator("Columns", if has_vectors { "vectors" } else { rest })
}

impl Engine {
    /// All but the fold follows from the formats and the target, so both kernels sum a chain in the same order.
    pub(crate) fn new(mainloop: Mainloop, fold: u32, [strips, tokens, stages]: [u32; 3]) -> Self {
        let (problem, format) = (&mainloop.problem, mainloop.format());
        // code - zero would not fit a signed byte.
        let has_wide_zeros = format.is_some_and(|it| it.is_asymmetric() && it.element() == Element::Int(8));
        let bytes = mainloop.has_byte_instruction() && !has_wide_zeros;
        let has_groups = format.is_some_and(|it| it.group_size().is_some()) || problem.x_group.is_some();
        let in_spans = has_groups || bytes || mainloop.has_offsets() || mainloop.has_nf4();
        let scaling = if in_spans { Scaling::Spans } else { Scaling::Last };
        let it = Self { mainloop: Mainloop { bytes, scaling, strips, ..mainloop }, fold, tokens, stages };

        // A step is whole lines of x and of a dense weight, and gives each lane whole vectors of both.
        let narrowest = it.x_size().min(it.dense_size().unwrap_or(2));
        let of_lane = format.map_or(VECTOR_BYTES / narrowest, |it| VECTOR_BYTES * 8 / it.word_bits() as u32);
        let step = (LINE_BYTES / narrowest).max(of_lane * it.parts());
        Self { mainloop: Mainloop { step, ..it.mainloop }, ..it }
    }

    /// Whether a dense weight can go straight to registers. That has an order of summation of its own.
    pub(crate) fn may_fold(mainloop: &Mainloop) -> bool {
        mainloop.format().is_none() && mainloop.problem.x_group.is_none() && !mainloop.problem.invariant
    }

    /// The bytes of an element of x, as it is multiplied.
    pub(crate) fn x_size(&self) -> u32 {
        if self.mainloop.bytes { 1 } else { 2 }
    }

    fn dense_size(&self) -> Option<u32> {
        self.mainloop.format().is_none().then(|| self.mainloop.problem.weight.bits() as u32 / 8)
    }

    /// Whether the weight passes through LDS.
    pub(crate) fn stages_weight(&self) -> bool {
        self.dense_size().is_some() && self.fold == 1
    }

    /// The parts of K that different lanes have.
    fn parts(&self) -> u32 {
        self.mainloop.gpu.lane_groups() * self.fold
    }

    /// The instructions that one operand of the weight takes.
    pub(crate) fn terms(&self) -> u32 {
        if self.mainloop.has_nf4() { 3 } else { 1 }
    }

    pub(crate) fn span(&self) -> u32 {
        let most = MOST_SPAN_REGISTERS * 4 * self.parts() / (self.x_size() * self.terms());
        self.mainloop.span().min(1 << most.ilog2())
    }

    fn group_span(&self) -> u32 {
        let size = self.mainloop.format().and_then(|it| it.group_size()).unwrap_or(0);
        1 << (size as u32 | self.mainloop.step).trailing_zeros()
    }

    pub(crate) fn slice(&self) -> u32 {
        let Mainloop { gpu, bytes, .. } = self.mainloop;
        let usual = if bytes && matches!(gpu.isa(), Some(Isa::Cdna3 | Isa::Cdna4)) { 32 } else { 16 };
        let doubles = gpu.isa() == Some(Isa::Cdna4) && !self.mainloop.multiplies_fp8() && self.span() >= 2 * usual;
        usual << u32::from(doubles)
    }

    fn run(&self) -> u32 {
        match self.dense_size() {
            None => SIDE / self.parts(),
            Some(_) if self.parts() == 1 => SIDE,
            Some(size) if self.fold > 1 => VECTOR_BYTES / size,
            Some(size) => (VECTOR_BYTES / size.max(self.x_size())).min(self.span() / self.parts()),
        }
    }

    /// A lane's own columns of a step.
    pub(crate) fn lane_columns(&self) -> u32 {
        self.mainloop.step / self.parts()
    }

    pub(crate) fn fragments(&self) -> u32 {
        (self.tokens * self.fold).div_ceil(SIDE)
    }

    pub(crate) fn row_sets(&self) -> u32 {
        self.mainloop.strips * self.fold
    }

    /// A lane's results of one instruction.
    pub(crate) fn results(&self) -> u32 {
        SIDE * SIDE / self.mainloop.gpu.wave_lanes()
    }

    /// The spans of a step, or 0 where sums stay in the instruction to the end.
    pub(crate) fn scaled_spans(&self) -> u32 {
        if self.mainloop.scaling == Scaling::Spans { self.mainloop.step / self.span() } else { 0 }
    }

    /// The scales, zero points and so on that a lane loads for a step of one strip.
    pub(crate) fn fields(&self) -> u32 {
        let Some(format) = self.mainloop.format().filter(|it| it.group_size().is_some()) else { return 0 };
        let (entries, scaled) = (self.mainloop.step / self.group_span(), 1 + u32::from(self.mainloop.has_offsets()));
        let of_super = |size: usize| if size.is_multiple_of(self.mainloop.step as usize) { 1 } else { entries };
        entries * (scaled + u32::from(format.is_asymmetric())) + scaled * format.super_group_size().map_or(0, of_super)
    }

    /// The bytes of the elements of a step of a wave's strips.
    pub(crate) fn weight_bytes(&self) -> u32 {
        self.mainloop.strips * SIDE * self.mainloop.step * self.mainloop.problem.weight.bits() as u32 / 8
    }

    /// The instructions that load those and their fields.
    pub(crate) fn weight_loads(&self) -> u32 {
        if self.stages_weight() {
            return self.weight_bytes() / VECTOR_BYTES / self.mainloop.gpu.wave_lanes();
        }
        let format = self.mainloop.format();
        let bits = format.map_or(self.mainloop.problem.weight.bits(), |it| it.word_bits()) as u32;
        let planes = 1 + u32::from(format.is_some_and(|it| it.high_bits() > 0));
        self.row_sets() * (self.lane_columns() * bits / 8 / VECTOR_BYTES * planes + self.fields())
    }

    pub(crate) fn x_bytes(&self) -> u32 {
        self.tokens * self.mainloop.step * self.x_size()
    }

    /// A buffer of x with the scales of its groups, for each of `buffers`. Both regions have its pitch.
    pub(super) fn x_buffers(&self, start: u32, buffers: u32) -> [Region; 2] {
        let spans = self.mainloop.problem.x_group.map_or(0, |_| self.scaled_spans());
        let mut scales = Region::new(start + self.x_bytes(), [1, spans, self.fragments() * SIDE], 4);
        let x = Region::new(start, [buffers], (scales.end - start).next_multiple_of(LINE_BYTES));
        scales.pitches[0] = x.pitches[0];
        [x, scales]
    }

    /// The LDS that the weight of one wave takes.
    pub(super) fn slot_bytes(&self) -> u32 {
        if self.stages_weight() { self.weight_bytes() } else { 0 }
    }

    /// The loads with which each thread of `waves` brings a step of x.
    pub(crate) fn x_passes(&self, waves: u32) -> u32 {
        let threads = waves * self.mainloop.gpu.wave_lanes();
        let scales = self.mainloop.problem.x_group.map_or(0, |_| self.scaled_spans() * self.fragments() * SIDE);
        (self.x_bytes() / VECTOR_BYTES).div_ceil(threads) + scales.div_ceil(threads)
    }

    /// The registers that one of those fills. Strided elements have one each.
    pub(super) fn x_pass_registers(&self) -> u32 {
        VECTOR_BYTES / if self.mainloop.problem.x.has_contiguous_rows() { 4 } else { self.x_size() }
    }

    /// A little more than a thread needs in order not to spill, beside those that bring x: its sums, the weights in
    /// flight, the operands of a batch, and what the format adds.
    pub(super) fn registers(&self) -> u32 {
        let (it, sets, lanes) = (&self.mainloop, self.row_sets(), self.mainloop.gpu.wave_lanes());
        let words = self.lane_columns() * it.problem.weight.bits() as u32 / 32;
        let weights = match it.format() {
            Some(_) => self.stages * sets * (words + self.fields()) + sets * (2 + 2 * self.fields()),
            None if self.fold > 1 => sets * (self.stages * words + 4),
            None => sets * words + self.weight_bytes() / lanes / 4 * 7 / 4,
        };
        let unit =
            if self.scaled_spans() > 0 { self.span() / self.parts() } else { self.slice() * self.fold / self.parts() };
        // CDNA 2 multiplies in f32.
        let size = if it.gpu.isa() == Some(Isa::Cdna2) && !it.bytes { 4 } else { self.x_size() };
        let batch = unit.max(VECTOR_BYTES / self.x_size()) * size / 4;
        let is_as_loaded = matches!(it.dequantizer(), Dequantizer::Dense(dtype) if dtype.size() as u32 == size);
        let operands = batch * (1 + if is_as_loaded { 0 } else { sets * self.terms() });
        let partial = (sets * self.terms() + u32::from(it.has_offsets())) * self.results() * self.scaled_spans().min(2);
        let of_x_scales = it.problem.x_group.map_or(0, |_| 2 * self.results());
        let gathers = if it.problem.x.has_contiguous_rows() && self.weight_is_contiguous() { 0 } else { 48 };
        let rest = if self.stages_weight() || it.gpu.isa() == Some(Isa::Rdna3) { 32 } else { 16 };
        sets * self.fragments() * self.results() + weights + operands + partial + of_x_scales + gathers + rest
    }

    fn weight_is_contiguous(&self) -> bool {
        borrowed(&self.mainloop.problem).is_none_or(MatrixClass::has_contiguous_rows)
    }

    /// The blocks of `waves` that one multiprocessor holds at once.
    pub(super) fn room(&self, waves: u32, registers: u32, lds_bytes: u32) -> u32 {
        const SIMDS: u32 = 4;
        let gpu = &self.mainloop.gpu;
        let by_registers = gpu.registers() / SIMDS / gpu.wave_lanes() / registers.next_multiple_of(8);
        let of_simd = by_registers.min(if gpu.warps_per_wave() > 1 { 8 } else { 16 });
        let fits = registers <= crate::target::Gpu::MOST_THREAD_REGISTERS && lds_bytes <= gpu.block_shared_bytes(1);
        if fits { (of_simd * SIMDS / waves).min(gpu.shared_bytes / lds_bytes.max(1)).min(gpu.most_blocks()) } else { 0 }
    }

    pub(super) fn source(&self, [header, function, pipeline]: [&'static str; 3], waves: u32) -> Source {
        let (it, warps) = (&self.mainloop, waves * self.mainloop.gpu.warps_per_wave());
        let owned = crate::ops::Matrix::row_major(0, DType::F16, 1, 0).class();
        let own = AmdConstants {
            kFold: self.fold,
            kRun: self.run(),
            kSlice: self.slice(),
            kGroupSpan: self.group_span(),
            kXColumns: columns_of(&it.problem.x, it.x_has_vectors()),
            kWeightColumns: columns_of(borrowed(&it.problem).unwrap_or(&owned), weight_has_vectors(&it.problem)),
        };
        let shared = MainloopConstants { kSpan: self.span(), ..it.constants(pipeline, [warps, self.stages, 0]) };
        Source::new(header, function, "GemmArgs", warps).with(shared).with(own)
    }
}
