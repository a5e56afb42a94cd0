//! Weights that the library owns, packed for their device.

mod codes;
mod format;
mod layout;
mod pack;
mod quantize;

use std::fmt;
use std::sync::Arc;

pub use codes::Codes;
pub use format::{Element, Format, Scaling};
pub(crate) use layout::{Layout, STRIP_ROWS};

use self::layout::Order;
use crate::driver::Access;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::limits::MOST_SIZE;
use crate::tensor::{Buffer, Device, HostView, View, filled_vec};
use crate::threads::Pool;

/// What a kernel may assume about the sizes of a quantized weight's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Magnitudes {
    /// Rounding any value to this type neither overflows nor loses bits to a subnormal.
    pub fit_f16: bool,
    pub fit_bf16: bool,
    /// Every scale can be multiplied by 2⁹ in f32.
    pub leave_headroom: bool,
}

impl Magnitudes {
    pub(crate) const ORDINARY: Self = Self { fit_f16: true, fit_bf16: true, leave_headroom: true };

    fn of(codes: &Codes) -> Self {
        let (mut least_scale, mut most_scale, mut most_value) = (f64::INFINITY, 0f64, 0f64);
        let most_code = f64::from(codes.format.middle_code()) * 2.0 - 1.0;
        for (&scale, &zero) in codes.scales.iter().zip(&codes.zeros).filter(|(scale, _)| **scale != 0.0) {
            let (scale, zero) = (f64::from(scale.abs()), f64::from(zero));
            (least_scale, most_scale) = (least_scale.min(scale), most_scale.max(scale));
            most_value = most_value.max(scale * zero.max(most_code - zero));
        }
        let fit = |dtype: DType| {
            let (least_normal, most) = dtype.normal_range().expect("a float type");
            // A subnormal multiple of a scale of the same type is exact.
            most_value <= most && (least_scale >= least_normal || codes.format.scale_type == Some(dtype))
        };
        Self {
            fit_f16: fit(DType::F16),
            fit_bf16: fit(DType::BF16),
            leave_headroom: most_scale * 512.0 <= f32::MAX.into(),
        }
    }
}

struct Inner {
    format: Format,
    n: usize,
    k: usize,
    layout: Layout,
    magnitudes: Magnitudes,
    buffer: Buffer,
}

/// An `[N, K]` weight, packed once for every batch size. It never changes, and clones share its memory.
#[derive(Clone)]
pub struct Weight(Arc<Inner>);

fn matrix_shape(name: &str, view: &View<'_>) -> Result<(usize, usize)> {
    let &[n, k] = view.shape() else {
        return Err(error!(
            InvalidArgument,
            "{name} must have two dimensions, [N, K], but the shape is {:?}",
            view.shape()
        ));
    };
    ensure!(
        n.max(k) <= MOST_SIZE,
        InvalidArgument,
        "the shape of {name} is [{n}, {k}], but N and K can be at most {MOST_SIZE}"
    );
    Ok((n, k))
}

