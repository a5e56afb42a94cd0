//! The tile kernel with a division of labour, for Hopper: one warp has the copy engine bring both operands.

mod rule;
mod tiling;

use bytemuck::Zeroable;
use tiling::Tiling;

use crate::driver::{Boxes, Grid};
use crate::error::Result;
use crate::gpu::args::{FedArgs, LinearArgs, Loaded, TileArgs};
use crate::gpu::rings::Ring;
use crate::jit::Source;
use crate::ops::{Call, CallWeight};
use crate::plan::{Candidate, Launcher, Method, Queue};
use crate::tensor::Device;

/// There are none where the card, the format or the strides rule it out. The other tilings serve those.
pub(super) fn candidates(ring: Ring) -> Vec<Candidate> {
    let candidate = |tiling: Tiling| Candidate {
        config: tiling.config(),
        cost: rule::cost(&tiling),
        precision: tiling.scaling.precision(&tiling.ring),
        copies: Vec::new(),
        method: Box::new(tiling),
    };
    Tiling::all(ring).into_iter().map(candidate).collect()
}

impl Method for Tiling {
    fn sources(&self) -> Vec<Source> {
        vec![self.source()]
    }

    fn grids(&self) -> Vec<Grid> {
        vec![self.grid()]
    }

    fn load(&self, device: Device) -> Result<Box<dyn Launcher>> {
        let kernel = Loaded::new(&self.source(), device)?;
        Ok(Box::new(Ready {
            kernel,
            grid: self.grid(),
            args: self.args(),
            x_boxes: self.x_boxes(),
            out_boxes: self.out_boxes(),
            dense_boxes: self.dense_boxes(),
            strip_bytes: self.strip_bytes(),
            part_strips: self.part_strips(),
        }))
    }
}

struct Ready {
    kernel: Loaded,
    grid: Grid,
    args: TileArgs,
    x_boxes: Option<Boxes>,
    out_boxes: Option<Boxes>,
    dense_boxes: Option<Boxes>,
    strip_bytes: [u32; 3],
    part_strips: u32,
}

impl Launcher for Ready {
    unsafe fn launch(&self, call: &Call<'_>, queue: &Queue<'_>) -> Result<()> {
        let map = |address, boxes: Option<Boxes>| {
            boxes.map_or(Ok(Zeroable::zeroed()), |boxes| self.kernel.driver.tensor_map(address, &boxes))
        };
        let (x_map, linear) = (map(call.x.address, self.x_boxes)?, LinearArgs::new(call));
        let (tile, out_map) = (TileArgs { x_map, linear, ..self.args }, map(call.out.address, self.out_boxes)?);
        let mut args = FedArgs { tile, out_map, ..Zeroable::zeroed() };
        match &call.weight {
            CallWeight::Dense { matrix, .. } => args.weight_map = map(matrix.address, self.dense_boxes)?,
            CallWeight::Quantized(weight) => {
                let (layout, [codes, scales, zeros]) = (weight.layout(), self.strip_bytes);
                let plane = |start, bytes: usize, box_bytes: u32| {
                    let (pitch, rows, box_rows) = (bytes / layout.strips, layout.strips, self.part_strips);
                    let boxes =
                        Boxes { size: 8, columns: pitch / 8, rows, pitch, box_rows, box_bytes: Some(box_bytes) };
                    map(weight.address() + start, (box_bytes > 0).then_some(boxes))
                };
                args.weight_map = plane(0, layout.strips * layout.pitch, codes)?;
                args.scales_map = plane(layout.scales.start, layout.scales.len(), scales)?;
                args.zeros_map = plane(layout.zeros.start, layout.zeros.len(), zeros)?;
            }
        }
        // SAFETY: the caller vouches for the call.
        unsafe { self.kernel.launch(self.grid, &args, queue.stream) }
    }
}
