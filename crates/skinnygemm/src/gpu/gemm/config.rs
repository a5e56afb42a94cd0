//! The compile-time constants of the GEMM kernels, which those read as `C::kName`. `kernels/gemm/config.h` derives
//! more.

use super::element;
use super::requirements::{borrowed, weight_has_vectors};
use crate::dtype::DType;
use crate::jit::{Enumerator, constants};
use crate::ops::Problem;

constants! {
    /// What every GEMM kernel knows of its problem. Sizes, strides and the bias are arguments, which keeps kernels few.
    pub(crate) struct ProblemConstants {
        /// The type of x.
        kX: DType,
        /// The columns of x that share a scale, or 0 where a row has at most one.
        kXGroup: u32,
        /// Whether the weight is dense, or what kind of codes it has.
        kElement: Enumerator,
        /// The type of a dense weight or of float codes, and u8 for any other codes.
        kCode: DType,
        /// The bits of one element.
        kBits: u32,
        /// The columns of the weight that share a scale, or 0 where a row has one.
        kGroup: u32,
        /// The type of the weight's scales.
        kScale: DType,
        /// Whether a group has an integer zero point.
        kHasZeros: bool,
        /// Whether a group has an entry in the plane of offsets.
        kHasOffsets: bool,
        /// Whether those entries are real zero points, and not offsets.
        kRealZeros: bool,
        /// The type of those entries.
        kOffset: DType,
        /// The groups of a super-group, or 0 where there are none.
        kPerSuper: u32,
        /// Whether the weight is a `Weight`, which no kernel writes.
        kOwned: bool,
        /// Whether the rows of the weight are whole, aligned vectors of 16 bytes.
        kWeightVectors: bool,
        /// Whether x, the weight or the result may have a multiplier.
        kScaled: bool,
        /// Whether there may be an activation or a residual.
        kFused: bool,
        /// Whether the activation makes one output of two rows.
        kGated: bool,
        /// Whether those two are neighbours.
        kInterleaved: bool,
        /// How the kernel meets the pairs of a call on experts: see [`Form`](crate::ops::Form).
        kForm: Enumerator,
        /// The type of the result if that is FP8. Otherwise it is f32, and an argument has the real type.
        kByteOut: DType,
    }

    /// How the tile scheduler deals out the work.
    pub(crate) struct ScheduleConstants {
        /// The strips of 16 rows in a work tile. Both parts of a gated weight count.
        kTileStrips: u32,
        /// The tokens of a work tile.
        kTileTokens: u32,
        /// The chains of steps that a block sums apart from one another.
        kChains: u32,
        /// The teams of warps that take those chains side by side. Each has one, unless there is only one team.
        kTeams: u32,
        /// The most blocks of a cluster, which split K.
        kMostSplit: u32,
        /// Whether a cluster always has that many. Otherwise an argument says how many it has.
        kFixedSplit: bool,
        /// Whether a block may take several work tiles.
        kPersistent: bool,
        /// The order of the work tiles: see [`Raster`](super::scheduler::Raster).
        kRaster: Enumerator,
    }

    /// The main loop of a kernel that uses matrix instructions.
    pub(crate) struct MainloopConstants {
        /// Which kernel it is.
        kPipeline: Enumerator,
        /// The warps that multiply.
        kWarps: u32,
        /// The strips that each of those takes.
        kStrips: u32,
        /// The columns of a step, which is what one stage of a ring holds.
        kStep: u32,
        /// The columns of a span: the longest run that never crosses a group of the weight or of x, or a step.
        kSpan: u32,
        /// The stages of a ring of weights.
        kStages: u32,
        /// The stages of the weight that are asked for before x, and if possible before the grid dependency wait. x would
        /// queue behind more.
        kEarlyStages: u32,
        /// The 16-bit type that operands are dequantized to.
        kHalf: DType,
        /// Whether the operands of the matrix instruction are bytes instead.
        kBytes: bool,
        /// Where the scales of groups come in: see [`Scaling`](super::mainloop::Scaling).
        kScaling: Enumerator,
        /// Whether `kHalf` holds each scale exactly, so that rounding a weight is one 16-bit multiplication.
        kHalfScales: bool,
        /// Whether the rows of x are whole, aligned vectors of 16 bytes.
        kXVectors: bool,
        /// Whether one stride leads from each of those to the next.
        kXHasStride: bool,
    }

    pub(crate) struct SkinnyConstants {
        /// Whether `epilogue/usual.h` serves the call.
        kUsual: bool,
        /// The most tokens that a block finishes.
        kResultTokens: u32,
        /// Whether the pairs are those of one token, so that each is a tile and none has to be looked for.
        kLone: bool,
        /// Whether one token meets NF4, which each lane then multiplies in f32, with no matrix instruction.
        kScalar: bool,
        resident: ResidentConstants,
    }

    pub(crate) struct ResidentConstants {
        /// Whether a block of the skinny kernel has all of x in shared memory.
        kResident: bool,
        /// The steps of the prologue that it then fuses. The other constants describe x as those leave it.
        kNormalizes: bool,
        kQuantizes: bool,
        kGathers: bool,
        /// The types of the caller's x, of the gain, and of the scales that the quantizer finds.
        kGiven: DType,
        kGain: DType,
        kXScale: DType,
        /// Whether it finds one for all of x.
        kOneXScale: bool,
        /// The tokens that there is room for, which is a power of two.
        kResidentTokens: u32,
    }

    /// The kernels for many tokens. Only the warp-specialized one has more than the first.
    pub(crate) struct TileConstants {
        /// The tokens whose results pass through shared memory at a time.
        kChunkTokens: u32,
        /// The warps of the block beside `kWarps`: none, the producers alone, or their whole warpgroup.
        kProducerWarps: u32,
        /// The registers of a consumer's thread, once a producer warpgroup has handed its own over.
        kConsumerRegisters: u32,
        /// The registers that a thread of that warpgroup keeps.
        kProducerRegisters: u32,
        /// With the scaling in spans, how far the registers let the next span get. With 0 it is read during the
        /// scaling, with 1 during the products, and with 2 it is multiplied during the scaling.
        kLookahead: u32,
        /// Whether TMA stores the result.
        kTmaStores: bool,
    }

    /// What AMD's kernels have beside [`MainloopConstants`].
    pub(crate) struct AmdConstants {
        /// The parts of K that share the 16 rows and tokens of an instruction: see `pipeline/amd/operands.h`.
        kFold: u32,
        /// The neighbouring columns that one lane has.
        kRun: u32,
        /// The depth of the matrix instruction.
        kSlice: u32,
        /// The longest run of columns that never crosses a group of the weight, or a step. A span may be shorter.
        kGroupSpan: u32,
        /// Whether the rows of x and of a dense weight are whole aligned vectors, only contiguous, or strided.
        kXColumns: Enumerator,
        kWeightColumns: Enumerator,
    }

    /// The kernel that adds the sums of AMD's split of K.
    pub(crate) struct SplitConstants {
        kWarps: u32,
        kMostSplit: u32,
    }

    pub(crate) struct SimtConstants {
        kWarps: u32,
        /// The warps that share a strip, and split K.
        kStripWarps: u32,
        /// The tokens whose sums pass through shared memory at a time.
        kChunkTokens: u32,
        /// Whether a sum could overflow before the weight's tiny global scale, so that the weights must be shrunk.
        kShrinks: bool,
    }

    /// What that adds on AMD's GPUs.
    pub(crate) struct AmdSimtConstants {
        /// Whether the rows of x are whole, aligned vectors of 16 bytes.
        kXVectors: bool,
    }

    /// The kernels around a BLAS call.
    pub(crate) struct PanelConstants {
        kWarps: u32,
        /// The type of the panel that is filled, and whether it is that of x and not of the weight.
        kPanel: DType,
        kFillsX: bool,
    }
}

