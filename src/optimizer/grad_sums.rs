//! The f32 buffers of gradient accumulation.

use crate::error::{Error, Problem, Result};
use crate::{memory::Buffer, multi_tensor::Accumulator};

#[derive(Default)]
pub struct GradSums {
    /// One for gradients on the device, and one for host gradients of a GPU's optimizer.
    pub accumulators: [Option<Accumulator>; 2],
    /// Indexed like `Adam::entries`. Each sum is on the same device as its gradients.
    pub sums: Vec<Option<GradSum>>,
    /// The number of `sums` with `is_pending` set.
    pub pending_count: usize,
}

pub struct GradSum {
    pub values: Buffer<f32>,
    /// Whether `values` holds gradients that no step has consumed.
    pub is_pending: bool,
}

impl GradSums {
    /// The accumulated gradient of tensor `index`, if it is pending.
    pub fn get(&self, index: usize) -> Option<&Buffer<f32>> {
        self.sums.get(index)?.as_ref().filter(|sum| sum.is_pending).map(|sum| &sum.values)
    }

    pub fn free(&mut self, index: usize) {
        let sum = self.sums.get_mut(index).and_then(Option::take);
        self.pending_count -= usize::from(sum.is_some_and(|sum| sum.is_pending));
    }

    /// Discards the accumulated gradients, and keeps their buffers for reuse.
    pub fn clear(&mut self) {
        self.sums.iter_mut().flatten().for_each(|sum| sum.is_pending = false);
        self.pending_count = 0;
    }

    /// Rejects a call to `method` while any gradient is pending.
    pub fn check_empty(&self, method: &'static str) -> Result<()> {
        (self.pending_count == 0).ok_or_else(|| Error::Argument(Problem::Accumulating(method)))
    }

    pub fn allocated_bytes(&self) -> usize {
        self.sums.iter().flatten().map(|sum| sum.values.len() * size_of::<f32>()).sum()
    }
}
