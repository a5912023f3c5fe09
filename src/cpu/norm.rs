//! The pass that sums the squared gradients.

use std::{mem, ops::Range, ptr, sync::Mutex};

use super::executor::{Cpu, Scheduling};
use super::pointers::{get_values, to_ptr};
use super::simd::Kernel;
use crate::kernel_abi::{BF16, F16, F32, TensorDescriptor};
use crate::math::norm::{self, ACCUMULATORS, Bins, TileSum, add_to_bins, merge_bins, unscaler};
use crate::plan::{TILE, element_ranges, tile_range};
use crate::{dtype::DType, math::simd::SimdBackend};

pub struct SumsOfSquares<'a> {
    pub global: Bins,
    /// Indexed by `TensorDescriptor::index`. Empty if the step needs no per-tensor norms.
    pub per_tensor: &'a mut [Bins],
    /// The indices of the tensors whose sum is not finite.
    pub non_finite: Vec<u32>,
}

impl Cpu {
    /// # Safety
    ///
    /// The gradients of `descriptors` must be valid host memory that nothing writes during the call.
    pub unsafe fn sum_squares<'a>(
        &self,
        descriptors: &[TensorDescriptor],
        loss_scale: f64,
        per_tensor: &'a mut [Bins],
    ) -> SumsOfSquares<'a> {
        const NOT_POISONED: &str = "no thread panics while it holds the lock";
        let (unscale, needs_per_tensor) = (unscaler(loss_scale), !per_tensor.is_empty());
        per_tensor.fill([0; _]);
        let sums = Mutex::new(SumsOfSquares { global: [0; _], per_tensor, non_finite: Vec::new() });
        let scheduling = Scheduling { min_elements_per_thread: 1 << 19, is_reversed: false };
        self.parallel_for(descriptors, tile_range(descriptors), scheduling, |tasks| {
            let mut bins = [0; _];
            while let Some(tiles) = tasks.pop() {
                for (index, elements) in element_ranges(descriptors, tiles) {
                    let tensor = &descriptors[index];
                    // SAFETY: the caller guarantees valid gradients, and a task is tile-aligned.
                    unsafe { self.sum_range(tensor, elements, unscale, &mut bins) };
                    let is_finite = norm::is_finite(&bins);
                    if needs_per_tensor || !is_finite {
                        let mut sums = sums.lock().expect(NOT_POISONED);
                        sums.non_finite.extend((!is_finite).then_some(tensor.index));
                        if needs_per_tensor {
                            merge_bins(&mut sums.per_tensor[tensor.index as usize], &bins);
                        }
                        merge_bins(&mut sums.global, &mem::replace(&mut bins, [0; _]));
                    }
                }
            }
            merge_bins(&mut sums.lock().expect(NOT_POISONED).global, &bins);
        });
        sums.into_inner().expect(NOT_POISONED)
    }

    /// # Safety
    ///
    /// As for [`sum_squares`](Self::sum_squares), and `elements` must be tile-aligned.
    #[inline(always)]
    unsafe fn sum_range(
        &self,
        tensor: &TensorDescriptor,
        elements: Range<u64>,
        unscale: f32,
        bins: &mut Bins,
    ) {
        let dtype = DType::from_code(tensor.grad_type);
        let grad = tensor.grad + elements.start * dtype.size() as u64;
        let len = (elements.end - elements.start) as usize;
        match dtype {
            DType::F32 => self.isa.run(NormKernel::<F32> { grad, len, unscale, bins }),
            DType::F16 => self.isa.run(NormKernel::<F16> { grad, len, unscale, bins }),
            DType::Bf16 => self.isa.run(NormKernel::<BF16> { grad, len, unscale, bins }),
        }
    }
}

/// Invariant: `grad` points to the start of a tile, and to `len` readable elements of type `DTYPE`.
struct NormKernel<'a, const DTYPE: u8> {
    grad: u64,
    len: usize,
    unscale: f32,
    bins: &'a mut Bins,
}

impl<const DTYPE: u8> Kernel for NormKernel<'_, DTYPE> {
    type Output = ();

    #[inline(always)]
    fn run<S: SimdBackend>(self, simd: S) {
        let dtype = DType::from_code(DTYPE);
        for first in (0..self.len).step_by(TILE as usize) {
            let end = self.len.min(first + TILE as usize);
            let mut sum = TileSum::new(simd);
            for block in first / ACCUMULATORS..end / ACCUMULATORS {
                // SAFETY: the block lies within `len`.
                sum.add_squares(unsafe { get_values(self.grad, dtype, block) }, self.unscale);
            }
            let tail_len = end % ACCUMULATORS;
            if tail_len != 0 {
                let mut padded = [0u32; ACCUMULATORS];
                let padded = (&raw mut padded).expose_provenance() as u64;
                let tail = to_ptr::<u8>(self.grad + ((end - tail_len) * dtype.size()) as u64);
                // SAFETY: the tail lies within `len`, and `padded` can hold a block of any type.
                unsafe {
                    ptr::copy_nonoverlapping(tail, to_ptr(padded), tail_len * dtype.size());
                    sum.add_squares(get_values(padded, dtype, 0), self.unscale);
                }
            }
            add_to_bins(sum.reduce_accumulators(), self.bins);
        }
    }
}
