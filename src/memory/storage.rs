//! The kinds of memory that [`Adam`](crate::Adam) can borrow.

use std::marker::PhantomData;

use super::view::{Slice, View, ViewMut};
use super::{buffer::Buffer, gpu_array::GpuArray, raw::Raw};
use crate::address::Address;
use crate::dtype::{DType, Element};
use crate::gpu::{cuda, driver::ContextId};

/// Memory that a step can read: a slice, array or `Vec`, a [`Buffer`] or a view of one, a [`Raw`]
/// address, a cudarc slice or view, or a reference to any of those.
pub trait Storage {
    /// The type of its elements.
    type Element;

    #[doc(hidden)]
    fn as_array_ref(&self) -> ArrayRef<'_>;
}

/// Memory that a step can write.
pub trait StorageMut: Storage {
    #[doc(hidden)]
    fn as_array_mut(&mut self) -> ArrayMut<'_>;
}

/// A type-erased borrowed array. Only this module can construct one, which seals the traits.
pub struct ArrayRef<'a> {
    pub(crate) len: usize,
    pub(crate) dtype: DType,
    source: Source<'a>,
}

/// An exclusive [`ArrayRef`].
pub struct ArrayMut<'a>(pub(crate) ArrayRef<'a>);

enum Source<'a> {
    Host(Address, PhantomData<&'a ()>),
    Gpu(&'a GpuArray, Address),
    Raw(Option<&'a ContextId>, Address),
    Cuda(cuda::Slice<'a>),
}

impl<'a> ArrayRef<'a> {
    #[inline]
    fn new<T: Element>(len: usize, source: Source<'a>) -> Self {
        Self { len, dtype: T::DTYPE, source }
    }

    #[inline]
    fn from_host<T: Element>(pointer: *const T, len: usize) -> Self {
        Self::new::<T>(len, Source::Host(pointer.expose_provenance(), PhantomData))
    }

    #[inline]
    fn from_raw<T>(raw: &'a Raw<T>) -> Self {
        let source = Source::Raw(raw.context_id.as_ref(), raw.address);
        Self { len: raw.len, dtype: raw.dtype, source }
    }

    /// The GPU context that holds it, or `None` for host memory.
    #[inline(always)]
    pub(crate) fn context_id(&self) -> Option<ContextId> {
        match &self.source {
            Source::Host(..) => None,
            Source::Gpu(array, _) => Some(array.gpu.id),
            Source::Raw(context_id, _) => context_id.copied(),
            Source::Cuda(slice) => Some(cuda::get_context_id(slice.stream())),
        }
    }

    /// The cudarc slice, if it is one.
    #[inline(always)]
    pub(crate) fn cuda_slice(&self) -> Option<&cuda::Slice<'a>> {
        match &self.source {
            Source::Cuda(slice) => Some(slice),
            _ => None,
        }
    }

    /// Whether it is part of a GPU [`Buffer`], whose uses the crate orders.
    #[inline(always)]
    pub(crate) fn is_gpu_buffer(&self) -> bool {
        matches!(self.source, Source::Gpu(..))
    }

    /// Whether it is a [`Raw`], for which the borrow checker cannot rule out overlap.
    #[inline(always)]
    pub(crate) fn is_raw(&self) -> bool {
        matches!(self.source, Source::Raw(..))
    }

    /// Records that a captured graph will hold its address.
    pub(crate) fn mark_captured(&self) {
        if let Source::Gpu(array, _) = self.source {
            array.expose();
        }
    }

    /// Returns its address, for work on `stream`. Keep `guards` until that work is queued.
    ///
    /// The array must be on the host or on the step's device, and on CUDA `stream` must be `Some`.
    #[inline(always)]
    pub(crate) fn into_address<'s>(
        self,
        stream: Option<&'s cuda::Stream>,
        guards: &mut Vec<cuda::SliceGuard<'s>>,
    ) -> Address
    where
        'a: 's,
    {
        match self.source {
            Source::Host(address, _) | Source::Gpu(_, address) | Source::Raw(_, address) => address,
            Source::Cuda(slice) => {
                let (address, guard) =
                    slice.into_address(stream.expect("a CUDA device has a stream"));
                guards.push(guard);
                address
            }
        }
    }
}

/// Implements [`Storage`] with the first expression, and [`StorageMut`] with the second if it is given.
macro_rules! impl_storage {
    ($([$($generics:tt)*] $type:ty, $element:ty: |$this:ident| $read:expr $(, $write:expr)?;)*) => {$(
        impl<$($generics)*> Storage for $type {
            type Element = $element;

            #[inline]
            fn as_array_ref(&self) -> ArrayRef<'_> {
                let $this = self;
                $read
            }
        }
        impl_storage!(@mut [$($generics)*] $type: |$this| $($write)?);
    )*};
    (@mut $generics:tt $type:ty: |$this:ident|) => {};
    (@mut [$($generics:tt)*] $type:ty: |$this:ident| $write:expr) => {
        impl<$($generics)*> StorageMut for $type {
            #[inline]
            fn as_array_mut(&mut self) -> ArrayMut<'_> {
                let $this = self;
                $write
            }
        }
    };
}

