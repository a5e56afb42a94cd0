//! Borrowed tensors with any strides.

use std::marker::PhantomData;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Buffer, Device};
use crate::driver::Access;
use crate::dtype::{DType, Scalar};
use crate::error::{Result, ensure, error};

pub(crate) type Dims<T> = SmallVec<[T; 4]>;

/// A borrowed tensor: sliced, transposed, reversed or broadcast in any way.
#[derive(Clone, Debug)]
pub struct View<'a> {
    pub(crate) address: usize,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) shape: Dims<usize>,
    /// In bytes.
    pub(crate) strides: Dims<isize>,
    borrow: PhantomData<&'a [u8]>,
}

/// A borrowed tensor that a call may write.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>, PhantomData<&'a mut [u8]>);

/// The bytes of a dense tensor.
pub(crate) fn dense_bytes(shape: &[usize], dtype: DType) -> Result<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
    bytes
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| error!(OutOfMemory, "a {dtype} tensor of shape {shape:?} is larger than any memory"))
}

impl<'a> View<'a> {
    /// Views a slice as a row-major tensor.
    pub fn new<T: Scalar>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(data), T::DTYPE, shape)
    }

    /// Views bytes, which need not be aligned, as a row-major tensor.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::dense(bytes.as_ptr() as usize, bytes.len(), dtype, Device::Cpu, shape)
    }

    /// Views part of a slice. `strides` and `offset` count elements.
    pub fn strided<T: Scalar>(data: &'a [T], shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        Self::new(data, &[data.len()])?.restride(shape, strides, offset)
    }

    /// Adopts foreign memory. Unlike the other constructors, this takes strides in bytes.
    ///
    /// # Safety
    /// For `'a`, and until queued work that uses the view has finished, every element must be readable memory of
    /// `device` that nothing writes, other than earlier work on the same stream.
    pub unsafe fn from_raw(
        address: usize,
        dtype: DType,
        device: Device,
        shape: &[usize],
        byte_strides: &[isize],
    ) -> Result<Self> {
        let (dims, strides) = (shape.len(), byte_strides.len());
        ensure!(
            dims == strides,
            InvalidArgument,
            "shape {shape:?} has {dims} dimensions, but there are {strides} strides"
        );
        let view =
            Self { address, dtype, device, shape: shape.into(), strides: byte_strides.into(), borrow: PhantomData };
        if view.is_empty() {
            return Ok(view);
        }
        ensure!(address != 0, InvalidArgument, "a tensor of shape {shape:?} has a null pointer");
        ensure!(
            view.checked_span().is_some(),
            InvalidArgument,
            "a tensor of shape {shape:?} with byte strides {byte_strides:?} leaves the address space"
        );
        Ok(view)
    }

    pub(super) fn dense(address: usize, len: usize, dtype: DType, device: Device, shape: &[usize]) -> Result<Self> {
        let bytes = dense_bytes(shape, dtype)?;
        ensure!(
            bytes == len,
            InvalidArgument,
            "a {dtype} tensor of shape {shape:?} has {bytes} bytes, but {len} were given"
        );
        let mut strides: Dims<isize> = smallvec::smallvec![0; shape.len()];
        let mut stride = dtype.size() as isize;
        for (slot, &size) in strides.iter_mut().zip(shape).rev() {
            *slot = stride;
            stride = stride.saturating_mul(size as isize);
        }
        Ok(Self { address, dtype, device, shape: shape.into(), strides, borrow: PhantomData })
    }

    /// A row-major view that stands for a tensor that does not exist yet. It must not be read or written.
    pub(crate) fn unplaced(dtype: DType, device: Device, shape: &[usize]) -> Result<Self> {
        Self::dense(0, dense_bytes(shape, dtype)?, dtype, device, shape)
    }

    /// Repeats the elements to fill `shape`, as NumPy does. Extra leading dimensions of size 1 are dropped.
    pub(crate) fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let mut own = self.axes().rev();
        let mut stride = |&size: &usize| match own.next() {
            None | Some((1, _)) => Some(0),
            Some((own, stride)) => (own == size).then_some(stride),
        };
        let mut strides: Dims<isize> = shape.iter().rev().map(&mut stride).collect::<Option<_>>()?;
        strides.reverse();
        own.all(|(size, _)| size == 1).then(|| Self { shape: shape.into(), strides, ..self.clone() })
    }

    /// Another view within this one, which must be dense.
    pub(super) fn restride(self, shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let size = self.dtype.size();
        let byte_strides: Dims<isize> = strides.iter().map(|stride| stride.saturating_mul(size as isize)).collect();
        let address = self.address.saturating_add(offset.saturating_mul(size));
        // SAFETY: the view is returned only if it lies within `self`.
        let view = unsafe { Self::from_raw(address, self.dtype, self.device, shape, &byte_strides) }?;
        let (inner, outer) = (view.span(), self.span());
        ensure!(
            view.is_empty() || (outer.start <= inner.start && inner.end <= outer.end),
            InvalidArgument,
            "shape {shape:?} with strides {strides:?} at offset {offset} reaches outside the {} elements given",
            outer.len() / size
        );
        Ok(view)
    }

    /// What has this index in the first dimension.
    pub(crate) fn at(&self, index: usize) -> Self {
        assert!(index < self.shape[0]);
        let address = self.address.wrapping_add_signed(index as isize * self.strides[0]);
        Self { address, shape: self.shape[1..].into(), strides: self.strides[1..].into(), ..self.clone() }
    }

    /// Reverses the order of the dimensions, which transposes a matrix.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// The same bytes as elements of another type of the same size.
    pub fn reinterpret(&self, dtype: DType) -> Result<Self> {
        ensure!(dtype.size() == self.dtype.size(), InvalidType, "{} and {dtype} have different sizes", self.dtype);
        Ok(Self { dtype, ..self.clone() })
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
        self.device
    }

    /// The address of the first element, on its device.
    pub fn as_raw(&self) -> usize {
        self.address
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Each dimension's size and byte stride.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    fn checked_span(&self) -> Option<Range<usize>> {
        let mut span = self.address..self.address.checked_add(self.dtype.size())?;
        for (size, stride) in self.axes() {
            let reach = (size - 1).checked_mul(stride.unsigned_abs())?;
            span = if stride < 0 {
                span.start.checked_sub(reach)?..span.end
            } else {
                span.start..span.end.checked_add(reach)?
            };
        }
        isize::try_from(span.len()).is_ok().then_some(span)
    }

    /// The addresses from the lowest byte of the view to the highest.
    pub(crate) fn span(&self) -> Range<usize> {
        if self.is_empty() { None } else { self.checked_span() }.unwrap_or(0..0)
    }

    /// Runs `read` on this view, or on a copy of it in host memory.
    pub(crate) fn on_host<T>(&self, read: impl FnOnce(HostView<'_>) -> Result<T>) -> Result<T> {
        let Some(driver) = self.device.driver()?.filter(|_| !self.is_empty()) else { return read(HostView(self)) };
        let span = self.span();
        // SAFETY: the span lies within the allocation that holds the view.
        let download = |bytes: &mut [u8]| unsafe { driver.download(span.start, bytes) };
        let copy = Buffer::build(span.len(), Device::Cpu, Access::Constant, download)?;
        let address = copy.address() + (self.address - span.start);
        read(HostView(&View { address, device: Device::Cpu, ..self.clone() }))
    }
}

