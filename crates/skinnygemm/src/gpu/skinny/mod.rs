//! The decode family: the weight is streamed once for each tile of up to 32 tokens.

mod order;
mod rule;
mod tiling;

pub(super) use order::Order;
use tiling::Tiling;

use super::args::{LinearArgs, Loaded, SkinnyArgs};
use super::gpu_of;
use super::rings::Ring;
use crate::driver::Grid;
use crate::error::Result;
use crate::jit::Source;
use crate::ops::{Call, Problem};
use crate::plan::{Candidate, Kernel, Launcher, Method, Precision, Queue};
use crate::target::Target;
use crate::tensor::Device;

pub(super) struct Skinny;

impl Kernel for Skinny {
    fn name(&self) -> &'static str {
        "skinny"
    }

    fn candidates(&self, problem: &Problem, target: &Target) -> Result<Vec<Candidate>, String> {
        let ring = Ring::new(problem, gpu_of(target))?;
        let tilings = Tiling::all(ring, Order::of(&ring));
        let most_tokens = tilings.first().map_or(usize::MAX, |it| it.tokens() as usize * Grid::MOST_BLOCKS_Y);
        if problem.m > most_tokens {
            return Err(format!("M = {} is more than the {most_tokens} that its grid covers", problem.m));
        }
        let candidate = |tiling: Tiling| Candidate {
            config: tiling.config(),
            cost: rule::cost(&tiling),
            precision: Precision {
                tensor_cores: true,
                short_fp8_sums: tiling.ring.multiplies_fp8(),
                ..Precision::default()
            },
            copies: Vec::new(),
            method: Box::new(tiling),
        };
        Ok(tilings.into_iter().map(candidate).collect())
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
        let steps = self.ring.steps().next_multiple_of(self.ring.gpu.warps_per_wave());
        Ok(Box::new(Ready { kernel, grid: self.grid(), warp_bytes: self.warp_bytes(), steps }))
    }
}

struct Ready {
    kernel: Loaded,
    grid: Grid,
    warp_bytes: u32,
    steps: u32,
}

impl Launcher for Ready {
    unsafe fn launch(&self, call: &Call<'_>, queue: &Queue<'_>) -> Result<()> {
        let args = SkinnyArgs { warp_bytes: self.warp_bytes, steps: self.steps, linear: LinearArgs::new(call) };
        // SAFETY: the caller vouches for the call.
        unsafe { self.kernel.launch(self.grid, &args, queue.stream) }
    }
}
