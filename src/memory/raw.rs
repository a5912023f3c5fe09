//! Arrays that are given by a raw address.

use std::{fmt, marker::PhantomData};

use crate::dtype::{DType, Element};
use crate::{address::Address, device::Device, gpu::driver::ContextId};

/// A non-owning reference to another library's array, on the host or on a GPU, which
/// [`Adam`](crate::Adam) borrows like a slice.
///
/// `Raw<T>` has elements of type `T`. `Raw` without a parameter has a type that is known only at
/// run time.
///
/// A step rejects a null or misaligned address. It also rejects weights and copies that overlap
/// each other or a gradient, as tied weights do if they are listed twice.
pub struct Raw<T = Untyped> {
    pub(super) address: Address,
    pub(super) len: usize,
    pub(super) dtype: DType,
    /// `None` is the host.
    pub(super) context_id: Option<ContextId>,
    element: PhantomData<T>,
}

/// The element type of a [`Raw`] whose type is known only at run time.
#[derive(Debug)]
pub enum Untyped {}

impl<T: Element> Raw<T> {
    /// The `len` elements at `address` on `device`. For host memory, pass [`Device::cpu`].
    ///
    /// # Safety
    ///
    /// Whenever a call borrows it:
    ///
    /// - `address` must point to `len` initialized elements on `device`, which are writable if the
    ///   borrow is `&mut`.
    /// - Until the call has finished with them, nothing else may write or free them, or read them
    ///   if the borrow is `&mut`.
    ///
    /// On a GPU a step finishes in stream order, after the call returns. So queue their other uses
    /// on the step's stream, or order the two streams with events.
    #[inline]
    pub unsafe fn new(device: &Device, address: Address, len: usize) -> Self {
        Self::from_parts(device, address, T::DTYPE, len)
    }
}

impl Raw {
    /// As [`new`](Raw::new), for a type that is known only at run time.
    ///
    /// # Safety
    ///
    /// As for [`new`](Raw::new).
    #[inline]
    pub unsafe fn untyped(device: &Device, address: Address, dtype: DType, len: usize) -> Self {
        Self::from_parts(device, address, dtype, len)
    }
}

impl<T> Raw<T> {
    #[inline]
    fn from_parts(device: &Device, address: Address, dtype: DType, len: usize) -> Self {
        let context_id = device.gpu().map(|gpu| gpu.id);
        Self { address, len, dtype, context_id, element: PhantomData }
    }
}

impl<T> fmt::Debug for Raw<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Raw([{}; {}] at {:#x} on ", self.dtype, self.len, self.address)?;
        match self.context_id {
            None => f.write_str("the host)"),
            Some(context_id) => write!(f, "{context_id})"),
        }
    }
}
