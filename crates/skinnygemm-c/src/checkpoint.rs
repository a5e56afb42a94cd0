//! Models on disk, and their layers.

use std::ffi::{CString, c_char};
use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;

use skinnygemm_checkpoint::{Checkpoint, Layer};

use crate::pointers::{borrow, deliver, free, hand_over, path, required, size, text};
use crate::status::{Outcome, c_string, guard, invalid};
use crate::weight::make;
use crate::{sg_device, sg_status, sg_tensor, sg_weight};

/// The linear layers of a model, whose files are mapped. Threads can share it.
pub struct sg_checkpoint {
    pub(crate) checkpoint: Checkpoint,
    layers: Vec<sg_layer>,
    warnings: Option<CString>,
    /// The names of its expert layers, and the list of pointers to them.
    pub(crate) expert_layers: OnceLock<(Vec<CString>, Vec<*const c_char>)>,
}

/// One layer, which lasts as long as its checkpoint. Its values stay in the file until they are asked for.
pub struct sg_layer {
    layer: Layer,
    description: OnceLock<Box<Description>>,
}

/// What a layer is. The library makes it, and may add fields at its end.
#[repr(C)]
pub struct sg_layer_info {
    /// Its tensor's name without ".weight" or the like.
    pub name: *const c_char,
    /// The rows of its weight.
    pub n: i64,
    /// The columns of its weight.
    pub k: i64,
    /// The format of its weight.
    pub format: *const c_char,
    /// Why its values may not be those that the writer meant, or NULL.
    pub warning: *const c_char,
    /// Its `[N]` bias, or NULL. This is host memory that must not be written.
    pub bias: *const sg_tensor,
}

/// The pointers of `info` lead to the other fields, so it stays in its box.
struct Description {
    info: sg_layer_info,
    bias: Option<sg_tensor>,
    _texts: (CString, CString, Option<CString>),
}

impl Description {
    fn new(layer: &Layer) -> Outcome<Box<Self>> {
        let texts = (c_string(layer.name()), c_string(layer.format()?), layer.warning()?.map(c_string));
        let ([n, k], warning) =
            (layer.shape().map(|size| size as i64), texts.2.as_ref().map_or(ptr::null(), |it| it.as_ptr()));
        let info = sg_layer_info { name: texts.0.as_ptr(), n, k, format: texts.1.as_ptr(), warning, bias: ptr::null() };
        let mut description = Box::new(Self { info, bias: None, _texts: texts });
        if let Some(bias) = layer.bias()? {
            description.info.bias = description.bias.insert(sg_tensor {
                data: bias.as_raw() as _,
                device: bias.device().into(),
                ndim: 1,
                dtype: bias.dtype().into(),
                shape: &raw const description.info.n,
                strides: ptr::null(),
                byte_offset: 0,
            });
        }
        Ok(description)
    }
}

/// Opens a folder, a safetensors, GGUF or ONNX file, or a hub id. Every header is checked here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_load(model: *const c_char, result: *mut *mut sg_checkpoint) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_load", || unsafe {
        hand_over("result", result, || {
            let checkpoint = skinnygemm_checkpoint::load(path("model", model)?)?;
            let handle = |layer: &Layer| sg_layer { layer: layer.clone(), description: OnceLock::new() };
            let warnings = (!checkpoint.warnings().is_empty()).then(|| c_string(checkpoint.warnings().join("\n")));
            let layers = checkpoint.layers().iter().map(handle).collect();
            Ok(sg_checkpoint { layers, warnings, checkpoint, expert_layers: OnceLock::new() })
        })
    })
}

/// What was passed over in opening it, such as an unknown key of its config, with a line for each; or NULL. The text
/// lasts as long as the checkpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_warnings(
    checkpoint: *const sg_checkpoint,
    text: *mut *const c_char,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_checkpoint_warnings", || unsafe {
        deliver("text", text, ptr::null(), || {
            Ok(borrow("checkpoint", checkpoint)?.warnings.as_ref().map_or(ptr::null(), |it| it.as_ptr()))
        })
    })
}

/// The number of layers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_count(checkpoint: *const sg_checkpoint, count: *mut usize) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_checkpoint_count", || unsafe {
        deliver("count", count, 0, || Ok(borrow("checkpoint", checkpoint)?.layers.len()))
    })
}

/// A layer by its place in the order of their names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_layer(
    checkpoint: *const sg_checkpoint,
    index: usize,
    layer: *mut *const sg_layer,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_checkpoint_layer", || unsafe {
        deliver("layer", layer, ptr::null(), || {
            let layers = &borrow("checkpoint", checkpoint)?.layers;
            let beyond = || invalid!("index is {index}, but the model has {} layers", layers.len());
            layers.get(index).map(ptr::from_ref).ok_or_else(beyond)
        })
    })
}

/// A layer by its name. It is an error if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_find(
    checkpoint: *const sg_checkpoint,
    name: *const c_char,
    layer: *mut *const sg_layer,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_checkpoint_find", || unsafe {
        deliver("layer", layer, ptr::null(), || {
            let (handle, name) = (borrow("checkpoint", checkpoint)?, required("name", text("name", name)?)?);
            let all = handle.checkpoint.layers();
            let index = handle.checkpoint.layer(name).and_then(|found| all.element_offset(found));
            index.map(|index| &raw const handle.layers[index]).ok_or_else(|| {
                let first = all.first().map_or("", Layer::name);
                invalid!("no layer is named {name:?}; the first of the model's {} is {first:?}", all.len())
            })
        })
    })
}

/// Frees a checkpoint and its layers. The weights that were read from them stay. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_free(checkpoint: *mut sg_checkpoint) {
    // SAFETY: it came from `sg_load`.
    unsafe { free("sg_checkpoint_free", checkpoint) }
}

/// Describes a layer. This reads its zero points, but no code. The description lasts as long as the checkpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_layer_describe(layer: *const sg_layer, info: *mut *const sg_layer_info) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_layer_describe", || unsafe {
        deliver("info", info, ptr::null(), || {
            let sg_layer { layer, description } = borrow("layer", layer)?;
            let made = description.get().is_none().then(|| Description::new(layer)).transpose()?;
            Ok(&raw const description.get_or_init(|| made.expect("there was none before")).info)
        })
    })
}

/// Reads the weight of a layer, and packs it for `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_layer_weight(
    layer: *const sg_layer,
    device: sg_device,
    result: *mut *mut sg_weight,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { make("sg_layer_weight", result, || Ok(borrow("layer", layer)?.layer.weight(device.checked()?)?)) }
}

fn range(names: [&str; 2], first: i64, count: i64) -> Outcome<Range<usize>> {
    let first = size(names[0], first)?;
    Ok(first..first + size(names[1], count)?)
}

/// Reads only a part of the weight, such as the share of one device, with exactly the same values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_layer_part(
    layer: *const sg_layer,
    first_row: i64,
    rows: i64,
    first_column: i64,
    columns: i64,
    device: sg_device,
    result: *mut *mut sg_weight,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        make("sg_layer_part", result, || {
            let rows = range(["first_row", "rows"], first_row, rows)?;
            let columns = range(["first_column", "columns"], first_column, columns)?;
            Ok(borrow("layer", layer)?.layer.part(rows, columns, device.checked()?)?)
        })
    }
}
