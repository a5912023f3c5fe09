//! RAII types for the current context and for driver resources.
//!
//! Any thread may be capturing a graph at any time, and no driver call reports whether one is. Two
//! rules keep the crate from invalidating such a capture:
//!
//! - Every driver call runs under a [`ContextGuard`], in the relaxed capture mode. That mode allows
//!   allocation, deallocation, and waits for streams and events that are outside the capture.
//! - Device synchronization invalidates a capture in every mode, so steps and drops wait only for the
//!   streams and events of their work. A driver's free may still block until the device is idle, but
//!   it does not invalidate captures.

use std::{io, ops::Deref, sync::Arc};

use super::driver::{CaptureMode, Driver, Handle, ResourceKind};
use crate::error::{Error, Result};

/// A driver whose device is current on this thread, in the relaxed capture mode.
///
/// Dropping it restores the previous mode and context, from which PyTorch derives its current device.
pub struct ContextGuard<'a> {
    driver: &'a Arc<dyn Driver>,
    previous_context: Option<Handle>,
    previous_mode: CaptureMode,
}

impl<'a> ContextGuard<'a> {
    pub(super) fn new(driver: &'a Arc<dyn Driver>) -> Result<Self> {
        let previous_context = driver.make_current()?;
        // Constructed before the next call, so that a failure there restores the context.
        let mut guard = Self { driver, previous_context, previous_mode: CaptureMode::RELAXED };
        guard.previous_mode = driver.exchange_capture_mode(CaptureMode::RELAXED)?;
        Ok(guard)
    }

    pub fn create_resource(&self, kind: ResourceKind) -> Result<DriverResource> {
        let handle = self.create(kind).map_err(|error| match (error, kind) {
            (Error::GpuOutOfMemory { call }, ResourceKind::Pinned(bytes)) => {
                let message = format!("the driver cannot pin that much memory ({call} failed)");
                let cause = io::Error::new(io::ErrorKind::OutOfMemory, message);
                Error::OutOfMemory { bytes, cause }
            }
            (error, _) => error,
        })?;
        Ok(DriverResource { handle, kind, driver: self.driver.clone() })
    }
}

impl Deref for ContextGuard<'_> {
    type Target = dyn Driver;

    fn deref(&self) -> &Self::Target {
        &**self.driver
    }
}

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        if self.previous_mode != CaptureMode::RELAXED {
            let _ = self.driver.exchange_capture_mode(self.previous_mode);
        }
        if let Some(context) = self.previous_context {
            let _ = self.driver.set_current(context);
        }
    }
}

/// A driver object that is destroyed on drop. It dereferences to its handle.
///
/// A stream or an event may be dropped while queued work uses it, because the driver lets that work
/// complete. The owner of memory or of a module must first wait for the crate's work on it.
pub struct DriverResource {
    handle: Handle,
    kind: ResourceKind,
    driver: Arc<dyn Driver>,
}

impl DriverResource {
    /// Blocks until this stream or event has completed.
    pub fn synchronize(&self) -> Result<()> {
        let driver = ContextGuard::new(&self.driver)?;
        // SAFETY: the handle is live, belongs to this device, and has the kind `self.kind`.
        unsafe {
            match self.kind {
                ResourceKind::Stream => driver.synchronize_stream(self.handle),
                ResourceKind::Event => driver.synchronize_event(self.handle),
                _ => unreachable!("only a stream or an event can be synchronized"),
            }
        }
    }
}

impl Deref for DriverResource {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for DriverResource {
    fn drop(&mut self) {
        // A failure here means that the context is lost, and its resources with it.
        let Ok(driver) = ContextGuard::new(&self.driver) else { return };
        // SAFETY: `self` is the handle's only owner. An owner of memory has waited for the steps and
        // copies that use it. The module drops with its `Gpu`, which each `Launcher` holds until it
        // has waited for its steps.
        let _ = unsafe { driver.destroy(self.kind, self.handle) };
    }
}
