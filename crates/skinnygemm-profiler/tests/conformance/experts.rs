//! Faults that other libraries' expert layers have had, each with its right value, for few tokens and for many.

use skinnygemm::DType::{BF16, F16, F32, I8};
use skinnygemm::{
    Activation, Allocator, Device, ErrorKind, Experts, GroupedLinear, Linear, Result, Scratch, Stream, Swiglu, Tensor,
    Weight,
};
use skinnygemm_profiler::bench::random_weight;
use skinnygemm_profiler::data::{narrow, normal_values, tensor, values};

/// Each with whether it needs gigabytes.
#[allow(clippy::type_complexity, reason = "a table")]
pub const TESTS: [(&str, fn(Device) -> Result<()>, bool); 8] = [
    ("experts_that_are_not_named_add_nothing", ids_choose_the_experts, false),
    ("experts_weigh_once", the_routers_weight_counts_once, false),
    ("experts_have_their_own_activation", activations_differ, false),
    ("experts_sum_in_f32", terms_add_up_in_f32, false),
    ("experts_are_batch_invariant", tokens_keep_their_bits, false),
    ("experts_of_a_stack_are_weights", a_stack_keeps_its_values, false),
    ("experts_refuse_before_they_write", a_refused_call_writes_nothing, false),
    ("experts_past_32_bits", experts_past_32_bits, true),
];

/// Gives scratch memory that is full of NaN.
struct Poisoned;

// SAFETY: a tensor is aligned, and on a GPU freeing it waits for the work that uses it.
unsafe impl Allocator for Poisoned {
    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Scratch> {
        let tensor = Tensor::from_slice(&vec![0xffu8; bytes], &[bytes], stream.device())?;
        Ok(Scratch::new(tensor.view().as_raw(), tensor))
    }
}

/// A layer whose tokens have one column, which is all that these faults need.
#[derive(Clone, Copy)]
struct Layer<'a> {
    x: f32,
    /// For each expert, the rows of `gate_up`, and the one row of `down`.
    experts: &'a [(&'a [f32], &'a [f32])],
    activation: Activation,
    down_bias: Option<&'a [f32]>,
    map: Option<&'a [i32]>,
    on_input: bool,
}

impl Layer<'_> {
    /// Every token has this routing, and must get `expected` from every kernel.
    fn gives(&self, ids: &[i32], weights: &[f32], expected: f32, device: Device) -> Result<()> {
        let (count, (ups, downs)) = (self.experts.len(), self.experts.iter().copied().unzip::<_, _, Vec<_>, Vec<_>>());
        let gate_up = tensor(&ups.concat(), BF16, &[count, ups[0].len(), 1], device)?;
        let down = tensor(&downs.concat(), BF16, &[count, 1, downs[0].len()], device)?;
        let bias = self.down_bias.map(|bias| tensor(bias, BF16, &[count, 1], device)).transpose()?;
        let map = self.map.map(|map| Tensor::from_slice(map, &[map.len()], device)).transpose()?;
        for m in [1, 3, 40] {
            let (x, shape) = (tensor(&vec![self.x; m], BF16, &[m, 1], device)?, [m, ids.len()]);
            let routing =
                (Tensor::from_slice(&ids.repeat(m), &shape, device)?, tensor(&weights.repeat(m), F32, &shape, device)?);
            let mut call =
                Experts::input(&x).stacks(&gate_up, &down).routing(&routing.0, &routing.1).allocator(&Poisoned);
            call = map.iter().fold(bias.iter().fold(call, Experts::down_bias), Experts::expert_map);
            call = call.activation(self.activation).weights_on_input(self.on_input);
            for (kernel, call) in on_every_kernel(&call)? {
                let mut out = tensor(&vec![f32::NAN; m], BF16, &[m, 1], device)?;
                call.run_into(&mut out)?;
                assert_eq!(values(&out)?, vec![narrow(expected, BF16); m], "{kernel}, M = {m}, ids {ids:?}");
            }
        }
        Ok(())
    }
}

fn on_every_kernel<'a>(call: &Experts<'a>) -> Result<Vec<(&'static str, Experts<'a>)>> {
    let plan = call.explain(None)?;
    let named = [plan.kernel]
        .into_iter()
        .chain(plan.rejected.iter().map(|it| it.kernel))
        .map(|name| (name, call.clone().kernel(name)));
    Ok(named.filter(|(_, call)| !call.explain(None).is_err_and(|it| it.kind() == ErrorKind::Declined)).collect())
}

