//! Zeroes, converts, compacts and frees allocated state.

use std::ops::Range;

use super::{OFFLOAD_MODES, Store, TensorState, padded_bytes};
use crate::memory::{self, MIN_CHUNK_BYTES};
use crate::state::{Layout, Slot};
use crate::{address::Address, error::Result};

/// The size of the host buffer that copies are staged through.
const STAGING_BYTES: usize = 1 << 22;

/// An allocation is compacted once 1/8 of it is unused, so that freeing its tensors one by one
/// copies each only a few times.
const COMPACTION_DIVISOR: usize = 8;

impl Store {
    /// Fills the allocated field `slot` of tensor `index` with zeros.
    ///
    /// # Safety
    ///
    /// No queued work may use the field.
    pub unsafe fn zero(&mut self, index: usize, slot: Slot) -> Result<()> {
        let bytes = self.layout(index).bytes(slot);
        let zeros = memory::allocate_zeroed(bytes.min(STAGING_BYTES))?;
        // SAFETY: the caller guarantees that the field is unused.
        copy_ranges(bytes)
            .try_for_each(|(offset, len)| unsafe { self.write(index, slot, offset, &zeros[..len]) })
    }

    /// Frees the fields of these tensors that `keep` does not accept. Any other array may be relocated.
    ///
    /// # Safety
    ///
    /// No queued work may use the store, and no later work may use its old addresses.
    pub unsafe fn retain(&mut self, indices: &[usize], keep: impl Fn(Slot) -> bool) {
        indices.iter().for_each(|&index| self.states[index].retain(&keep));
        // SAFETY: the preconditions are the same.
        unsafe { self.compact() };
    }

    /// Converts each tensor's state to exactly its new layout. Any array may be relocated. After an
    /// error nothing has changed.
    ///
    /// # Safety
    ///
    /// As for [`retain`](Self::retain).
    pub unsafe fn convert(&mut self, layouts: &[(usize, Layout)]) -> Result<()> {
        let is_reusable = |old: &TensorState, new: &Layout, slot| {
            (old.layout.format(slot), old.layout.offload()) == (new.format(slot), new.offload())
        };
        // SAFETY: the preconditions are the same.
        unsafe {
            self.rebuild(layouts, is_reusable)?;
            self.compact();
        }
        Ok(())
    }

    /// Frees unused allocations, and relocates the arrays of fragmented ones.
    ///
    /// # Safety
    ///
    /// As for [`retain`](Self::retain).
    unsafe fn compact(&mut self) {
        self.free_unused();
        for Usage { chunk, bytes, mut tensors, .. } in self.usage() {
            if chunk.len() - bytes >= MIN_CHUNK_BYTES.max(chunk.len() / COMPACTION_DIVISOR) {
                tensors.dedup();
                let layouts: Vec<_> =
                    tensors.iter().map(|&index| (index, *self.layout(index))).collect();
                let is_reusable = |old: &TensorState, _: &Layout, slot| {
                    !chunk.contains(&old.addresses[slot as usize])
                };
                // SAFETY: the preconditions are the same. If allocation fails, the arrays stay
                // valid where they are, and the next call retries.
                let _ = unsafe { self.rebuild(&layouts, is_reusable) };
            }
        }
    }

    /// Gives each tensor its layout, and reallocates the fields that `is_reusable` does not accept.
    ///
    /// # Safety
    ///
    /// As for [`retain`](Self::retain).
    unsafe fn rebuild(
        &mut self,
        layouts: &[(usize, Layout)],
        is_reusable: impl Fn(&TensorState, &Layout, Slot) -> bool,
    ) -> Result<()> {
        let old: Vec<_> = layouts.iter().map(|&(index, _)| self.states[index]).collect();
        for ((index, new), old) in layouts.iter().zip(&old) {
            self.states[*index].retain(|slot| is_reusable(old, new, slot));
        }
        let result = self.allocate(layouts.iter().copied()).and_then(|_| {
            layouts.iter().zip(&old).try_for_each(|((index, new), old)| {
                let mut moved = new.slots().filter(|&(slot, _)| !is_reusable(old, new, slot));
                // SAFETY: no queued work uses the store, and the arrays of `old` are not freed yet.
                moved.try_for_each(|(slot, _)| unsafe { self.copy_field(old, *index, slot) })
            })
        });
        if result.is_err() {
            layouts.iter().zip(old).for_each(|(&(index, _), old)| self.states[index] = old);
        }
        self.free_unused();
        result
    }

