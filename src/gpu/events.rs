//! The events that order steps across streams.

use std::sync::{Arc, Mutex};

use super::driver::{Handle, ResourceKind};
use super::guard::{ContextGuard, DriverResource};
use crate::error::Result;

/// An event that the host or any stream can wait for, whatever its recording stream does later.
///
/// HIP ties an event to the stream that last recorded it. Once that stream begins a capture, a host
/// wait for the event invalidates the capture, and a stream wait fails. Once the stream is destroyed,
/// a stream wait has no effect. So on HIP the event is recorded again on a private relay stream.
pub struct Fence {
    pub event: Arc<DriverResource>,
    relay: Option<DriverResource>,
}

impl Fence {
    pub fn new(driver: &ContextGuard<'_>, is_cuda: bool) -> Result<Self> {
        let relay = (!is_cuda).then(|| driver.create_resource(ResourceKind::Stream)).transpose()?;
        Ok(Self { event: Arc::new(driver.create_resource(ResourceKind::Event)?), relay })
    }

    /// Records the event after the work on `stream`. Returns the stream on which to record any other
    /// event for the same point.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this GPU, and must not be capturing.
    pub unsafe fn record(&self, driver: &ContextGuard<'_>, stream: Handle) -> Result<Handle> {
        // SAFETY: the caller guarantees `stream`, and `self` owns the other handles. A stream wait
        // binds to the preceding record, so the second record does not affect the relay's wait.
        unsafe {
            driver.record_event(**self.event, stream)?;
            let Some(relay) = &self.relay else { return Ok(stream) };
            driver.stream_wait_event(**relay, **self.event)?;
            driver.record_event(**self.event, **relay)?;
            Ok(**relay)
        }
    }
}

/// Serializes the steps that use a `Buffer`, on any streams, since a buffer has no stream.
///
/// It needs no [`Fence`]: on HIP those steps all run on the default stream, which can neither capture
/// nor be destroyed.
pub struct BufferOrder {
    /// Completes after every such step so far.
    pub event: DriverResource,
    /// Makes the two driver calls of [`after_step`](Self::after_step) atomic.
    record_lock: Mutex<()>,
}

impl BufferOrder {
    pub fn new(driver: &ContextGuard<'_>) -> Result<Self> {
        let event = driver.create_resource(ResourceKind::Event)?;
        Ok(Self { event, record_lock: Mutex::default() })
    }

    /// Makes `stream` wait for the earlier steps.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of this GPU.
    pub unsafe fn before_step(&self, driver: &ContextGuard<'_>, stream: Handle) -> Result<()> {
        // SAFETY: the caller guarantees `stream`, and `self` owns the event.
        unsafe { driver.stream_wait_event(stream, *self.event) }
    }

    /// Makes later steps wait for the work on `stream`.
    ///
    /// # Safety
    ///
    /// As for [`before_step`](Self::before_step).
    pub unsafe fn after_step(&self, driver: &ContextGuard<'_>, stream: Handle) -> Result<()> {
        // The result holds the lock even if it is poisoned.
        let _lock = self.record_lock.lock();
        // SAFETY: as in `before_step`.
        unsafe {
            // Wait again, so that the event still covers any step that another thread has queued since.
            self.before_step(driver, stream)?;
            driver.record_event(*self.event, stream)
        }
    }
}