/// With an x of 1, its experts give 2, 12 and 40.
const THREE: Layer<'static> = Layer {
    x: 1.0,
    experts: &[(&[1.0], &[2.0]), (&[3.0], &[4.0]), (&[5.0], &[8.0])],
    activation: Activation::Relu,
    down_bias: None,
    map: None,
    on_input: false,
};

fn ids_choose_the_experts(device: Device) -> Result<()> {
    THREE.gives(&[1, -1], &[0.5, 0.5], 6.0, device)?;
    THREE.gives(&[-1, 3], &[0.5, f32::NAN], 0.0, device)?;
    THREE.gives(&[2, 2], &[0.25, 0.75], 40.0, device)?;
    Layer { map: Some(&[-1, -1, 0, 1]), ..THREE }.gives(&[-1, 0, 2], &[1.0; 3], 2.0, device)?;
    // Two ranks have two experts each, and add up to 2 + 40.
    let [low, high] = [&THREE.experts[..2], &THREE.experts[1..]].map(|experts| Layer { experts, ..THREE });
    Layer { map: Some(&[0, 1, -1, -1]), ..low }.gives(&[0, 3], &[1.0; 2], 2.0, device)?;
    Layer { map: Some(&[-1, -1, 0, 1]), ..high }.gives(&[0, 3], &[1.0; 2], 40.0, device)?;
    let experts: [(&[f32], &[f32]); 3] = [THREE.experts[0], (&[f32::NAN], &[f32::NAN]), THREE.experts[2]];
    Layer { experts: &experts, ..THREE }.gives(&[0, 2, 0], &[1.0; 3], 44.0, device)
}

fn the_routers_weight_counts_once(device: Device) -> Result<()> {
    let unit = Layer { x: 2.0, experts: &[(&[1.0, 1.0], &[1.0])], activation: Activation::SwiGlu, ..THREE };
    unit.gives(&[0], &[0.5], 1.7616, device)?;
    Layer { on_input: true, ..unit }.gives(&[0], &[0.5], 0.731, device)?;
    let biased = Layer { experts: &[(&[0.0], &[0.0]), (&[0.0], &[0.0])], down_bias: Some(&[4.0, 8.0]), ..THREE };
    biased.gives(&[0, 1], &[0.75, 0.25], 5.0, device)?;
    Layer { on_input: true, ..biased }.gives(&[0, 1], &[0.75, 0.25], 12.0, device)
}

fn activations_differ(device: Device) -> Result<()> {
    let plain = Layer { experts: &[(&[8.0, -9.0], &[1.0])], activation: Activation::SwiGlu, ..THREE };
    plain.gives(&[0], &[1.0], -71.98, device)?;
    let clamped = Swiglu { alpha: 1.702, beta: 1.0, limit: Some(7.0), interleaved: true };
    Layer { activation: clamped.into(), ..plain }.gives(&[0], &[1.0], -42.0, device)?;
    Layer { activation: Activation::Relu2, ..THREE }.gives(&[1], &[1.0], 36.0, device)?;
    // Padding must not move the end of a gate of three rows. Expert e passes on output e.
    let rows = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    let experts: [(&[f32], &[f32]); 3] =
        [(&rows, &[1.0, 0.0, 0.0]), (&rows, &[0.0, 1.0, 0.0]), (&rows, &[0.0, 0.0, 1.0])];
    for (id, gate) in (0..).zip([1f32, 2.0, 3.0]) {
        Layer { experts: &experts, ..plain }.gives(
            &[id],
            &[1.0],
            (gate + 3.0) * gate / (1.0 + (-gate).exp()),
            device,
        )?;
    }
    Ok(())
}

fn terms_add_up_in_f32(device: Device) -> Result<()> {
    let layer = Layer { experts: &[(&[16.0], &[16.0]), (&[1.0], &[1.0]), (&[1.0], &[1.0])], ..THREE };
    layer.gives(&[0, 1, 2], &[1.0; 3], 258.0, device)
}