    /// Copies the field `slot` from `old`, if it was present, converting its format if needed.
    ///
    /// # Safety
    ///
    /// The arrays of `old` must still be allocated, and no queued work may use the store.
    unsafe fn copy_field(&mut self, old: &TensorState, index: usize, slot: Slot) -> Result<()> {
        let formats = old.layout.format(slot).zip(self.layout(index).format(slot));
        let Some((old_format, new_format)) = formats else { return Ok(()) };
        let bytes = old.layout.bytes(slot);
        let (gpu, source) = self.locate(old, slot, 0, bytes);
        let gpu = gpu.cloned();
        let buffer_bytes = if old_format == new_format { bytes.min(STAGING_BYTES) } else { bytes };
        let mut buffer = memory::allocate_zeroed(buffer_bytes)?;
        // SAFETY: the caller guarantees that both arrays are allocated and unused.
        unsafe {
            if old_format != new_format {
                memory::read(gpu.as_ref(), &mut buffer, source)?;
                let values = old_format.decode(&buffer, old.layout.len())?;
                return self.write(index, slot, 0, &new_format.encode(&values)?);
            }
            copy_ranges(bytes).try_for_each(|(offset, len)| {
                memory::read(gpu.as_ref(), &mut buffer[..len], source + offset)?;
                self.write(index, slot, offset, &buffer[..len])
            })
        }
    }

    fn free_unused(&mut self) {
        for Usage { arena, chunk, .. } in self.usage().into_iter().filter(|usage| usage.bytes == 0)
        {
            self.arenas[arena].free(&chunk);
        }
    }

    fn usage(&self) -> Vec<Usage> {
        let unused = |arena, chunk| Usage { arena, chunk, bytes: 0, tensors: Vec::new() };
        let chunks = (0..OFFLOAD_MODES.len())
            .flat_map(|arena| self.arenas[arena].chunks().map(move |chunk| unused(arena, chunk)));
        let mut usage: Vec<_> = chunks.collect();
        usage.sort_by_key(|usage| (usage.arena, usage.chunk.start));
        for (index, TensorState { layout, addresses }) in self.states.iter().enumerate() {
            // The address of an empty array may lie outside every allocation.
            for (slot, _) in layout.slots().filter(|&(slot, _)| layout.bytes(slot) > 0) {
                let key = (layout.offload() as usize, addresses[slot as usize]);
                let position =
                    usage.partition_point(|usage| (usage.arena, usage.chunk.start) <= key) - 1;
                usage[position].bytes += padded_bytes(layout, slot);
                usage[position].tensors.push(index);
            }
        }
        usage
    }
}

/// The contents of one allocation.
struct Usage {
    /// An index into `Store::arenas`.
    arena: usize,
    chunk: Range<Address>,
    bytes: usize,
    /// The tensor index of each array.
    tensors: Vec<usize>,
}

impl TensorState {
    fn retain(&mut self, keep: impl Fn(Slot) -> bool) {
        self.layout = self.layout.filter(&keep);
        for slot in Slot::ALL.into_iter().filter(|&slot| !keep(slot)) {
            self.addresses[slot as usize] = 0;
        }
    }
}

/// Yields the offset and length of each staged copy of an array of `bytes`.
fn copy_ranges(bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..bytes).step_by(STAGING_BYTES).map(move |offset| (offset, STAGING_BYTES.min(bytes - offset)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{dtype::DType, optimizer::store::MAX_SHARED_BYTES, options::Group};

    #[test]
    fn large_state_is_split_into_allocations_that_are_freed_separately() {
        // Two tensors fit in one allocation. Its pages are never touched, so they are not committed.
        let (len, mut store) = (MAX_SHARED_BYTES / 20, Store::new(None));
        let layout = Layout::of(&Group::default(), DType::F32, len);
        (0..5).for_each(|_| store.push(len));
        store.allocate((0..5).map(|index| (index, layout))).unwrap();
        let (before, addresses) = (store.allocated_bytes(), store.addresses(4));
        assert_eq!(store.usage().len(), 3);
        // SAFETY: there is no queued work.
        unsafe { store.retain(&[2, 3], |_| false) };
        assert!(before - store.allocated_bytes() >= 16 * len);
        assert_eq!((store.usage().len(), store.addresses(4)), (2, addresses));
    }
}
