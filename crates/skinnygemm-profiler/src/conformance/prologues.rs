//! The cases in which something happens to x before it is multiplied: a norm, a quantizer or a gather.

use fastrand::Rng;
use skinnygemm::Activation;
use skinnygemm::DType::{self, *};

use super::guarded::pick;
use super::{Arrangement, Case, Fill, Multiplier, Norm};

fn normed(case: Case, dtype: DType) -> Case {
    Case { rms_norm: Some(Norm { dtype, arrangement: Arrangement::default(), eps: 1e-6 }), ..case }
}

fn quantized(case: Case, format: &str) -> Case {
    Case { quantize_x: Some(format.parse().expect("the suite names real formats")), ..case }
}

/// Each step that the skinny kernel fuses, alone and with the others. K ends within a chunk. Many tokens have
/// shorter rows, to fit the shared memory of any card.
pub fn fused() -> Vec<Case> {
    let case = |m, dtype, format| Case::new([m, 64, if m > 4 { 496 } else { 2352 }], dtype, format);
    let with_x = |x, case| Case { fill: Fill::Random { x, weight: 0.02 }, ..case };
    vec![
        normed(case(1, BF16, "int4"), BF16),
        normed(Case { activation: Some(Activation::SwiGlu), ..case(16, BF16, "bf16") }, F32),
        // Most of these squares are past the range of f16, and the next ones below it.
        normed(with_x(9000.0, case(3, F16, "int4-g32-asym")), F16),
        normed(with_x(1e-5, Case { x: Arrangement::padded(8), ..case(2, F16, "nvfp4") }), BF16),
        case(1, BF16, "int4-g32-actorder"),
        normed(case(5, F16, "int8-g64-actorder"), F16),
        quantized(case(1, BF16, "int8"), "int8"),
        quantized(case(3, F16, "fp8"), "fp8-tensor"),
        quantized(normed(case(7, BF16, "fp8-b128-sf32"), BF16), "fp8-g128"),
        quantized(normed(with_x(1e-12, case(2, BF16, "int4")), F16), "int8-g32-sbf16"),
        quantized(with_x(1e20, case(4, BF16, "bf16")), "e5m2-g256-se8m0"),
        normed(Case { fill: Fill::LastTokenNan, ..case(3, BF16, "mxfp4") }, BF16),
    ]
}

/// Norms that are a launch of their own: of many tokens, of long and short rows, of any strides, and before each other step.
pub fn norms() -> Vec<Case> {
    let strided =
        Norm { dtype: F16, arrangement: Arrangement { gap: 2, reversed: 1, ..Arrangement::default() }, eps: 0.0 };
    vec![
        normed(Case::new([40, 32, 1032], BF16, "int4"), F32),
        normed(Case { fill: Fill::Random { x: 9000.0, weight: 0.02 }, ..Case::new([20, 16, 512], F16, "f16") }, F16),
        normed(Case::new([2, 16, 33_000], BF16, "bf16"), BF16),
        normed(Case::new([3, 20, 1100], F32, "f32"), BF16),
        normed(Case::new([2, 5, 0], BF16, "bf16").with_bias(F32, &[5]), BF16),
        Case {
            rms_norm: Some(strided),
            leading: vec![2, 3],
            x: Arrangement::transposed(),
            ..Case::new([6, 16, 1301], BF16, "int4")
        },
        normed(
            Case { x_scale: Some(Multiplier::Groups(F32, 64)), ..Case::new([3, 16, 256], BF16, "int4-g32-actorder") },
            BF16,
        ),
        quantized(normed(Case::new([18, 16, 384], F16, "int8"), F16), "int8-tensor"),
    ]
}

/// So many rows that the call goes in pieces, which must share the scale of their normalized values.
pub fn in_pieces() -> Case {
    quantized(normed(Case::new([3000, 1, 4096], BF16, "int8"), BF16), "int8-tensor")
}

/// A random case with a norm, from a seed.
pub fn random(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed ^ 0x4042);
    let case = (seed * 50..).map(|seed| super::fusions::random(seed + 9000)).find(|case| case.dtype.size() > 1);
    let arrangement = if rng.bool() { Arrangement::default() } else { Arrangement::random(rng, true) };
    let norm = Norm { dtype: pick(rng, &[F16, BF16, F32]), arrangement, eps: pick(rng, &[1e-6, 1e-5, 0.25]) };
    Case { rms_norm: Some(norm), ..case.expect("the seeds have no end") }
}

/// Layers for blocks with several gangs. `n` is a multiple of 32, and leaves each multiprocessor several strips.
pub fn in_gangs(n: usize) -> Vec<Case> {
    let case = |m, format| Case { out_dtype: BF16, ..Case::new([m, n - 8, 656], BF16, format) };
    let gated = |case| Case { n, activation: Some(Activation::SwiGlu), ..case };
    vec![
        case(1, "int4").with_bias(BF16, &[n - 8]),
        gated(case(13, "nvfp4")),
        Case { out_dtype: F32, ..case(7, "bf16") },
        gated(normed(case(2, "int4-g32-actorder"), BF16)),
    ]
}
