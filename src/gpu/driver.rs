//! The driver calls that the GPU backend needs. Each has the same semantics in CUDA and HIP.

use std::{ffi::CStr, fmt};

use crate::error::Result;

/// An address, or a driver's handle of a context, stream, event, module or function.
pub type Handle = usize;

/// A stream that the caller created. It stays live for as long as this value.
pub trait ExternalStream: Send + Sync {
    fn handle(&self) -> Handle;
}

/// An object that the driver creates, and that must be destroyed explicitly.
#[derive(Clone, Copy)]
pub enum ResourceKind {
    /// Device memory of this many bytes.
    Memory(usize),
    /// Pinned host memory of this many bytes, not write-combined.
    Pinned(usize),
    /// A non-blocking stream.
    Stream,
    /// An event with timing disabled.
    Event,
    /// The module of the embedded kernels.
    Module,
}

/// Identifies a GPU context. Memory with equal IDs can be used in one step.
#[derive(Clone, Copy, PartialEq)]
pub struct ContextId {
    pub is_cuda: bool,
    pub ordinal: usize,
    pub handle: Handle,
}

impl fmt::Display for ContextId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {}", if self.is_cuda { "CUDA" } else { "HIP" }, self.ordinal)
    }
}

/// `CUstreamCaptureMode` or `hipStreamCaptureMode`, which have the same values.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct CaptureMode(u32);

impl CaptureMode {
    /// Forbids only the calls that involve a capturing stream.
    pub const RELAXED: Self = Self(2);
}

/// One device of a driver. All methods except the first two require that device to be current.
///
/// The unsafe methods require that each handle is live and belongs to this device, and that memory
/// stays valid and otherwise unused until the queued work has completed.
pub trait Driver: Send + Sync {
    /// Makes the device current on this thread. If it was not, returns the previous context or device.
    fn make_current(&self) -> Result<Option<Handle>>;
    fn set_current(&self, previous: Handle) -> Result<()>;

    /// Returns the model, with the architecture if the driver reports it.
    fn get_device_name(&self) -> Result<String>;
    fn get_sm_count(&self) -> Result<u32>;
    fn create(&self, kind: ResourceKind) -> Result<Handle>;
    /// `hipFree` waits for the work on all streams, but NVIDIA documents only that `cuMemFree` may.
    /// Unlike `synchronize_device`, neither invalidates a capture.
    unsafe fn destroy(&self, kind: ResourceKind, handle: Handle) -> Result<()>;
    unsafe fn get_function(&self, module: Handle, name: &CStr) -> Result<Handle>;

    unsafe fn launch(&self, launch: &Launch, stream: Handle) -> Result<()>;
    // These three are asynchronous, and `len` is in bytes.
    unsafe fn fill_zeros(&self, dst: Handle, len: usize, stream: Handle) -> Result<()>;
    unsafe fn copy_h2d(&self, dst: Handle, src: Handle, len: usize, stream: Handle) -> Result<()>;
    unsafe fn copy_d2h(&self, dst: Handle, src: Handle, len: usize, stream: Handle) -> Result<()>;

    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Result<()>;
    unsafe fn stream_wait_event(&self, stream: Handle, event: Handle) -> Result<()>;
    /// Returns whether the event has completed.
    unsafe fn query_event(&self, event: Handle) -> Result<bool>;
    unsafe fn synchronize_event(&self, event: Handle) -> Result<()>;
    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()>;
    /// Invalidates every capture on the device, from any thread and in any capture mode.
    fn synchronize_device(&self) -> Result<()>;

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool>;
    /// Sets this thread's capture mode, and returns the previous one.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> Result<CaptureMode>;
}

/// Calls `sys::$function`, and passes its name and result code to `check_result`. The calling module
/// defines both `sys` and `check_result`.
#[cfg(any(feature = "cuda", feature = "hip"))]
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check_result(stringify!($function), sys::$function($($argument),*))
    };
}

/// Implements the unsafe [`Driver`] methods that are a single [`call`] with integer parameters.
#[cfg(any(feature = "cuda", feature = "hip"))]
macro_rules! forward_calls {
    ($($name:ident($($parameter:ident),*) = $function:ident $arguments:tt;)*) => {$(
        unsafe fn $name(&self, $($parameter: usize),*) -> Result<()> {
            // SAFETY: the trait's preconditions make the handles and the memory valid.
            unsafe { call!($function $arguments) }
        }
    )*};
}

#[cfg(any(feature = "cuda", feature = "hip"))]
pub(super) use {call, forward_calls};

/// A one-dimensional launch of a kernel that has a single parameter.
pub struct Launch {
    pub function: Handle,
    pub blocks: u32,
    pub threads: u32,
    pub argument: *const (),
    #[cfg_attr(not(feature = "hip"), expect(dead_code, reason = "CUDA reads it from the kernel"))]
    pub argument_size: usize,
}

/// The embedded kernel binary. Drivers read it in place, and expect it to be page-aligned.
#[repr(C, align(4096))]
pub struct Image<Bytes: ?Sized>(pub Bytes);
