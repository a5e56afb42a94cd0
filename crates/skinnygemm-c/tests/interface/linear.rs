//! `sg_linear` on seeded shapes, strides and options, and its plans.

use std::ffi::{CString, c_char};
use std::ptr;

use fastrand::Rng;
use skinnygemm::DType::*;
use skinnygemm_c::*;

use crate::arrays::{Array, integers, rounded};
use crate::{args, made, ok, refused, text};

pub fn list(first: *const *const c_char) -> Vec<String> {
    (0..).map(|i| unsafe { *first.add(i) }).take_while(|it| !it.is_null()).map(text).collect()
}

fn plan_of(args: &sg_linear_args, options: sg_options) -> *mut sg_plan {
    made(|explain| unsafe { sg_linear(args, &sg_options { explain, ..options }) })
}

/// Values with their array, or half of the time ones that change nothing, and no array.
fn optional(rng: &mut Rng, shape: &[usize], neutral: f64) -> (Vec<f64>, Option<Array>) {
    let (count, dtype) = (shape.iter().product(), rng.choice([F32, F16, BF16]).unwrap());
    let values = integers(rng, count);
    if rng.bool() {
        (vec![neutral; count], None)
    } else {
        (values.clone(), Some(Array::random(rng, dtype, shape, &values)))
    }
}

fn at((_, array): &(Vec<f64>, Option<Array>)) -> *const sg_tensor {
    array.as_ref().map_or(ptr::null(), Array::at)
}

fn check_random_call(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let (inputs, is_packed) = ([F32, F16, BF16, E4M3FN, E5M2FNUZ, I8], rng.bool());
    let leading: Vec<_> = (0..rng.usize(..3)).map(|_| rng.choice([0, 1, 1, 2, 3, 5, 9]).unwrap()).collect();
    let (m, n, k) =
        (leading.iter().product::<usize>(), rng.usize(is_packed.into()..70), rng.usize(is_packed.into()..200));
    let with_last = |size| [&leading[..], &[size]].concat();
    let (xs, ws) = (integers(rng, m * k), integers(rng, n * k));
    let types = [rng.choice(inputs), if is_packed { Some(I8) } else { rng.choice(inputs) }].map(Option::unwrap);
    let (x, w) = (Array::random(rng, types[0], &with_last(k), &xs), Array::random(rng, types[1], &[n, k], &ws));
    let (bias, residual) = (optional(rng, &[n], 0.0), optional(rng, &with_last(n), 0.0));
    let (x_scale, out_scale) = (optional(rng, &with_last(1), 1.0), optional(rng, &[], 1.0));
    let weight_scale = if is_packed { (vec![2.0; n], None) } else { optional(rng, &[n], 1.0) };
    let (is_rectified, out_dtype) = (rng.bool(), rng.choice([F32, F16, BF16, E4M3FN]).unwrap());

    let exact = |place: usize| {
        let (row, column) = (place / n, place % n);
        let sum: f64 = (0..k).map(|i| xs[row * k + i] * ws[column * k + i]).sum();
        let value = sum * x_scale.0[row] * weight_scale.0[column] + bias.0[column];
        (if is_rectified { value.max(0.0) } else { value } + residual.0[place]) * out_scale.0[0]
    };
    let expected = rounded(&Vec::from_iter((0..m * n).map(exact)), out_dtype);

    let mut args = args!(sg_linear_args {
        x: x.at(),
        bias: at(&bias),
        residual: at(&residual),
        x_scale: at(&x_scale),
        weight_scale: at(&weight_scale),
        out_scale: at(&out_scale),
        activation: if is_rectified { c"relu".as_ptr() } else { ptr::null() },
        batch_invariant: rng.i64(0..2),
    });
    if is_packed {
        let scales = Array::random(rng, F32, &[n, k.div_ceil(32)], &vec![2.0; n * k.div_ceil(32)]);
        let codes = args!(sg_codes_args { codes: w.at(), format: c"int4-g32".as_ptr(), scales: scales.at() });
        args.weight = made(|to| unsafe { sg_weight_from_codes(&codes, to) });
    } else {
        args.dense_weight = w.at();
    }
    let out = Array::random(rng, out_dtype, &with_last(n), &[]);
    args.out = out.at();
    let plan = plan_of(&args, args!(sg_options {}));
    assert!(out.is_untouched());
    let kernel = CString::new(rng.choice(list(unsafe { (*plan).candidates })).unwrap()).unwrap();
    ok(unsafe { sg_linear(&args, &args!(sg_options { kernel: kernel.as_ptr() })) });
    assert!(out.values() == expected, "seed {seed}, with {kernel:?}");
    unsafe { (sg_plan_free(plan), sg_weight_free(args.weight.cast_mut())) };
}

#[test]
fn random_calls_are_exact_and_stay_within_their_views() {
    (0..1500).for_each(check_random_call);
}

