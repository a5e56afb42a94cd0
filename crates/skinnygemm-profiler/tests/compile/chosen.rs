//! The kernels that the rules choose for a spread of problems.

use std::collections::HashSet;

use skinnygemm::DType::{self, *};
use skinnygemm::internal::code::{self, Source};
use skinnygemm::internal::decoder::{self, Action, Normalize, Rotary, TopK};
use skinnygemm::internal::planning::{Planner, Signature};
use skinnygemm::{Activation, Convert, Device, DynamicQuantize, Linear, Plan, Reduce, Target, Tensor, View, Weight};
use skinnygemm_profiler::bench::LAYER_SHAPES;
use skinnygemm_profiler::data;

/// Beside the benchmark's layers: small models, an output head, a router, and a K that leaves rows unaligned.
const OTHER_SHAPES: [[usize; 2]; 6] = [[576, 576], [1536, 576], [18944, 3584], [128256, 4096], [32, 8192], [2304, 771]];
pub const KINDS: [(DType, &str, bool); 27] = [
    (BF16, "int4", false),
    (F16, "int4-g32-asym", false),
    (BF16, "int4-g16-asym-sf32", false),
    (BF16, "int8", false),
    (F16, "int8-g128-asym-sf32", false),
    (BF16, "bf16", true),
    (F16, "f16", false),
    (F32, "int4", false),
    (BF16, "fp8", false),
    (F16, "nvfp4", false),
    (BF16, "int5-g32-sf16-of16", false),
    (BF16, "q4_k", false),
    (I8, "int4-asym", false),
    (E4M3FN, "int4", false),
    (E4M3FN, "fp8-b128-sf32", false),
    (E5M2FNUZ, "bf16", true),
    (E4M3FNUZ, "e4m3fnuz", false),
    (F32, "f32", true),
    (F16, "bf16", false),
    (F32, "q4_k", false),
    (F16, "q6_k", false),
    (BF16, "mxfp4", false),
    (BF16, "int2", false),
    (F16, "int3-asym", false),
    (BF16, "q3_k", false),
    (BF16, "nf4-g64-sf32", false),
    (BF16, "iq4_xs", false),
];

pub fn chosen(target: Target, (dtype, format, borrowed): (DType, &str, bool)) -> HashSet<Source> {
    let mut sources = HashSet::new();
    // The first kinds are the commonest, and get every shape.
    let sparseness =
        if KINDS[..2].iter().chain(&KINDS[5..6]).any(|kind| (kind.0, kind.1) == (dtype, format)) { 1 } else { 4 };
    let out = if dtype.size() == 1 { E4M3FN } else { dtype };
    for [n, k] in LAYER_SHAPES.into_iter().chain(OTHER_SHAPES).skip(2 % sparseness).step_by(sparseness) {
        for (m, out_dtype, kernel) in [
            (1, out, None),
            (8, out, None),
            (16, out, None),
            (32, out, None),
            (200, out, None),
            (1024, F16, None),
            (2048, F16, None),
            (4, out, Some("generic")),
        ] {
            let mut signature = Signature::new([m, n, k], [dtype, out_dtype], format.parse().unwrap());
            // A prefill adds its residual in the kernel.
            (signature.traits.borrowed, signature.traits.fused) = (borrowed, m == 1024);
            let plan = Planner { kernel, ..Planner::new(target) }.explain(&signature).unwrap();
            sources.extend(code::sources(&plan).iter().cloned());
            // Many installs of ROCm lack hipBLASLt.
            let next = plan.candidates.iter().find(|it| !it.starts_with("blas")).map(String::as_str);
            if plan.kernel == "blas" && target.to_string().starts_with("gfx") {
                let plan = Planner { kernel: next, ..Planner::new(target) }.explain(&signature).unwrap();
                sources.extend(code::sources(&plan).iter().cloned());
            }
        }
    }
    sources
}

