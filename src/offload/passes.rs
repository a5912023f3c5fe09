//! The norm, accumulation and update passes over staged batches.

use super::ring::{Batch, Pass, Ring};
use super::transfers::Transfers;
use crate::cpu::{Cpu, Rejected, SumsOfSquares};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel_abi::{Coefficients, TensorDescriptor};
use crate::math::norm::{self, Bins};
use crate::plan::{Placement, Plan, TILE, element_ranges, tile_range};

/// The pass that updates the plan's tensors that have an array on the device.
fn update_pass(plan: &Plan) -> Pass<'_> {
    let (first, end) = (plan.section(Placement::Staged), plan.section(Placement::Host));
    Pass {
        descriptors: &plan.descriptors,
        tiles: first.tiles.start..end.tiles.start,
        weights: first.descriptors.start..plan.section(Placement::StagedWeight).descriptors.end,
        copies: first.descriptors.start..end.descriptors.start,
        grads: first.descriptors,
    }
}

/// The pass that only reads the gradients of `descriptors`, which are all on the device.
fn gradient_pass(descriptors: &[TensorDescriptor]) -> Pass<'_> {
    let (tiles, grads) = (tile_range(descriptors), 0..descriptors.len());
    Pass { descriptors, tiles, weights: 0..0, grads, copies: 0..0 }
}

impl Batch<'_> {
    /// Fills `regions` with one descriptor per staged region. They suit only a pass that uses just
    /// `grad` and `weight` and does not depend on an element's index.
    fn describe_regions(&self, regions: &mut Vec<TensorDescriptor>) {
        regions.clear();
        for (index, elements) in element_ranges(self.descriptors, self.tiles.clone()) {
            let descriptor = self.descriptors[index];
            let byte_offset = |dtype| elements.start * DType::from_code(dtype).size() as u64;
            regions.push(TensorDescriptor {
                first_tile: descriptor.first_tile + elements.start / TILE,
                len: elements.end - elements.start,
                weight: descriptor.weight + byte_offset(descriptor.weight_type),
                grad: descriptor.grad.wrapping_add(byte_offset(descriptor.grad_type)),
                ..descriptor
            });
        }
    }
}

impl<T: Transfers + ?Sized> Ring<T> {
    /// Allocates the pinned memory for the plan's update, while the step can still fail cleanly.
    pub fn reserve_for_update(&mut self, plan: &Plan) -> Result<()> {
        if plan.is_norm_only { Ok(()) } else { self.reserve(&update_pass(plan)) }
    }

    /// As [`Cpu::sum_squares`], for a plan that has no resident tensors.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), and the unstaged gradients must be host memory that nothing writes.
    pub unsafe fn sum_squares<'a>(
        &mut self,
        cpu: &Cpu,
        plan: &Plan,
        loss_scale: f64,
        per_tensor: &'a mut [Bins],
    ) -> Result<SumsOfSquares<'a>> {
        let (on_device, on_host) =
            plan.descriptors.split_at(plan.section(Placement::Staged).descriptors.end);
        let (mut regions, mut batch_per_tensor) = (Vec::new(), per_tensor.to_vec());
        // SAFETY: the preconditions cover `run` and `on_host`. A batch stays staged during the closure.
        unsafe {
            let mut total = cpu.sum_squares(on_host, loss_scale, per_tensor);
            self.run(&gradient_pass(on_device), None, |batch| {
                batch.describe_regions(&mut regions);
                let partial = cpu.sum_squares(&regions, loss_scale, &mut batch_per_tensor);
                norm::merge_bins(&mut total.global, &partial.global);
                for (sum, addend) in total.per_tensor.iter_mut().zip(partial.per_tensor) {
                    norm::merge_bins(sum, addend);
                }
                total.non_finite.extend(partial.non_finite);
            })?;
            Ok(total)
        }
    }

    /// As [`Cpu::accumulate`], for gradients on the device. It first waits until they are written.
    ///
    /// # Safety
    ///
    /// The gradients of `descriptors` must be valid on the device, and their sums must meet the
    /// preconditions of [`Cpu::accumulate`].
    pub unsafe fn accumulate(
        &mut self,
        cpu: &Cpu,
        descriptors: &[TensorDescriptor],
        factor: f32,
    ) -> Result<()> {
        let (pass, mut regions) = (gradient_pass(descriptors), Vec::new());
        self.reserve(&pass)?;
        self.synchronize()?;
        // SAFETY: the preconditions and the wait cover `run`. A batch stays staged during the closure.
        let result = unsafe {
            self.run(&pass, None, |batch| {
                batch.describe_regions(&mut regions);
                cpu.accumulate(&regions, factor);
            })
        };
        result.map_err(Error::interrupted)
    }

    /// Updates the plan's offloaded tensors. `coefficients` has one entry for each.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), and their unstaged arrays must meet the preconditions of
    /// [`Cpu::update`].
    pub unsafe fn update(
        &mut self,
        cpu: &Cpu,
        plan: &Plan,
        coefficients: &[Coefficients],
        rejected: &mut Rejected,
    ) -> Result<()> {
        let descriptors = plan.offloaded().descriptors;
        // A skipped tensor's 16-bit copy was not written to the slot, so it must not be uploaded.
        let is_written = |index: usize| coefficients[index - descriptors.start].skip == 0;
        // SAFETY: the preconditions cover both calls. Only the CPU accesses a slot during the closure.
        unsafe {
            self.run(&update_pass(plan), Some(&is_written), |batch| {
                let coefficients = &coefficients[batch.first_index - descriptors.start..];
                cpu.update(batch.descriptors, coefficients, batch.tiles, rejected);
            })?;
            let host_tiles = plan.section(Placement::Host).tiles;
            cpu.update(&plan.descriptors[descriptors], coefficients, host_tiles, rejected);
        }
        Ok(())
    }
}
