//! What the reference needs to read a packed weight back without rounding.

use crate::Weight;
use crate::error::Result;
pub use crate::weight::Codes;

/// The codes of a quantized weight, or `None` for a dense one.
pub fn unpack(weight: &Weight) -> Result<Option<Codes>> {
    weight.unpack()
}
