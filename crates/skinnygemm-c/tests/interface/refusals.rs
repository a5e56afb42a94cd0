//! Null, misaligned and invalid arguments.

use std::ptr::{self, null, null_mut};

use fastrand::Rng;
use skinnygemm::DType::*;
use skinnygemm_c::*;

use crate::arrays::Array;
use crate::{CPU, args, made, ok, refused, text};

#[test]
fn every_function_refuses_null() {
    let (weight, name, array) = (&mut null_mut(), c"int4".as_ptr(), Array::dense(F32, &[1, 1], &[1.0]));
    unsafe {
        refused(sg_linear(null(), null()), "args is NULL");
        refused(sg_linear(&args!(sg_linear_args {}), null()), "x is NULL");
        refused(sg_cast(&args!(sg_cast_args { x: array.at() }), null()), "out is NULL");
        refused(sg_dynamic_quantize(&args!(sg_dynamic_quantize_args { x: array.at() }), null()), "format is NULL");
        for function in [sg_quantize_linear, sg_dequantize_linear, sg_fake_quantize] {
            refused(function(&args!(sg_quantize_args { x: array.at(), out: array.at() }), null()), "scale is NULL");
        }
        for function in [sg_reduce_sum, sg_reduce_mean, sg_reduce_max, sg_reduce_min, sg_reduce_absmax] {
            let args = args!(sg_reduce_args { x: array.at(), out: array.at(), axis_count: 1 });
            refused(function(&args, null()), "axes is NULL, but should have 1");
            refused(function(&sg_reduce_args { axis_count: 65, ..args }, null()), "at most 64 axes");
        }
        refused(sg_weight_quantize(null(), name, weight), "array is NULL");
        refused(sg_weight_quantize(array.at(), null(), weight), "format is NULL");
        refused(sg_weight_quantize(array.at(), name, null_mut()), "result is NULL");
        refused(sg_weight_from_codes(&args!(sg_codes_args { format: name }), weight), "codes is NULL");
        refused(sg_weight_to_device(null(), CPU, weight), "weight is NULL");
        refused(sg_weight_narrow(null(), 0, 0, 1, weight), "weight is NULL");
        refused(sg_weight_concat(null(), 2, weight), "weights is NULL");
        refused(sg_weight_concat(&null(), 1, weight), "weights[0] is NULL");
        refused(sg_weight_concat(null(), 0, weight), "concat");
        refused(sg_weight_stack(&null(), 1, weight), "weights[0] is NULL");
        refused(sg_weight_stack(null(), 0, weight), "give at least one");
        refused(sg_weight_expert(null(), 0, weight), "stack is NULL");
        refused(sg_experts(&args!(sg_experts_args {}), null()), "x is NULL");
        refused(sg_grouped_linear(null(), null()), "args is NULL");
        refused(sg_checkpoint_expert_layers(null(), &mut null()), "checkpoint is NULL");
        refused(sg_checkpoint_top_k(null(), &mut 0), "checkpoint is NULL");
        refused(sg_checkpoint_read_experts(null(), name, CPU, &mut null_mut()), "checkpoint is NULL");
        sg_expert_groups_free(null_mut());
        refused(sg_weight_describe(null(), &mut null()), "weight is NULL");
        refused(sg_weight_dequantize(null(), &mut 0.0, 1), "weight is NULL");
        refused(
            sg_weight_dequantize(made(|to| sg_weight_quantize(array.at(), name, to)), null_mut(), 1),
            "values is NULL",
        );
        refused(sg_weight_to_bytes(null(), &mut null_mut()), "weight is NULL");
        refused(sg_weight_from_bytes(null(), 9, CPU, weight), "data is NULL");
        refused(sg_weight_from_bytes(name.cast(), usize::MAX, CPU, weight), "data cannot have");
        refused(sg_load(null(), &mut null_mut()), "model is NULL");
        refused(sg_load(c"./missing\xff.gguf".as_ptr(), &mut null_mut()), "missing\\xFF.gguf");
        refused(sg_checkpoint_count(null(), &mut 0), "checkpoint is NULL");
        refused(sg_checkpoint_layer(null(), 0, &mut null()), "checkpoint is NULL");
        refused(sg_checkpoint_find(null(), name, &mut null()), "checkpoint is NULL");
        refused(sg_layer_describe(null(), &mut null()), "layer is NULL");
        refused(sg_layer_weight(null(), CPU, weight), "layer is NULL");
        refused(sg_layer_part(null(), 0, 1, 0, 1, CPU, weight), "layer is NULL");
        refused(sg_layer_part(null(), 0, 1, -1, 1, CPU, weight), "first_column is -1");
        refused(sg_load_tuning(&null(), 1, &mut 0), "paths[0] is NULL");
        refused(sg_load_tuning(null(), 0, null_mut()), "rows is NULL");
        let _ = (sg_weight_free(null_mut()), sg_checkpoint_free(null_mut()));
        let _ = (sg_plan_free(null_mut()), sg_bytes_free(null_mut()));
    }
}

