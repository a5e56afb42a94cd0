//! Stacks, the operations on them, and the experts of a model.

use std::ffi::CString;
use std::{fs, ptr};

use fastrand::Rng;
use skinnygemm::DType::*;
use skinnygemm_c::*;

use crate::arrays::{Array, integers};
use crate::linear::list;
use crate::{CPU, args, lent, made, ok, refused, text};

const EXPERTS: usize = 3;
const TOP_K: usize = 2;

/// Holds small integers exactly. It is made of single weights, which are freed.
fn packed_stack(values: &[f64], [n, k]: [usize; 2]) -> *mut sg_weight {
    let scales = Array::dense(F32, &[n], &vec![1.0; n]);
    let pack = |values| {
        let codes = Array::dense(I8, &[n, k], values);
        let args = args!(sg_codes_args { codes: codes.at(), format: c"int4-channel".as_ptr(), scales: scales.at() });
        made(|to| unsafe { sg_weight_from_codes(&args, to) }).cast_const()
    };
    let singles = Vec::from_iter(values.chunks(n * k).map(pack));
    let stack = made(|to| unsafe { sg_weight_stack(singles.as_ptr(), singles.len(), to) });
    singles.iter().for_each(|it| unsafe { sg_weight_free(it.cast_mut()) });
    stack
}

/// `stack[expert] · x + bias[expert]`, for a stack with `n` rows to an expert.
fn project(stack: &[f64], bias: &[f64], n: usize, expert: usize, x: &[f64]) -> Vec<f64> {
    let dot = |row: usize| stack[row * x.len()..].iter().zip(x).map(|(w, x)| w * x).sum::<f64>() + bias[row];
    (expert * n..(expert + 1) * n).map(dot).collect()
}

fn check_random_calls(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let (m, hidden, inner) = (rng.choice([1, 3, 20]).unwrap(), rng.usize(1..40), rng.usize(1..40));
    let (is_packed, on_input, id_type) = (rng.bool(), rng.bool(), rng.choice([I32, I64]).unwrap());
    let mut operand = |shape: &[usize]| {
        let values = integers(rng, shape.iter().product());
        (Array::random(rng, F32, shape, &values), values)
    };
    let (x, weights, residual) = (operand(&[m, hidden]), operand(&[m, TOP_K]), operand(&[m, hidden]));
    let (up, down) = (operand(&[EXPERTS, inner, hidden]), operand(&[EXPERTS, hidden, inner]));
    let (up_bias, down_bias) = (operand(&[EXPERTS, inner]), operand(&[EXPERTS, hidden]));
    let (map, ids) = ([2.0, -1.0, 0.0, 1.0], Vec::from_iter((0..m * TOP_K).map(|_| f64::from(rng.i8(-1..4)))));

    let (mut sums, mut projected) = (residual.1.clone(), vec![0.0; m * TOP_K * inner]);
    for (pair, &id) in ids.iter().enumerate().filter(|&(_, &id)| id >= 0.0 && map[id as usize] >= 0.0) {
        let (token, expert, weight) = (pair / TOP_K, map[id as usize] as usize, weights.1[pair]);
        let first = |factor: f64| {
            let row = Vec::from_iter(x.1[token * hidden..][..hidden].iter().map(|it| it * factor));
            Vec::from_iter(project(&up.1, &up_bias.1, inner, expert, &row).iter().map(|it| it.max(0.0)))
        };
        projected[pair * inner..][..inner].copy_from_slice(&first(1.0));
        let [before, after] = if on_input { [weight, 1.0] } else { [1.0, weight] };
        let terms = project(&down.1, &down_bias.1, hidden, expert, &first(before));
        sums[token * hidden..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += after * term);
    }

    let (ids, map) = (Array::random(rng, id_type, &[m, TOP_K], &ids), Array::dense(id_type, &[4], &map));
    let (out, rows) = (Array::random(rng, F32, &[m, hidden], &[]), Array::random(rng, F32, &[m, TOP_K, inner], &[]));
    let mut layer = args!(sg_experts_args {
        x: x.0.at(),
        ids: ids.at(),
        weights: weights.0.at(),
        out: out.at(),
        gate_up_bias: up_bias.0.at(),
        down_bias: down_bias.0.at(),
        expert_map: map.at(),
        residual: residual.0.at(),
        activation: c"relu".as_ptr(),
        weights_on_input: on_input.into(),
        batch_invariant: rng.i64(0..2),
    });
    if is_packed {
        (layer.gate_up, layer.down) = (packed_stack(&up.1, [inner, hidden]), packed_stack(&down.1, [hidden, inner]));
    } else {
        (layer.dense_gate_up, layer.dense_down) = (up.0.at(), down.0.at());
    }
    let grouped = args!(sg_grouped_linear_args {
        x: layer.x,
        stack: layer.gate_up,
        dense_stack: layer.dense_gate_up,
        ids: layer.ids,
        out: rows.at(),
        bias: layer.gate_up_bias,
        expert_map: layer.expert_map,
        activation: layer.activation,
        batch_invariant: layer.batch_invariant,
    });
    ok(unsafe { sg_experts(&layer, ptr::null()) });
    ok(unsafe { sg_grouped_linear(&grouped, ptr::null()) });
    assert!(out.values() == sums && rows.values() == projected, "seed {seed}");
    unsafe { (sg_weight_free(layer.gate_up.cast_mut()), sg_weight_free(layer.down.cast_mut())) };
}

