//! The problems of a sweep. Those of the benchmark's shapes are held out: they judge a fit, and have no part in it.

use skinnygemm::DType::{self, *};
use skinnygemm::internal::planning::Signature;
use skinnygemm::{Element, Result};

use crate::bench::LAYER_SHAPES;

/// Layers of open models from 0.5 to 70 billion parameters, and shards of them, as N and K.
#[rustfmt::skip]
const SHAPES: [[usize; 2]; 30] = [
    [3584, 3584], [2048, 8192], [15360, 5120], [1024, 4096], [3584, 18944], [3072, 2048], [22016, 4096], [576, 1536],
    [5120, 5120], [1536, 7168], [10240, 8192], [8192, 1024], [4096, 11008], [4608, 3584], [37888, 3584], [512, 7168],
    [7168, 5120], [2048, 2048], [16384, 2048], [896, 4864], [5120, 13824], [12288, 4096], [2880, 4096], [27648, 5120],
    [8192, 3584], [128, 4096], [7168, 2048], [8192, 8192], [5120, 3072], [49152, 2048],
];

/// The type of x, the format and the options.
type Kind = (DType, &'static str, &'static str);

/// The benchmark has these. Each shape gets a third of them, and the first, which is the most used.
const COMMON: [Kind; 9] = [
    (BF16, "int4", "none"),
    (BF16, "fp8", "none"),
    (BF16, "bf16", "borrowed"),
    (BF16, "mxfp4", "none"),
    (BF16, "int8", "none"),
    (E4M3FN, "fp8-tensor-sf32", "scales"),
    (BF16, "nvfp4", "none"),
    (BF16, "bf16", "none"),
    (E4M3FN, "fp8", "borrowed+scales"),
];

/// Each shape gets one of these.
const OTHERS: [Kind; 13] = [
    (F16, "int4-g32-asym", "none"),
    (BF16, "q4_k", "none"),
    (BF16, "int4", "gated"),
    (I8, "int8", "row-scales"),
    (BF16, "int4-sf16", "bias"),
    (E4M3FN, "fp8-b128-sf32", "x-g128"),
    (BF16, "q6_k", "none"),
    (BF16, "bf16", "fused"),
    (BF16, "int4", "invariant"),
    (F32, "int4", "none"),
    (E4M3FN, "int4", "row-scales"),
    (BF16, "fp8", "borrowed+scales"),
    (F32, "f32", "none"),
];

/// Every other shape gets one of these.
const NORMED: [Kind; 4] =
    [(BF16, "int4", "normed"), (BF16, "int4", "gated+normed"), (BF16, "bf16", "normed"), (BF16, "mxfp4", "normed")];
const NORMED_BATCHES: [usize; 5] = [1, 2, 4, 8, 16];

/// Layers take turns at these.
const BATCHES: [[usize; 8]; 3] =
    [[1, 8, 16, 32, 64, 128, 256, 2048], [1, 4, 16, 24, 64, 96, 512, 1024], [1, 8, 12, 32, 48, 192, 384, 2048]];
const HELD_OUT_BATCHES: [usize; 7] = [1, 8, 16, 32, 64, 256, 2048];

/// Expert layers of open models, and shards of them: the experts, a token's choices, and the hidden and inner sizes.
#[rustfmt::skip]
const EXPERT_LAYERS: [[usize; 4]; 9] = [
    [64, 8, 2048, 1024], [160, 8, 5120, 384], [16, 2, 4096, 6400], [32, 8, 1024, 512], [96, 8, 3072, 1536],
    [384, 8, 7168, 256], [60, 4, 2048, 1408], [16, 1, 5120, 4096], [128, 6, 2688, 1856],
];

/// Each expert layer gets the first, and two of the others.
const EXPERT_KINDS: [Kind; 7] = [
    (BF16, "int4", "none"),
    (BF16, "mxfp4", "none"),
    (BF16, "fp8", "none"),
    (BF16, "bf16", "none"),
    (BF16, "mxfp4", "none"),
    (E4M3FN, "fp8-b128-sf32", "x-g128"),
    (BF16, "fp8-b128-sf32", "none"),
];
const EXPERT_BATCHES: [[usize; 7]; 2] = [[1, 4, 16, 64, 256, 1024, 2048], [1, 2, 8, 16, 32, 128, 512]];

/// For each projection of an expert layer, its calls.
fn expert_layers() -> Vec<Result<Vec<Signature>>> {
    let mut layers = Vec::new();
    for (i, [experts, top_k, hidden, inner]) in EXPERT_LAYERS.into_iter().enumerate() {
        for (j, kind) in [0, 1 + i % 3 * 2, 2 + (i + i / 3) % 3 * 2].into_iter().enumerate() {
            let ((dtype, format, options), routes) = (EXPERT_KINDS[kind], format!("top{top_k}-of-{experts}"));
            for (n, k, more) in
                [(2 * inner, hidden, format!("gated+{routes}")), (hidden, inner, format!("{routes}-pairs-sum"))]
            {
                let call = |m| signature([m, n, k], dtype, format, &format!("{options}+{more}"));
                layers.push(EXPERT_BATCHES[(i + j) % 2].into_iter().map(call).collect());
            }
        }
    }
    layers
}

/// Whether a problem is kept out of the fit.
pub fn is_held_out(call: &Signature) -> bool {
    LAYER_SHAPES.contains(&[call.sizes[1], call.sizes[2]])
}

/// How often a problem counts in a fit. Most users have int4 weights, and most calls have one token.
pub(super) fn weight(call: &Signature) -> f64 {
    let doubled = |is_common| if is_common { 2.0 } else { 1.0 };
    doubled(call.format.element() == Element::Int(4)) * doubled(call.sizes[0] == 1)
}

pub(super) fn signature(sizes: [usize; 3], dtype: DType, format: &str, options: &str) -> Result<Signature> {
    let call = Signature::new(sizes, [dtype, crate::data::wide_type(dtype)], format.parse()?);
    Signature { traits: options.parse()?, ..call }.canonical()
}

/// For each weight, its calls.
pub(super) fn layers() -> Result<Vec<Vec<Signature>>> {
    let calls = |[n, k]: [usize; 2], (dtype, format, options): Kind, batches: &[usize]| -> Result<Vec<_>> {
        batches.iter().map(|&m| signature([m, n, k], dtype, format, options)).collect()
    };
    let mut layers = Vec::new();
    for (i, shape) in SHAPES.into_iter().enumerate() {
        // The turn also moves on with each third shape, so that no kind keeps to one size of layer.
        let first = (i + i / 3) % 3 * 3;
        let kinds = COMMON[first..first + 3].iter().copied().chain([OTHERS[i % OTHERS.len()]]);
        let kinds = kinds.chain((first > 0).then_some(COMMON[0]));
        layers.extend(kinds.enumerate().map(|(j, kind)| calls(shape, kind, &BATCHES[(i / 3 + j) % 3])));
    }
    for (i, shape) in SHAPES.into_iter().enumerate().step_by(2) {
        layers.push(calls(shape, NORMED[i / 2 % NORMED.len()], &NORMED_BATCHES));
    }
    layers.extend(LAYER_SHAPES.map(|shape| calls(shape, NORMED[0], &NORMED_BATCHES)));
    layers.extend(LAYER_SHAPES.into_iter().flat_map(|shape| COMMON.map(|kind| calls(shape, kind, &HELD_OUT_BATCHES))));
    expert_layers().into_iter().chain(layers).collect()
}
