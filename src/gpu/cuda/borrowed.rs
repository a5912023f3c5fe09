//! The cudarc streams and slices that a step borrows.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use crate::error::{Error, Problem, Result};
use crate::gpu::driver::{ContextId, ExternalStream, Handle};
use crate::{address::Address, gpu::context::Gpu};

pub type Stream = Arc<CudaStream>;

/// Records the slice's event on drop, so it must live until the work on the slice is queued.
pub type SliceGuard<'a> = SyncOnDrop<'a>;

impl ExternalStream for CudaStream {
    fn handle(&self) -> Handle {
        self.cu_stream() as Handle
    }
}

pub fn get_handle(stream: &Stream) -> Handle {
    stream.handle()
}

#[inline]
pub fn get_context_id(stream: &Stream) -> ContextId {
    let context = stream.context();
    ContextId { is_cuda: true, ordinal: context.ordinal(), handle: context.cu_ctx() as Handle }
}

/// Calls [`Gpu::register_stream`].
pub fn register_stream(gpu: &Gpu, stream: &Stream) {
    gpu.register_stream(Arc::<CudaStream>::downgrade(stream));
}

/// Takes the error that cudarc has deferred to its next call, such as a failed wait for a slice.
pub fn take_deferred_error(stream: &Stream) -> Result<()> {
    let result = stream.context().check_err();
    result.map_err(|error| Error::Driver { call: "a cudarc call", code: format!("{:?}", error.0) })
}

/// A cudarc slice or view, with its type erased.
pub enum Slice<'a> {
    Shared(&'a dyn DynDevicePtr),
    Exclusive(&'a mut dyn DynDevicePtrMut),
}

impl<'a> Slice<'a> {
    /// The stream that it was allocated on.
    #[inline(always)]
    pub fn stream(&self) -> &Stream {
        match self {
            Self::Shared(slice) => slice.allocation_stream(),
            Self::Exclusive(slice) => slice.allocation_stream(),
        }
    }

    /// Checks that cudarc can order the slice's other uses with a step on `step_stream`.
    pub fn check_ordering(&self, step_stream: &Stream, is_capturing: bool) -> Result<()> {
        let stream = self.stream();
        let is_tracked = stream.context().is_managing_stream_synchronization();
        if is_tracked && is_capturing {
            return Err(Error::Capture(
                "a capture cannot wait for cudarc's events; call \
                 `CudaContext::disable_event_tracking` before you allocate",
            ));
        }
        // A `CudaContext` tracks only the streams that it created, even if it shares a driver context.
        let is_ordered = Arc::ptr_eq(stream.context(), step_stream.context())
            || !is_tracked && stream.cu_stream() == step_stream.cu_stream();
        is_ordered.ok_or_else(|| Error::Argument(Problem::Unordered))
    }

    /// cudarc needs the `stream` that will use the address, to order accesses across streams.
    #[inline(always)]
    pub fn into_address<'s>(self, stream: &'s Stream) -> (Address, SliceGuard<'s>)
    where
        'a: 's,
    {
        let (address, guard) = match self {
            Self::Shared(slice) => slice.get_ptr(stream),
            Self::Exclusive(slice) => slice.get_mut_ptr(stream),
        };
        (address as Address, guard)
    }
}

/// cudarc's `DevicePtr`, without the element type.
pub trait DynDevicePtr {
    fn allocation_stream(&self) -> &Stream;
    fn get_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SliceGuard<'a>);
}

/// cudarc's `DevicePtrMut`, without the element type.
pub trait DynDevicePtrMut: DynDevicePtr {
    fn get_mut_ptr<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SliceGuard<'a>);
}

macro_rules! impl_dyn_device_ptr {
    (read: $($readable:ty),*; write: $($writable:ty),*) => {
        $(impl<T> DynDevicePtr for $readable {
            fn allocation_stream(&self) -> &Stream {
                DeviceSlice::stream(self)
            }

            fn get_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SliceGuard<'a>) {
                self.device_ptr(stream)
            }
        })*

        $(impl<T> DynDevicePtrMut for $writable {
            fn get_mut_ptr<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SliceGuard<'a>) {
                self.device_ptr_mut(stream)
            }
        })*
    };
}
impl_dyn_device_ptr! {
    read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>;
    write: CudaSlice<T>, CudaViewMut<'_, T>
}

/// Calls `use_view` with the `len` words at `address`, as a view on `stream`.
///
/// A cudarc view must borrow from an owning slice, so this creates one and then leaks it. Leaking
/// makes its stream wait for its events, which would invalidate a later capture on that stream, so the
/// slice does not outlive the call.
///
/// # Safety
///
/// The words must be on the GPU of `stream`, and nothing else may access them during the call.
pub unsafe fn with_view<R>(
    stream: &Stream,
    address: Address,
    len: usize,
    use_view: impl FnOnce(CudaViewMut<'_, u64>) -> R,
) -> R {
    // SAFETY: the caller guarantees that the words are valid, and the guard keeps the slice from
    // freeing them.
    let words = unsafe { stream.upgrade_device_ptr(address as u64, len) };
    use_view(std::mem::DropGuard::new(words, |words| _ = words.leak()).as_view_mut())
}
