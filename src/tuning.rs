//! Launch and batch sizes for a GPU.

use crate::error::{Result, check_option};
use crate::kernel_abi::MAX_THREADS;

/// Launch and batch sizes for a GPU. Results are bitwise identical for all values.
///
/// Start from `Tuning::default()`, and pass it to [`Device::with_tuning`](crate::Device::with_tuning).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// Threads per block: 64, 128 or 256.
    pub block_threads: u32,
    /// The maximum grid size, in blocks per multiprocessor.
    pub blocks_per_multiprocessor: u32,
    /// Tiles of 2,048 elements in each of the four batches that [`Offload::Cpu`](crate::Offload::Cpu)
    /// stages in pinned memory. A tile takes 8 KiB in bf16, and at most 20 KiB.
    pub offload_tiles: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            block_threads: MAX_THREADS,
            // A large grid gives short chunks: 2% faster on an H100 than chunks of eight tiles.
            blocks_per_multiprocessor: 4096,
            // The fastest of 256 to 3,072, on an H100 with 16 host threads.
            offload_tiles: 512,
        }
    }
}

impl Tuning {
    pub(crate) fn validate(&self) -> Result<()> {
        let (threads, blocks) = (self.block_threads, self.blocks_per_multiprocessor);
        let is_valid_block = threads.is_power_of_two() && (64..=MAX_THREADS).contains(&threads);
        check_option(is_valid_block, "block_threads", "64, 128 or 256", threads)?;
        let is_valid_grid = (1..=4096).contains(&blocks);
        check_option(is_valid_grid, "blocks_per_multiprocessor", "1 to 4096", blocks)?;
        check_option(self.offload_tiles > 0, "offload_tiles", "at least 1", self.offload_tiles)
    }
}
