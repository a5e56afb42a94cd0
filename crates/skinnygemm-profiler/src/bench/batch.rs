//! The operands of a linear call other than its weight, and the check of its result.

use skinnygemm::internal::planning::Signature;
use skinnygemm::{Activation, DType, Device, Linear, Plan, Precision, Result, Stream, Tensor};

use crate::conformance::{Arrangement, Guarded};
use crate::data;
use crate::reference::{Operands, Reference, Values};
use crate::timing::Operand;

/// A power of two, so that x times it is exact.
const SCALE: f32 = 0.5;

/// What candidates of one precision are checked against.
struct Standard {
    precision: Precision,
    reference: Reference,
    /// Outputs that passed. Those of another candidate need a look only where they differ.
    passed: Option<(Vec<f32>, f64)>,
}

/// The operands of one batch size.
pub struct Batch {
    signature: Signature,
    x: Tensor,
    x_scale: Option<Tensor>,
    /// With its scales applied.
    x_values: Vec<f32>,
    /// The bias and the residual, with their values broadcast.
    addends: [Option<(Tensor, Vec<f32>)>; 2],
    out: Guarded,
    standards: Vec<Standard>,
}

/// The standard deviation of x.
fn deviation(dtype: DType) -> f32 {
    if dtype.is_float() { 1.0 } else { 32.0 }
}

impl Batch {
    /// With random values.
    pub fn new(signature: &Signature, device: Device) -> Result<Self> {
        let Signature { sizes: [m, _, k], dtype, .. } = *signature;
        let x_values = data::normal_values(m * k, deviation(dtype), dtype, 2);
        Self::with_x(signature, data::tensor(&x_values, dtype, &[m, k], device)?, x_values)
    }

    /// Quicker to make, for a call that is timed and never verified.
    pub(crate) fn for_timing(signature: &Signature, device: Device) -> Result<Self> {
        let Signature { sizes: [m, _, k], dtype, .. } = *signature;
        Self::with_x(signature, data::periodic_tensor(deviation(dtype), dtype, [m, k], device)?, Vec::new())
    }

    fn with_x(signature: &Signature, x: Tensor, mut x_values: Vec<f32>) -> Result<Self> {
        let (Signature { sizes: [m, n, k], dtype, out_dtype, traits, .. }, device) = (*signature, x.device());
        let scale_shape = match traits.x_group {
            Some(size) => Some(vec![m, k.div_ceil(size)]),
            None if traits.row_scales => Some(vec![m, 1]),
            None => traits.scales.then(Vec::new),
        };
        x_values.iter_mut().filter(|_| scale_shape.is_some()).for_each(|value| *value *= SCALE);
        let x_scale = scale_shape.map(|shape| Tensor::from_slice(&vec![SCALE; shape.iter().product()], &shape, device));

        let (outputs, wide) = (if traits.gated { n / 2 } else { n }, data::wide_type(dtype));
        let addend = |shape: &[usize], repeats| {
            let values = data::normal_values(shape.iter().product(), 1.0, wide, 3);
            data::tensor(&values, wide, shape, device).map(|tensor| (tensor, values.repeat(repeats)))
        };
        let addends = [
            traits.bias.then(|| addend(&[n], m)).transpose()?,
            traits.fused.then(|| addend(&[m, outputs], 1)).transpose()?,
        ];
        let out = Guarded::new(&[m, outputs], Arrangement::default(), out_dtype, device)?;
        Ok(Self {
            signature: *signature,
            x,
            x_scale: x_scale.transpose()?,
            x_values,
            addends,
            out,
            standards: Vec::new(),
        })
    }

    fn activation(&self) -> Option<Activation> {
        self.signature.traits.gated.then_some(Activation::SwiGlu)
    }

    /// One row's scale would count as that of a tensor, but not beside this one.
    fn out_scale(&self) -> Option<f32> {
        self.signature.traits.row_scales.then_some(SCALE)
    }

