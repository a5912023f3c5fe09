//! Gradient accumulation: `sum += factor * grad`, in f32.

use std::ops::Range;

use super::executor::{Cpu, Scheduling};
use super::pointers::{get_values, locate_block};
use super::simd::Kernel;
use crate::math::simd::{F32Vector, SimdBackend, fma};
use crate::math::{BLOCK, scalar::Scalar, weights::Values};
use crate::plan::{element_ranges, tile_range};
use crate::{dtype::DType, kernel_abi::TensorDescriptor};

impl Cpu {
    /// # Safety
    ///
    /// The gradients and sums of `descriptors` must be valid host memory. During the call, nothing
    /// else may access a sum or write a gradient.
    pub unsafe fn accumulate(&self, descriptors: &[TensorDescriptor], factor: f32) {
        let scheduling = Scheduling { min_elements_per_thread: 1 << 17, is_reversed: false };
        self.parallel_for(descriptors, tile_range(descriptors), scheduling, |tasks| {
            while let Some(tiles) = tasks.pop() {
                for (index, elements) in element_ranges(descriptors, tiles) {
                    let elements = elements.start as usize..elements.end as usize;
                    self.isa.run(AccumulateKernel { tensor: descriptors[index], elements, factor });
                }
            }
        });
    }
}

/// Invariant: `elements` is tile-aligned, lies within `tensor`, and is exclusive to this thread.
struct AccumulateKernel {
    tensor: TensorDescriptor,
    elements: Range<usize>,
    factor: f32,
}

impl Kernel for AccumulateKernel {
    type Output = ();

    #[inline(always)]
    fn run<S: SimdBackend>(self, simd: S) {
        let Range { start, end } = self.elements;
        // SAFETY: the full blocks and the tail all lie within `elements`.
        unsafe {
            for block in start / BLOCK..end / BLOCK {
                self.accumulate_block::<S, BLOCK>(simd, block);
            }
            for element in end - end % BLOCK..end {
                self.accumulate_block::<Scalar, 1>(Scalar, element);
            }
        }
    }
}

impl AccumulateKernel {
    /// # Safety
    ///
    /// `index * N..(index + 1) * N` must lie within `self.elements`.
    #[inline(always)]
    unsafe fn accumulate_block<S: SimdBackend, const N: usize>(&self, simd: S, index: usize) {
        let TensorDescriptor { weight: sum, grad, grad_type, init_sum, .. } = self.tensor;
        let dtype = DType::from_code(grad_type);
        // SAFETY: the block lies within `elements`, which the invariant makes valid and exclusive.
        let (grads, sums) =
            unsafe { (get_values::<N>(grad, dtype, index), &mut *locate_block(sum, index)) };
        for start in (0..N).step_by(S::WIDTH) {
            // -0 is the additive identity: unlike +0, it preserves the sign of a zero.
            let old = match init_sum {
                0 => Values::<N>::F32(sums).load(simd, start),
                _ => F32Vector::splat(simd, -0.0),
            };
            fma(grads.load(simd, start), self.factor, old).store(&mut sums[start..]);
        }
    }
}