impl TileConstants {
    pub(crate) fn plain(chunk_tokens: u32) -> Self {
        Self {
            kChunkTokens: chunk_tokens,
            kProducerWarps: 0,
            kConsumerRegisters: 0,
            kProducerRegisters: 0,
            kLookahead: 0,
            kTmaStores: false,
        }
    }
}

impl ProblemConstants {
    pub(crate) fn of(problem: &Problem) -> Self {
        let (kind, code) = element::in_kernel(problem.weight.element());
        let format = problem.weight.format();
        let addend = format.and_then(|it| it.addend_type());
        Self {
            kX: problem.x.dtype,
            kXGroup: problem.x_group.unwrap_or(0) as u32,
            kElement: Enumerator("Element", kind),
            kCode: code,
            kBits: problem.weight.element().bits() as u32,
            kGroup: format.and_then(|it| it.group_size()).unwrap_or(0) as u32,
            kScale: format.and_then(|it| it.scale_type()).unwrap_or(DType::F16),
            kHasZeros: format.is_some_and(|it| it.is_asymmetric()),
            kHasOffsets: addend.is_some(),
            kRealZeros: format.is_some_and(|it| it.zero_type().is_some()),
            kOffset: addend.unwrap_or(DType::F16),
            kPerSuper: format.and_then(|it| it.groups_per_super()).unwrap_or(0) as u32,
            kOwned: borrowed(problem).is_none(),
            kWeightVectors: weight_has_vectors(problem),
            kScaled: problem.scaled,
            kFused: problem.fused,
            kGated: problem.gated,
            kInterleaved: problem.interleaved,
            kForm: Enumerator("Form", ["plain", "pairs", "summed", "sorted"][problem.form() as usize]),
            kByteOut: if problem.out.dtype.is_fp8() { problem.out.dtype } else { DType::F32 },
        }
    }
}
