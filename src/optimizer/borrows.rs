//! Resolves borrowed arrays to addresses, and orders a step with their other uses.

use crate::gpu::{Queue, cuda, driver::Handle};
use crate::multi_tensor::{Address, Array};
use crate::{device::Device, error::Result, memory::ArrayRef};

/// The arrays that one step borrows. Keep it alive until the step is queued.
#[derive(Default)]
pub struct Borrows<'a> {
    queue: Option<&'a Queue>,
    /// The step's stream as a raw handle and, on CUDA, as a cudarc object.
    pub raw_stream: Handle,
    pub stream: Option<&'a cuda::Stream>,
    pub is_capturing: bool,
    guards: Vec<cuda::SliceGuard<'a>>,
    has_gpu_buffers: bool,
    /// Whether an array is a `Raw`, which may overlap another.
    pub may_alias: bool,
}

impl<'a> Borrows<'a> {
    /// `stream` overrides the device's stream, and must belong to the same GPU.
    pub fn new(device: &'a Device, stream: Option<&'a cuda::Stream>) -> Result<Self> {
        let (queue, stream) = (device.queue(), stream.or(device.stream()));
        let mut borrows = Self { queue, stream, ..Self::default() };
        if let Some(queue) = queue {
            borrows.raw_stream = stream.map_or(queue.stream, cuda::get_handle);
            // SAFETY: the stream is live and of this GPU.
            borrows.is_capturing = unsafe { queue.gpu.enter()?.is_capturing(borrows.raw_stream) }?;
            if borrows.is_capturing
                && let Some(stream) = stream
            {
                cuda::register_stream(&queue.gpu, stream);
            }
        }
        Ok(borrows)
    }

    /// Adds `array` to the step. It must be on the host or on the step's GPU.
    #[inline(always)]
    pub fn register<'l: 'a>(&mut self, array: ArrayRef<'l>) -> Result<Array> {
        let (dtype, on_host) = (array.dtype, array.context_id().is_none());
        if let (Some(slice), Some(stream)) = (array.cuda_slice(), self.stream) {
            slice.check_ordering(stream, self.is_capturing)?;
        }
        self.has_gpu_buffers |= array.is_gpu_buffer();
        self.may_alias |= array.is_raw();
        if self.is_capturing {
            array.mark_captured();
        }
        let address = array.into_address(self.stream, &mut self.guards);
        Ok(Array { address, dtype, on_host })
    }

    /// Adds a `Buffer` that the optimizer owns, which needs no cudarc guard, and returns its address.
    pub fn register_internal(&mut self, array: ArrayRef<'_>) -> Address {
        self.has_gpu_buffers |= array.is_gpu_buffer();
        array.into_address(None, &mut Vec::new())
    }

    /// Runs `step`, ordered with the earlier and later uses of all registered arrays.
    pub fn run_ordered(&self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        self.stream.map_or(Ok(()), cuda::take_deferred_error)?;
        let Some(queue) = self.queue.filter(|_| self.has_gpu_buffers && !self.is_capturing) else {
            return step();
        };
        let (order, driver) = (&queue.gpu.get_resources()?.buffer_order, queue.gpu.enter()?);
        // SAFETY: the stream is live and of this GPU.
        unsafe { order.before_step(&driver, self.raw_stream) }?;
        step()?;
        // SAFETY: as above.
        unsafe { order.after_step(&driver, self.raw_stream) }.map_err(|error| {
            // SAFETY: as above. Without an event after the step, it must complete before any buffer
            // is read.
            let _ = unsafe { driver.synchronize_stream(self.raw_stream) };
            error.interrupted()
        })
    }
}
