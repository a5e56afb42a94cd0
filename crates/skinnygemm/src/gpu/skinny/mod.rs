//! The decode family: the weight is streamed once for each tile of up to 32 tokens.

mod rule;
mod tiling;

use tiling::Tiling;

use super::args::{LinearArgs, Loaded, SkinnyArgs};
use super::nvidia;
use crate::driver::Grid;
use crate::dtype::DType;
use crate::error::Result;
use crate::jit::Source;
use crate::ops::{Call, Problem, WeightClass};
use crate::plan::{Kernel, Launcher, Method, Offer, Precision, Queue};
use crate::target::Target;
use crate::tensor::Device;

pub(super) struct Skinny;

fn check_support(problem: &Problem) -> Result<(), String> {
    let x = problem.x.dtype;
    if x == DType::F32 {
        return Err("x is f32, which tensor cores would narrow".into());
    }
    match problem.weight {
        WeightClass::Dense { matrix, .. } if matrix.dtype != x => {
            Err(format!("x is {x} but the weight is {}", matrix.dtype))
        }
        WeightClass::Dense { matrix, .. } => matrix.require_contiguous_rows("the weight"),
        WeightClass::Quantized { magnitudes, .. } if !magnitudes.leave_headroom => {
            Err("a scale is too close to the largest f32".into())
        }
        WeightClass::Quantized { format, .. } => match format.group_size() {
            Some(size) if !size.is_multiple_of(16) => Err(format!("groups of {size} are not a multiple of 16 columns")),
            _ => Ok(()),
        },
    }
}

impl Kernel for Skinny {
    fn name(&self) -> &'static str {
        "skinny"
    }

    fn offers(&self, problem: &Problem, target: &Target) -> Result<Vec<Offer>, String> {
        let gpu = nvidia(target)?;
        check_support(problem)?;
        let tilings = Tiling::all(problem, &gpu)?;
        let offer = |tiling: Tiling| Offer {
            config: tiling.config(),
            cost: rule::cost(&tiling),
            precision: Precision { tensor_cores: true, weight_rounded_to: None },
            copies: Vec::new(),
            method: Box::new(tiling),
        };
        Ok(tilings.into_iter().map(offer).collect())
    }
}

impl Method for Tiling {
    fn sources(&self) -> Vec<Source> {
        vec![self.source()]
    }

    fn load(&self, device: Device) -> Result<Box<dyn Launcher>> {
        let kernel = Loaded::new(&self.source(), device)?;
        Ok(Box::new(Ready { kernel, grid: self.grid(), warp_bytes: self.warp_bytes(), steps: self.steps() }))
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