impl_storage! {
    [T: Element] [T], T: |slice|
        ArrayRef::from_host(slice.as_ptr(), slice.len()),
        ArrayMut(ArrayRef::from_host(slice.as_mut_ptr(), slice.len()));
    [T: Element] Vec<T>, T: |vec| vec[..].as_array_ref(), vec[..].as_array_mut();
    [T: Element] Box<[T]>, T: |boxed| boxed[..].as_array_ref(), boxed[..].as_array_mut();
    [T: Element, const N: usize] [T; N], T: |array|
        array[..].as_array_ref(),
        array[..].as_array_mut();
    [T: Element] Buffer<T>, T: |buffer|
        buffer.as_view().into_array(),
        buffer.as_view_mut().into_array();
    [T: Element] View<'_, T>, T: |view| view.into_array();
    [T: Element] ViewMut<'_, T>, T: |view| view.as_view().into_array(), view.reborrow().into_array();
    [T] Raw<T>, T: |raw| ArrayRef::from_raw(raw), ArrayMut(ArrayRef::from_raw(raw));
    [S: Storage + ?Sized] &S, S::Element: |storage| S::as_array_ref(storage);
    [S: Storage + ?Sized] &mut S, S::Element: |storage| S::as_array_ref(storage);
}

impl<S: StorageMut + ?Sized> StorageMut for &mut S {
    #[inline]
    fn as_array_mut(&mut self) -> ArrayMut<'_> {
        S::as_array_mut(self)
    }
}

#[cfg(feature = "cuda")]
impl_storage! {
    [T: Element] cudarc::driver::CudaSlice<T>, T: |slice|
        ArrayRef::new::<T>(slice.len(), Source::Cuda(cuda::Slice::Shared(slice))),
        ArrayMut(ArrayRef::new::<T>(slice.len(), Source::Cuda(cuda::Slice::Exclusive(slice))));
    [T: Element] cudarc::driver::CudaView<'_, T>, T: |view|
        ArrayRef::new::<T>(view.len(), Source::Cuda(cuda::Slice::Shared(view)));
    [T: Element] cudarc::driver::CudaViewMut<'_, T>, T: |view|
        ArrayRef::new::<T>(view.len(), Source::Cuda(cuda::Slice::Shared(view))),
        ArrayMut(ArrayRef::new::<T>(view.len(), Source::Cuda(cuda::Slice::Exclusive(view))));
}

impl<'a, T: Element> View<'a, T> {
    #[inline]
    fn into_array(self) -> ArrayRef<'a> {
        match self.0 {
            Slice::Host(values) => values.as_array_ref(),
            Slice::Gpu(gpu) => ArrayRef::new::<T>(gpu.len, Source::Gpu(gpu.array, gpu.address)),
        }
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    #[inline]
    fn into_array(self) -> ArrayMut<'a> {
        match self.0 {
            Slice::Host(values) => values.as_array_mut(),
            Slice::Gpu(slice) => ArrayMut(View::<T>(Slice::Gpu(slice)).into_array()),
        }
    }
}
