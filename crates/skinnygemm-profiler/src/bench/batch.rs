//! The operands of a linear call other than its weight, and the check of its result.

use skinnygemm::internal::planning::Signature;
use skinnygemm::{Activation, DType, Device, GroupedLinear, Linear, Plan, Precision, Result, Stream, Swiglu, Tensor};

use super::routing::Routings;
use crate::conformance::{Arrangement, Guarded};
use crate::data;
use crate::reference::norm::checked_norm;
use crate::reference::{Operands, Projection, Reference, Values};
use crate::timing::Operand;

/// A power of two, so that x times it is exact.
const SCALE: f32 = 0.5;
const EPS: f32 = 1e-6;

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
    gain: Option<Tensor>,
    /// After its norm, and with its scales applied.
    x_values: Vec<f32>,
    /// The bias and the residual, with their values broadcast.
    addends: [Option<(Tensor, Vec<f32>)>; 2],
    routings: Option<Routings>,
    out: Guarded,
    standards: Vec<Standard>,
}

/// The dimensions of x before K.
fn leading(signature: &Signature) -> Vec<usize> {
    let per_pair = signature.traits.routes.filter(|routes| routes.x_per_pair);
    [signature.sizes[0]].into_iter().chain(per_pair.map(|routes| routes.top_k as usize)).collect()
}

