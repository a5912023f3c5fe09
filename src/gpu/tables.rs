//! Uploads a plan's descriptors and groups to the device, asynchronously and only when they change.

use std::{ptr, slice};

use super::context::Gpu;
use super::driver::{Handle, ResourceKind};
use super::guard::{ContextGuard, DriverResource};
use crate::kernel_abi::{Coefficients, Hyperparameters, TensorDescriptor};
use crate::{error::Result, plan::Plan};

/// The number of uploads that the host can queue before it has to wait for the oldest.
const RING_SLOTS: usize = 4;

/// The device addresses of a step's tables.
#[derive(Clone, Copy, Default)]
pub struct TableAddresses {
    pub descriptors: u64,
    pub groups: u64,
    pub coefficients: u64,
}

/// Determines the layout of the tables: descriptors, groups and, only on the device, coefficients.
#[derive(Clone, Copy)]
struct Capacity {
    descriptors: usize,
    groups: usize,
}

impl Capacity {
    fn groups_offset(self) -> usize {
        self.descriptors * size_of::<TensorDescriptor>()
    }

    fn upload_bytes(self) -> usize {
        (self.groups_offset() + self.groups * size_of::<Hyperparameters>()).next_multiple_of(128)
    }

    fn device_bytes(self) -> usize {
        self.upload_bytes() + self.descriptors * size_of::<Coefficients>()
    }

    fn addresses(self, base: Handle) -> TableAddresses {
        let [descriptors, groups, coefficients] =
            [0, self.groups_offset(), self.upload_bytes()].map(|offset| (base + offset) as u64);
        TableAddresses { descriptors, groups, coefficients }
    }
}

/// # Safety
///
/// `T` must have no implicit padding, as is true of every struct in kernel_abi.h.
pub unsafe fn as_bytes<T>(values: &[T]) -> &[u8] {
    // SAFETY: without padding, every byte is initialized.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// Synchronously uploads immutable tables for a captured step.
pub fn upload_for_capture(gpu: &Gpu, plan: &Plan) -> Result<(DriverResource, TableAddresses)> {
    let capacity = Capacity { descriptors: plan.descriptors.len(), groups: plan.groups.len() };
    let memory = gpu.allocate_zeroed(capacity.device_bytes())?;
    let addresses = capacity.addresses(*memory);
    // SAFETY: `memory` is new and large enough, and both tables hold structs of kernel_abi.h.
    unsafe {
        gpu.write(addresses.descriptors as Handle, as_bytes(&plan.descriptors))?;
        gpu.write(addresses.groups as Handle, as_bytes(&plan.groups))?;
    }
    Ok((memory, addresses))
}

/// The tables of eager steps. Uploads overwrite them in stream order, from a ring of pinned slots.
///
/// The owner must wait for those steps before it drops the tables.
pub struct Tables {
    capacity: Capacity,
    device: DriverResource,
    pinned: DriverResource,
    /// For each slot, the event after its last upload, and whether that event has been recorded.
    slot_events: Vec<(DriverResource, bool)>,
    /// The slot whose upload is queued, but not yet followed by its event.
    unrecorded_slot: Option<usize>,
    next_slot: usize,
    /// The `Plan::version` and the groups that the device holds once the queued uploads complete.
    version: Option<u64>,
    groups: Vec<Hyperparameters>,
}

impl Tables {
    /// Allocates tables for `plan`, with spare capacity.
    pub fn new(driver: &ContextGuard<'_>, plan: &Plan) -> Result<Self> {
        let [descriptors, groups] =
            [plan.descriptors.len(), plan.groups.len()].map(|len| len + len / 8 + 64);
        let capacity = Capacity { descriptors, groups };
        let create = |kind| driver.create_resource(kind);
        let slot_events = (0..RING_SLOTS).map(|_| Ok((create(ResourceKind::Event)?, false)));
        Ok(Self {
            capacity,
            device: create(ResourceKind::Memory(capacity.device_bytes()))?,
            pinned: create(ResourceKind::Pinned(RING_SLOTS * capacity.upload_bytes()))?,
            slot_events: slot_events.collect::<Result<_>>()?,
            unrecorded_slot: None,
            next_slot: 0,
            version: None,
            groups: Vec::new(),
        })
    }

    pub fn has_capacity_for(&self, plan: &Plan) -> bool {
        let Capacity { descriptors, groups } = self.capacity;
        plan.descriptors.len() <= descriptors && plan.groups.len() <= groups
    }

    /// Queues an upload of each table that differs from the previous plan's.
    ///
    /// # Safety
    ///
    /// The tables must have capacity for `plan`. `stream` must be live, and ordered after all earlier
    /// work on these tables. Before the next call, either [`record_upload`](Self::record_upload) must
    /// succeed or `stream` must be synchronized.
    pub unsafe fn upload(
        &mut self,
        driver: &ContextGuard<'_>,
        plan: &Plan,
        stream: Handle,
    ) -> Result<TableAddresses> {
        let addresses = self.capacity.addresses(*self.device);
        // SAFETY: all three hold structs of kernel_abi.h.
        let (descriptors, groups, old_groups) = unsafe {
            (as_bytes(&plan.descriptors), as_bytes(&plan.groups), as_bytes(&self.groups))
        };
        let descriptors = if self.version == Some(plan.version) { &[] } else { descriptors };
        // Compare bytes, because 0.0 == -0.0.
        let groups = if groups == old_groups { &[] } else { groups };
        if descriptors.is_empty() && groups.is_empty() {
            return Ok(addresses);
        }

        // Invalidate the cached contents first, in case a call below fails.
        self.version = None;
        self.groups.clear();
        let slot = *self.pinned + self.next_slot * self.capacity.upload_bytes();
        let (event, is_recorded) = &self.slot_events[self.next_slot];
        self.unrecorded_slot = Some(self.next_slot);
        self.next_slot = (self.next_slot + 1) % RING_SLOTS;
        // SAFETY: after the wait, no upload reads the slot. It and the device can hold both tables.
        unsafe {
            if *is_recorded {
                driver.synchronize_event(**event)?;
            }
            for (offset, bytes) in [(0, descriptors), (self.capacity.groups_offset(), groups)] {
                if !bytes.is_empty() {
                    let staged = slot + offset;
                    ptr::copy_nonoverlapping(bytes.as_ptr(), staged as *mut u8, bytes.len());
                    driver.copy_h2d(*self.device + offset, staged, bytes.len(), stream)?;
                }
            }
        }
        self.version = Some(plan.version);
        self.groups.extend_from_slice(&plan.groups);
        Ok(addresses)
    }

    /// Records the event that releases the slot of this step's upload, if there was one.
    ///
    /// # Safety
    ///
    /// `stream` must be live, and ordered after that upload.
    pub unsafe fn record_upload(&mut self, driver: &ContextGuard, stream: Handle) -> Result<()> {
        if let Some(slot) = self.unrecorded_slot.take() {
            let (event, is_recorded) = &mut self.slot_events[slot];
            // SAFETY: the caller guarantees `stream`, and `self` owns the event.
            unsafe { driver.record_event(**event, stream) }?;
            *is_recorded = true;
        }
        Ok(())
    }
}
