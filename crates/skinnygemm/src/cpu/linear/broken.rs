//! For the tests of `verify` and `tune`: a kernel with the fault that `SKINNYGEMM_TEST_FAULT` names.

use super::generic::Generic;
use crate::bf16;
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::{Call, Problem};
use crate::plan::{Candidate, Kernel, Launcher, Method, Queue};
use crate::target::Target;
use crate::tensor::Device;

pub(super) struct Broken;

impl Kernel for Broken {
    fn name(&self) -> &'static str {
        "broken"
    }

    fn candidates(&self, problem: &Problem, target: &Target) -> Result<Vec<Candidate>, String> {
        let fault = std::env::var("SKINNYGEMM_TEST_FAULT").ok().filter(|_| problem.out.dtype == DType::F32);
        let fault = fault.ok_or("it is for tests")?;
        let spoil = |candidate: Candidate| Candidate {
            method: Box::new(Spoiled(candidate.method, fault.clone())),
            cost: f64::MAX,
            ..candidate
        };
        Ok(Generic.candidates(problem, target)?.into_iter().map(spoil).collect())
    }
}

struct Spoiled<T>(T, String);

impl Method for Spoiled<Box<dyn Method>> {
    fn load(&self, device: Device) -> Result<Box<dyn Launcher>> {
        Ok(Box::new(Spoiled(self.0.load(device)?, self.1.clone())))
    }
}

impl Launcher for Spoiled<Box<dyn Launcher>> {
    unsafe fn launch(&self, call: &Call<'_>, queue: &Queue<'_>) -> Result<()> {
        let (columns, at) = (call.problem().outputs(), |row, column| call.out.at(row, column) as *mut f32);
        let last = at(call.m - 1, columns - 1);
        // SAFETY: the outputs are f32, and the tests give them guard bands.
        unsafe {
            let before = *last;
            self.0.launch(call, queue)?;
            match &*self.1 {
                "wrong-element" => *last *= 1.01,
                "past-the-end" => *last.add(1) = 0.0,
                "unwritten" => *last = before,
                "late-cast" => (0..call.m * columns)
                    .map(|i| at(i / columns, i % columns))
                    .for_each(|it| *it = bf16::from_f32(*it).into()),
                other => panic!("there is no fault {other}"),
            }
        }
        Ok(())
    }
}
