//! Every check of a linear call. Nothing is compiled, launched or written before they pass.

use super::call::{Call, CallWeight};
use super::matrix::Matrix;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::limits::MOST_SIZE;
use crate::tensor::{Device, Dims, Tensor, View, overlaps, overlaps_itself};
use crate::weight::Weight;

/// The weight of a call: a [`Weight`], or a dense `[N, K]` tensor that is read in place.
#[derive(Clone, Debug)]
pub struct WeightRef<'a>(Source<'a>);

#[derive(Clone, Debug)]
enum Source<'a> {
    Borrowed(View<'a>),
    Owned(&'a Weight),
}

impl<'a> From<&'a Weight> for WeightRef<'a> {
    fn from(weight: &'a Weight) -> Self {
        Self(Source::Owned(weight))
    }
}

impl<'a> From<View<'a>> for WeightRef<'a> {
    fn from(view: View<'a>) -> Self {
        Self(Source::Borrowed(view))
    }
}

impl<'a> From<&'a Tensor> for WeightRef<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

/// A caller's operands, unchecked.
#[derive(Clone, Debug)]
pub(crate) struct Operands<'a> {
    pub x: View<'a>,
    pub weight: WeightRef<'a>,
    pub bias: Option<View<'a>>,
    pub out_dtype: Option<DType>,
}

/// The shape and type of a result.
pub(crate) struct Output {
    pub shape: Dims<usize>,
    pub dtype: DType,
}

fn check_type(name: &str, dtype: DType) -> Result<()> {
    let hint = if name == "weight" && !dtype.is_float() { " (integer codes go through Weight.from_codes)" } else { "" };
    ensure!(DType::COMPUTE.contains(&dtype), InvalidType, "{name} is {dtype}; it must be f32, f16 or bf16{hint}");
    Ok(())
}

impl<'a> Operands<'a> {
    fn check_device(&self, name: &str, device: Device) -> Result<()> {
        let home = self.x.device;
        ensure!(device == home, InvalidArgument, "x is on {home} but {name} is on {device}; move them to one device");
        Ok(())
    }

    fn matrix(&self, name: &str, view: &View<'_>) -> Result<Matrix> {
        check_type(name, view.dtype)?;
        self.check_device(name, view.device)?;
        let matrix = Matrix::new(name, view)?;
        let (size, class) = (view.dtype.size(), matrix.class());
        ensure!(
            view.device == Device::Cpu || (class.row_alignment | class.column_stride as usize).is_multiple_of(size),
            InvalidArgument,
            "{name} is {} but its address or strides are not multiples of {size} bytes, which a GPU needs",
            view.dtype
        );
        Ok(matrix)
    }

    /// M, N and K.
    fn sizes(&self) -> Result<[usize; 3]> {
        let x = self.x.shape();
        let (&x_k, leading) =
            x.split_last().ok_or_else(|| error!(InvalidArgument, "x has no dimensions; its shape must be [..., K]"))?;
        let [n, k] = match &self.weight.0 {
            Source::Owned(weight) => weight.shape(),
            Source::Borrowed(view) => view.shape().try_into().map_err(|_| {
                error!(InvalidArgument, "weight must have two dimensions, [N, K], but its shape is {:?}", view.shape())
            })?,
        };
        let hint = if n == x_k { "; if the weight is stored as [K, N], pass its transpose" } else { "" };
        ensure!(
            x_k == k,
            InvalidArgument,
            "x {x:?} has K = {x_k} but weight [{n}, {k}] has K = {k}; they must be equal{hint}"
        );
        let m = leading.iter().fold(1usize, |rows, &size| rows.saturating_mul(size));
        ensure!(
            m.max(n).max(k) <= MOST_SIZE,
            InvalidArgument,
            "x is {x:?} and weight is [{n}, {k}], but M, N and K can each be at most {MOST_SIZE}"
        );
        Ok([m, n, k])
    }

    /// `out` is the type of the caller's own output, if there is one.
    pub(crate) fn output(&self, out: Option<DType>) -> Result<Output> {
        let [_, n, _] = self.sizes()?;
        check_type("x", self.x.dtype)?;
        if let (Some(asked), Some(given)) = (self.out_dtype, out) {
            ensure!(asked == given, InvalidType, "out_dtype is {asked} but out is {given}; drop one of them");
        }
        let dtype = self.out_dtype.or(out).unwrap_or(self.x.dtype);
        check_type(if out.is_some() { "out" } else { "out_dtype" }, dtype)?;
        let mut shape = self.x.shape.clone();
        *shape.last_mut().expect("the rank was checked") = n;
        Ok(Output { shape, dtype })
    }

    fn check_out(&self, out: &View<'_>, output: &Output) -> Result<Matrix> {
        ensure!(
            out.shape == output.shape,
            InvalidArgument,
            "out has shape {:?} but the result has {:?}",
            out.shape,
            output.shape
        );
        let matrix = self.matrix("out", out)?;
        ensure!(
            !overlaps_itself(out),
            InvalidArgument,
            "out overlaps itself (byte strides {:?}); give each element its own place",
            out.strides
        );
        let weight = if let Source::Borrowed(view) = &self.weight.0 { Some(view) } else { None };
        for (name, input) in [("x", Some(&self.x)), ("weight", weight), ("bias", self.bias.as_ref())] {
            let shared = input.is_some_and(|input| input.device == out.device && overlaps(out, input));
            ensure!(!shared, InvalidArgument, "out overlaps {name}; write to other memory");
        }
        Ok(matrix)
    }

    fn check_bias(&self, bias: &View<'_>, shape: &Dims<usize>) -> Result<Matrix> {
        let fits = bias.shape.len() <= shape.len()
            && bias.shape.iter().rev().zip(shape.iter().rev()).all(|(b, s)| b == s || *b == 1);
        let n = shape[shape.len() - 1];
        ensure!(fits, InvalidArgument, "bias has shape {:?}; it must be [{n}] or broadcast to {shape:?}", bias.shape);
        let mut wide = bias.clone();
        let own = bias.axes().map(|(size, stride)| if size == 1 { 0 } else { stride });
        wide.strides = std::iter::repeat_n(0, shape.len() - bias.shape.len()).chain(own).collect();
        wide.shape.clone_from(shape);
        self.matrix("bias", &wide)
    }

    /// Without `out`, the call's output is a dense matrix that has no address yet.
    pub(crate) fn check(&self, out: Option<&View<'_>>) -> Result<Call<'a>> {
        let ([m, n, k], output) = (self.sizes()?, self.output(out.map(View::dtype))?);
        let weight = match self.weight.0 {
            Source::Borrowed(ref view) => CallWeight::Dense { matrix: self.matrix("weight", view)?, owned: false },
            Source::Owned(weight) => {
                self.check_device("weight", weight.device())?;
                match weight.format().dense_type() {
                    Some(dtype) => CallWeight::Dense {
                        matrix: Matrix::row_major(weight.address(), dtype, n, weight.layout().pitch),
                        owned: true,
                    },
                    None => CallWeight::Quantized(weight),
                }
            }
        };
        let bias = self.bias.as_ref().map(|bias| self.check_bias(bias, &output.shape)).transpose()?;
        let out = match out {
            Some(out) => self.check_out(out, &output)?,
            None => Matrix::row_major(0, output.dtype, m, n * output.dtype.size()),
        };
        Ok(Call { device: self.x.device, m, n, k, x: self.matrix("x", &self.x)?, weight, bias, out })
    }
}