    fn with_call<T>(
        &mut self,
        weight: &Operand,
        kernel: Option<&str>,
        work: impl FnOnce(Linear<'_>, &mut Guarded) -> T,
    ) -> T {
        let (traits, [bias, residual]) = (self.signature.traits, &self.addends);
        let mut call = Linear::input(&self.x).weight(weight.weight()).batch_invariant(traits.invariant);
        call = bias.iter().fold(call, |call, (bias, _)| call.bias(bias));
        call = residual.iter().fold(call, |call, (residual, _)| call.residual(residual));
        call = self.x_scale.iter().fold(call, Linear::x_scale);
        call = traits.x_group.into_iter().fold(call, Linear::x_group_size);
        call = self.out_scale().into_iter().fold(call, Linear::out_scale);
        call = self.activation().into_iter().fold(call, Linear::activation);
        work(kernel.into_iter().fold(call, Linear::kernel), &mut self.out)
    }

    /// The plan of [`run`](Self::run).
    pub fn plan(&mut self, weight: &Operand, kernel: Option<&str>) -> Result<Plan> {
        self.with_call(weight, kernel, |call, out| call.explain_into(&out.view_mut().view(), None))
    }

    /// Queues one call.
    pub fn run(&mut self, weight: &Operand, kernel: Option<&str>, stream: &Stream) -> Result<()> {
        self.with_call(weight, kernel, |call, out| call.stream(stream).run_into(out.view_mut()))
    }

    /// Runs once into a poisoned output. Gives the relative error, or what is wrong. After a first candidate of the
    /// same precision, the error is that one's.
    pub fn verify(
        &mut self,
        (weight, values): (&Operand, &Values),
        kernel: Option<&str>,
    ) -> Result<Result<f64, String>> {
        let (precision, device) = (self.plan(weight, kernel)?.precision, self.x.device());
        self.out.poison()?;
        self.run(weight, kernel, &Stream::default_on(device))?;
        let outputs = match self.out.read_floats() {
            Ok(outputs) => outputs,
            Err(failure) => {
                return failure.downcast().map_or_else(|wrong| Ok(Err(wrong.to_string())), |error| Err(*error));
            }
        };
        let out_dtype = self.signature.out_dtype;
        let standard = self.standard(precision, values);
        let checked = match &standard.passed {
            Some((passed, error)) => {
                standard.reference.check_changes(&outputs, passed, out_dtype, precision).map(|()| *error)
            }
            None => standard.reference.check(&outputs, out_dtype, precision),
        };
        checked.iter().for_each(|&error| standard.passed = Some((outputs.clone(), error)));
        Ok(checked.map_err(|mismatch| mismatch.to_string()))
    }

    /// Makes the next check look at every output.
    pub fn forget_passed(&mut self) {
        self.standards.iter_mut().for_each(|standard| standard.passed = None);
    }

    fn standard(&mut self, precision: Precision, weight: &Values) -> &mut Standard {
        if let Some(place) = self.standards.iter().position(|it| it.precision == precision) {
            return &mut self.standards[place];
        }
        let rounded_to: Option<DType> = precision.weight_rounded_to;
        let [bias, residual] = self.addends.each_ref().map(|addend| addend.as_ref().map(|(_, values)| &values[..]));
        let (activation, out_scale) = (self.activation(), self.out_scale().unwrap_or(1.0));
        let operands = Operands {
            bias,
            residual,
            activation,
            out_scale,
            ..Operands::new(self.signature.sizes, &self.x_values, weight)
        };
        let alike = self.standards.iter().find(|it| it.precision.weight_rounded_to == rounded_to);
        let reference = alike.map_or_else(|| Reference::new(operands, rounded_to), |it| it.reference.clone());
        self.standards.push(Standard { precision, reference, passed: None });
        self.standards.last_mut().expect("it was just added")
    }
}
