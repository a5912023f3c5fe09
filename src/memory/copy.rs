//! Synchronous copies between a host slice and an address on a GPU or the host.

use std::{ptr, sync::Arc};

use crate::{address::Address, error::Result, gpu::Gpu};

/// Copies from `source`, which is on `gpu`, or on the host if that is `None`.
///
/// # Safety
///
/// `source` must be valid for `destination.len()` bytes, and nothing may write them during the call,
/// including queued work.
pub unsafe fn read(gpu: Option<&Arc<Gpu>>, destination: &mut [u8], source: Address) -> Result<()> {
    let (pointer, len) = (destination.as_mut_ptr(), destination.len());
    // SAFETY: the caller guarantees that `source` is readable.
    unsafe {
        match gpu {
            Some(gpu) => gpu.read(destination, source)?,
            None => ptr::copy(ptr::with_exposed_provenance(source), pointer, len),
        }
    }
    Ok(())
}

/// Copies to `destination`, which is on `gpu`, or on the host if that is `None`.
///
/// # Safety
///
/// `destination` must be valid for `source.len()` bytes, and nothing may access them during the call,
/// including queued work.
pub unsafe fn write(gpu: Option<&Arc<Gpu>>, destination: Address, source: &[u8]) -> Result<()> {
    let host_destination = ptr::with_exposed_provenance_mut(destination);
    // SAFETY: the caller guarantees that `destination` is writable.
    unsafe {
        match gpu {
            Some(gpu) => gpu.write(destination, source)?,
            None => ptr::copy(source.as_ptr(), host_destination, source.len()),
        }
    }
    Ok(())
}
