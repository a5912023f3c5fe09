//! The device buffers that `max_tensor_norm` needs.

use std::sync::Arc;

use crate::memory::{self, Arena, MemoryKind};
use crate::multi_tensor::{Address, SUM_WORDS, TensorNorms};
use crate::{error::Result, gpu::Gpu};

const SUM_BYTES: usize = SUM_WORDS * size_of::<u64>();

/// Device memory for each tensor's sum of squares and norm.
#[derive(Default)]
pub struct NormBuffers {
    /// Also keeps the outgrown buffers, which a graph may still use.
    arena: Arena,
    start: Address,
    capacity: usize,
    /// The buffers of the last step, if it computed per-tensor norms.
    pub last_used: Option<TensorNorms>,
}

impl NormBuffers {
    /// Returns buffers for a step over `count` tensors, growing them if needed.
    pub fn reserve(
        &mut self,
        gpu: Option<&Arc<Gpu>>,
        max_norm: f64,
        count: usize,
    ) -> Result<TensorNorms> {
        if count > self.capacity {
            let capacity = count.next_power_of_two();
            let kind = gpu.map_or(MemoryKind::Host, |gpu| MemoryKind::Gpu(gpu));
            self.start = self.arena.zeros(kind, capacity * (SUM_BYTES + size_of::<f32>()))?;
            self.capacity = capacity;
        }
        let norms_at = self.start + self.capacity * SUM_BYTES;
        Ok(TensorNorms { limit: max_norm, count, sums_at: self.start, norms_at })
    }

    /// Reads the norms of the last step, if it computed them.
    ///
    /// # Safety
    ///
    /// All steps must have completed, and `gpu` must be the one that was passed to `reserve`.
    pub unsafe fn read(&self, gpu: Option<&Arc<Gpu>>) -> Result<Option<Vec<f32>>> {
        let Some(TensorNorms { count, norms_at, .. }) = self.last_used else { return Ok(None) };
        let mut norms = vec![0f32; count];
        if count > 0 {
            // SAFETY: `norms_at` holds `count` norms on `gpu`, and no step is running.
            unsafe { memory::read(gpu, bytemuck::cast_slice_mut(&mut norms), norms_at) }?;
        }
        Ok(Some(norms))
    }
}
