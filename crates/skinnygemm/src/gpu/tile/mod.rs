//! The family for many tokens: a block takes up to 256 of them, against up to 256 rows. See also [`fed`] and [`floats`].

mod fed;
mod floats;
mod jobs;
mod rule;
mod scaling;
mod sizes;
mod tiling;

pub(super) use floats::multiplies_floats;
use tiling::Tiling;

use super::args::{LinearArgs, Loaded, TileArgs};
use super::gpu_of;
use super::rings::Ring;
use super::skinny::Order;
use crate::driver::{Boxes, Grid};
use crate::error::Result;
use crate::jit::Source;
use crate::ops::{Call, Problem};
use crate::plan::{Candidate, Kernel, Launcher, Method, Queue};
use crate::target::Target;
use crate::tensor::Device;

/// A fed tiling is seldom the slower, so the others win only by more than the error of their rule.
const UNFED_MARGIN: f64 = 1.15;

pub(super) struct Tile;

impl Kernel for Tile {
    fn name(&self) -> &'static str {
        "tile"
    }

    fn candidates(&self, problem: &Problem, target: &Target) -> Result<Vec<Candidate>, String> {
        if multiplies_floats(problem, gpu_of(target)) {
            return floats::candidates(problem, gpu_of(target));
        }
        let ring = Ring { bytes: problem.x.dtype.size() == 1, ..Ring::new(problem, gpu_of(target))? };
        super::require_products(problem)?;
        let fed = fed::candidates(ring);
        let margin = if fed.is_empty() { 1.0 } else { UNFED_MARGIN };
        let candidate = |tiling: Tiling| Candidate {
            config: tiling.config(),
            cost: rule::cost(&tiling) * margin,
            precision: tiling.scaling.precision(&tiling.ring),
            copies: Vec::new(),
            method: Box::new(tiling),
        };
        Ok(Tiling::all(ring, Order::of(&ring))?.into_iter().map(candidate).chain(fed).collect())
    }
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
        Ok(Box::new(Ready { kernel, grid: self.grid(), args: self.args(), boxes: self.boxes() }))
    }
}

struct Ready {
    kernel: Loaded,
    grid: Grid,
    args: TileArgs,
    boxes: Option<Boxes>,
}

impl Launcher for Ready {
    unsafe fn launch(&self, call: &Call<'_>, queue: &Queue<'_>) -> Result<()> {
        let mut args = TileArgs { linear: LinearArgs::new(call), ..self.args };
        if let Some(boxes) = &self.boxes {
            args.x_map = self.kernel.driver.tensor_map(call.x.address, boxes)?;
        }
        // SAFETY: the caller vouches for the call.
        unsafe { self.kernel.launch(self.grid, &args, queue.stream) }
    }
}
