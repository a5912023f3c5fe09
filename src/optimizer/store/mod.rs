//! Allocates and owns an optimizer's state.

mod relocate;

use std::sync::Arc;

use crate::memory::{self, ALIGNMENT, Arena, MemoryKind, Snapshot};
use crate::state::{Format, Layout, Slot};
use crate::{address::Address, error::Result, gpu::Gpu, options::Offload};

const OFFLOAD_MODES: [Offload; 3] = [Offload::None, Offload::Cpu, Offload::Mapped];

/// The maximum size of an allocation that tensors share. Freeing part of one relocates the other arrays,
/// so this bounds the time and memory of that copy. A driver may round each allocation up to 2 MiB.
const MAX_SHARED_BYTES: usize = 128 << 20;

/// The state of any number of tensors. Every access uses the layout that an array was allocated
/// with, so a change of options cannot cause an out-of-bounds access.
pub struct Store {
    gpu: Option<Arc<Gpu>>,
    /// One per offload mode.
    arenas: [Arena; OFFLOAD_MODES.len()],
    states: Vec<TensorState>,
}

/// The allocated fields of one tensor. An absent field is equivalent to zeros.
#[derive(Clone, Copy)]
struct TensorState {
    layout: Layout,
    addresses: [Address; Slot::COUNT],
}

/// The undo record of [`Store::allocate`], for [`Store::roll_back`].
pub struct Rollback {
    snapshots: [Snapshot; OFFLOAD_MODES.len()],
    previous_states: Vec<(usize, TensorState)>,
}

impl Store {
    pub fn new(gpu: Option<&Arc<Gpu>>) -> Self {
        Self { gpu: gpu.cloned(), arenas: Default::default(), states: Vec::new() }
    }

    /// Appends a tensor of `len` elements, with no state.
    pub fn push(&mut self, len: usize) {
        self.states
            .push(TensorState { layout: Layout::empty(len, Offload::None), addresses: [0; _] });
    }

    /// The allocated fields of tensor `index`.
    #[inline(always)]
    pub fn layout(&self, index: usize) -> &Layout {
        &self.states[index].layout
    }

    pub fn has_state(&self, index: usize) -> bool {
        self.layout(index).slots().next().is_some()
    }

    /// The address of each field, or 0 for an absent one.
    #[inline(always)]
    pub fn addresses(&self, index: usize) -> [Address; Slot::COUNT] {
        self.states[index].addresses
    }

    /// Allocates, zero-initialized, the fields in `layouts` that each tensor lacks. They share a
    /// few large allocations. After an error nothing has changed.
    ///
    /// # Panics
    ///
    /// If a tensor already has one of those fields in another format or offload mode.
    pub fn allocate(
        &mut self,
        layouts: impl IntoIterator<Item = (usize, Layout)>,
    ) -> Result<Rollback> {
        let mut rollback = Rollback {
            snapshots: self.arenas.each_ref().map(Arena::snapshot),
            previous_states: Vec::new(),
        };
        let mut missing = Vec::new();
        for (index, required) in layouts {
            let mut layout = *self.layout(index);
            if !self.has_state(index) {
                layout = layout.with_offload(required.offload());
            }
            for (slot, format) in required.slots() {
                if layout.format(slot).is_none() {
                    layout.set(slot, Some(format));
                    missing.push((index, slot));
                }
                assert_eq!(layout.format(slot), Some(format), "only `convert` changes a format");
                assert_eq!(layout.offload(), required.offload(), "only `convert` moves state");
            }
            if layout != *self.layout(index) {
                rollback.previous_states.push((index, self.states[index]));
                self.states[index].layout = layout;
            }
        }
        for offload in OFFLOAD_MODES {
            if let Err(error) = self.allocate_fields(offload, &missing) {
                self.roll_back(rollback);
                return Err(error);
            }
        }
        Ok(rollback)
    }

    /// Undoes the last [`allocate`](Self::allocate). None of its arrays may have been written.
    pub fn roll_back(&mut self, Rollback { snapshots, previous_states }: Rollback) {
        previous_states.into_iter().rev().for_each(|(index, state)| self.states[index] = state);
        self.arenas.iter_mut().zip(snapshots).for_each(|(arena, snapshot)| arena.rewind(snapshot));
    }

