//! Streams arrays from a device through the CPU and back, in a bounded amount of pinned memory.
//!
//! The tile range is partitioned into batches, across tensor boundaries, and each batch passes
//! through one slot of a ring buffer:
//!
//! ```text
//! downloads   | batch 1 | batch 2 | batch 3 |
//! CPU                   | batch 1 | batch 2 | batch 3 |
//! uploads                         | batch 1 | batch 2 | batch 3 |
//! ```
//!
//! Four waits order the stages. They are numbered below, and tests show that each is needed.

use std::{array, ops::Range};

use super::transfers::{BUFFERS, Direction, MARKS, Piece, Transfers, Waiter};
use crate::address::Address;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel_abi::TensorDescriptor;
use crate::plan::{TILE, element_ranges};
use crate::tuning::Tuning;

/// One slot per pipeline stage, plus one so that a briefly slow stage does not stall the others.
const SLOT_COUNT: usize = MARKS / 2;

// The index of each operand's staging buffer.
const WEIGHT: usize = 0;
const GRAD: usize = 1;
const COPY: usize = 2;

/// One traversal of `tiles`. Each index range selects the descriptors whose operand is on the device.
pub struct Pass<'a> {
    pub descriptors: &'a [TensorDescriptor],
    pub tiles: Range<u64>,
    /// Copied device-to-host and back.
    pub weights: Range<usize>,
    /// Copied device-to-host.
    pub grads: Range<usize>,
    /// Copied host-to-device, for the tensors that have a 16-bit copy.
    pub copies: Range<usize>,
}

/// The part of a pass that is staged in host memory.
pub struct Batch<'a> {
    /// The index of `descriptors[0]` in the pass.
    pub first_index: usize,
    /// Descriptors whose addresses point to host memory, valid only for the elements in `tiles`.
    pub descriptors: &'a [TensorDescriptor],
    pub tiles: Range<u64>,
}

impl Pass<'_> {
    /// The address and the element size of `operand` of descriptor `index`, if it is on the device.
    fn device_array(&self, index: usize, operand: usize) -> Option<(u64, u64)> {
        let descriptor = &self.descriptors[index];
        let (on_device, address, dtype) = match operand {
            WEIGHT => (&self.weights, descriptor.weight, descriptor.weight_type),
            GRAD => (&self.grads, descriptor.grad, descriptor.grad_type),
            _ => (&self.copies, descriptor.copy, descriptor.copy_type),
        };
        let size = || DType::from_code(dtype).size() as u64;
        (address != 0 && on_device.contains(&index)).then(|| (address, size()))
    }
}

pub struct Ring<T: Transfers + ?Sized> {
    max_slot_tiles: u64,
    /// The address and the byte size of each staging buffer. Each is divided among all slots.
    buffers: [(Address, u64); BUFFERS],
    layout: SlotLayout,
    regions: Vec<Piece>,
    descriptors: Vec<TensorDescriptor>,
    pub transfers: Box<T>,
}

/// How the staging buffers are divided into slots for one pass.
#[derive(Clone, Copy, Default)]
struct SlotLayout {
    /// Tiles per slot.
    tiles: u64,
    /// Each buffer's address, and the bytes that it reserves per element.
    buffers: [(u64, u64); BUFFERS],
}

impl SlotLayout {
    fn batch_tiles(&self, pass: &Pass<'_>, batch: usize) -> Range<u64> {
        let start = pass.tiles.start + batch as u64 * self.tiles;
        start..pass.tiles.end.min(start + self.tiles)
    }

    /// Yields each descriptor index in `batch`, with the copy region of each operand on the device.
    fn copy_regions(
        self,
        pass: &Pass<'_>,
        batch: usize,
    ) -> impl Iterator<Item = (usize, [Option<Piece>; BUFFERS])> {
        let (tiles, slot) = (self.batch_tiles(pass, batch), (batch % SLOT_COUNT) as u64);
        element_ranges(pass.descriptors, tiles.clone()).map(move |(index, elements)| {
            let first = pass.descriptors[index].first_tile * TILE + elements.start;
            let position = slot * self.tiles * TILE + (first - tiles.start * TILE);
            let region = |operand: usize| {
                let ((array, size), (buffer, element_bytes)) =
                    (pass.device_array(index, operand)?, self.buffers[operand]);
                Some(Piece {
                    device: (array + elements.start * size) as Address,
                    host: (buffer + position * element_bytes) as Address,
                    bytes: ((elements.end - elements.start) * size) as usize,
                })
            };
            (index, array::from_fn(region))
        })
    }
}

fn event_index(direction: Direction, batch: usize) -> usize {
    direction as usize * SLOT_COUNT + batch % SLOT_COUNT
}

impl<T: Transfers + ?Sized> Ring<T> {
    pub fn new(transfers: Box<T>, tuning: Tuning) -> Self {
        Self {
            max_slot_tiles: tuning.offload_tiles.into(),
            buffers: Default::default(),
            layout: SlotLayout::default(),
            regions: Vec::new(),
            descriptors: Vec::new(),
            transfers,
        }
    }

