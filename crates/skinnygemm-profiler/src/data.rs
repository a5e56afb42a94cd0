//! Seeded values, and their way into tensors and back.

use skinnygemm::{DType, Device, Result, Tensor, bf16, f16};

use crate::numbers::{self, Value};

/// Close to a standard normal: the sum of four uniform numbers.
pub fn normal(rng: &mut fastrand::Rng) -> f32 {
    let sum: f32 = bytemuck::cast::<u64, [u16; 4]>(rng.u64(..)).into_iter().map(f32::from).sum();
    (sum - 131_070.0) / 37_837.0
}

/// The type, or bf16 if it has one byte.
pub fn wide_type(dtype: DType) -> DType {
    if dtype.size() == 1 { DType::BF16 } else { dtype }
}

/// Every finite code of a type of at most eight bits, in a random order.
pub fn every_code(dtype: DType, rng: &mut fastrand::Rng) -> Vec<f32> {
    let codes = (0..1 << dtype.bits()).map(|code| numbers::decode(&[code as u8], dtype).real() as f32);
    let mut finite: Vec<_> = codes.filter(|value| value.is_finite()).collect();
    rng.shuffle(&mut finite);
    finite
}

/// The nearest value of a type of at most 32 bits.
pub fn narrow(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F32 => value,
        _ if dtype.is_float() => numbers::round(value.into(), dtype, true) as f32,
        _ => numbers::cast(Value::Real(value.round().into()), dtype, true).real() as f32,
    }
}

/// `len` values of `dtype` with a standard deviation of `deviation`.
pub fn normal_values(len: usize, deviation: f32, dtype: DType, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| narrow(normal(&mut rng) * deviation, dtype)).collect()
}

/// A tensor of any type.
pub fn tensor(values: &[f32], dtype: DType, shape: &[usize], device: Device) -> Result<Tensor> {
    match dtype {
        DType::F16 => Tensor::from_slice(&values.iter().map(|&v| f16::from_f32(v)).collect::<Vec<_>>(), shape, device),
        DType::BF16 => {
            Tensor::from_slice(&values.iter().map(|&v| bf16::from_f32(v)).collect::<Vec<_>>(), shape, device)
        }
        DType::F32 => Tensor::from_slice(values, shape, device),
        _ => {
            let mut bytes = Vec::new();
            values.iter().for_each(|&value| numbers::encode(Value::Real(value.into()), dtype, &mut bytes));
            Tensor::from_bytes(&bytes, dtype, shape, device)
        }
    }
}

/// A tensor of normal values that repeat after a prime number of them, which is quick to make at any size.
pub(crate) fn periodic_tensor(deviation: f32, dtype: DType, shape: &[usize], device: Device) -> Result<Tensor> {
    const PERIOD: usize = 100_003;
    let period = tensor(&normal_values(PERIOD, deviation, dtype, 1), dtype, &[PERIOD], Device::Cpu)?.to_bytes()?;
    let len = shape.iter().product::<usize>();
    Tensor::from_bytes(&period.repeat(len.div_ceil(PERIOD))[..len * dtype.size()], dtype, shape, device)
}

/// The values of a tensor, as f32.
pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    match tensor.dtype() {
        DType::F16 => Ok(tensor.to_vec()?.into_iter().map(f16::to_f32).collect()),
        DType::BF16 => Ok(tensor.to_vec()?.into_iter().map(bf16::to_f32).collect()),
        DType::F32 => tensor.to_vec(),
        dtype => {
            Ok(tensor.to_bytes()?.chunks(dtype.size()).map(|it| numbers::decode(it, dtype).real() as f32).collect())
        }
    }
}
