//! Borrowed ranges of a [`Buffer`](crate::Buffer).

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{gpu_array::GpuSlice, host::allocate_zeroed};
use crate::error::{Error, Problem, Result, check_length};
use crate::{address::Address, dtype::Element};

/// A shared view of consecutive elements of a [`Buffer`](crate::Buffer), analogous to `&[T]`.
#[derive(Clone, Copy)]
pub struct View<'a, T: Element>(pub(super) Slice<'a, &'a [T]>);

/// An exclusive view of consecutive elements of a [`Buffer`](crate::Buffer), analogous to `&mut [T]`.
pub struct ViewMut<'a, T: Element>(pub(super) Slice<'a, &'a mut [T]>);

#[derive(Clone, Copy)]
pub(super) enum Slice<'a, HostSlice> {
    Host(HostSlice),
    Gpu(GpuSlice<'a>),
}

impl<'a, T: Element> View<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        match self.0 {
            Slice::Host(values) => values.len(),
            Slice::Gpu(slice) => slice.len,
        }
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements in `range`, relative to the start of this view.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.narrow(resolve_range(self.len(), range)?))
    }

    /// Splits it into consecutive views of `lengths`, which must sum to its length.
    pub fn split(&self, lengths: impl IntoIterator<Item = usize>) -> Result<Vec<Self>> {
        Ok(partition(self.len(), lengths)?.into_iter().map(|range| self.narrow(range)).collect())
    }

    /// Copies all its elements into `values`.
    pub fn read(&self, values: &mut [T]) -> Result<()> {
        check_length("slice", self.len(), values.len()).map_err(Error::Argument)?;
        match self.0 {
            Slice::Host(elements) => values.copy_from_slice(elements),
            Slice::Gpu(GpuSlice { array, address, .. }) => {
                array.wait()?;
                // SAFETY: the lengths are equal, and no queued work uses the memory.
                unsafe { array.gpu.read(cast_slice_mut(values), address) }?;
            }
        }
        Ok(())
    }

    /// A copy of its elements.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = allocate_zeroed(self.len())?;
        self.read(&mut values)?;
        Ok(values)
    }

    /// Its elements, if it is on the CPU.
    pub fn as_slice(&self) -> Option<&'a [T]> {
        match self.0 {
            Slice::Host(values) => Some(values),
            Slice::Gpu(_) => None,
        }
    }

    /// As [`Buffer::address`](crate::Buffer::address), for kernels that only read.
    pub fn address(&self) -> Address {
        match self.0 {
            Slice::Host(values) => values.as_ptr().expose_provenance(),
            Slice::Gpu(slice) => {
                slice.array.expose();
                slice.address
            }
        }
    }

    fn narrow(&self, range: Range<usize>) -> Self {
        Self(match self.0 {
            Slice::Host(values) => Slice::Host(&values[range]),
            Slice::Gpu(slice) => Slice::Gpu(slice.narrow::<T>(range)),
        })
    }

    pub(super) fn fmt_as(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{name}([{}; {}] on ", T::DTYPE, self.len())?;
        match self.0 {
            Slice::Host(_) => f.write_str("the host)"),
            Slice::Gpu(slice) => write!(f, "{})", slice.array.gpu.id),
        }
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.as_view().len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The same elements, for reading.
    #[inline]
    pub fn as_view(&self) -> View<'_, T> {
        View(match &self.0 {
            Slice::Host(values) => Slice::Host(values),
            Slice::Gpu(slice) => Slice::Gpu(*slice),
        })
    }

    /// The elements in `range`, relative to the start of this view.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.reborrow().into_view(range)
    }

    /// Splits it into consecutive views of `lengths`, which must sum to its length.
    pub fn into_split(mut self, lengths: impl IntoIterator<Item = usize>) -> Result<Vec<Self>> {
        let ranges = partition(self.len(), lengths)?;
        Ok(ranges.into_iter().map(|range| self.split_front(range.len())).collect())
    }

    /// Replaces all its elements.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        check_length("slice", self.len(), values.len()).map_err(Error::Argument)?;
        match &mut self.0 {
            Slice::Host(elements) => elements.copy_from_slice(values),
            Slice::Gpu(GpuSlice { array, address, .. }) => {
                array.wait()?;
                // SAFETY: the lengths are equal, no other view has these elements, and no queued
                // work uses them.
                unsafe { array.gpu.write(*address, cast_slice(values)) }?;
            }
        }
        Ok(())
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
    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        match &mut self.0 {
            Slice::Host(values) => Some(values),
            Slice::Gpu(_) => None,
        }
    }

    /// As [`Buffer::address`](crate::Buffer::address).
    pub fn address(&mut self) -> Address {
        match self.as_mut_slice() {
            Some(values) => values.as_mut_ptr().expose_provenance(),
            None => self.as_view().address(),
        }
    }

    pub(super) fn into_view(mut self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve_range(self.len(), range)?;
        self.split_front(range.start);
        Ok(self.split_front(range.len()))
    }

    #[inline]
    pub(super) fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut(match &mut self.0 {
            Slice::Host(values) => Slice::Host(values),
            Slice::Gpu(slice) => Slice::Gpu(*slice),
        })
    }

    /// Splits off the first `len` elements. `len` must not exceed the view's length.
    fn split_front(&mut self, len: usize) -> Self {
        Self(match &mut self.0 {
            Slice::Host(values) => {
                Slice::Host(values.split_off_mut(..len).expect("`len` is in bounds"))
            }
            Slice::Gpu(slice) => {
                let first = slice.narrow::<T>(0..len);
                *slice = slice.narrow::<T>(len..slice.len);
                Slice::Gpu(first)
            }
        })
    }
}

impl<T: Element> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as("View", f)
    }
}

impl<T: Element> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().fmt_as("ViewMut", f)
    }
}

/// Resolves `range` and checks it against `len`. A saturated bound is always out of range.
fn resolve_range(len: usize, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len {
        return Ok(start..end);
    }
    Err(Error::Argument(Problem::Range { start, end, len }))
}

/// Converts `lengths` to consecutive ranges, and checks that they sum to `len`.
fn partition(len: usize, lengths: impl IntoIterator<Item = usize>) -> Result<Vec<Range<usize>>> {
    let mut end = 0usize;
    let next_range = |length| {
        let start = end;
        end = end.saturating_add(length);
        start..end
    };
    let ranges = lengths.into_iter().map(next_range).collect();
    check_length("split", len, end).map_err(Error::Argument)?;
    Ok(ranges)
}
