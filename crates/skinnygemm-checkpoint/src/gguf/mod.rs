//! GGUF models.

mod blocks;
mod header;

use std::collections::BTreeMap;
use std::path::Path;

use skinnygemm::source::{self, Outline, Placement, Rows};
use skinnygemm::{DType, Weight};

use self::blocks::{Block, Quantized};
use crate::contents::Contents;
use crate::error::{Error, Result, quote, require};
use crate::files::{Home, numbered_names};
use crate::layer::{Description, Layer, Part, Source, check_room};
use crate::mapped::Mapped;
use crate::names::{is_table, layer_of};
use crate::tensor::{FLOATS, Tally, Tensor, Tensors};
use crate::window::{Window, in_units, widened};

struct Blocks {
    tensor: Tensor,
    kind: &'static Quantized,
}

/// Cuts `values` into `count` equal parts, which may be empty.
fn shares<T>(mut values: &mut [T], count: usize) -> impl Iterator<Item = &mut [T]> {
    let len = values.len() / count;
    std::iter::from_fn(move || values.split_off_mut(..len))
}

impl Blocks {
    fn fill(&self, k: usize, to: Rows<'_>) {
        let Quantized { values, bytes, read, .. } = *self.kind;
        let (from, count) = (&self.tensor.bytes()[to.rows.start * k / values * bytes..], to.codes.len() / values);
        // The types with offsets have unsigned codes, so their zero points are all 0. The others have none.
        to.zeros.fill(0);
        let floats = [to.scales, to.offsets, to.super_scales, to.super_offsets];
        let mut floats = floats.map(|values| shares(values, count));
        for (from, codes) in from.chunks_exact(bytes).zip(to.codes.chunks_exact_mut(values)) {
            let [scales, offsets, super_scale, super_offset] =
                floats.each_mut().map(|it| it.next().unwrap_or_default());
            read(from, Block { codes, scales, offsets, super_scale, super_offset });
        }
    }
}

impl Source for Blocks {
    fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.tensor]
    }

    fn describe(&self) -> Result<Description> {
        Ok(Description { format: self.kind.name.parse().expect("each type is a format"), warning: None })
    }

    fn pack(&self, place: Placement) -> Result<Weight> {
        let (format, [n, k]) = (self.describe()?.format, self.tensor.sizes()?);
        let fill = |to: Rows<'_>| {
            self.fill(k, to);
            Ok(())
        };
        let weight = Outline::new(format, n, k).and_then(|outline| source::assemble(&outline, place, fill));
        weight.map_err(|cause| self.tensor.blame(cause))
    }

    fn around(&self, wanted: &Window) -> Result<Option<Part>> {
        let (shape, &Quantized { values, bytes, .. }) = (self.tensor.sizes()?, self.kind);
        let [rows, columns] = widened(wanted, [1, values], shape);
        let blocks = self.tensor.window(shape[0], 8 * bytes, [rows.clone(), in_units(&columns, values)]);
        let tensor = Tensor { shape: vec![rows.len(), columns.len()], ..blocks };
        Ok(Some((Box::new(Self { tensor, kind: self.kind }), [rows, columns])))
    }
}

fn layer(name: String, tensor: Tensor) -> Result<Layer> {
    if tensor.is_one_of(&FLOATS) {
        return Layer::dense(name, tensor, false);
    }
    let kind = blocks::named(&tensor.kind.to_string()).map_err(|cause| tensor.error(cause))?;
    Ok(Layer::new(name, tensor.sizes()?, Blocks { tensor, kind }))
}

/// `blocks` has the bytes of each row.
pub(crate) fn from_blocks(blocks: Tensor, kind: &str) -> Result<Layer> {
    blocks.dtype(&[DType::U8])?;
    let ([n, bytes], kind) = (blocks.sizes()?, blocks::named(kind).map_err(|cause| blocks.error(cause))?);
    let Quantized { name, values, bytes: each, .. } = *kind;
    require!(blocks, bytes % each == 0, "its rows have {bytes} bytes, but {name} has blocks of {each}");
    let shape = [n, bytes / each * values];
    Ok(Layer::new("layer", shape, Blocks { tensor: Tensor { shape: shape.into(), ..blocks }, kind }))
}

/// The tensors of every shard of the model that `path` is a file of, and the experts that each token uses.
fn open(path: &Path, home: &Home) -> Result<(Tensors, Option<usize>)> {
    let own = header::read(&Mapped::open(path)?)?;
    let (mut tensors, count, mut top_k) = (BTreeMap::new(), own.shards, own.top_k);
    let mut tally = Tally::default();
    let mut add = |more: Vec<Tensor>| {
        more.into_iter().try_for_each(|tensor| {
            tally.add(&tensor)?;
            tensors.insert(tensor.name.clone(), tensor).map_or(Ok(()), |twin| Err(twin.error("the model has it twice")))
        })
    };
    if count == 1 {
        add(own.tensors)?;
    } else {
        let names: Vec<_> = numbered_names(path).into_iter().flatten().collect();
        if names.len() as u64 != count {
            return Err(Error::new(
                path,
                format_args!("it is one of {count} shards, but its name does not end in -of-{count:05}.gguf"),
            ));
        }
        for name in names {
            let shard = home
                .file(&name)?
                .ok_or_else(|| Error::new(path, format_args!("the shard {} is missing", quote(&name))))?;
            let header = header::read(&Mapped::open(&shard)?)?;
            top_k = top_k.or(header.top_k);
            add(header.tensors)?;
        }
    }
    Ok((tensors, top_k))
}

pub(crate) fn read(path: &Path, home: &Home) -> Result<Contents> {
    let ((tensors, top_k), mut layers) = (open(path, home)?, Vec::new());
    for (tensor, name) in tensors.values().filter(|it| it.len() > 0).filter_map(|it| Some((it, layer_of(&it.name)?))) {
        let is_tied = name == "token_embd" && !tensors.contains_key("output.weight");
        let (name, is_quantized) = (if is_tied { "output" } else { name }, !tensor.is_one_of(&FLOATS));
        let bias = tensors.get(&*format!("{name}.bias"));
        if let Some(scale) = tensors.get(&*format!("{name}.scale")).filter(|_| tensor.shape.len() > 1) {
            return Err(scale.error("a second scale beside a weight is an unknown layout"));
        }
        match tensor.shape[..] {
            [_, _] if !is_table(name) && !name.contains("conv1d") && !name.ends_with("norm") => {
                check_room(tensor, layers.len(), 1)?;
                layers.push(layer(name.into(), tensor.clone())?.with_bias(bias.cloned())?);
            }
            [experts, n, _] if is_quantized || name.contains("exps") => {
                check_room(tensor, layers.len(), experts)?;
                if let Some(bias) = bias {
                    require!(
                        bias,
                        bias.shape == [experts, n],
                        "its shape is {:?}, but the stack needs [{experts}, {n}]",
                        bias.shape
                    );
                }
                for i in 0..experts {
                    let expert = Layer { is_from_stack: true, ..layer(format!("{name}.{i}"), tensor.entry(i))? };
                    layers.push(expert.with_bias(bias.map(|bias| bias.entry(i)))?);
                }
            }
            _ => {}
        }
    }
    Ok(Contents { layers, top_k, ..Contents::default() })
}