#[test]
fn out_may_be_the_residual_but_not_x() {
    let (x, out) = (Array::dense(F32, &[2, 2], &[1.0, 2.0, 3.0, 4.0]), Array::dense(F32, &[2, 2], &[100.0; 4]));
    let args = args!(sg_linear_args { x: x.at(), dense_weight: x.at(), residual: out.at(), out: out.at() });
    ok(unsafe { sg_linear(&args, ptr::null()) });
    assert_eq!(out.values(), [105.0, 111.0, 111.0, 125.0]);
    refused(unsafe { sg_linear(&sg_linear_args { out: x.at(), ..args }, ptr::null()) }, "overlap");
}

#[test]
fn x_is_quantized_and_grouped_as_asked() {
    let (x, w) = (Array::dense(F32, &[1, 2], &[127.0, 0.25]), Array::dense(F32, &[1, 2], &[1.0; 2]));
    let out = Array::dense(F32, &[1, 1], &[]);
    let args = args!(sg_linear_args { x: x.at(), dense_weight: w.at(), out: out.at() });
    let result = |args: sg_linear_args| {
        ok(unsafe { sg_linear(&args, ptr::null()) });
        out.values()[0]
    };
    assert_eq!((result(args), result(sg_linear_args { quantize_x: c"int8".as_ptr(), ..args })), (127.25, 127.0));

    let (ones, groups) = (Array::dense(F32, &[1, 96], &[1.0; 96]), Array::dense(F32, &[1, 2], &[1.0, 0.0]));
    let args = sg_linear_args { x: ones.at(), dense_weight: ones.at(), x_scale: groups.at(), ..args };
    assert_eq!([48, 64].map(|x_group_size| result(sg_linear_args { x_group_size, ..args })), [48.0, 64.0]);
}

#[test]
fn x_is_normalized_with_its_gain_and_eps() {
    let (x, w) = (Array::dense(F32, &[1, 2], &[3.0, -3.0]), Array::dense(F32, &[1, 2], &[1.0; 2]));
    let (gain, out) = (Array::dense(BF16, &[2], &[8.0, 4.0]), Array::dense(F32, &[1, 1], &[]));
    let args = args!(sg_linear_args { x: x.at(), dense_weight: w.at(), rms_norm: gain.at(), eps: 7.0, out: out.at() });
    ok(unsafe { sg_linear(&args, ptr::null()) });
    assert_eq!(out.values(), [3.0]);
    refused(unsafe { sg_linear(&sg_linear_args { eps: -1.0, ..args }, ptr::null()) }, "eps is -1");
    refused(unsafe { sg_linear(&sg_linear_args { rms_norm: x.at(), ..args }, ptr::null()) }, "it must be [2]");
}

#[test]
fn a_plan_is_made_for_an_absent_card_and_follows_a_table() {
    let (x, w) = (Array::dense(BF16, &[1, 4096], &[]), Array::dense(BF16, &[4096, 4096], &[]));
    let (out, narrow) = (Array::dense(BF16, &[1, 4096], &[]), Array::dense(E4M3FNUZ, &[1, 4096], &[]));
    let (args, options) = (
        args!(sg_linear_args { x: x.at(), dense_weight: w.at(), out: out.at() }),
        args!(sg_options { target: c"sm_90a".as_ptr() }),
    );
    let plan = unsafe { &*plan_of(&args, options) };
    assert_eq!([plan.target, plan.kernel, plan.source].map(text), ["sm_90a", "skinny", "rule"]);
    assert_eq!(list(plan.candidates)[0], format!("skinny:{}", text(plan.config)));
    assert!(text(plan.text).contains(&text(plan.precision)) && list(plan.copies).is_empty() && plan.emulated == 0);
    assert!(list(plan.rejected).iter().any(|it| it.starts_with("generic: ")));

    let emulated = sg_linear_args { x: narrow.at(), ..args };
    assert_eq!(unsafe { (*plan_of(&emulated, options)).emulated }, 1);
    let mut stale = plan_of(&args, options);
    refused(unsafe { sg_linear(&emulated, &sg_options { strict: 1, explain: &mut stale, ..options }) }, "strict");
    assert!(stale.is_null());
    let invariant = unsafe { &*plan_of(&sg_linear_args { batch_invariant: 1, ..args }, options) };
    assert!(list(invariant.rejected).iter().any(|it| it.contains("batch-invariant")));

    let (table, mut rows) = (concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/tuned-v1.csv\0").as_ptr().cast(), 0);
    let has_table = || text(unsafe { (*plan_of(&args, options)).text }).contains("tuned-v1.csv");
    ok(unsafe { sg_load_tuning(&table, 1, &mut rows) });
    assert_eq!(rows, 2);
    refused(unsafe { sg_load_tuning(&c"missing.csv".as_ptr(), 1, &mut rows) }, "missing.csv");
    assert!(has_table());
    ok(unsafe { sg_load_tuning(ptr::null(), 0, &mut rows) });
    assert!(!has_table());
}