/// Either kind of call.
enum Call<'a> {
    Plain(Box<Linear<'a>>),
    Routed(Box<GroupedLinear<'a>>),
}

/// The standard deviation of x.
fn deviation(dtype: DType) -> f32 {
    if dtype.is_float() { 1.0 } else { 32.0 }
}

impl Batch {
    /// With random values.
    pub fn new(signature: &Signature, device: Device) -> Result<Self> {
        let (dtype, shape) = (signature.dtype, [leading(signature), vec![signature.sizes[2]]].concat());
        let x_values = data::normal_values(shape.iter().product(), deviation(dtype), dtype, 2);
        Self::with_x(signature, data::tensor(&x_values, dtype, &shape, device)?, x_values)
    }

    /// Quicker to make, for a call that is timed and never verified.
    pub(crate) fn for_timing(signature: &Signature, device: Device) -> Result<Self> {
        let (dtype, shape) = (signature.dtype, [leading(signature), vec![signature.sizes[2]]].concat());
        Self::with_x(signature, data::periodic_tensor(deviation(dtype), dtype, &shape, device)?, Vec::new())
    }

    fn with_x(signature: &Signature, x: Tensor, mut x_values: Vec<f32>) -> Result<Self> {
        let (Signature { sizes: [m, n, k], dtype, out_dtype, traits, .. }, device) = (*signature, x.device());
        let scale_shape = match traits.x_group {
            Some(size) => Some([leading(signature), vec![k.div_ceil(size)]].concat()),
            None if traits.row_scales => Some([leading(signature), vec![1]].concat()),
            None => (traits.scales || (traits.routes.is_some() && dtype.size() == 1)).then(Vec::new),
        };
        let gains = traits.normed.then(|| data::normal_values(k, 1.0, dtype, 4));
        let gain = gains.as_ref().map(|gains| data::tensor(gains, dtype, &[k], device)).transpose()?;
        if let Some((gain, gains)) = gain.as_ref().zip(gains).filter(|_| !x_values.is_empty()) {
            x_values = checked_norm((x.view(), &x_values), (gain.view(), &gains), EPS)?.1;
        }
        x_values.iter_mut().filter(|_| scale_shape.is_some()).for_each(|value| *value *= SCALE);
        let x_scale = scale_shape.map(|shape| Tensor::from_slice(&vec![SCALE; shape.iter().product()], &shape, device));

        let (outputs, wide) = (if traits.gated { n / 2 } else { n }, data::wide_type(dtype));
        let addend = |shape: &[usize], repeats| {
            let values = data::normal_values(shape.iter().product(), 1.0, wide, 3);
            data::tensor(&values, wide, shape, device).map(|tensor| (tensor, values.repeat(repeats)))
        };
        let bias = || traits.routes.map_or_else(|| addend(&[n], m), |routes| addend(&[routes.experts as usize, n], 1));
        let has_residual = traits.fused && traits.routes.is_none();
        let addends =
            [traits.bias.then(bias).transpose()?, has_residual.then(|| addend(&[m, outputs], 1)).transpose()?];
        let pairs = traits.routes.filter(|routes| !routes.summed).map(|routes| routes.top_k as usize);
        let shape = Vec::from_iter([m].into_iter().chain(pairs).chain([outputs]));
        let out = Guarded::new(&shape, Arrangement::default(), out_dtype, device)?;
        Ok(Self {
            signature: *signature,
            x,
            x_scale: x_scale.transpose()?,
            gain,
            x_values,
            addends,
            routings: traits.routes.map(|routes| Routings::new(routes, m, device)).transpose()?,
            out,
            standards: Vec::new(),
        })
    }

    fn activation(&self) -> Option<Activation> {
        let traits = self.signature.traits;
        // Only a sum over experts can have a residual, so any other projection that is fused has an activation.
        let plain = traits.routes.filter(|routes| traits.fused && !routes.summed).map(|_| Activation::Relu2);
        traits.gated.then_some(Swiglu { interleaved: traits.interleaved, ..Swiglu::default() }.into()).or(plain)
    }

    /// One row's scale would count as that of a tensor, but not beside this one.
    fn out_scale(&self) -> Option<f32> {
        self.signature.traits.row_scales.then_some(SCALE)
    }

    /// Whether the router's weights multiply a projection. They too keep a row's scale from counting as a tensor's.
    fn is_weighted(&self) -> bool {
        self.signature.traits.routes.is_some_and(|routes| routes.summed || self.signature.traits.row_scales)
    }

    /// The matrices that a call reads, and the rows that it multiplies by one of them, on average.
    pub fn in_use(&self) -> [f64; 2] {
        self.routings.as_ref().map_or([1.0, self.signature.sizes[0] as f64], |routings| routings.in_use)
    }

    fn with_call<T>(
        &mut self,
        weight: &Operand,
        kernel: Option<&str>,
        work: impl FnOnce(Call<'_>, &mut Guarded) -> T,
    ) -> T {
        let (traits, [bias, residual]) = (self.signature.traits, &self.addends);
        if let Some((routings, routes)) = self.routings.as_ref().zip(traits.routes) {
            let mut call = GroupedLinear::input(&self.x).stack(weight.weight(), routings.ids());
            call = bias.iter().fold(call, |call, (bias, _)| call.bias(bias));
            call = routings.map.iter().fold(call, GroupedLinear::expert_map);
            call = self.x_scale.iter().fold(call, |call, scale| call.x_scale(scale, traits.x_group));
            call = self.activation().into_iter().fold(call, GroupedLinear::activation);
            call = if self.is_weighted() { call.weighted(&routings.weights.0, routes.summed) } else { call };
            call = kernel.into_iter().fold(call, GroupedLinear::kernel).batch_invariant(traits.invariant);
            return work(Call::Routed(call.into()), &mut self.out);
        }
        let mut call = Linear::input(&self.x).weight(weight.weight()).batch_invariant(traits.invariant);
        call = bias.iter().fold(call, |call, (bias, _)| call.bias(bias));
        call = residual.iter().fold(call, |call, (residual, _)| call.residual(residual));
        call = self.gain.iter().fold(call, |call, gain| call.rms_norm(gain, EPS));
        call = self.x_scale.iter().fold(call, Linear::x_scale);
        call = traits.x_group.into_iter().fold(call, Linear::x_group_size);
        call = self.out_scale().into_iter().fold(call, Linear::out_scale);
        call = self.activation().into_iter().fold(call, Linear::activation);
        work(Call::Plain(kernel.into_iter().fold(call, Linear::kernel).into()), &mut self.out)
    }

    /// The plan of [`run`](Self::run).
    pub fn plan(&mut self, weight: &Operand, kernel: Option<&str>) -> Result<Plan> {
        self.with_call(weight, kernel, |call, out| match call {
            Call::Plain(call) => call.explain_into(&out.view_mut().view(), None),
            Call::Routed(call) => call.explain_into(&out.view_mut().view(), None),
        })
    }

    /// Queues one call.
    pub fn run(&mut self, weight: &Operand, kernel: Option<&str>, stream: &Stream) -> Result<()> {
        let queued = self.with_call(weight, kernel, |call, out| match call {
            Call::Plain(call) => call.stream(stream).run_into(out.view_mut()),
            Call::Routed(call) => call.stream(stream).run_into(out.view_mut()),
        });
        self.routings.iter_mut().for_each(Routings::advance);
        queued
    }

    /// Runs once into a poisoned output. Gives the relative error, or what is wrong. After a first candidate of the
    /// same precision, the error is that one's. A stack's experts have the `values` in turn.
    pub fn verify(
        &mut self,
        (weight, values): (&Operand, &[Values]),
        kernel: Option<&str>,
    ) -> Result<Result<f64, String>> {
        let (precision, device) = (self.plan(weight, kernel)?.precision, self.x.device());
        self.out.poison()?;
        self.routings.iter_mut().for_each(Routings::rewind);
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

    fn reference(&self, precision: Precision, values: &[Values]) -> Reference {
        let (sizes @ [m, n, k], activation, x) = (self.signature.sizes, self.activation(), &self.x_values[..]);
        let [bias, residual] = self.addends.each_ref().map(|addend| addend.as_ref().map(|(_, values)| &values[..]));
        let Some((routings, routes)) = self.routings.as_ref().zip(self.signature.traits.routes) else {
            let (plain, out_scale) = (Operands::new(sizes, x, &values[0]), self.out_scale().unwrap_or(1.0));
            return Reference::new(
                Operands { bias, residual, activation, out_scale, ..plain },
                precision.weight_rounded_to,
            );
        };
        let projection = Projection {
            sizes: [n, k],
            top_k: routes.top_k as usize,
            x,
            x_per_pair: routes.x_per_pair,
            stack: &Vec::from_iter(values.iter().cycle().take(routes.experts as usize)),
            experts: &routings.first,
            weights: self.is_weighted().then_some(&routings.weights.1),
            bias,
            activation,
            summed: routes.summed.then_some((m, None)),
        };
        Reference::of_projection(projection, precision)
    }

    fn standard(&mut self, precision: Precision, values: &[Values]) -> &mut Standard {
        if let Some(place) = self.standards.iter().position(|it| it.precision == precision) {
            return &mut self.standards[place];
        }
        let roundings = |it: Precision| [it.weight_rounded_to, it.terms_rounded_to];
        let alike = self.standards.iter().find(|it| roundings(it.precision) == roundings(precision));
        let reference = alike.map_or_else(|| self.reference(precision, values), |it| it.reference.clone());
        self.standards.push(Standard { precision, reference, passed: None });
        self.standards.last_mut().expect("it was just added")
    }
}
