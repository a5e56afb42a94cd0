//! FP8, MXFP4, and ModelOpt's NVFP4.

use skinnygemm::{DType, Element};

use super::parts::Parts;
use super::settings::{Method, Settings, once};
use crate::coded::{Coded, Sharing};
use crate::error::{Result, require};
use crate::layer::Layer;
use crate::packed::Packing;
use crate::tensor::{Kind, Tensor};

const FP4: (Element, Packing) = (Element::Float(DType::E2M1), Packing::Rows);
const MX_BLOCK: usize = 32;
const NV_BLOCK: usize = 16;

/// Blocks of `[N, K / 32, 16]` bytes.
pub(super) fn mxfp4(parts: &Parts<'_>, _: &Settings) -> Result<Layer> {
    let (codes, scales) = (parts.main.clone(), parts.need(&parts.renamed("blocks", "scales"), "scales")?);
    let [n, groups, _] = codes.sizes()?;
    codes.require_shape(&[n, groups, MX_BLOCK / 2], "MXFP4")?;
    scales.require_shape(&[n, groups], format_args!("MXFP4 of shape {:?}", codes.shape))?;
    scales.dtype(&[DType::U8, DType::E8M0])?;
    let shape = [n, groups * MX_BLOCK];
    Ok(Layer::new(&parts.name, shape, Coded::new(FP4, shape, codes, (scales, Sharing([1, MX_BLOCK])))?))
}

fn nvfp4(parts: &Parts<'_>, shape: [usize; 2], scales: Tensor) -> Result<Coded> {
    let sharing = Sharing([1, NV_BLOCK]);
    scales.dtype(&[DType::E4M3FN])?;
    scales.require_shape(&sharing.grid(shape), format_args!("NVFP4 of shape {shape:?}"))?;
    let global = parts.need(&parts.renamed("", "_scale_2"), "global scales")?;
    Coded::new(FP4, shape, parts.main.clone(), (scales, sharing))?.with_global(global, false)
}

/// The size of a block cannot be told from the shapes, as the blocks at the edges are partial.
fn sharing(scales: &Tensor, shape: [usize; 2], settings: &Settings) -> Result<Sharing> {
    let stated = once(&settings.block_size, || settings.keys.pair("weight_block_size"))?.map(Sharing);
    let fixed = (settings.method == Some(Method::ModelOpt)).then_some(Sharing([128; 2]));
    let microscaled = scales.is_one_of(&[DType::U8, DType::E8M0]).then_some(Sharing([1, MX_BLOCK]));
    // A list of N scales could also pass for the one row of a grid.
    let is_grid = |it: &Sharing| scales.shape.len() >= 2 && it.grid(shape)[0] == scales.shape[0];
    let blocks = [stated, microscaled.filter(|_| stated.is_none())].into_iter().flatten().filter(is_grid);
    let mut all = blocks.chain([Sharing::TENSOR, Sharing::CHANNEL]).chain(fixed.filter(is_grid));
    all.find(|it| scales.has_shape(&it.grid(shape))).ok_or_else(|| {
        let blocks = stated.map_or("blocks need weight_block_size in the config".into(), |it| {
            format!("its blocks need {:?}", it.grid(shape))
        });
        scales.error(format_args!(
            "its shape is {:?}, but a weight of {shape:?} has one scale or one for each row, and {blocks}",
            scales.shape
        ))
    })
}

/// `weight_scale_inv` multiplies, despite its name.
pub(super) fn layer(parts: &Parts<'_>, settings: &Settings) -> Result<Layer> {
    let (codes, [n, width]) = (&parts.main, parts.main.sizes()?);
    let mut names =
        [parts.renamed("", "_scale"), parts.renamed("", "_scale_inv"), parts.renamed("weight", "scale")].into_iter();
    let name = names.find(|name| parts.whole(name).is_some());
    let scales = || parts.need(&name.clone().unwrap_or(parts.renamed("", "_scale")), "scales");
    let is_nvfp4 = settings.method == Some(Method::ModelOpt) || parts.whole(&parts.renamed("", "_scale_2")).is_some();
    let (shape, coded) = match codes.kind {
        Kind::Plain(DType::U8) if is_nvfp4 => ([n, 2 * width], nvfp4(parts, [n, 2 * width], scales()?)?),
        Kind::Other("F4") if is_nvfp4 && width.is_multiple_of(2) => ([n, width], nvfp4(parts, [n, width], scales()?)?),
        Kind::Plain(dtype) if dtype.is_fp8() => {
            let (scales, shape) = (scales()?, [n, width]);
            require!(
                codes,
                !parts.is_transposed_stack(),
                "a stack of FP8 experts that are [K, N] is an unknown layout"
            );
            let sharing = sharing(&scales, shape, settings)?;
            (shape, Coded::new((Element::Float(dtype), Packing::Rows), shape, codes.clone(), (scales, sharing))?)
        }
        kind => return Err(codes.error(format_args!("it is {kind}, so it is quantized, but in an unknown layout"))),
    };
    Ok(Layer::new(&parts.name, shape, coded))
}
