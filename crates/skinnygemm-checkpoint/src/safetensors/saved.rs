//! The weights in the `state_dict` of a model that has been patched.

use std::ops::Range;

use skinnygemm::source::{self, Outline, Placement};
use skinnygemm::{DType, Weight};

use super::parts::Parts;
use super::settings::Settings;
use crate::error::Result;
use crate::layer::{Description, Layer, Source};
use crate::tensor::Tensor;

pub(super) const SUFFIX: &str = ".skinnygemm.weight";

struct Saved(Tensor);

/// `save_pretrained` puts one value under the usual name of a saved weight. It is there for its wrong shape, which
/// stops a loader that does not know saved weights from making up random ones.
pub(super) fn is_placeholder(tensor: &Tensor, codes: &Tensor) -> bool {
    let layer = codes.name.strip_suffix(SUFFIX);
    layer.is_some() && layer == tensor.name.strip_suffix(".weight") && tensor.shape == [1]
}

/// Where the saved weight of each expert lies, if `tensor` is a saved stack.
pub(super) fn experts(tensor: &Tensor) -> Result<Option<Vec<Range<usize>>>> {
    if !tensor.name.ends_with(SUFFIX) {
        return Ok(None);
    }
    tensor.dtype(&[DType::U8])?;
    let lengths = source::expert_lengths(tensor.bytes()).map_err(|cause| tensor.blame(cause))?;
    Ok(lengths.map(|lengths| {
        let mut end = tensor.range.end - lengths.iter().sum::<usize>();
        let range = |len| {
            end += len;
            end - len..end
        };
        lengths.into_iter().map(range).collect()
    }))
}

impl Saved {
    fn outline(&self) -> Result<Outline> {
        self.0.dtype(&[DType::U8])?;
        source::outline_of_bytes(self.0.bytes()).map_err(|cause| self.0.blame(cause))
    }
}

impl Source for Saved {
    fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.0]
    }

    fn describe(&self) -> Result<Description> {
        Ok(Description { format: self.outline()?.format(), warning: None })
    }

    fn pack(&self, place: Placement) -> Result<Weight> {
        source::from_bytes(self.0.bytes(), place).map_err(|cause| self.0.blame(cause))
    }
}

pub(super) fn layer(parts: &Parts<'_>, _: &Settings) -> Result<Layer> {
    let saved = Saved(parts.main.clone());
    let outline = saved.outline()?;
    Ok(Layer::new(&parts.name, outline.shape(), saved))
}