#[test]
fn random_calls_are_exact_and_stay_within_their_views() {
    (0..60).for_each(check_random_calls);
}

#[test]
fn three_dimensions_give_a_stack_whose_experts_outlive_it() {
    let values = Vec::from_iter((0..24).map(f64::from));
    let array = Array::dense(F32, &[3, 2, 4], &values);
    let stack = made(|to| unsafe { sg_weight_quantize(array.at(), c"bf16".as_ptr(), to) });
    let last = made(|to| unsafe { sg_weight_expert(stack, 2, to) });
    let sizes = |weight| {
        let info = lent(|to| unsafe { sg_weight_describe(weight, to) });
        [info.experts, info.n, info.k]
    };
    assert_eq!((sizes(stack), sizes(last)), ([3, 2, 4], [0, 2, 4]));
    let (mut read, none) = ([0f32; 24], &mut ptr::null_mut());
    unsafe {
        refused(sg_weight_dequantize(stack, read.as_mut_ptr(), 8), "a weight of [3, 2, 4] has 24 values");
        ok(sg_weight_dequantize(stack, read.as_mut_ptr(), 24));
        assert_eq!(read.map(f64::from), values[..]);
        refused(sg_weight_expert(stack, 3, none), "no expert 3 among 3");
        refused(sg_weight_expert(stack, -1, none), "index is -1");
        refused(sg_weight_expert(last, 0, none), "is not a stack");
        refused(sg_weight_stack([last.cast_const(), stack].as_ptr(), 2, none), "a stack already");
        sg_weight_free(stack);
        ok(sg_weight_dequantize(last, read.as_mut_ptr(), 8));
        sg_weight_free(last);
    }
    assert_eq!(read.map(f64::from)[..8], values[16..]);
}

#[test]
fn linear_takes_relu2_and_a_swiglu_with_numbers() {
    let (x, w) = (Array::dense(F32, &[1], &[1.0]), Array::dense(F32, &[4, 1], &[8.0, -9.0, 0.0, 5.0]));
    let call = |activation: &std::ffi::CStr, out: &Array| {
        let (activation, out) = (activation.as_ptr(), out.at());
        unsafe { sg_linear(&args!(sg_linear_args { x: x.at(), dense_weight: w.at(), out, activation }), ptr::null()) }
    };
    let (all, half) = (Array::dense(F32, &[4], &[]), Array::dense(F32, &[2], &[]));
    ok(call(c"relu2", &all));
    assert_eq!(all.values(), [64.0, 0.0, 0.0, 25.0]);
    ok(call(c"swiglu(alpha=1.702,beta=1,limit=7,interleaved)", &half));
    assert!((half.values()[0] + 42.0).abs() < 1e-3 && half.values()[1] == 0.0, "{:?}", half.values());
    refused(call(c"swiglu(limit=-1)", &half), "a limit must be above 0");
}

#[test]
fn a_layer_has_a_plan_for_each_projection_and_quantizes_x_as_asked() {
    let (x, out) = (Array::dense(BF16, &[1, 128], &[]), Array::dense(BF16, &[1, 128], &[]));
    let (ids, weights) = (Array::dense(I32, &[1, 1], &[0.0]), Array::dense(F32, &[1, 1], &[1.0]));
    let (gate_up, down) = (packed_stack(&[1.0; 256 * 128], [256, 128]), packed_stack(&[1.0; 128 * 128], [128, 128]));
    let (x, ids, weights) = (x.at(), ids.at(), weights.at());
    let layer = args!(sg_experts_args { x, gate_up, down, ids, weights, out: out.at() });
    let rows = Array::dense(BF16, &[1, 1, 128], &[]);
    let grouped = args!(sg_grouped_linear_args { x, stack: down, ids, out: rows.at() });
    for quantize_x in [ptr::null(), c"int8".as_ptr()] {
        let options = |explain| args!(sg_options { explain, target: c"sm_90a".as_ptr() });
        unsafe {
            let both = made(|to| sg_experts(&sg_experts_args { quantize_x, ..layer }, &options(to)));
            let one = made(|to| sg_grouped_linear(&sg_grouped_linear_args { quantize_x, ..grouped }, &options(to)));
            let second = &*(*both).down;
            assert!(second.down.is_null() && (*one).down.is_null() && text((*both).text).contains("for down"));
            for plan in [&*both, second, &*one] {
                assert_eq!(text(plan.target), "sm_90a");
                assert_eq!(list(plan.copies).iter().any(|it| it.contains("quantiz")), !quantize_x.is_null());
            }
            [both, one].into_iter().for_each(|plan| sg_plan_free(plan));
        }
    }
    assert!(out.is_untouched() && rows.is_untouched());
    unsafe {
        refused(
            sg_experts(&sg_experts_args { down: ptr::null(), ..layer }, ptr::null()),
            "down and dense_down are NULL",
        );
        refused(sg_experts(&sg_experts_args { ids: ptr::null(), ..layer }, ptr::null()), "ids is NULL");
        refused(sg_grouped_linear(&sg_grouped_linear_args { dense_stack: x, ..grouped }, ptr::null()), "both set");
        [gate_up, down].into_iter().for_each(|stack| sg_weight_free(stack));
    }
}

