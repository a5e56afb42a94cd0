//! Kernel arguments. Each struct mirrors its namesake under `kernels/`.

use bytemuck::{Pod, Zeroable};

use super::fields::{Described, Field, described};
use crate::driver::{Driver, Function, Grid, TensorMap};
use crate::error::Result;
use crate::jit::Source;
use crate::limits::{MOST_AXES, MOST_ROW_AXES};
use crate::ops::{self, Call, CallWeight};
use crate::tensor::{Device, Stream};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matrix {
    data: usize,
    row_stride: isize,
    column_stride: isize,
    r#type: u32,
    row_axes: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowAxes {
    size: [u32; MOST_ROW_AXES],
    stride: [isize; MOST_ROW_AXES],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Factor {
    values: Matrix,
    number: f32,
    padding: u32,
}

fn factor(from: Option<&ops::Factor>) -> (Factor, RowAxes) {
    let ((values, axes), number) = match from {
        Some(ops::Factor::Matrix(matrix)) => (convert(matrix), 1.0),
        Some(&ops::Factor::Number(number)) => (Zeroable::zeroed(), number),
        None => (Zeroable::zeroed(), 1.0),
    };
    (Factor { values, number, padding: 0 }, axes)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Planes {
    scales: usize,
    zeros: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MorePlanes {
    offsets: usize,
    high: usize,
    high_pitch: isize,
    super_scales: usize,
    super_offsets: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LinearArgs {
    m: u32,
    n: u32,
    k: u32,
    groups: u32,
    planes: Planes,
    weight: Matrix,
    x: Matrix,
    out: Matrix,
    bias: Matrix,
    more: MorePlanes,
    x_group: u32,
    activation: u32,
    residual: Matrix,
    x_scale: Factor,
    weight_scale: Factor,
    out_scale: Factor,
    x_axes: RowAxes,
    out_axes: RowAxes,
    bias_axes: RowAxes,
    x_scale_axes: RowAxes,
    residual_axes: RowAxes,
}

fn convert(from: &ops::Matrix) -> (Matrix, RowAxes) {
    let mut axes = RowAxes::zeroed();
    for (i, &(size, stride)) in from.row_axes.iter().enumerate() {
        (axes.size[i], axes.stride[i]) = (size as u32, stride);
    }
    let (row_stride, row_axes) = from.row_stride().map_or((0, from.row_axes.len() as u32), |stride| (stride, 0));
    (
        Matrix {
            data: from.address,
            row_stride,
            column_stride: from.column_stride,
            r#type: from.dtype as u32,
            row_axes,
        },
        axes,
    )
}

impl LinearArgs {
    pub(super) fn new(call: &Call<'_>) -> Self {
        let mut args = Self { m: call.m as u32, n: call.n as u32, k: call.k as u32, ..Self::zeroed() };
        (args.x, args.x_axes) = convert(&call.x);
        (args.out, args.out_axes) = convert(&call.out);
        if let Some(bias) = &call.bias {
            (args.bias, args.bias_axes) = convert(bias);
        }
        if let Some(residual) = &call.residual {
            (args.residual, args.residual_axes) = convert(residual);
        }
        args.activation = call.activation.map_or(0, |activation| activation.curve() as u32);
        (args.x_scale, args.x_scale_axes) = factor(call.scales.x.as_ref());
        (args.weight_scale, args.out_scale) =
            (factor(call.scales.weight.as_ref()).0, factor(call.scales.out.as_ref()).0);
        args.x_group = call.scales.x_group.unwrap_or(0) as u32;
        match &call.weight {
            CallWeight::Dense { matrix, .. } => args.weight = convert(matrix).0,
            CallWeight::Quantized(weight) => {
                let (base, layout) = (weight.address(), weight.layout());
                (args.weight.data, args.weight.row_stride) = (base, layout.pitch as isize);
                args.groups = layout.groups as u32;
                args.planes = Planes { scales: base + layout.scales.start, zeros: base + layout.zeros.start };
                args.more = MorePlanes {
                    offsets: base + layout.offsets.start,
                    high: base + layout.high.start,
                    high_pitch: layout.high_pitch as isize,
                    super_scales: base + layout.super_scales.start,
                    super_offsets: base + layout.super_offsets.start,
                };
            }
        }
        args
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SkinnyArgs {
    pub warp_bytes: u32,
    pub steps: u32,
    pub linear: LinearArgs,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TileArgs {
    pub x_map: TensorMap,
    pub steps: u32,
    pub split: u32,
    pub row_tiles: u32,
    pub token_tiles: u32,
    pub weights_at: u32,
    pub scales_at: u32,
    pub sums_at: u32,
    pub gates_at: u32,
    pub linear: LinearArgs,
    pub padding: [u8; (32 + size_of::<LinearArgs>()).wrapping_neg() % align_of::<TensorMap>()],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct FedArgs {
    pub weight_map: TensorMap,
    pub scales_map: TensorMap,
    pub zeros_map: TensorMap,
    pub out_map: TensorMap,
    pub tile: TileArgs,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PanelArgs {
    pub linear: LinearArgs,
    pub panel: usize,
    pub pitch: isize,
    pub first_token: u32,
    pub tokens: u32,
    pub first_row: u32,
    pub rows: u32,
    pub part_bytes: isize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ReadArgs {
    pub data: usize,
    pub vectors: usize,
    pub sink: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GatherArgs {
    x: Matrix,
    out: Matrix,
    x_axes: RowAxes,
    columns: usize,
    m: u32,
    k: u32,
}

impl GatherArgs {
    pub(super) fn new(call: &ops::gather::GatherCall) -> Self {
        let ((x, x_axes), out) = (convert(&call.x), convert(&call.out).0);
        Self { x, out, x_axes, columns: call.columns, m: call.m as u32, k: call.k as u32 }
    }
}

/// Each axis is its size, and then the strides of the first `FIELDS - 1` operands.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(super) struct Walk<const FIELDS: usize> {
    rank: usize,
    axes: [[isize; FIELDS]; MOST_AXES],
}

// SAFETY: it is words alone, so it has no padding.
unsafe impl<const FIELDS: usize> Pod for Walk<FIELDS> {}

impl<const FIELDS: usize> Walk<FIELDS> {
    /// Takes `width` elements of the first axis as one item, and also returns the number of items.
    pub(super) fn new(from: &ops::walk::Walk, width: usize) -> (Self, usize) {
        let (mut walk, mut items) = (Self { rank: from.0.len(), ..Self::zeroed() }, 1);
        for (i, (to, axis)) in walk.axes.iter_mut().zip(&from.0).enumerate() {
            let width = if i == 0 { width } else { 1 };
            (to[0], items) = (axis.size.div_ceil(width) as isize, items * axis.size.div_ceil(width));
            to[1..].iter_mut().zip(axis.strides).for_each(|(to, stride)| *to = stride * width as isize);
        }
        (walk, items)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ConvertArgs {
    pub data: [usize; 4],
    pub items: usize,
    pub line: usize,
    pub scale: f32,
    pub padding: u32,
    pub walk: Walk<5>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ReduceArgs {
    pub x: usize,
    pub out: usize,
    pub kept_items: usize,
    pub reduced_items: usize,
    pub segment_items: usize,
    pub segment_stride: usize,
    pub count: usize,
    pub mean_factor: f64,
    pub largest_code: f32,
    pub slices: u32,
    pub kept: Walk<3>,
    pub reduced: Walk<2>,
}

described! {
    Matrix { data, row_stride, column_stride, r#type, row_axes }
    RowAxes { size, stride }
    Factor { values, number }
    Planes { scales, zeros }
    MorePlanes { offsets, high, high_pitch, super_scales, super_offsets }
    LinearArgs { m, n, k, groups, planes, weight, x, out, bias, more, x_group, activation, residual, x_scale,
        weight_scale, out_scale, x_axes, out_axes, bias_axes, x_scale_axes, residual_axes }
    SkinnyArgs { warp_bytes, steps, linear }
    TileArgs { x_map, steps, split, row_tiles, token_tiles, weights_at, scales_at, sums_at, gates_at, linear }
    FedArgs { weight_map, scales_map, zeros_map, out_map, tile }
    PanelArgs { linear, panel, pitch, first_token, tokens, first_row, rows, part_bytes }
    GatherArgs { x, out, x_axes, columns, m, k }
}

/// The size and the fields of the argument of a linear kernel or a gather, by the name of its struct.
pub(crate) fn fields_of(name: &str) -> Option<(usize, Vec<Field>)> {
    let layout = match name {
        "LinearArgs" => LinearArgs::layout,
        "SkinnyArgs" => SkinnyArgs::layout,
        "TileArgs" => TileArgs::layout,
        "FedArgs" => FedArgs::layout,
        "PanelArgs" => PanelArgs::layout,
        "GatherArgs" => GatherArgs::layout,
        _ => return None,
    };
    Some(layout())
}

/// A kernel on its device.
#[derive(Clone, Copy)]
pub(super) struct Loaded {
    pub driver: &'static dyn Driver,
    function: Function,
}

impl Loaded {
    pub(super) fn new(source: &Source, device: Device) -> Result<Self> {
        let driver = device.gpu_driver()?;
        Ok(Self { driver, function: driver.load(source)? })
    }

    /// # Safety
    /// `args` must be what the kernel expects, with valid addresses.
    pub(super) unsafe fn launch(&self, grid: Grid, args: &impl Pod, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.driver.launch(self.function, grid, bytemuck::bytes_of(args), stream.as_raw()) }
    }
}