impl Weight {
    /// Rounds a float `[N, K]` array to `format`, on the array's device.
    ///
    /// Each group's scale is the smallest that covers its range, so no value moves by more than half a step. Unless the
    /// format names their type, scales have the array's type if that has 16 bits, and f32 otherwise.
    pub fn quantize<'a>(array: impl Into<View<'a>>, format: Format) -> Result<Self> {
        let array = array.into();
        let build = || {
            let (n, k) = matrix_shape("the array", &array)?;
            ensure!(
                array.dtype.is_float(),
                InvalidType,
                "the array is {}; it must hold floats (from_codes takes codes)",
                array.dtype
            );
            array.on_host(|host| match format.dense_type() {
                Some(dtype) => Self::dense(host, format, dtype, n, k, array.device),
                None => Self::pack(&quantize::quantize(host, array.dtype, n, k, format)?, array.device),
            })
        };
        build().map_err(|cause| cause.during("quantize"))
    }

    /// Starts a weight from integer `[N, K]` codes and their scales: `value = (code - zero) * scale`.
    ///
    /// Scales are `[N, groups]`, or `[N]` where a row has one, or a single value for a per-tensor format. They keep
    /// their type, and are never rounded. Without zero points the codes are signed.
    pub fn from_codes<'a>(codes: impl Into<View<'a>>, format: Format, scales: impl Into<View<'a>>) -> FromCodes<'a> {
        FromCodes { codes: codes.into(), format, scales: scales.into(), zeros: None }
    }

    fn dense(array: HostView<'_>, format: Format, dtype: DType, n: usize, k: usize, device: Device) -> Result<Self> {
        let layout = Layout::new(format, n, k, Order::of(device));
        let most = dtype.normal_range().expect("a float type").1;
        let buffer = Buffer::build(layout.bytes(), device, Access::Constant, |bytes| {
            Pool::get()?.try_each(bytes.chunks_mut(layout.pitch.max(1)), |row, bytes| {
                let mut overflow = None;
                array.scan(row, |first, values| {
                    dtype.encode(values, &mut bytes[first * dtype.size()..]);
                    let at =
                        values.iter().position(|&v| v.abs() > most && v.is_finite() && dtype.round(v).is_infinite());
                    overflow = overflow.or(at.map(|i| (first + i, values[i])));
                });
                overflow.map_or(Ok(()), |(column, value)| {
                    Err(error!(InvalidArgument, "array[{row}, {column}] is {value:e}, beyond the range of {dtype}"))
                })
            })
        })?;
        Ok(Self(Arc::new(Inner { format, n, k, layout, magnitudes: Magnitudes::ORDINARY, buffer })))
    }

    fn pack(codes: &Codes, device: Device) -> Result<Self> {
        let Codes { format, n, k, .. } = *codes;
        let layout = Layout::new(format, n, k, Order::of(device));
        let buffer =
            Buffer::build(layout.bytes(), device, Access::Constant, |bytes| pack::pack(codes, &layout, bytes))?;
        Ok(Self(Arc::new(Inner { format, n, k, layout, magnitudes: Magnitudes::of(codes), buffer })))
    }

    /// `None` for a dense weight.
    pub(crate) fn unpack(&self) -> Result<Option<Codes>> {
        let Inner { format, n, k, layout, buffer, .. } = &*self.0;
        format.scaling.map(|_| pack::unpack(&buffer.to_host()?, layout, *format, *n, *k)).transpose()
    }

    /// The same weight on `device`, repacked without loss. On its own device it is not copied.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if device == self.device() { Ok(self.clone()) } else { self.copy_to(device) }
    }

    pub(crate) fn copy_to(&self, device: Device) -> Result<Self> {
        let order = Order::of(device);
        if order != self.0.layout.order
            && let Some(codes) = self.unpack()?
        {
            return Self::pack(&codes, device);
        }
        let (layout, buffer) =
            (Layout { order, ..self.0.layout.clone() }, self.0.buffer.copy_to(device, Access::Constant)?);
        Ok(Self(Arc::new(Inner { layout, buffer, ..*self.0 })))
    }

    /// The values as a row-major `[N, K]` matrix, each rounded once to f32.
    pub fn dequantize(&self) -> Result<Vec<f32>> {
        let [n, k] = self.shape();
        let mut values = filled_vec(0f32, n * k)?;
        let rows = values.chunks_mut(k.max(1));
        if let Some(codes) = self.unpack()? {
            Pool::get()?.try_each(rows, |row, values| {
                values.iter_mut().zip(codes.row(row)).for_each(|(to, value)| *to = value as f32);
                Ok(())
            })?;
        } else {
            self.stored().on_host(|stored| {
                Pool::get()?.try_each(rows, |row, values| {
                    stored.scan(row, |first, from| {
                        values[first..].iter_mut().zip(from).for_each(|(to, &v)| *to = v as f32)
                    });
                    Ok(())
                })
            })?;
        }
        Ok(values)
    }

    /// The matrix of a dense weight.
    pub(crate) fn stored(&self) -> View<'_> {
        let dtype = self.format().dense_type().expect("the weight is dense");
        let strides = [self.0.layout.pitch as isize, dtype.size() as isize];
        // SAFETY: the buffer holds these rows, and never changes.
        unsafe { View::from_raw(self.address(), dtype, self.device(), &self.shape(), &strides) }
            .expect("the buffer exists")
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.0.n, self.0.k]
    }

    /// The full format, with the type of the scales.
    pub fn format(&self) -> Format {
        self.0.format
    }

    /// Where the weight is.
    pub fn device(&self) -> Device {
        self.0.buffer.device()
    }

    /// The memory that it holds, padding included.
    pub fn nbytes(&self) -> usize {
        self.0.buffer.len()
    }

    pub(crate) fn address(&self) -> usize {
        self.0.buffer.address()
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub(crate) fn magnitudes(&self) -> Magnitudes {
        self.0.magnitudes
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weight({} {:?} on {})", self.format(), self.shape(), self.device())
    }
}

/// The arrays of [`Weight::from_codes`].
#[must_use = "call build to get the weight"]
pub struct FromCodes<'a> {
    codes: View<'a>,
    format: Format,
    scales: View<'a>,
    zeros: Option<View<'a>>,
}

impl<'a> FromCodes<'a> {
    /// Integer zero points, shaped like the scales, which make the format asymmetric. Codes and zero points are then
    /// all unsigned or all signed.
    pub fn zeros(self, zeros: impl Into<View<'a>>) -> Self {
        Self { zeros: Some(zeros.into()), ..self }
    }

    /// Checks the arrays and packs them on the device of the codes.
    pub fn build(self) -> Result<Weight> {
        Codes::import(self.format, &self.codes, &self.scales, self.zeros.as_ref())
            .and_then(|codes| Weight::pack(&codes, self.codes.device))
            .map_err(|cause| cause.during("from_codes"))
    }
}