/// A model of three experts without a gate, whose matrices and biases are single numbers. The second is f16.
fn write_model(folder: &std::path::Path) {
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (expert, (name, dtype)) in [("F32", F32), ("F16", F16), ("F32", F32)].into_iter().enumerate() {
        let roles = [("up_proj.weight", "1,1", 1), ("down_proj.weight", "1,1", 10), ("down_proj.bias", "1", 100)];
        for (role, shape, factor) in roles {
            let (value, start) = ([(factor * (expert + 1)) as f32], data.len());
            let view = skinnygemm::View::new(&value, &[1]).unwrap();
            data.extend(skinnygemm::Convert::cast(view, dtype).run().unwrap().to_bytes().unwrap());
            let entry = format!(r#""dtype":"{name}","shape":[{shape}],"data_offsets":[{start},{}]"#, data.len());
            entries.push(format!(r#""m.experts.{expert}.{role}":{{{entry}}}"#));
        }
    }
    let header = format!("{{{}}}", entries.join(","));
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(folder.join("model.safetensors"), file).unwrap();
    fs::write(folder.join("config.json"), r#"{"num_experts_per_tok": 3}"#).unwrap();
}

#[test]
fn a_group_says_how_its_gates_lie() {
    let folder = tempfile::tempdir().unwrap();
    let path = CString::new(folder.path().to_str().unwrap()).unwrap();
    // gpt-oss stores its stacks transposed.
    for (kind, [gate_up, down], interleaved) in [("mixtral", ["2,3", "3,1"], 0), ("gpt_oss", ["3,2", "1,3"], 1)] {
        let entry = |name, shape, bytes| {
            format!(r#""m.experts.{name}":{{"dtype":"F32","shape":[2,{shape}],"data_offsets":[{bytes}]}}"#)
        };
        let header = format!("{{{},{}}}", entry("gate_up_proj", gate_up, "0,48"), entry("down_proj", down, "48,72"));
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 72]].concat();
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        fs::write(folder.path().join("config.json"), format!(r#"{{"model_type": "{kind}"}}"#)).unwrap();
        let model = made(|to| unsafe { sg_load(path.as_ptr(), to) });
        let group = made(|to| unsafe { sg_checkpoint_read_experts(model, c"m.experts".as_ptr(), CPU, to) });
        unsafe {
            assert_eq!([(*group).is_gated, (*group).is_interleaved], [1, interleaved], "{kind}");
            sg_expert_groups_free(group);
            sg_checkpoint_free(model);
        }
    }
}

#[test]
fn the_groups_of_a_loaded_layer_add_up() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path());
    let path = CString::new(folder.path().to_str().unwrap()).unwrap();
    let (model, mut top_k) = (made(|to| unsafe { sg_load(path.as_ptr(), to) }), 0);
    let names = lent(|to| unsafe { sg_checkpoint_expert_layers(model, to) });
    ok(unsafe { sg_checkpoint_top_k(model, &mut top_k) });
    assert_eq!((list(names), top_k), (vec!["m.experts".to_owned()], 3));
    let first = made(|to| unsafe { sg_checkpoint_read_experts(model, *names, CPU, to) });
    refused(unsafe { sg_checkpoint_read_experts(model, c"m".as_ptr(), CPU, &mut ptr::null_mut()) }, "\"m.experts\"");
    unsafe { sg_checkpoint_free(model) };

    let (x, out) = (Array::dense(F32, &[1], &[1.0]), Array::dense(F32, &[1], &[0.0]));
    let (ids, weights) = (Array::dense(I32, &[3], &[0.0, 1.0, 2.0]), Array::dense(F32, &[3], &[1.0; 3]));
    let mut sums = Vec::new();
    for group in std::iter::successors(unsafe { first.as_ref() }, |group| unsafe { group.next.as_ref() }) {
        let sg_expert_group { gate_up, down, gate_up_bias, down_bias, expert_map, warning, .. } = *group;
        assert!(gate_up_bias.is_null() && warning.is_null());
        assert_eq!([group.is_gated, group.is_interleaved], [0, 0]);
        let (x, ids, weights, activation) = (x.at(), ids.at(), weights.at(), c"relu".as_ptr());
        let call = args!(sg_experts_args { x, gate_up, down, ids, weights, down_bias, expert_map, activation });
        ok(unsafe { sg_experts(&sg_experts_args { residual: out.at(), out: out.at(), ..call }, ptr::null()) });
        sums.extend(out.values());
    }
    // The experts give 110, 240 and 390.
    assert_eq!(sums, [500.0, 740.0]);
    unsafe { sg_expert_groups_free(first) };
}
