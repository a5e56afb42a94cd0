//! The checks and operand kinds that every operation shares.

use crate::dtype::DType;
use crate::error::{Result, ensure, list};
use crate::limits::MOST_SIZE;
use crate::tensor::{Device, Dims, Tensor, View, overlaps, overlaps_itself};

/// A number, or a tensor on the device of the call. A tensor is never read back to the host.
#[derive(Clone, Debug)]
pub struct Scale<'a>(pub(crate) ScaleSource<'a>);

#[derive(Clone, Debug)]
pub(crate) enum ScaleSource<'a> {
    Number(f32),
    Tensor(View<'a>),
}

impl From<f32> for Scale<'_> {
    fn from(number: f32) -> Self {
        Self(ScaleSource::Number(number))
    }
}

impl<'a> From<View<'a>> for Scale<'a> {
    fn from(view: View<'a>) -> Self {
        Self(ScaleSource::Tensor(view))
    }
}

impl<'a> From<&'a Tensor> for Scale<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

impl<'a> Scale<'a> {
    pub(crate) fn view(&self) -> Option<&View<'a>> {
        if let ScaleSource::Tensor(view) = &self.0 { Some(view) } else { None }
    }

    /// 1 for a tensor.
    pub(crate) fn number(&self) -> f32 {
        if let ScaleSource::Number(number) = self.0 { number } else { 1.0 }
    }
}

/// The shape and type of a result.
pub(crate) struct Output {
    pub shape: Dims<usize>,
    pub dtype: DType,
}

impl Output {
    /// The type that the caller asks for, through `out_dtype` or the type of `out`.
    pub(super) fn asked_type(out_dtype: Option<DType>, out: Option<DType>) -> Result<Option<DType>> {
        if let (Some(asked), Some(given)) = (out_dtype, out) {
            ensure!(asked == given, InvalidType, "out_dtype is {asked} but out is {given}; drop one of them");
        }
        Ok(out_dtype.or(out))
    }

    /// Checks a caller's `out` against this, and against the inputs, by name.
    pub(super) fn check(&self, out: &View<'_>, home: Device, inputs: &[(&str, Option<&View<'_>>)]) -> Result<()> {
        let Self { shape, dtype } = self;
        ensure!(out.shape == *shape, InvalidArgument, "out has shape {:?} but the result has {shape:?}", out.shape);
        ensure!(out.dtype == *dtype, InvalidType, "out is {} but the result is {dtype}", out.dtype);
        check_place("out", out, home)?;
        ensure!(
            !overlaps_itself(out),
            InvalidArgument,
            "out overlaps itself (byte strides {:?}); give each element its own place",
            out.strides
        );
        for (name, input) in inputs {
            let shared = input.is_some_and(|input| input.device == out.device && overlaps(out, input));
            ensure!(!shared, InvalidArgument, "out overlaps {name}; write to other memory");
        }
        Ok(())
    }

    /// The caller's `out`, checked, or else a row-major view that stands for a new tensor and must not be written.
    pub(super) fn view<'a>(
        &self,
        out: Option<&View<'a>>,
        home: Device,
        inputs: &[(&str, Option<&View<'_>>)],
    ) -> Result<View<'a>> {
        match out {
            Some(out) => self.check(out, home, inputs).map(|()| out.clone()),
            None => View::unplaced(self.dtype, home, &self.shape),
        }
    }
}

pub(super) fn check_type(name: &str, dtype: DType, allowed: impl IntoIterator<Item = DType> + Clone) -> Result<()> {
    let fits = allowed.clone().into_iter().any(|it| it == dtype);
    ensure!(fits, InvalidType, "{name} is {dtype}; it must be one of {}", list(allowed));
    Ok(())
}

pub(super) fn check_device(name: &str, device: Device, home: Device) -> Result<()> {
    ensure!(device == home, InvalidArgument, "x is on {home} but {name} is on {device}; move them to one device");
    Ok(())
}

/// An operand must be on the device of x, and on a GPU its elements must be aligned.
pub(super) fn check_place(name: &str, view: &View<'_>, home: Device) -> Result<()> {
    check_device(name, view.device, home)?;
    let bits = || view.axes().filter(|axis| axis.0 > 1).fold(view.address, |bits, axis| bits | axis.1 as usize);
    ensure!(
        home == Device::Cpu || view.is_empty() || bits().is_multiple_of(view.dtype.size()),
        InvalidArgument,
        "{name} is {} but its address or strides are not multiples of {} bytes, which a GPU needs",
        view.dtype,
        view.dtype.size()
    );
    Ok(())
}

/// For an operand that must be row-major, with exactly this type and shape.
pub(super) fn check_dense(name: &str, view: &View<'_>, dtype: DType, shape: &[usize], home: Device) -> Result<()> {
    check_type(name, view.dtype, [dtype])?;
    ensure!(view.shape[..] == *shape, InvalidArgument, "{name} has shape {:?}; it must be {shape:?}", view.shape);
    ensure!(shape.iter().all(|&it| it <= MOST_SIZE), InvalidArgument, "{name} {shape:?} has a size over {MOST_SIZE}");
    let dense = View::unplaced(dtype, home, shape)?;
    let is_dense = view.is_empty() || view.axes().zip(dense.axes()).all(|(own, wanted)| own.0 == 1 || own == wanted);
    ensure!(is_dense, InvalidArgument, "{name} has the byte strides {:?}; it must be contiguous", view.strides);
    check_place(name, view, home)
}

/// No result may share memory with another, or with an input.
pub(super) fn check_apart<'a>(results: &[&'a View<'a>], inputs: impl IntoIterator<Item = &'a View<'a>>) -> Result<()> {
    let among_results = results.iter().enumerate().any(|(i, a)| results[..i].iter().any(|b| overlaps(a, b)));
    let shared = among_results || inputs.into_iter().any(|input| results.iter().any(|it| overlaps(it, input)));
    ensure!(!shared, InvalidArgument, "a result overlaps another operand; write to other memory");
    Ok(())
}

/// Takes an axis that may count from the end.
pub(super) fn check_axis(axis: isize, shape: &[usize]) -> Result<usize> {
    let (rank, last) = (shape.len() as isize, shape.len() as isize - 1);
    ensure!(rank > 0, InvalidArgument, "x has no dimensions, so it has no axis {axis}");
    ensure!((-rank..rank).contains(&axis), InvalidArgument, "x {shape:?} has no axis {axis}, only -{rank} to {last}");
    Ok(axis.rem_euclid(rank) as usize)
}
