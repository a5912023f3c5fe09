//! A bump allocator of zero-initialized host or GPU memory.

use std::{ops::Range, sync::Arc};

use super::host::{ALIGNMENT, Pages};
use crate::gpu::{DriverResource, Gpu};
use crate::{address::Address, error::Result, options::Offload};

/// The minimum chunk size, so that small tensors that are initialized one by one share allocations.
pub const MIN_CHUNK_BYTES: usize = 1 << 18;

#[derive(Clone, Copy)]
pub enum MemoryKind<'a> {
    Host,
    Gpu(&'a Gpu),
    /// Pinned host memory that the GPU's kernels can access at the same address.
    Pinned(&'a Gpu),
}

impl<'a> MemoryKind<'a> {
    /// The kind of memory that holds state under `offload`. `gpu` is `None` for a CPU device.
    pub fn for_state(gpu: Option<&'a Arc<Gpu>>, offload: Offload) -> Self {
        match (gpu, offload) {
            (None, _) | (_, Offload::Cpu) => Self::Host,
            (Some(gpu), Offload::None) => Self::Gpu(gpu),
            (Some(gpu), Offload::Mapped) => Self::Pinned(gpu),
        }
    }
}

/// Allocates zero-initialized memory of one kind, which lives until its chunk is freed or the arena
/// is dropped.
///
/// It does not synchronize, so its owner must wait for queued steps before it frees anything.
#[derive(Default)]
pub struct Arena {
    /// Each chunk's address range, and the object whose drop frees it.
    chunks: Vec<(Range<Address>, Allocation)>,
    unused: Range<Address>,
}

#[expect(dead_code, reason = "the fields are only dropped")]
enum Allocation {
    Host(Pages),
    Driver(DriverResource),
}

/// The state of an [`Arena`], for [`Arena::rewind`].
pub struct Snapshot {
    chunk_count: usize,
    unused: Range<Address>,
}

impl Arena {
    /// Allocates `bytes`, rounded up to [`ALIGNMENT`]. `kind` must be the same in every call.
    pub fn zeros(&mut self, kind: MemoryKind<'_>, bytes: usize) -> Result<Address> {
        let bytes = bytes.max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        if bytes <= self.unused.len() {
            self.unused.start += bytes;
            return Ok(self.unused.start - bytes);
        }
        let size = bytes.max(MIN_CHUNK_BYTES);
        let from_host = |pages: Pages| (pages.address, Allocation::Host(pages));
        let from_driver = |memory: DriverResource| (*memory, Allocation::Driver(memory));
        let (start, allocation) = match kind {
            MemoryKind::Host => from_host(Pages::zeros(size)?),
            MemoryKind::Gpu(gpu) => from_driver(gpu.allocate_zeroed(size)?),
            MemoryKind::Pinned(gpu) => from_driver(gpu.allocate_pinned(size)?),
        };
        self.chunks.push((start..start + size, allocation));
        if MIN_CHUNK_BYTES.saturating_sub(bytes) > self.unused.len() {
            self.unused = start + bytes..start + MIN_CHUNK_BYTES;
        }
        Ok(start)
    }

    /// The address range of each chunk.
    pub fn chunks(&self) -> impl Iterator<Item = Range<Address>> {
        self.chunks.iter().map(|(range, _)| range.clone())
    }

    /// Frees `chunk`, which invalidates earlier snapshots.
    pub fn free(&mut self, chunk: &Range<Address>) {
        self.chunks.retain(|(range, _)| range.start != chunk.start);
        if chunk.contains(&self.unused.start) {
            self.unused = 0..0;
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { chunk_count: self.chunks.len(), unused: self.unused.clone() }
    }

    /// Frees everything allocated since the snapshot. None of that memory may have been written.
    pub fn rewind(&mut self, Snapshot { chunk_count, unused }: Snapshot) {
        self.chunks.truncate(chunk_count);
        self.unused = unused;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    #[test]
    fn small_requests_share_a_chunk_and_a_rewind_frees_later_ones() {
        let mut arena = Arena::default();
        let first = arena.zeros(MemoryKind::Host, 8).unwrap();
        let snapshot = arena.snapshot();
        arena.zeros(MemoryKind::Host, 2 * MIN_CHUNK_BYTES).unwrap();
        assert_eq!(arena.zeros(MemoryKind::Host, 1).unwrap(), first + ALIGNMENT);
        assert_eq!(arena.chunks.len(), 2);
        arena.rewind(snapshot);
        assert_eq!(arena.zeros(MemoryKind::Host, 0).unwrap(), first + ALIGNMENT);
        assert_eq!(arena.chunks.len(), 1);
        let result = arena.zeros(MemoryKind::Host, usize::MAX);
        assert!(matches!(result, Err(Error::OutOfMemory { .. })));
    }
}