fn random_stack(count: usize, [n, k]: [usize; 2], format: &str, device: Device) -> Result<Weight> {
    let dense = tensor(&normal_values(count * n * k, 0.05, BF16, n as u64), BF16, &[count, n, k], Device::Cpu)?;
    Weight::quantize(&dense, format.parse()?)?.to_device(device)
}

fn tokens_keep_their_bits(device: Device) -> Result<()> {
    let is_slow = matches!(device, Device::HostModel(_));
    let (most, top_k, batches): (_, _, &[usize]) =
        if is_slow { (20, 2, &[1, 5]) } else { (700, 4, &[1, 2, 7, 16, 17, 64, 300]) };
    let kinds = [
        ("int4", 640, 272, None),
        ("bf16", 64, 4096, None),
        ("q4_k", 256, 256, None),
        ("fp8-b128", 256, 384, Some("fp8-g128")),
    ];
    for (format, hidden, inner, quantize_x) in kinds.into_iter().take(if is_slow { 1 } else { 4 }) {
        let (gate_up, down) =
            (random_stack(5, [2 * inner, hidden], format, device)?, random_stack(5, [hidden, inner], format, device)?);
        let (rng, bias) = (
            &mut fastrand::Rng::with_seed(1),
            tensor(&normal_values(5 * hidden, 1.0, F32, 2), F32, &[5, hidden], device)?,
        );
        let x = tensor(&normal_values(most * hidden, 1.0, BF16, 3), BF16, &[most, hidden], device)?;
        let ids =
            Tensor::from_slice(&Vec::from_iter((0..most * top_k).map(|_| rng.i32(-1..5))), &[most, top_k], device)?;
        let (weights, quantize_x) = (
            tensor(&normal_values(most * top_k, 1.0, F32, 4), F32, &[most, top_k], device)?,
            quantize_x.map(str::parse).transpose()?,
        );
        let call = |first: usize, m: usize| {
            let [x, ids, weights] = [&x, &ids, &weights]
                .map(|it| it.strided(&[m, it.shape()[1]], &[it.shape()[1] as isize, 1], first * it.shape()[1]));
            let call = Experts::input(x?).stacks(&gate_up, &down).routing(ids?, weights?).down_bias(&bias);
            Ok::<_, skinnygemm::Error>(
                quantize_x.into_iter().fold(call.out_dtype(F32).batch_invariant(true), Experts::quantize_x),
            )
        };
        let whole = call(0, most)?.run()?.to_bytes()?;
        for &m in batches {
            let first = (most - m) / 3;
            // Each kernel of a CPU has an order of its own.
            for (kernel, call) in
                on_every_kernel(&call(first, m)?)?.into_iter().take(if device == Device::Cpu { 1 } else { 9 })
            {
                assert!(
                    call.run()?.to_bytes()? == whole[first * hidden * 4..][..m * hidden * 4],
                    "{format}, {kernel}, M = {m}"
                );
            }
        }
    }
    Ok(())
}

fn a_stack_keeps_its_values(device: Device) -> Result<()> {
    let x = tensor(&normal_values(256, 1.0, BF16, 1), BF16, &[1, 256], device)?;
    for format in ["bf16", "int4", "nvfp4", "q6_k", "fp8-b128"] {
        let stack = random_stack(3, [40, 256], format, device)?;
        let (all, last) = (stack.dequantize()?, stack.expert(2)?);
        let experts = (0..3).map(|i| stack.expert(i)).collect::<Result<Vec<_>>>()?;
        assert_eq!((stack.experts(), stack.shape(), last.experts()), (Some(3), [40, 256], None));
        assert_eq!(last.dequantize()?, all[2 * 40 * 256..], "{format}");
        for same in
            [Weight::stack(&experts)?, stack.to_device(Device::Cpu)?, Weight::from_bytes(&stack.to_bytes()?, device)?]
        {
            assert_eq!((same.format(), same.experts(), same.dequantize()?), (stack.format(), Some(3), all.clone()));
        }
        let halves = [stack.narrow(0, 0, 13)?, stack.narrow(0, 13, 27)?];
        assert_eq!(Weight::concat(&halves)?.dequantize()?, all, "{format}");
        let alone = Weight::from_bytes(&last.to_bytes()?, device)?;
        let [in_place, copied] = [&last, &alone].map(|weight| Linear::input(&x).weight(weight).run()?.to_bytes());
        assert_eq!(in_place?, copied?, "{format}");
    }
    let (stack, codes_and_scales) = (random_stack(16, [96, 384], "int4", device)?, 16 * 96 * (384 / 2 + 3 * 2));
    assert!(stack.nbytes() * 100 <= codes_and_scales * 105);
    Ok(())
}