    /// Copies from the allocated field `slot` of tensor `index`, starting at byte `offset`.
    ///
    /// # Safety
    ///
    /// No queued work may write the field.
    pub unsafe fn read(
        &self,
        index: usize,
        slot: Slot,
        offset: usize,
        destination: &mut [u8],
    ) -> Result<()> {
        let (gpu, source) = self.locate(&self.states[index], slot, offset, destination.len());
        // SAFETY: `locate` checked the bounds, and the caller guarantees that the field is not written.
        unsafe { memory::read(gpu, destination, source) }
    }

    /// Copies to the allocated field `slot` of tensor `index`, starting at byte `offset`.
    ///
    /// # Safety
    ///
    /// No queued work may use the field.
    pub unsafe fn write(
        &mut self,
        index: usize,
        slot: Slot,
        offset: usize,
        source: &[u8],
    ) -> Result<()> {
        let (gpu, destination) = self.locate(&self.states[index], slot, offset, source.len());
        // SAFETY: `locate` checked the bounds, and the caller guarantees that the field is unused.
        unsafe { memory::write(gpu, destination, source) }
    }

    /// The total size of its allocations.
    pub fn allocated_bytes(&self) -> usize {
        self.arenas.iter().flat_map(Arena::chunks).map(|chunk| chunk.len()).sum()
    }

    /// Checks a byte range of the field `slot`. Returns the GPU that holds it, if any, and its address.
    fn locate(
        &self,
        TensorState { layout, addresses }: &TensorState,
        slot: Slot,
        offset: usize,
        bytes: usize,
    ) -> (Option<&Arc<Gpu>>, Address) {
        assert!(layout.format(slot).is_some() && offset + bytes <= layout.bytes(slot));
        let gpu = self.gpu.as_ref().filter(|_| layout.offload() == Offload::None);
        (gpu, addresses[slot as usize] + offset)
    }

    /// Allocates those of `fields` whose offload mode is `offload`. Each tensor's are in one allocation.
    fn allocate_fields(&mut self, offload: Offload, fields: &[(usize, Slot)]) -> Result<()> {
        let (mut batch, mut shared_bytes) = (Vec::new(), 0usize);
        for tensor_fields in fields.chunk_by(|a, b| a.0 == b.0) {
            let layout = *self.layout(tensor_fields[0].0);
            if layout.offload() != offload {
                continue;
            }
            let sizes = tensor_fields.iter().map(|&(_, slot)| padded_bytes(&layout, slot));
            let bytes = sizes.fold(0, usize::saturating_add);
            if shared_bytes.saturating_add(bytes) > MAX_SHARED_BYTES {
                self.allocate_shared(offload, &mut batch)?;
                shared_bytes = 0;
            }
            batch.extend_from_slice(tensor_fields);
            shared_bytes += bytes;
        }
        self.allocate_shared(offload, &mut batch)
    }

    /// Puts `fields` in one allocation, and drains the list.
    fn allocate_shared(&mut self, offload: Offload, fields: &mut Vec<(usize, Slot)>) -> Result<()> {
        if fields.is_empty() {
            return Ok(());
        }
        // Step counts are adjacent, so that advancing them touches few cache lines. They go last,
        // which keeps the other fields aligned.
        fields.sort_by_key(|&(index, slot)| self.layout(index).format(slot) == Some(Format::Count));
        let sizes = fields.iter().map(|&(index, slot)| padded_bytes(self.layout(index), slot));
        let bytes = sizes.fold(0, usize::saturating_add);
        let mut address = self.arenas[offload as usize]
            .zeros(MemoryKind::for_state(self.gpu.as_ref(), offload), bytes)?;
        for (index, slot) in fields.drain(..) {
            self.states[index].addresses[slot as usize] = address;
            address += padded_bytes(self.layout(index), slot);
        }
        Ok(())
    }
}

/// The size of the field `slot`, including its alignment padding.
fn padded_bytes(layout: &Layout, slot: Slot) -> usize {
    match layout.format(slot) {
        Some(Format::Count) => layout.bytes(slot),
        _ => layout.bytes(slot).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX),
    }
}
