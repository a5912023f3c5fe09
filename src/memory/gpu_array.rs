//! The GPU allocation behind a [`Buffer`](crate::Buffer).

use std::ops::Range;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use crate::gpu::{DriverResource, Gpu};
use crate::{address::Address, error::Result};

pub struct GpuArray {
    memory: DriverResource,
    len: usize,
    pub gpu: Arc<Gpu>,
    /// Whether work that the crate did not queue may use the memory.
    is_exposed: AtomicBool,
}

impl GpuArray {
    pub fn zeros<T>(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let memory = gpu.allocate_zeroed(len.saturating_mul(size_of::<T>()))?;
        Ok(Self { memory, len, gpu: gpu.clone(), is_exposed: AtomicBool::new(false) })
    }

    #[inline]
    pub fn as_slice(&self) -> GpuSlice<'_> {
        GpuSlice { array: self, address: *self.memory, len: self.len }
    }

    /// Records that a graph or the caller's kernels may use the memory from now on, on any stream.
    pub fn expose(&self) {
        // Whatever orders that work with a later read on the host also orders this store.
        self.is_exposed.store(true, Ordering::Relaxed);
    }

    /// Waits until no queued work uses the memory.
    pub fn wait(&self) -> Result<()> {
        match self.is_exposed.load(Ordering::Relaxed) {
            true => self.gpu.synchronize(),
            false => self.gpu.get_resources()?.buffer_order.event.synchronize(),
        }
    }
}

impl Drop for GpuArray {
    fn drop(&mut self) {
        // A wait fails only after a fatal device error, when no step is still running.
        let _ = self
            .gpu
            .get_resources()
            .and_then(|resources| resources.buffer_order.event.synchronize());
    }
}

/// `len` elements within `array`, starting at `address`.
#[derive(Clone, Copy)]
pub struct GpuSlice<'a> {
    pub array: &'a GpuArray,
    pub address: Address,
    pub len: usize,
}

impl GpuSlice<'_> {
    /// `range` must be within `0..self.len`.
    pub fn narrow<T>(self, range: Range<usize>) -> Self {
        Self { address: self.address + range.start * size_of::<T>(), len: range.len(), ..self }
    }
}
