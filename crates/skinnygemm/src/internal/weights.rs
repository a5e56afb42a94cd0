//! Ways to make a weight and to look into it.

use std::any::Any;

pub use crate::weight::{Codes, Outline, Packing, Placement, assemble, read_codes, read_floats, read_header};

use crate::error::Result;
use crate::{Device, Format, View, ViewMut, Weight};

/// The codes of a quantized weight, or `None` for a dense one.
pub fn unpack(weight: &Weight) -> Result<Option<Codes>> {
    weight.unpack()
}

/// As [`Weight::quantize`], for any place.
pub fn quantize_for(array: &View<'_>, format: Format, place: impl Into<Placement>) -> Result<Weight> {
    Weight::quantize_for(array, format, place.into())
}

/// As [`Weight::from_bytes`], for any place.
pub fn from_bytes_for(bytes: &[u8], place: Placement) -> Result<Weight> {
    Weight::from_bytes_for(bytes, place)
}

/// As [`Weight::to_device`], for any place. The result shares its buffer with no other rows.
pub fn placed(weight: &Weight, place: Placement) -> Result<Weight> {
    weight.placed(place)
}

/// A copy of a weight in new memory.
pub fn duplicate(weight: &Weight, device: Device) -> Result<Weight> {
    weight.copy_to(device.into())
}

/// All the memory of a weight.
pub fn bytes_of(weight: &Weight) -> View<'_> {
    weight.memory()
}

/// What the bytes of a weight mean.
pub fn packing_of(weight: &Weight) -> Packing {
    weight.packing()
}

/// Writes the bytes of a weight as they are, and says what they mean.
///
/// # Safety
/// No queued work may still use the memory.
pub unsafe fn copy_into(weight: &Weight, memory: &ViewMut<'_>) -> Result<Packing> {
    // SAFETY: the caller's promise is passed on.
    unsafe { weight.copy_into(memory) }
}

/// What was given as the owner of a weight's memory.
pub fn owner_of(weight: &Weight) -> Option<&(dyn Any + Send + Sync)> {
    weight.owner()
}

/// The rows of `parts` as one weight, without a copy, if they lie one below the other in one buffer.
pub fn adjoined(parts: &[&Weight]) -> Option<Weight> {
    Weight::adjoined(parts)
}