/// A view whose elements the CPU can read.
#[derive(Clone, Copy)]
pub(crate) struct HostView<'a>(&'a View<'a>);

impl HostView<'_> {
    /// Decodes elements of a matrix, from `column` of `row` on.
    pub(crate) fn read(self, row: usize, column: usize, values: &mut [f64]) {
        let View { address, dtype, shape, strides, .. } = self.0;
        assert!(shape.len() == 2 && row < shape[0] && column + values.len() <= shape[1]);
        let first = address.wrapping_add_signed(row as isize * strides[0] + column as isize * strides[1]);
        // SAFETY: the elements are within the view, which is in host memory.
        unsafe { dtype.decode(first as *const u8, strides[1], values) };
    }

    /// Copies the bytes of a row of a matrix.
    pub(crate) fn copy_row(self, row: usize, to: &mut [u8]) {
        let View { address, dtype, shape, strides, .. } = self.0;
        assert!(shape.len() == 2 && row < shape[0] && to.len() == shape[1] * dtype.size());
        let run = if strides[1] == dtype.size() as isize { to.len().max(1) } else { dtype.size() };
        for (i, to) in to.chunks_mut(run).enumerate() {
            let from = address.wrapping_add_signed(row as isize * strides[0] + i as isize * strides[1]);
            // SAFETY: the elements are within the view, which is in host memory.
            unsafe { to.as_mut_ptr().copy_from_nonoverlapping(from as *const u8, to.len()) };
        }
    }

    /// Hands a row of a matrix to `visit` in pieces, each with its first column.
    pub(crate) fn scan(self, row: usize, mut visit: impl FnMut(usize, &[f64])) {
        let (mut piece, columns) = ([0.0; 512], self.0.shape[1]);
        for first in (0..columns).step_by(piece.len()) {
            let piece = &mut piece[..512.min(columns - first)];
            self.read(row, first, piece);
            visit(first, piece);
        }
    }
}

impl<'a> ViewMut<'a> {
    pub(super) fn assume_exclusive(view: View<'a>) -> Self {
        Self(view, PhantomData)
    }

    /// Views a slice as a row-major tensor.
    pub fn new<T: Scalar>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        View::dense(data.as_mut_ptr() as usize, size_of_val(data), T::DTYPE, Device::Cpu, shape)
            .map(Self::assume_exclusive)
    }

    /// Views part of a slice. `strides` and `offset` count elements.
    pub fn strided<T: Scalar>(data: &'a mut [T], shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let len = data.len();
        Self::new(data, &[len])?.0.restride(shape, strides, offset).map(Self::assume_exclusive)
    }

    /// Makes a view from [`View::from_raw`] writable.
    ///
    /// # Safety
    /// Its elements must be writable, and nothing else may use them meanwhile. Operands of the same call are the
    /// exception: the call checks those, and refuses an overlap.
    pub unsafe fn from_view(view: View<'a>) -> Self {
        Self::assume_exclusive(view)
    }

    /// The same elements, to read.
    pub fn view(&self) -> View<'_> {
        self.0.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_cannot_leave_its_slice() {
        let data = [0f32; 12];
        assert!(View::strided(&data, &[3, 4], &[-4, 1], 8).is_ok());
        assert!(View::strided(&data, &[3, 4], &[-4, 1], 7).is_err());
        assert!(View::strided(&data, &[3, 4], &[4, 1], 1).is_err());
        assert!(View::strided(&data, &[2], &[isize::MAX], 0).is_err());
        assert!(View::strided(&data, &[1], &[1], usize::MAX).is_err());
        assert!(View::strided(&data, &[3, 4], &[1], 0).is_err());
        assert!(View::new(&data, &[usize::MAX, 2]).is_err());
    }
}
