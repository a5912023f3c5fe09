//! Distributes the tiles of a CPU pass over threads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, ops::Range, sync::Arc};

use super::simd::{Isa, Simd};
use super::thread_pool::ThreadPool;
use crate::{error::Result, kernel_abi::TensorDescriptor, plan::TILE};

/// The bounds on the tiles per task: enough for the hardware prefetcher to take effect, and few
/// enough to balance the load.
const TASK_TILES: Range<u64> = 4..256;

/// An instruction set and the threads to run it on.
pub struct Cpu {
    simd: Simd,
    pub(super) isa: Isa,
    pool: Arc<dyn ThreadPool>,
}

/// How a pass is divided into tasks.
pub(super) struct Scheduling {
    /// Fewer elements than this take no longer than waking a thread.
    pub min_elements_per_thread: u64,
    /// Whether the tasks are in descending order of tiles.
    pub is_reversed: bool,
}

/// Yields disjoint ranges of tiles to any number of threads.
pub(super) struct TaskQueue {
    tiles: Range<u64>,
    task_tiles: u64,
    is_reversed: bool,
    claimed_tiles: AtomicU64,
}

impl TaskQueue {
    pub fn pop(&self) -> Option<Range<u64>> {
        let Range { start, end } = self.tiles;
        let low = self.claimed_tiles.fetch_add(self.task_tiles, Ordering::Relaxed);
        let high = (low + self.task_tiles).min(end - start);
        (low < high).then(|| match self.is_reversed {
            false => start + low..start + high,
            true => end - high..end - low,
        })
    }
}

impl Cpu {
    pub fn new(simd: Simd, pool: Arc<dyn ThreadPool>) -> Result<Self> {
        Ok(Self { simd, isa: Isa::new(simd)?, pool })
    }

    /// Runs `worker` on as many threads as the size of `tiles` justifies. It must drain the queue.
    pub(super) fn parallel_for(
        &self,
        descriptors: &[TensorDescriptor],
        tiles: Range<u64>,
        Scheduling { min_elements_per_thread, is_reversed }: Scheduling,
        worker: impl Fn(&TaskQueue) + Sync,
    ) {
        let tile_count = tiles.end - tiles.start;
        // The tiles of small tensors are mostly empty.
        let elements = descriptors.iter().map(|tensor| tensor.len).sum::<u64>();
        let threads = match elements.min(tile_count * TILE) / min_elements_per_thread {
            0 | 1 => 1,
            max_threads => max_threads.min(self.pool.threads().max(1) as u64),
        };
        let task_tiles = (tile_count / (threads * 16)).clamp(TASK_TILES.start, TASK_TILES.end);
        let tasks = TaskQueue { tiles, task_tiles, is_reversed, claimed_tiles: AtomicU64::new(0) };
        if threads > 1 {
            self.pool.broadcast(threads as usize, &|| worker(&tasks));
        }
        if tasks.claimed_tiles.load(Ordering::Relaxed) < tile_count {
            worker(&tasks);
        }
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.pool.threads();
        write!(f, "CPU ({}, {threads} thread{})", self.simd, if threads == 1 { "" } else { "s" })
    }
}
