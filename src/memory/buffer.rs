//! An owned array on any device.

use std::{fmt, ops::RangeBounds};

use super::view::{Slice, View, ViewMut};
use super::{gpu_array::GpuArray, host::allocate_zeroed};
use crate::{address::Address, device::Device, dtype::Element, error::Result};

/// An array on a [`Device`], so that the same program runs on the CPU and on any GPU.
///
/// One buffer can hold a whole model: [`split_mut`](Self::split_mut) makes a view of each tensor.
///
/// On a GPU, steps that use buffers run in call order, on any streams, and reading, writing or
/// dropping a buffer first waits for them. Once a buffer's address is exposed, by a graph capture
/// or by [`address`](Self::address), reading or writing it synchronizes the GPU. Dropping it does
/// not, because that would invalidate any capture, so such work must finish before the drop.
pub struct Buffer<T: Element> {
    data: Data<T>,
}

enum Data<T> {
    Host(Vec<T>),
    Gpu(GpuArray),
}

impl<T: Element> Buffer<T> {
    /// Allocates `len` zeros.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        let data = match device.gpu() {
            Some(gpu) => Data::Gpu(GpuArray::zeros::<T>(gpu, len)?),
            None => Data::Host(allocate_zeroed(len)?),
        };
        Ok(Self { data })
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(device: &Device, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeros(device, values.len())?;
        buffer.write(values)?;
        Ok(buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.as_view().len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements in `range`.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.as_view().view(range)
    }

    /// The elements in `range`, for writing.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.as_view_mut().into_view(range)
    }

    /// Splits it into consecutive views of `lengths`, which must sum to its length.
    pub fn split(&self, lengths: impl IntoIterator<Item = usize>) -> Result<Vec<View<'_, T>>> {
        self.as_view().split(lengths)
    }

    /// As [`split`](Self::split), for writing. The views are disjoint, so one step can take them all.
    pub fn split_mut(
        &mut self,
        lengths: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<ViewMut<'_, T>>> {
        self.as_view_mut().into_split(lengths)
    }

    /// Replaces all its elements.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        self.as_view_mut().write(values)
    }

    /// Copies all its elements into `values`.
    pub fn read(&self, values: &mut [T]) -> Result<()> {
        self.as_view().read(values)
    }

    /// A copy of its elements.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.as_view().to_vec()
    }

    /// Its elements, if it is on the CPU.
    pub fn as_slice(&self) -> Option<&[T]> {
        self.as_view().as_slice()
    }

    /// Its elements, if it is on the CPU.
    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        match &mut self.data {
            Data::Host(values) => Some(values),
            Data::Gpu(_) => None,
        }
    }

    /// The address of its first element on its device, for custom kernels or for
    /// [`multi_tensor`](crate::multi_tensor). It never changes.
    pub fn address(&mut self) -> Address {
        self.as_view_mut().address()
    }

    #[inline]
    pub(super) fn as_view(&self) -> View<'_, T> {
        View(match &self.data {
            Data::Host(values) => Slice::Host(values),
            Data::Gpu(array) => Slice::Gpu(array.as_slice()),
        })
    }

    #[inline]
    pub(super) fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(match &mut self.data {
            Data::Host(values) => Slice::Host(values),
            Data::Gpu(array) => Slice::Gpu(array.as_slice()),
        })
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().fmt_as("Buffer", f)
    }
}
