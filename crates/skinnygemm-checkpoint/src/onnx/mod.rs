//! The MatMulNBits nodes of ONNX models.

mod graph;
mod tensors;
mod wire;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use skinnygemm::{DType, Element};

use self::graph::{Graph, Node};
use self::tensors::Reader;
use crate::coded::{Coded, Index, Sharing, ZeroPoints, ZeroReader};
use crate::error::{Error, Result, require};
use crate::files::Home;
use crate::layer::{Layer, check_room};
use crate::limits::MOST_ONNX_BYTES;
use crate::mapped::Mapped;
use crate::packed::Packing;
use crate::tensor::{SCALE_FLOATS, Tensor};

/// Zero points are packed like the codes with each row padded to a byte, or are floats.
fn zero_reader(zeros: &Tensor, bits: usize, grid @ [n, groups]: [usize; 2]) -> Result<ZeroReader> {
    let dtype = zeros.dtype(&[DType::U8, DType::F32, DType::F16, DType::BF16])?;
    let (wanted, shape) = (n * if dtype == DType::U8 { (groups * bits).div_ceil(8) } else { groups }, &zeros.shape);
    require!(
        zeros,
        zeros.len() == wanted,
        "its shape is {shape:?}, but {groups} blocks in each of {n} rows need {wanted} elements"
    );
    Ok(Arc::new(move |tensor| {
        if dtype == DType::U8 {
            let mut zeros = vec![0; n * groups];
            Packing::Rows.read(tensor.bytes(), bits, grid, 0, &mut zeros);
            return Ok(ZeroPoints::Whole(zeros, None));
        }
        let zeros = tensor.floats()?;
        Ok(match zeros.iter().all(|&zero| f32::from(zero as u8 & u8::MAX >> (8 - bits)) == zero) {
            true => ZeroPoints::Whole(zeros.into_iter().map(|zero| zero as u8).collect(), None),
            false => ZeroPoints::Real(zeros, dtype),
        })
    }))
}

/// The name of B without what exporters add to that of a module.
fn layer_name(tensor: &str) -> &str {
    let plain = ["_Q2", "_Q4", "_Q8"].iter().find_map(|end| tensor.strip_suffix(end)).unwrap_or(tensor);
    [".weight", ".qweight"].iter().find_map(|end| plain.strip_suffix(end)).unwrap_or(tensor)
}

fn layer<'a>(node: &Node<'a>, graph: &Graph<'a>, reader: &mut Reader<'a>) -> Result<Layer> {
    let path = &reader.model.path;
    let mut input = |i: usize, what: &str| match (node.inputs[i], graph.constants.get(node.inputs[i])) {
        ("", _) if i > 2 => Ok(None),
        (name, Some(Some(message))) => reader.tensor(name, message).map(Some),
        (name, Some(None)) => Err(Error::in_tensor(path, name, "the model has different tensors of this name")),
        ("", None) => {
            Err(Error::in_tensor(path, node.inputs[1], format_args!("the {what} of its MatMulNBits are missing")))
        }
        (name, None) => Err(Error::in_tensor(
            path,
            name,
            format_args!("the {what} of a MatMulNBits are missing, or are no constant"),
        )),
    };
    let (codes, scales) = input(1, "codes")?.zip(input(2, "scales")?).expect("both are required");
    let (zeros, index, bias) = (input(3, "zero points")?, input(4, "groups")?, input(5, "biases")?);
    matmul_nbits(Inputs { codes, scales, zeros, index, bias }, node.attributes)
}

/// The constant ones of a node.
pub(crate) struct Inputs {
    pub codes: Tensor,
    pub scales: Tensor,
    pub zeros: Option<Tensor>,
    pub index: Option<Tensor>,
    pub bias: Option<Tensor>,
}

pub(crate) fn matmul_nbits(inputs: Inputs, [n, k, bits, block, prepacked]: [Option<i64>; 5]) -> Result<Layer> {
    let (name, Inputs { codes, scales, zeros, index, bias }) = (layer_name(&inputs.codes.name).to_owned(), inputs);
    require!(codes, prepacked.unwrap_or(0) == 0, "it has weight_prepacked set, an unknown layout");
    let size = |name: &str, value: Option<i64>| {
        let size = value.filter(|size| (1..=i32::MAX.into()).contains(size)).map(|size| size as usize);
        size.ok_or_else(|| codes.error(format_args!("the {name} of its MatMulNBits is missing, or is no size")))
    };
    let (shape, bits, block) = ([size("N", n)?, size("K", k)?], bits.unwrap_or(4), size("block_size", block)?);
    require!(codes, [2, 4, 8].contains(&bits), "it has {bits} bits, an unknown layout; 2, 4 and 8 can be read");
    require!(
        codes,
        block >= 16 && block.is_power_of_two(),
        "its block_size is {block}; it must be a power of two from 16"
    );
    let (bits, sharing) = (bits as usize, Sharing([1, block]));
    let grid @ [n, groups] = sharing.grid(shape);
    codes.dtype(&[DType::U8])?;
    let (wanted, whose) = ([n, groups, block * bits / 8], format!("{shape:?} with {bits} bits in blocks of {block}"));
    if !codes.has_shape(&[n, groups * wanted[2]]) {
        codes.require_shape(&wanted, &whose)?;
    }
    scales.dtype(&SCALE_FLOATS)?;
    if !scales.has_shape(&[n * groups]) {
        scales.require_shape(&grid, &whose)?;
    }
    // An index may be padded like the codes.
    let index = index.map(|it| match it.shape[..] {
        [len] if len == groups * block => Tensor {
            shape: vec![shape[1]],
            range: it.range.start..it.range.start + it.range.len() / len * shape[1],
            ..it
        },
        _ => it,
    });

    let zeros = zeros.map(|zeros| zero_reader(&zeros, bits, grid).map(|read| (zeros, read))).transpose()?;
    let coded =
        Coded { zeros, ..Coded::new((Element::Int(bits as u8), Packing::Rows), shape, codes, (scales, sharing))? };
    Layer::new(name, shape, coded.with_group_index(index, Index::Literal)?).with_bias(bias)
}

pub(crate) fn read(path: &Path, home: &Home) -> Result<Vec<Layer>> {
    let model = Mapped::open(path)?;
    let size = model.bytes().len();
    if size > MOST_ONNX_BYTES {
        return Err(Error::new(path, format_args!("it has {size} bytes, and the limit of ONNX is {MOST_ONNX_BYTES}")));
    }
    let graph = Graph::of_model(model.bytes())
        .map_err(|cause| Error::new(path, format_args!("it is not a valid ONNX model: {cause}")))?;
    if graph.nodes.is_empty() {
        return Err(Error::new(path, "it has no MatMulNBits node"));
    }
    let (mut reader, mut users, mut layers) =
        (Reader { model: &model, home, data_files: HashMap::new() }, HashMap::new(), Vec::new());
    for node in &graph.nodes {
        if users.insert(node.inputs[1], node) != Some(node) {
            let layer = layer(node, &graph, &mut reader)?;
            check_room(layer.source.tensors()[0], layers.len(), 1)?;
            layers.push(layer);
        }
    }
    model.release(0..size);
    Ok(layers)
}
