//! Host memory for state that a GPU updates in place.

use std::{fmt, sync::Arc};

use crate::error::{Error, Result};
use crate::gpu::{DriverResource, Gpu};
use crate::{address::Address, device::Device};

/// Zero-initialized pinned host memory. A GPU can copy it asynchronously, and its kernels can access it
/// at the same address. The state of a group with [`Offload::Mapped`](crate::Offload::Mapped) needs it.
///
/// Dropping it waits for the steps that are queued on its GPU. Any other work that uses it, such as
/// a graph replay, must have finished before the drop.
pub struct Pinned {
    memory: DriverResource,
    gpu: Arc<Gpu>,
}

impl Pinned {
    /// Allocates `bytes`, rounded up only to the driver's page size. `device` must be a GPU.
    pub fn zeros(device: &Device, bytes: usize) -> Result<Self> {
        let Some(gpu) = device.gpu().cloned() else {
            let value = device.to_string();
            return Err(Error::InvalidOption { name: "device", expected: "a GPU", value });
        };
        Ok(Self { memory: gpu.allocate_pinned(bytes)?, gpu })
    }

    /// The address of its first byte, which is aligned for any state field.
    pub fn address(&self) -> Address {
        *self.memory
    }

    /// Waits until the host may access the memory: for the steps that are queued on its GPU, and
    /// for `stream` unless that is capturing a graph. It does not invalidate any capture.
    ///
    /// # Safety
    ///
    /// `stream` must be a live `CUstream` or `hipStream_t` of that GPU.
    pub unsafe fn wait(&self, stream: usize) -> Result<()> {
        self.gpu.wait_for_steps()?;
        let driver = self.gpu.enter()?;
        // SAFETY: the caller guarantees that `stream` is live.
        unsafe {
            if driver.is_capturing(stream)? { Ok(()) } else { driver.synchronize_stream(stream) }
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A wait fails only after a fatal device error, when no step is still running.
        let _ = self.gpu.wait_for_steps();
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({:#x})", self.address())
    }
}