/// Both projections of a layer of many small experts, and of one with a few large ones.
pub fn of_experts(target: Target) -> HashSet<Source> {
    let kinds = [
        (BF16, "int4", "none"),
        (BF16, "mxfp4", "interleaved"),
        (BF16, "bf16", "borrowed"),
        (E4M3FN, "fp8-b128-sf32", "x-g128"),
    ];
    let rare = [(F16, "q4_k", "invariant"), (F32, "int4", "none")];
    let mut sources = HashSet::new();
    for (i, (dtype, format, options)) in kinds.into_iter().chain(rare).enumerate() {
        let layers = [("top8-of-128", 2048, 768), ("top2-of-8", 4096, 14336)];
        for ((routes, hidden, inner), m) in layers
            .into_iter()
            .flat_map(|it| [1, 16, 64, 2048].map(|m| (it, m)))
            .skip(i % 3)
            .step_by(if i == 0 { 1 } else { 3 })
        {
            let of_down = options.replace("interleaved", "none");
            for (n, k, options) in [
                (2 * inner, hidden, format!("{options}+gated+{routes}")),
                (hidden, inner, format!("{of_down}+{routes}-pairs-sum")),
            ] {
                let plain = Signature::new(
                    [m, n, k],
                    [dtype, if dtype.size() == 1 { BF16 } else { dtype }],
                    format.parse().unwrap(),
                );
                let plan =
                    Planner::new(target).explain(&Signature { traits: options.parse().unwrap(), ..plain }).unwrap();
                sources.extend(code::sources(&plan).iter().cloned());
            }
        }
    }
    sources
}

/// Calls whose operands are loaded element by element, and groups that no matrix instruction takes.
pub fn of_awkward_calls(target: Target) -> skinnygemm::Result<HashSet<Source>> {
    let (tensor, mut plans) = (|dtype, shape: &[usize]| Tensor::zeros(dtype, shape, Device::Cpu), Vec::new());
    let values = data::tensor(&vec![0.5; 2048 * 1024], BF16, &[2048, 1024], Device::Cpu)?;
    for (dtype, format) in [(BF16, "bf16"), (BF16, "int4"), (E4M3FN, "fp8"), (F32, "int4-g20"), (F16, "int4-g7-asym")] {
        let weight = Weight::quantize(&values, format.parse()?)?;
        for m in [2, 16, 512] {
            let x = tensor(dtype, &[1024, m])?;
            plans.push(Linear::input(x.view().transposed()).weight(&weight).out_dtype(BF16).explain(Some(target))?);
        }
    }
    let (x, scales) = (tensor(I8, &[64, 1000])?, tensor(F32, &[64, 50])?);
    let (rows, columns) = (tensor(I8, &[2048, 1000])?, tensor(I8, &[1000, 2048])?);
    for weight in [rows.view(), columns.view().transposed()] {
        plans.push(Linear::input(&x).weight(weight).x_scale(&scales).out_dtype(BF16).explain(Some(target))?);
    }
    Ok(plans.iter().flat_map(code::sources).cloned().collect())
}

/// The small kernels between the linear calls of a decoder layer.
fn of_a_decoder(target: Target) -> skinnygemm::Result<Vec<Plan>> {
    let (tensor, explain) =
        (|dtype, shape: &[usize]| Tensor::zeros(dtype, shape, Device::Cpu), Action::Explain(target));
    let mut plans = Vec::new();
    for (dtype, size, normalizes) in [(BF16, 128, false), (F16, decoder::MOST_HEAD_SIZE, true)] {
        let (mut qkv, mut out) = (tensor(dtype, &[1, 3 * size])?, tensor(dtype, &[1, size])?);
        let (mut cache, table) = (tensor(dtype, &[2, 1, 1, 1, size])?, tensor(F32, &[1, 2, size / 2])?);
        let (x, gain, place) = (tensor(dtype, &[1, size])?, tensor(F32, &[size])?, tensor(I32, &[1])?);
        let rotary = Rotary {
            qkv: qkv.view_mut(),
            queries: out.view_mut(),
            cache: cache.view_mut(),
            table: table.view(),
            positions: place.view(),
            sequences: place.view(),
            norms: normalizes.then(|| ([gain.view(), gain.view()], 1e-6)),
        };
        plans.extend(decoder::rotary(rotary, explain)?);
        let norm =
            Normalize { x: x.view(), gain: gain.view(), eps: 1e-6, residual: Some(x.view()), out: out.view_mut() };
        plans.extend(decoder::rms_norm(norm, explain)?);
        let (mut ids, mut weights) = (tensor(I32, &[1, 8])?, tensor(F32, &[1, 8])?);
        let top_k = TopK { logits: x.view(), ids: ids.view_mut(), weights: weights.view_mut(), renormalizes: true };
        plans.extend(decoder::top_k(top_k, explain)?);
    }
    Ok(plans)
}