fn a_refused_call_writes_nothing(device: Device) -> Result<()> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(dtype, shape, device);
    let (x, ids, weights) = (zeros(BF16, &[2, 32])?, zeros(skinnygemm::DType::I32, &[2, 3])?, zeros(F32, &[2, 3])?);
    let (gate_up, down) = (random_stack(4, [32, 32], "int4", device)?, random_stack(4, [32, 16], "int4", device)?);
    let (fewer, matrix) =
        (random_stack(3, [32, 16], "int4", device)?, random_weight(32, 32, "int4".parse()?, BF16)?.to_device(device)?);
    let (wide, bytes, long) = (zeros(BF16, &[2, 48])?, zeros(I8, &[2, 32])?, zeros(F32, &[2, 4])?);
    let call = |x, gate_up, down, ids, weights| Experts::input(x).stacks(gate_up, down).routing(ids, weights);
    let right = call(&x, &gate_up, &down, &ids, &weights);
    for (call, cause) in [
        (call(&wide, &gate_up, &down, &ids, &weights), "x [2, 48] has K = 48 but gate_up [4, 32, 32] has K = 32"),
        (call(&bytes, &gate_up, &down, &ids, &weights), "x is i8"),
        (call(&x, &matrix, &down, &ids, &weights), "gate_up must be a stack"),
        (call(&x, &gate_up, &fewer, &ids, &weights), "down is [3, 32, 16], but"),
        (call(&x, &gate_up, &down, &weights, &weights), "ids is f32"),
        (call(&x, &gate_up, &down, &ids, &long), "weights has shape [2, 4]"),
        (right.clone().activation(Activation::Relu), "it must be [4, N, 32]"),
        (right.clone().activation(Swiglu { limit: Some(-1.0), ..Swiglu::default() }.into()), "a limit must be above 0"),
        (right.clone().down_bias(&x), "down_bias has shape [2, 32]; it must be [4, 32]"),
        (right.clone().expert_map(&ids), "expert_map has shape [2, 3]"),
        (right.clone().residual(&wide), "residual has shape [2, 48]"),
        (right.clone().quantize_x("int4".parse()?), "quantize_x is"),
        (right.clone().kernel("generic;none"), "unknown kernel"),
    ] {
        let mut out = tensor(&[7.0; 64], BF16, &[2, 32], device)?;
        let message = call.run_into(&mut out).expect_err(cause).to_string();
        assert!(message.starts_with("experts: ") && message.contains(cause), "{message}");
        assert_eq!(values(&out)?, [7.0; 64], "{cause}");
    }
    assert!(Linear::input(&x).weight(&gate_up).run().is_err_and(|it| it.to_string().contains("is a stack")));
    assert!(
        Weight::stack([&matrix, &down.expert(0)?])
            .is_err_and(|it| it.to_string().contains("the same shape and format"))
    );
    Ok(())
}

/// Experts that lie 2²³ elements apart, of which only the last is not zero.
fn experts_past_32_bits(device: Device) -> Result<()> {
    let mut buffer = Tensor::zeros(F16, &[(1 << 31) + 1024], device)?;
    let ones = |shape: [usize; 2]| tensor(&vec![1.0; shape[0] * shape[1]], F16, &shape, device);
    Linear::input(&ones([16, 1])?).weight(&ones([64, 1])?).run_into(buffer.strided_mut(
        &[16, 64],
        &[64, 1],
        1 << 31,
    )?)?;
    let stack = buffer.strided(&[257, 16, 64], &[1 << 23, 64, 1], 0)?;
    for m in [1, 40] {
        let (x, ids) = (ones([m, 64])?, Tensor::from_slice(&vec![256; m], &[m, 1], device)?);
        let call = GroupedLinear::input(&x).stack(stack.clone(), &ids);
        for candidate in call.explain(None)?.candidates.iter().step_by(17).map(String::as_str).chain(["generic"]) {
            assert_eq!(values(&call.clone().kernel(candidate).run()?)?, vec![64.0; m * 16], "{candidate}");
        }
    }
    Ok(())
}
