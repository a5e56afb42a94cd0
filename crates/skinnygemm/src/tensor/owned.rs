//! Tensors that own their memory.

use std::fmt;

use super::view::dense_bytes;
use super::{Buffer, Device, Dims, View, ViewMut, filled_vec};
use crate::driver::Access;
use crate::dtype::{DType, Scalar};
use crate::error::{Result, ensure};

/// A row-major tensor on a device.
pub struct Tensor {
    buffer: Buffer,
    dtype: DType,
    shape: Dims<usize>,
}

impl Tensor {
    /// Copies a slice to `device`.
    pub fn from_slice<T: Scalar>(data: &[T], shape: &[usize], device: Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(data), T::DTYPE, shape, device)
    }

    /// Copies the bytes of a row-major tensor to `device`.
    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: &[usize], device: Device) -> Result<Self> {
        View::from_bytes(bytes, dtype, shape)?;
        Self::build(dtype, shape, device, |to| to.copy_from_slice(bytes))
    }

    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize], device: Device) -> Result<Self> {
        Self::build(dtype, shape, device, |_| {})
    }

    fn build(dtype: DType, shape: &[usize], device: Device, fill: impl FnOnce(&mut [u8])) -> Result<Self> {
        let buffer = Buffer::build(dense_bytes(shape, dtype)?, device, Access::Mutable, |bytes| {
            fill(bytes);
            Ok(())
        })?;
        Ok(Self { buffer, dtype, shape: shape.into() })
    }

    /// For a result that a kernel will write in full.
    pub(crate) fn for_output(dtype: DType, shape: &[usize], device: Device) -> Result<Self> {
        Ok(Self { buffer: Buffer::new(dense_bytes(shape, dtype)?, device)?, dtype, shape: shape.into() })
    }

    /// A copy on `device`.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        Ok(Self { buffer: self.buffer.copy_to(device, Access::Mutable)?, dtype: self.dtype, shape: self.shape.clone() })
    }

    /// The elements in row-major order, once all work on the device has finished.
    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>> {
        ensure!(T::DTYPE == self.dtype, InvalidType, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        self.read_as()
    }

    /// As [`to_vec`](Self::to_vec), for the bytes of any type.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read_as()
    }

    fn read_as<T: Scalar>(&self) -> Result<Vec<T>> {
        let mut elements = filled_vec(T::zeroed(), self.buffer.len() / size_of::<T>())?;
        bytemuck::cast_slice_mut(&mut elements).copy_from_slice(&self.buffer.to_host()?);
        Ok(elements)
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.buffer.device()
    }

    fn view_at(&self, address: usize) -> View<'_> {
        View::dense(address, self.buffer.len(), self.dtype, self.device(), &self.shape)
            .expect("the buffer fits the shape")
    }

    /// Borrows the whole tensor.
    pub fn view(&self) -> View<'_> {
        self.view_at(self.buffer.address())
    }

    /// Borrows the whole tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let address = self.buffer.address_mut();
        ViewMut::assume_exclusive(self.view_at(address))
    }

    /// Borrows a part. `strides` and `offset` count elements of the row-major order.
    pub fn strided(&self, shape: &[usize], strides: &[isize], offset: usize) -> Result<View<'_>> {
        self.view().restride(shape, strides, offset)
    }

    /// Borrows a part for writing.
    pub fn strided_mut(&mut self, shape: &[usize], strides: &[isize], offset: usize) -> Result<ViewMut<'_>> {
        self.view_mut().0.restride(shape, strides, offset).map(ViewMut::assume_exclusive)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape, self.device())
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}