/// The kernels of the other operations, and of the options that the kinds above lack.
pub fn others(target: Target) -> skinnygemm::Result<HashSet<Source>> {
    let (tensor, target) = (|dtype, shape: &[usize]| Tensor::zeros(dtype, shape, Device::Cpu), Some(target));
    let (mut plans, scales): (Vec<Plan>, _) = (Vec::new(), tensor(F32, &[4096])?);
    let types: Vec<_> = DType::all().collect();
    for (i, &dtype) in types.iter().enumerate() {
        plans.push(Convert::cast(&tensor(dtype, &[8192, 4096])?, types[(i * 5 + 12) % types.len()]).explain(target)?);
    }
    for (dtype, other) in [(F16, E4M3FN), (BF16, I8), (F32, E5M2FNUZ)] {
        let x = tensor(dtype, &[8192, 4096])?;
        plans.push(Convert::fake_quantize(&x, 0.5, other).explain(target)?);
        plans.push(Convert::quantize(&x, &scales, other).explain(target)?);
        plans.push(DynamicQuantize::new(&x, "mxfp4".parse()?).explain(target)?);
        let (x, weight, groups) = (tensor(other, &[16, 4096])?, tensor(other, &[4096, 4096])?, tensor(F32, &[16, 32])?);
        plans.push(Linear::input(&x).weight(&weight).x_scale(&groups).weight_scale(&scales).explain(target)?);
    }
    // A weight of zeros would count as tiny, and go to the generic kernel.
    let values = data::tensor(&vec![0.5; 8192 * 1024], BF16, &[8192, 1024], Device::Cpu)?;
    let matrix_calls = [("int4", 1), ("int4", 64), ("int4", 2048), ("bf16", 16), ("bf16", 512)];
    for (format, m) in matrix_calls.into_iter().chain([("f32", 512), ("int4-g20", 64)]) {
        let (x, weight) = (tensor(BF16, &[m, 1024])?, Weight::quantize(&values, format.parse()?)?);
        let call = Linear::input(&x).weight(&weight);
        plans.extend([
            call.clone().activation(Activation::SwiGlu).explain(target)?,
            call.batch_invariant(true).explain(target)?,
        ]);
    }
    for (i, dtype) in [F32, F16, E4M3FN, F64, I32, U64].into_iter().enumerate() {
        let (x, start) =
            (tensor(dtype, &[8192, 4096])?, [Reduce::sum, Reduce::absmax, Reduce::mean, Reduce::min][i % 4]);
        plans.extend([start(x.view()).axes(&[0]).explain(target)?, start(x.view()).axes(&[1]).explain(target)?]);
    }
    // These make room for sums that could overflow. The means of the wide array take one launch, and the others two.
    for dtype in [BF16, F32, F64] {
        let (x, wide) = (tensor(dtype, &[8192, 4096])?, tensor(dtype, &[16, 1 << 20])?);
        plans.extend([Reduce::mean(&x).axes(&[0]).explain(target)?, Reduce::mean(&x).explain(target)?]);
        plans.push(Reduce::mean(&wide).axes(&[0]).explain(target)?);
    }
    // Each step of the prologue, fused wherever the target has room for it, and the norm alone.
    for (format, quantize_x, m) in
        [("int4", None, 1), ("bf16", None, 4), ("int8", Some("int8"), 1), ("fp8", Some("fp8-g128"), 2)]
    {
        let (x, gain) = (tensor(BF16, &[m, 1024])?, tensor(if m == 4 { F32 } else { BF16 }, &[1024])?);
        let weight = Weight::quantize(&values, format.parse()?)?;
        let call = quantize_x
            .map(str::parse)
            .transpose()?
            .into_iter()
            .fold(Linear::input(&x).weight(&weight), Linear::quantize_x);
        plans.push(call.rms_norm(&gain, 1e-6).kernel("skinny:prologue=1").explain(target)?);
    }
    for (m, dtype, format, options) in
        [(2, F16, "int4-g32-actorder", "none"), (64, BF16, "int4", "normed"), (64, F32, "f32", "normed")]
    {
        let signature =
            Signature { traits: options.parse()?, ..Signature::new([m, 4096, 4096], [dtype; 2], format.parse()?) };
        let kernel = (m <= 16).then_some("skinny:prologue=1");
        plans.push(Planner { kernel, ..Planner::new(target.expect("it was given")) }.explain(&signature)?);
    }
    plans.extend(of_a_decoder(target.expect("it was given"))?);
    let tiny = Weight::quantize(View::new(&[1e-30f32; 256], &[16, 16])?, "nvfp4".parse()?)?;
    plans.push(Linear::input(&tensor(BF16, &[4, 16])?).weight(&tiny).explain(target)?);
    Ok(plans.iter().flat_map(code::sources).cloned().chain(code::packing_sources()).collect())
}
