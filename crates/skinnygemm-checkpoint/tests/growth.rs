//! The work of opening a model grows no faster than its files. It counts the process's allocations, so it stands alone.
//! `benches/run loading` has the time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value, json};
use skinnygemm::{DType, View};

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The role, type and shape of each tensor of a layer.
type Roles = [(&'static str, DType, [usize; 2])];

/// The bytes allocated for `count` layers with an override each. Those are the values of `key` in `config`.
fn work(count: usize, roles: &Roles, (config, key, own): &(Value, &str, Value)) -> usize {
    let mut config = config.clone();
    config[key] = Map::from_iter((0..count).map(|layer| (layer.to_string(), own.clone()))).into();
    let (text, zeros) = (config.to_string(), [0; 128]);
    let tensors = (0..count).flat_map(|layer| roles.iter().map(move |role| (layer, role))).map(|(layer, role)| {
        let &(name, dtype, shape @ [rows, columns]) = role;
        (format!("{layer}.{name}"), View::from_bytes(&zeros[..rows * columns * dtype.size()], dtype, &shape).unwrap())
    });
    let before = ALLOCATED.load(Relaxed);
    assert_eq!(skinnygemm_checkpoint::from_tensors(tensors, Some(&text)).unwrap().layers().len(), count);
    ALLOCATED.load(Relaxed) - before
}

#[test]
fn ten_times_the_layers_and_overrides_take_ten_times_the_work() {
    let gptq = [("qweight", DType::I32, [4, 8]), ("qzeros", DType::I32, [1, 1]), ("scales", DType::F16, [1, 8])];
    let packed = [("weight_packed", DType::I32, [8, 4]), ("weight_scale", DType::F16, [8, 1])];
    let fp8 = [("weight", DType::E4M3FN, [8, 8]), ("weight_scale", DType::F32, [8, 1])];
    let (method, sizes) = (|name| json!({ "quant_method": name }), json!({ "bits": 4, "group_size": 32 }));
    let cases: [(&Roles, _); 4] = [
        (&gptq, (method("gptq"), "dynamic", sizes.clone())),
        (&gptq, (method("auto-round"), "extra_config", sizes)),
        (
            &packed,
            (method("compressed-tensors"), "config_groups", json!({ "weights": { "num_bits": 4, "group_size": 32 } })),
        ),
        (&fp8, (method("modelopt"), "quantized_layers", json!({ "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN" }))),
    ];
    for (roles, config) in cases {
        let [small, large] = [200, 2000].map(|count| work(count, roles, &config));
        assert!(large < 12 * small, "{}: {small} bytes, then {large}", config.1);
    }
}
