//! Kernel arguments. Each struct mirrors its namesake under `kernels/`.

use bytemuck::{Pod, Zeroable};

use crate::driver::{Driver, Function, Grid};
use crate::dtype::DType;
use crate::error::Result;
use crate::jit::Source;
use crate::limits::MOST_ROW_AXES;
use crate::ops::{self, Call, CallWeight};
use crate::tensor::{Device, Stream};

fn type_code(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => 1,
        DType::BF16 => 2,
        _ => 0,
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matrix {
    data: usize,
    row_stride: isize,
    column_stride: isize,
    dtype: u32,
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
pub(super) struct LinearArgs {
    m: u32,
    n: u32,
    k: u32,
    groups: u32,
    scales: usize,
    zeros: usize,
    weight: Matrix,
    x: Matrix,
    out: Matrix,
    bias: Matrix,
    x_axes: RowAxes,
    out_axes: RowAxes,
    bias_axes: RowAxes,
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
            dtype: type_code(from.dtype),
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
        match &call.weight {
            CallWeight::Dense { matrix, .. } => args.weight = convert(matrix).0,
            CallWeight::Quantized(weight) => {
                let (base, layout) = (weight.address(), weight.layout());
                (args.weight.data, args.weight.row_stride) = (base, layout.pitch as isize);
                (args.scales, args.zeros, args.groups) =
                    (base + layout.scales.start, base + layout.zeros.start, layout.groups as u32);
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
pub(super) struct PanelArgs {
    pub linear: LinearArgs,
    pub panel: usize,
    pub pitch: usize,
    pub first_token: u32,
    pub tokens: u32,
    pub first_row: u32,
    pub rows: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ReadArgs {
    pub data: usize,
    pub vectors: usize,
    pub sink: usize,
}

/// A kernel on its device.
#[derive(Clone, Copy)]
pub(super) struct Loaded {
    driver: &'static dyn Driver,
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
