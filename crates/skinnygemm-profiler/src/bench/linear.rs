//! Times a linear layer.

use skinnygemm::internal::planning::{Routes, Signature};
use skinnygemm::{DType, Device, Format, Result, Stream, Tensor, Weight};

use super::{Batch, Row, Subject};
use crate::choice::Choice;
use crate::reference::Values;
use crate::timing::{Operand, Rotation};
use crate::{data, parallel};

/// The layers of Llama 3 8B, and a shard of Llama 3 70B, as N and K.
pub const LAYER_SHAPES: [[usize; 2]; 5] = [[4096, 4096], [6144, 4096], [28672, 4096], [4096, 14336], [1280, 8192]];

/// A layer's bytes in a checkpoint: codes, scales, offsets and packed zero points.
fn stored_bytes(format: Format, n: usize, k: usize) -> usize {
    let bits = format.element().bits();
    let scales = n.div_ceil(format.rows_per_scale()) * format.groups(k);
    let floats: usize =
        [format.scale_type(), format.offset_type(), format.zero_type()].into_iter().flatten().map(DType::bits).sum();
    let scale_bits = floats + if format.is_asymmetric() { bits } else { 0 };
    let multipliers = n * format.super_groups(k) * (1 + usize::from(format.offset_type().is_some()));
    (n * k * bits + scales * scale_bits + multipliers * DType::F16.bits()).div_ceil(8)
}

/// A weight of random values, quantized on the CPU.
pub fn random_weight(n: usize, k: usize, format: Format, dtype: DType) -> Result<Weight> {
    let dtype = data::wide_type(dtype);
    Weight::quantize(
        &data::tensor(&data::normal_values(n * k, 0.02, DType::F32, 1), dtype, &[n, k], Device::Cpu)?,
        format,
    )
}

/// A weight, ready to be verified and timed at any batch size.
pub struct Layer {
    /// Of the weight, or of the experts of a stack in turn.
    values: Vec<Values>,
    /// Of one matrix in a checkpoint.
    bytes: usize,
    /// The copies of the weight.
    pub rotation: Rotation,
}

impl Layer {
    /// Copies the weight to the device. A borrowed one of one byte has random codes instead.
    pub fn new(weight: &Weight, borrowed: Option<DType>, device: Device) -> Result<Self> {
        let [n, k] = weight.shape();
        let Some(dtype) = borrowed else {
            let (values, bytes) = (vec![Values::of(weight)?], stored_bytes(weight.format(), n, k));
            return Ok(Self { values, bytes, rotation: Rotation::new(&Operand::Packed(weight.clone()), device)? });
        };
        let values = if dtype.size() == 1 { data::normal_values(n * k, 2.0, dtype, 1) } else { weight.dequantize()? };
        let rotation = Rotation::new(&Operand::Plain(data::tensor(&values, dtype, &[n, k], Device::Cpu)?), device)?;
        Ok(Self { values: vec![Values::Dense(values)], bytes: n * k * dtype.size(), rotation })
    }

    /// A stack for a projection with `routes`. Its experts have a few different random values in turn.
    pub fn of_experts(signature: &Signature, routes: Routes, device: Device) -> Result<Self> {
        const DIFFERENT: usize = 3;
        let (Signature { sizes: [_, n, k], format, .. }, borrowed) = (*signature, signature.borrowed_type());
        let (dtype, count) = (borrowed.unwrap_or(data::wide_type(signature.dtype)), routes.experts as usize);
        let deviation = if dtype.size() == 1 { 2.0 } else { 0.02 };
        let different = data::periodic_tensor(deviation, dtype, &[DIFFERENT.min(count), n, k], Device::Cpu)?;
        let (operand, values, bytes) = if borrowed.is_some() {
            let (bytes, values) = (different.to_bytes()?.repeat(count.div_ceil(DIFFERENT)), data::values(&different)?);
            let stack = Tensor::from_bytes(&bytes[..count * n * k * dtype.size()], dtype, &[count, n, k], Device::Cpu)?;
            (
                Operand::Plain(stack),
                values.chunks(n * k).map(|it| Values::Dense(it.into())).collect(),
                n * k * dtype.size(),
            )
        } else {
            let few = Weight::quantize(&different, format)?.to_device(device)?;
            let few = (0..DIFFERENT.min(count)).map(|i| few.expert(i)).collect::<Result<Vec<_>>>()?;
            let stack = Weight::stack(few.iter().cycle().take(count))?;
            (
                Operand::Packed(stack),
                few.iter().map(Values::of).collect::<Result<_>>()?,
                stored_bytes(few[0].format(), n, k),
            )
        };
        Ok(Self { values, bytes, rotation: Rotation::new(&operand, device)? })
    }

    /// As [`Batch::verify`].
    pub fn verify(&self, batch: &mut Batch, kernel: Option<&str>) -> Result<Result<f64, String>> {
        batch.verify((self.rotation.first(), &self.values), kernel)
    }

    /// Verifies and times the plan's choice, or else each chosen candidate.
    pub fn measure(&mut self, signature: &Signature, choice: Option<&Choice>) -> Result<Vec<Row>> {
        let (Signature { sizes: [m, n, k], dtype, out_dtype, traits, .. }, device) =
            (*signature, self.rotation.device());
        let [op, dtype, out_dtype, options] =
            ["linear".into(), dtype.to_string(), out_dtype.to_string(), traits.to_string()];
        let subject =
            Subject { op, m, n: Some(n), k, format: Some(signature.format_name()), dtype, out_dtype, options };
        let (mut batch, first) = (Batch::new(signature, device)?, self.rotation.first());
        let kernels = match choice {
            Some(choice) => choice.some_candidates(&batch.plan(first, None)?)?.into_iter().map(Some).collect(),
            None => vec![None],
        };
        let plans: Vec<_> = kernels.iter().map(|kernel| batch.plan(first, kernel.as_deref())).collect::<Result<_>>()?;
        parallel::preload(&plans, device);

        let ([matrices, products], mut rows) = (batch.in_use(), Vec::new());
        let (bytes, operations) = ((self.bytes as f64 * matrices) as usize, 2.0 * products * n as f64 * k as f64);
        for (kernel, plan) in kernels.iter().map(Option::as_deref).zip(&plans) {
            batch.forget_passed();
            let row = Row::new(subject.clone(), plan, self.verify(&mut batch, kernel)?.map(Some));
            let mut call = |weight: &Operand, stream: &Stream| batch.run(weight, kernel, stream);
            let times = row.verified.then(|| self.rotation.time_beside_floor(bytes, &mut call)).transpose()?;
            rows.push(times.into_iter().fold(row, |row, times| row.timed(times, bytes, operations)));
        }
        Ok(rows)
    }
}