#[test]
fn a_bad_argument_is_named_and_the_next_call_works() {
    let (x, out) = (Array::dense(F32, &[2, 2], &[1.0; 4]), Array::dense(F32, &[2, 2], &[]));
    let (good, tensor) = (args!(sg_linear_args { x: x.at(), dense_weight: x.at(), out: out.at() }), x.tensor);
    let device = |device_type, device_id| sg_tensor { device: sg_device { device_type, device_id }, ..tensor };
    let dtype = |code, bits, lanes| sg_tensor { dtype: sg_dtype { code, bits, lanes }, ..tensor };
    for (bad, cause) in [
        (sg_tensor { data: null_mut(), ..tensor }, "x: a tensor of shape [2, 2] has a null pointer"),
        (sg_tensor { shape: null(), ..tensor }, "x: shape is NULL"),
        (sg_tensor { shape: [2, -1].as_ptr(), ..tensor }, "x: shape [2, -1] has a negative size"),
        (sg_tensor { shape: [i64::MAX; 2].as_ptr(), ..tensor }, "leaves the address space"),
        (sg_tensor { strides: [i64::MAX, 1].as_ptr(), ..tensor }, "leaves the address space"),
        (sg_tensor { byte_offset: u64::MAX, ..tensor }, "leaves the address space"),
        (sg_tensor { ndim: -1, ..tensor }, "x: ndim is -1"),
        (sg_tensor { ndim: 65, ..tensor }, "x: ndim is 65"),
        (device(0, 0), "x: no device has type 0 and id 0"),
        (device(SG_CUDA, -1), "no device has type 2 and id -1"),
        (device(SG_HIP, 3), "hip:3"),
        (dtype(2, 32, 4), "x: no type has code 2, 32 bits and 4 lanes"),
        (dtype(17, 4, 1), "4-bit values take a byte each"),
    ] {
        refused(unsafe { sg_linear(&sg_linear_args { x: &bad, ..good }, null()) }, cause);
    }
    let weight = made(|to| unsafe { sg_weight_quantize(x.at(), c"int8".as_ptr(), to) });
    for (bad, cause) in [
        (sg_linear_args { struct_size: 0, ..good }, "args.struct_size is 0"),
        (sg_linear_args { weight, ..good }, "are both set"),
        (sg_linear_args { dense_weight: null(), ..good }, "weight and dense_weight are NULL"),
        (sg_linear_args { bias: ptr::without_provenance(1), ..good }, "bias is 0x1, which is not aligned"),
        (sg_linear_args { activation: c"swish".as_ptr(), ..good }, "activation: unknown activation \"swish\""),
        (sg_linear_args { quantize_x: c"\xff".as_ptr(), ..good }, "quantize_x is not UTF-8"),
        (sg_linear_args { x_group_size: -2, ..good }, "x_group_size is -2"),
    ] {
        refused(unsafe { sg_linear(&bad, null()) }, cause);
    }
    unsafe extern "C" fn release(
        _: *mut libc::c_void,
        _: *mut libc::c_void,
        _: usize,
        _: sg_device,
        _: *mut libc::c_void,
    ) {
    }
    for (bad, cause) in [
        (sg_options::default(), "options.struct_size is 0"),
        (args!(sg_options { kernel: c"marlin".as_ptr() }), "unknown kernel \"marlin\""),
        (args!(sg_options { target: c"sm_90a".as_ptr() }), "only for options.explain"),
        (args!(sg_options { release: Some(release) }), "go together"),
    ] {
        refused(unsafe { sg_linear(&good, &bad) }, cause);
    }
    assert!(out.is_untouched());
    ok(unsafe { sg_linear(&good, null()) });
    assert_eq!(out.values(), [2.0; 4]);
}

/// Planning reads no element, so these need no memory behind them.
#[test]
fn wild_descriptions_give_a_plan_or_a_refusal() {
    let (numbers, mut plans) = ([0, 1, 1, 2, 16, 16, 16, 4096, -1, 1 << 30, 1 << 40, i64::MAX, i64::MIN], 0);
    for seed in 0..20_000 {
        let rng = &mut Rng::with_seed(seed);
        let lists = [(); 4].map(|()| [(); 3].map(|()| rng.choice(numbers).unwrap()));
        let [x, other, out] = [1, 2, 3].map(|i| sg_tensor {
            data: ptr::without_provenance_mut(i << 60),
            device: CPU,
            ndim: rng.choice([1, 2, 2, 2, 2, 3]).unwrap(),
            dtype: rng.choice([F32, BF16, BF16, E4M3FN, I8, U64]).unwrap().into(),
            shape: lists[rng.choice([0, 0, 0, 1]).unwrap()].as_ptr(),
            strides: rng.choice([null(), null(), lists[2].as_ptr(), lists[3].as_ptr()]).unwrap(),
            byte_offset: rng.choice([0, 0, 0, 1, 1 << 63]).unwrap(),
        });
        let (mut plan, [axis, size, _]) = (null_mut(), lists[3]);
        let target = rng.choice([null(), c"sm_90a".as_ptr(), c"gfx942".as_ptr()]).unwrap();
        let options = args!(sg_options { explain: &mut plan, target });
        let quantize_x = rng.choice([null(), null(), c"int8-g32".as_ptr()]).unwrap();
        let linear = args!(sg_linear_args { x: &x, dense_weight: &other, out: &out, quantize_x });
        let grid = args!(sg_quantize_args { x: &x, scale: &other, out: &out, axis: &axis, block_size: size });
        let reduction = args!(sg_reduce_args { x: &x, out: &out, axes: &axis, axis_count: rng.usize(..2) });
        let dynamic = args!(sg_dynamic_quantize_args { x: &x, format: c"int8".as_ptr(), codes: &out, scales: &other });
        let status = unsafe {
            match seed % 5 {
                0 => sg_linear(&linear, &options),
                1 => sg_cast(&args!(sg_cast_args { x: &x, out: &out }), &options),
                2 => sg_quantize_linear(&grid, &options),
                3 => sg_reduce_sum(&reduction, &options),
                _ => sg_dynamic_quantize(&dynamic, &options),
            }
        };
        assert_ne!(status, sg_status::SG_INTERNAL_ERROR, "seed {seed}: {}", text(sg_last_error()));
        assert_eq!(plan.is_null(), status != sg_status::SG_OK);
        plans += usize::from(!plan.is_null());
        unsafe { sg_plan_free(plan) };
    }
    assert!(plans > 200, "{plans}");
}
