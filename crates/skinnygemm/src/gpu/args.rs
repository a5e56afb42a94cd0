//! Kernel arguments. Each struct mirrors its namesake under `kernels/`, which explains its fields.

use bytemuck::{Pod, Zeroable};

use super::fields::{Described, Field, plain_structs};
use crate::driver::{Driver, Function, Grid, TensorMap};
use crate::error::Result;
use crate::jit::Source;
use crate::limits::{MOST_AXES, MOST_ROW_AXES};
use crate::ops::{self, Call, CallWeight};
use crate::tensor::{Device, Stream};

plain_structs! {
    described
    Matrix { data: usize; row_stride, column_stride: isize; r#type, row_axes: u32; }
    RowAxes { size: [u32; MOST_ROW_AXES]; stride: [isize; MOST_ROW_AXES]; }
    Factor { values: Matrix; number: f32; padding: u32; }
    Planes { scales, zeros: usize; }
    MorePlanes { offsets, high: usize; high_pitch: isize; super_scales, super_offsets: usize; }
    LinearArgs {
        m, n, k, groups: u32;
        planes: Planes;
        weight, x, out, bias: Matrix;
        more: MorePlanes;
        x_group, activation: u32;
        residual: Matrix;
        x_scale, weight_scale, out_scale: Factor;
        x_axes, out_axes, bias_axes, x_scale_axes, residual_axes: RowAxes;
    }
    GemmArgs { steps, split, row_tiles, token_tiles, warp_pitch, staging_at: u32; linear: LinearArgs; }
    TmaArgs {
        x, out, codes, high, scales, zeros, offsets, super_scales, super_offsets: TensorMap;
        gemm: GemmArgs;
        padding: [u32; size_of::<GemmArgs>().wrapping_neg() % align_of::<TensorMap>() / 4];
    }
    PanelArgs { linear: LinearArgs; panel: usize; pitch: isize; first_token, tokens, first_row, rows: u32; part_bytes: isize; }
    GatherArgs { x, out: Matrix; x_axes: RowAxes; columns: usize; m, k: u32; }
}

plain_structs! {
    ReadArgs { data, vectors, sink: usize; }
    ConvertArgs { data: [usize; 4]; items, line: usize; scale: f32; padding: u32; walk: Walk<5>; }
    ReduceArgs {
        x, out, kept_items, reduced_items, segment_items, segment_stride, count: usize;
        mean_factor: f64;
        largest_code: f32;
        slices: u32;
        kept: Walk<3>;
        reduced: Walk<2>;
    }
}

fn factor(from: Option<&ops::Factor>) -> (Factor, RowAxes) {
    let ((values, axes), number) = match from {
        Some(ops::Factor::Matrix(matrix)) => (convert(matrix), 1.0),
        Some(&ops::Factor::Number(number)) => (Zeroable::zeroed(), number),
        None => (Zeroable::zeroed(), 1.0),
    };
    (Factor { values, number, padding: 0 }, axes)
}

fn convert(from: &ops::Matrix) -> (Matrix, RowAxes) {
    let mut axes = RowAxes::zeroed();
    for (i, &(size, stride)) in from.row_axes.iter().enumerate() {
        (axes.size[i], axes.stride[i]) = (size as u32, stride);
    }
    let (row_stride, row_axes) = from.row_stride().map_or((0, from.row_axes.len() as u32), |stride| (stride, 0));
    let (data, column_stride) = (from.address, from.column_stride);
    (Matrix { data, row_stride, column_stride, r#type: from.dtype as u32, row_axes }, axes)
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

impl GatherArgs {
    pub(super) fn new(call: &ops::gather::GatherCall) -> Self {
        let ((x, x_axes), out) = (convert(&call.x), convert(&call.out).0);
        Self { x, out, x_axes, columns: call.columns, m: call.m as u32, k: call.k as u32 }
    }
}

/// Each axis is its size, and then the strides of the first `FIELDS - 1` operands.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(crate) struct Walk<const FIELDS: usize> {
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

/// The size and the fields of the argument of a linear kernel or a gather, by the name of its struct.
pub(crate) fn fields_of(name: &str) -> Option<(usize, Vec<Field>)> {
    match name {
        "GemmArgs" => Some(GemmArgs::layout()),
        "TmaArgs" => Some(TmaArgs::layout()),
        "PanelArgs" => Some(PanelArgs::layout()),
        "GatherArgs" => Some(GatherArgs::layout()),
        _ => None,
    }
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
