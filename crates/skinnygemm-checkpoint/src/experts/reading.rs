//! Reads the weight and the bias of a stack.

use std::cell::OnceCell;
use std::ops::Range;

use skinnygemm::source::{self, Placement};
use skinnygemm::{Convert, DType, Device, Format, Tensor, View, Weight};

use super::stack::{Makeup, Stack, shape_of};
use crate::error::{Error, Result};
use crate::layer::Layer;
use crate::window::Window;

/// No format holds codes of two elements, such as a gate of 4 bits above an up projection of 8.
fn has_two_elements(makeup: &Makeup) -> bool {
    makeup.iter().any(|(_, format)| format.element() != makeup[0].1.element())
}

fn in_words(makeup: &Makeup) -> String {
    Vec::from_iter(makeup.iter().map(|(shape, format)| format!("{format} {shape:?}"))).join(" and ")
}

fn in_f32(weight: &Weight) -> skinnygemm::Result<Weight> {
    Weight::quantize(View::new(&weight.dequantize()?, &weight.shape())?, "f32".parse()?)
}

/// A window of the matrix that has the rows of all `layers`. With `as_f32` it has their values instead of their codes.
fn read_expert(layers: &[Layer], [rows, columns]: &Window, as_f32: bool, place: Placement) -> Result<Weight> {
    let (mut touched, mut top) = (Vec::new(), 0);
    for layer in layers {
        let own = rows.start.saturating_sub(top)..rows.end.saturating_sub(top).min(layer.shape[0]);
        touched.extend((!own.is_empty()).then_some((layer, own)));
        top += layer.shape[0];
    }
    let read = |(layer, rows): &(&Layer, Range<usize>), place| {
        if [rows.len(), columns.len()] == layer.shape {
            layer.weight_for(place)
        } else {
            layer.part_for(rows.clone(), columns.clone(), place)
        }
    };
    if let ([only], false) = (&touched[..], as_f32) {
        return read(only, place);
    }
    let parts = touched.iter().map(|it| read(it, place.staged())).collect::<Result<Vec<_>>>()?;
    let parts = if as_f32 { parts.iter().map(in_f32).collect() } else { Ok(parts) };
    parts.and_then(|parts| source::concat_expert(&parts, place)).map_err(|cause| layers[0].main().blame(cause))
}

impl Stack {
    fn blame(&self, cause: skinnygemm::Error) -> Error {
        self.error(&cause).caused_by(&cause)
    }

    /// The one that all its experts must have.
    fn makeup(&self) -> Result<Makeup> {
        let mut all = self.makeups()?;
        if let Some(other) = all.iter().position(|it| *it != all[0]) {
            let [(a, first), (b, second)] = [0, other].map(|i| (self.indices()[i], in_words(&all[i])));
            let advice = "a stack has one shape and format, so read each of its groups";
            return Err(self.error(format_args!("expert {a} is {first}, but expert {b} is {second}; {advice}")));
        }
        Ok(all.swap_remove(0))
    }

    /// The format of its weight. This reads the zero points, and where gate and up are joined, one expert.
    ///
    /// # Errors
    /// Its experts must be one of its [`groups`](Self::groups).
    pub fn format(&self) -> Result<Format> {
        let (makeup, whole) = (self.makeup()?, self.shape().map(|size| 0..size));
        match makeup[..] {
            [(_, format)] => Ok(format),
            _ => Ok(read_expert(&self.experts[0], &whole, has_two_elements(&makeup), Device::Cpu.into())?.format()),
        }
    }

    /// The first [warning](Layer::warning) of its layers, or that it is widened to f32. This reads the zero points.
    pub fn warning(&self) -> Result<Option<String>> {
        for layers in self.layers() {
            let mut makeup = Makeup::new();
            for layer in layers {
                let description = layer.describe()?;
                if description.warning.is_some() {
                    return Ok(description.warning);
                }
                makeup.push((layer.shape, description.format));
            }
            if has_two_elements(&makeup) {
                let (both, result) = (in_words(&makeup), "their values are kept in f32, which takes more memory");
                let cause = format_args!("gate and up are {both}, and no format has both elements; {result}");
                return Ok(Some(self.error(cause).to_string()));
            }
        }
        Ok(None)
    }

    /// Reads one expert after the other into a [stack](Weight::stack) for `device`. Each call makes a new one.
    ///
    /// # Errors
    /// Its experts must be one of its [`groups`](Self::groups).
    pub fn weight(&self, device: Device) -> Result<Weight> {
        let [n, k] = self.shape();
        self.part(0..n, 0..k, device)
    }

    /// As [`weight`](Self::weight), with the same [part](Layer::part) of each expert.
    pub fn part(&self, rows: Range<usize>, columns: Range<usize>, device: Device) -> Result<Weight> {
        self.part_for(rows, columns, device.into())
    }

    #[doc(hidden)]
    pub fn part_for(&self, rows: Range<usize>, columns: Range<usize>, place: Placement) -> Result<Weight> {
        let (as_f32, wanted, shape) = (has_two_elements(&self.makeup()?), [rows, columns], self.shape());
        if wanted.iter().zip(shape).any(|(range, size)| range.is_empty() || range.end > size) {
            let cause =
                format_args!("its experts are {shape:?}, and have no part with the rows and columns {wanted:?}");
            return Err(self.error(cause));
        }
        // The library passes on only errors of its own type. Ours, which names the tensor, is kept beside it.
        let own_error = OnceCell::new();
        let stack = source::stack(self.experts.len(), place, |expert, place| {
            read_expert(&self.experts[expert], &wanted, as_f32, place).map_err(|error| {
                let error = own_error.get_or_init(|| error);
                skinnygemm::Error::new(error.kind(), error.to_string())
            })
        });
        stack.map_err(|cause| own_error.into_inner().unwrap_or_else(|| self.blame(cause)))
    }

    /// Its `[E, N]` bias on the CPU, if any expert has one. The others get zeros.
    ///
    /// It has the stored type, or f32 if those differ or are f64, which no call takes.
    pub fn bias(&self) -> Result<Option<Tensor>> {
        let layers = Vec::from_iter(self.layers().flatten());
        let biases = layers.iter().map(|layer| layer.bias()).collect::<Result<Vec<_>>>()?;
        let types = biases.iter().flatten().map(View::dtype);
        let Some(dtype) = types.reduce(|a, b| if a == b { a } else { DType::F32 }) else { return Ok(None) };
        let (dtype, n) = (if dtype == DType::F64 { DType::F32 } else { dtype }, self.shape()[0]);
        if self.layers().any(|layers| shape_of(layers)[0] != n) {
            return Err(self.error("its experts differ in their number of rows, so read each of its groups"));
        }
        let gather = || {
            let mut bytes = Vec::new();
            for (layer, bias) in layers.iter().zip(biases) {
                match bias {
                    Some(bias) => bytes.extend(Convert::cast(bias, dtype).run()?.to_bytes()?),
                    None => bytes.resize(bytes.len() + layer.shape[0] * dtype.size(), 0),
                }
            }
            Tensor::from_bytes(&bytes, dtype, &[self.experts.len(), n], Device::Cpu)
        };
        gather().map(Some).map_err(|cause| self.blame(cause))
    }
}
