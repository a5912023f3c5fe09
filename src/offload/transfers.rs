//! The device operations that offload needs: pinned memory, asynchronous copies and events.

use crate::{address::Address, error::Result};

/// Copies bytes between a device and the host. The crate schedules the copies and the waits.
///
/// Implement it to train on a device that the crate has no driver for, and pass it to
/// [`Stepper::with_transfers`](crate::multi_tensor::Stepper::with_transfers). The crate never
/// dereferences an address of that device, so any numbers work that keep its arrays disjoint and
/// aligned.
///
/// There are three queues, which may run concurrently: the caller's, one for downloads and one for
/// uploads. A `mark` is the index of an event that is recorded on one of the last two.
///
/// # Safety
///
/// Each method that succeeds must have the documented effect. The CPU relies on the waits to access
/// the pinned memory without data races.
pub unsafe trait Transfers: Send + Sync {
    /// Allocates `bytes` of host staging memory, aligned to 4 bytes. It replaces the earlier
    /// allocation of the index `buffer`, which is below [`BUFFERS`] and which no copy is using. It
    /// must stay valid until it is replaced or `self` is dropped.
    ///
    /// With the default [`Tuning`](crate::Tuning), `bytes` is a power of two.
    fn pin(&mut self, buffer: usize, bytes: usize) -> Result<Address>;

    /// Blocks until the caller's queue and all earlier copies have completed.
    fn synchronize(&mut self) -> Result<()>;

    /// Queues `pieces`, which may be empty, and then records the event `mark`, which is below [`MARKS`].
    fn copy(&mut self, direction: Direction, pieces: &[Piece], mark: usize) -> Result<()>;

    /// Makes `waiter` wait for the event `mark`.
    fn wait(&mut self, waiter: Waiter, mark: usize) -> Result<()>;

    /// Blocks until no copy is running. It is called after a failure, and before the drop.
    fn drain(&mut self);
}

/// The maximum number of pinned buffers.
pub const BUFFERS: usize = 3;

/// The number of events.
pub const MARKS: usize = 8;

/// The direction of a copy. Each direction has a separate queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the device to the host.
    Download,
    /// From the host to the device.
    Upload,
}

/// What waits for an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiter {
    /// The calling thread.
    Host,
    /// The downloads that are queued from now on.
    Downloads,
    /// The work that the caller queues from now on.
    Caller,
}

/// A copy region: consecutive elements of one array, and their location in pinned memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    /// The array's address in the step, plus this region's byte offset.
    pub device: Address,
    /// An address within a buffer from [`Transfers::pin`].
    pub host: Address,
    /// The size in bytes.
    pub bytes: usize,
}
