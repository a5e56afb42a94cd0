//! The expert layers of a model on disk.

use std::any::Any;
use std::ffi::c_char;
use std::ptr;

use skinnygemm::{Device, Tensor};
use skinnygemm_checkpoint::{ExpertLayer, Stack};

use crate::pointers::{borrow, deliver, free, hand_over, required, text};
use crate::status::{Outcome, c_string, guard, invalid};
use crate::{sg_checkpoint, sg_device, sg_status, sg_tensor, sg_weight};

/// Those experts of a layer that have one format, as operands of `sg_experts`, all on one device. The library makes it,
/// and may add fields at its end. The group owns what its fields point to, which must not be written.
#[repr(C)]
pub struct sg_expert_group {
    /// `[E, 2I, H]`, or `[E, I, H]` without a gate. If the files have gate and up apart, the gate's rows come first.
    pub gate_up: *const sg_weight,
    /// `[E, H, I]`.
    pub down: *const sg_weight,
    /// A row for each expert, or NULL.
    pub gate_up_bias: *const sg_tensor,
    /// Likewise.
    pub down_bias: *const sg_tensor,
    /// For each of the model's ids, its place in these stacks or -1. It is NULL if every id is its own place.
    pub expert_map: *const sg_tensor,
    /// Why its values may not be those that the writer meant, or why they take more memory; or NULL.
    pub warning: *const c_char,
    /// The layer's next group, or NULL. The results of all groups add up to that of the layer.
    pub next: *const sg_expert_group,
    /// 1 if it needs a gated activation, and otherwise 0.
    pub is_gated: i32,
    /// 1 if each row of the gate is followed by its partner, which the activation must then say; otherwise 0.
    pub is_interleaved: i32,
}

/// What the pointers of a layer's groups lead to. Each value has a box of its own, so that it never moves.
#[derive(Default)]
struct Kept(Vec<Box<dyn Any>>);

impl Kept {
    fn keep<T: 'static>(&mut self, value: T) -> &T {
        self.0.push(Box::new(value));
        self.0[self.0.len() - 1].downcast_ref().expect("it is the value that was just added")
    }

    fn tensor(&mut self, tensor: Tensor) -> *const sg_tensor {
        let shape = self.keep(Vec::from_iter(tensor.shape().iter().map(|&size| size as i64))).as_ptr();
        let view = self.keep(tensor).view();
        let described = sg_tensor {
            data: view.as_raw() as _,
            device: view.device().into(),
            ndim: view.shape().len() as i32,
            dtype: view.dtype().into(),
            shape,
            strides: ptr::null(),
            byte_offset: 0,
        };
        self.keep(described)
    }

    fn bias(&mut self, stack: &Stack, device: Device) -> Outcome<*const sg_tensor> {
        let Some(bias) = stack.bias()? else { return Ok(ptr::null()) };
        Ok(self.tensor(Tensor::from_bytes(&bias.to_bytes()?, bias.dtype(), bias.shape(), device)?))
    }

    fn group(&mut self, group: &ExpertLayer, next: *const sg_expert_group, device: Device) -> Outcome<sg_expert_group> {
        let (gate_up, down, map) = (group.gate_up(), group.down(), group.down().expert_map());
        let is_identity = map.iter().copied().eq(0..map.len() as i32);
        let map = (!is_identity).then(|| Tensor::from_slice(&map, &[map.len()], device)).transpose()?;
        let warning = gate_up.warning()?.or(down.warning()?);
        Ok(sg_expert_group {
            gate_up: self.keep(sg_weight::new(gate_up.weight(device)?)),
            down: self.keep(sg_weight::new(down.weight(device)?)),
            gate_up_bias: self.bias(gate_up, device)?,
            down_bias: self.bias(down, device)?,
            expert_map: map.map_or(ptr::null(), |map| self.tensor(map)),
            warning: warning.map_or(ptr::null(), |warning| self.keep(c_string(warning)).as_ptr()),
            next,
            is_gated: group.is_gated().into(),
            is_interleaved: group.is_interleaved().into(),
        })
    }
}

/// The caller gets the address of the first field, which is that of the whole.
#[repr(C)]
struct Owned(sg_expert_group, Kept);

impl Owned {
    fn read(layer: &ExpertLayer, device: Device) -> Outcome<Self> {
        let (groups, mut kept, mut next) = (layer.groups()?, Kept::default(), ptr::null());
        for group in groups[1..].iter().rev() {
            let group = kept.group(group, next, device)?;
            next = kept.keep(group);
        }
        Ok(Self(kept.group(&groups[0], next, device)?, kept))
    }
}

/// The names of its mixture-of-experts layers, in order. The list ends with NULL, and lasts as long as the checkpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_expert_layers(
    checkpoint: *const sg_checkpoint,
    names: *mut *const *const c_char,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_checkpoint_expert_layers", || unsafe {
        deliver("names", names, ptr::null(), || {
            let handle = borrow("checkpoint", checkpoint)?;
            let (_, list) = handle.expert_layers.get_or_init(|| {
                let names = Vec::from_iter(handle.checkpoint.expert_layer_names().iter().map(c_string));
                let list = names.iter().map(|name| name.as_ptr()).chain([ptr::null()]).collect();
                (names, list)
            });
            Ok(list.as_ptr())
        })
    })
}

/// The number of experts that each token uses, or 0 if the model does not say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_top_k(checkpoint: *const sg_checkpoint, top_k: *mut usize) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_checkpoint_top_k", || unsafe {
        deliver("top_k", top_k, 0, || Ok(borrow("checkpoint", checkpoint)?.checkpoint.top_k().unwrap_or(0)))
    })
}

/// Reads the expert layer of this name for `device`, and gives the first of its groups. Most models have only one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_checkpoint_read_experts(
    checkpoint: *const sg_checkpoint,
    name: *const c_char,
    device: sg_device,
    result: *mut *mut sg_expert_group,
) -> sg_status {
    // SAFETY: the caller vouches for the pointers.
    guard("sg_checkpoint_read_experts", || unsafe {
        hand_over("result", result.cast(), || {
            let (model, name) = (&borrow("checkpoint", checkpoint)?.checkpoint, required("name", text("name", name)?)?);
            let layer = model.expert_layer(name)?.ok_or_else(|| match model.expert_layer_names().first() {
                Some(first) => invalid!("no expert layer is named {name:?}; the model's first is {first:?}"),
                None => invalid!("no expert layer is named {name:?}; the model has none"),
            })?;
            Owned::read(&layer, device.checked()?)
        })
    })
}

/// Frees what `sg_checkpoint_read_experts` gave, with the groups that follow it. No queued work or graph may still use
/// them. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_expert_groups_free(first: *mut sg_expert_group) {
    // SAFETY: it came from `sg_checkpoint_read_experts`.
    unsafe { free("sg_expert_groups_free", first.cast::<Owned>()) }
}