    /// Allocates the pinned memory for `pass`. A step calls this while it can still fail cleanly.
    pub fn reserve(&mut self, pass: &Pass<'_>) -> Result<()> {
        // Small models get small slots, with enough batches to overlap the stages. The size is a
        // power of two because torch's pinned allocator would round any other size up to one.
        let slot_tiles = (pass.tiles.end - pass.tiles.start).div_ceil(2 * SLOT_COUNT as u64);
        self.layout.tiles = slot_tiles.next_power_of_two().min(self.max_slot_tiles);
        for (operand, indices) in [&pass.weights, &pass.grads, &pass.copies].into_iter().enumerate()
        {
            let sizes =
                indices.clone().filter_map(|index| Some(pass.device_array(index, operand)?.1));
            let element_bytes = sizes.max().unwrap_or(0);
            let bytes = SLOT_COUNT as u64 * self.layout.tiles * TILE * element_bytes;
            if bytes > self.buffers[operand].1 {
                if self.buffers[operand].1 != 0 {
                    self.transfers.drain();
                }
                self.buffers[operand] = (0, 0);
                self.buffers[operand] = (self.transfers.pin(operand, bytes as usize)?, bytes);
            }
            self.layout.buffers[operand] = (self.buffers[operand].0 as u64, element_bytes);
        }
        Ok(())
    }

    /// Wait 1: the gradients are written, and the last step's uploads have completed.
    pub fn synchronize(&mut self) -> Result<()> {
        self.transfers.synchronize()
    }

    /// Calls `process` on each batch of `pass`. On return the downloads have completed. With
    /// `is_written`, the uploads of each descriptor for which it is true are queued, ahead of the
    /// caller's next work.
    ///
    /// # Safety
    ///
    /// The descriptors' addresses must be valid. Since [`synchronize`](Self::synchronize), nothing
    /// may have been queued on the ring or on their arrays, except passes without uploads.
    pub unsafe fn run(
        &mut self,
        pass: &Pass<'_>,
        is_written: Option<&dyn Fn(usize) -> bool>,
        process: impl FnMut(Batch<'_>),
    ) -> Result<()> {
        if pass.tiles.is_empty() {
            return Ok(());
        }
        self.reserve(pass)?;
        self.run_batches(pass, is_written, process).inspect_err(|_| self.transfers.drain())
    }

    fn run_batches(
        &mut self,
        pass: &Pass<'_>,
        is_written: Option<&dyn Fn(usize) -> bool>,
        mut process: impl FnMut(Batch<'_>),
    ) -> Result<()> {
        let batch_count = (pass.tiles.end - pass.tiles.start).div_ceil(self.layout.tiles) as usize;
        for batch in 0..batch_count.min(SLOT_COUNT) {
            self.queue_copies(Direction::Download, pass, batch, |_| true)?;
        }
        for batch in 0..batch_count {
            let first = self.stage_descriptors(pass, batch);
            // Wait 2: the batch's download has completed.
            self.transfers.wait(Waiter::Host, event_index(Direction::Download, batch))?;
            let tiles = self.layout.batch_tiles(pass, batch);
            process(Batch { first_index: first, descriptors: &self.descriptors, tiles });
            if let Some(is_written) = is_written {
                self.queue_copies(Direction::Upload, pass, batch, is_written)?;
            }
            if batch + SLOT_COUNT < batch_count {
                if is_written.is_some() {
                    // Wait 3: the upload of the slot's previous batch has completed.
                    self.transfers
                        .wait(Waiter::Downloads, event_index(Direction::Upload, batch))?;
                }
                self.queue_copies(Direction::Download, pass, batch + SLOT_COUNT, |_| true)?;
            }
        }
        if is_written.is_some() {
            // Wait 4: the caller's next work sees the new weights.
            self.transfers.wait(Waiter::Caller, event_index(Direction::Upload, batch_count - 1))?;
        }
        Ok(())
    }

    fn queue_copies(
        &mut self,
        direction: Direction,
        pass: &Pass<'_>,
        batch: usize,
        is_included: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let other = if direction == Direction::Download { GRAD } else { COPY };
        let tensors =
            self.layout.copy_regions(pass, batch).filter(|(index, _)| is_included(*index));
        self.regions.clear();
        self.regions
            .extend(tensors.flat_map(|(_, regions)| [regions[WEIGHT], regions[other]]).flatten());
        self.transfers.copy(direction, &self.regions, event_index(direction, batch))
    }

    /// Fills `self.descriptors` with those of `batch`, redirected to its slot. Returns the index of
    /// the first.
    fn stage_descriptors(&mut self, pass: &Pass<'_>, batch: usize) -> usize {
        let mut regions = self.layout.copy_regions(pass, batch).peekable();
        let first = regions.peek().expect("a batch is never empty").0;
        self.descriptors.clear();
        for (index, regions) in regions {
            // Empty tensors have no region, but keep their entry so that indices stay aligned.
            self.descriptors
                .extend_from_slice(&pass.descriptors[first + self.descriptors.len()..=index]);
            let TensorDescriptor { weight, grad, copy, .. } = &mut self.descriptors[index - first];
            for (array, region) in [weight, grad, copy].into_iter().zip(regions) {
                if let Some(Piece { device, host, .. }) = region {
                    // The address that element 0 would have if the entire array were staged like
                    // this region.
                    *array = (host as u64).wrapping_sub(device as u64 - *array);
                }
            }
        }
        first
    }
}

impl<T: Transfers + ?Sized> Drop for Ring<T> {
    /// Waits for the copies, before their sources or destinations are freed.
    fn drop(&mut self) {
        self.transfers.drain();
    }
}
