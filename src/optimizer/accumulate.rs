//! Accumulates the gradients of several micro-batches in f32, and steps with the sums.

use std::mem;

use super::adam::Adam;
use super::borrows::Borrows;
use super::controls::Controls;
use super::grad_sums::{GradSum, GradSums};
use super::handles::{Grad, Operands, WeightMut};
use super::report::Report;
use super::validate::wrong_device;
use crate::error::{Error, Problem, Result, check_option};
use crate::memory::{ArrayRef, Buffer, Storage, StorageMut};
use crate::multi_tensor::{Accumulation, Accumulator, Addend};
use crate::{device::Device, gpu::cuda};

/// Gradient accumulation.
impl Adam {
    /// Adds `factor` times each gradient to its tensor's f32 sum, in one pass. For the mean of `n`
    /// micro-batches, `factor` is `1 / n`. Frozen tensors are skipped.
    ///
    /// With a loss scale, pass the gradients of the scaled loss, as for a step. The sums take 4
    /// bytes per parameter on the gradients' device, and checkpoints do not include them.
    ///
    /// ```
    /// use fused_adam::{Adam, Config, Device, bf16};
    ///
    /// let mut adam = Adam::new(&Device::cpu(), Config::adamw(1e-3).max_grad_norm(10.0))?;
    /// let (param, mut weight) = (adam.add::<bf16>("weight", 1)?, [bf16::ONE]);
    /// for _ in 0..512 {
    ///     adam.accumulate(1.0 / 512.0, [param.grad(&[bf16::from_f32(3.0)])])?;
    /// }
    /// let report = adam.step_accumulated([param.weight_mut(&mut weight)])?;
    /// assert_eq!(report.grad_norm()?, Some(3.0));
    /// # Ok::<(), fused_adam::Error>(())
    /// ```
    pub fn accumulate<'a>(
        &mut self,
        factor: f64,
        grads: impl IntoIterator<Item = Grad<'a>>,
    ) -> Result<()> {
        self.accumulate_on_stream(None, factor, grads)
    }

    /// As [`accumulate`](Self::accumulate), on another stream of the same CUDA device.
    #[cfg(feature = "cuda")]
    pub fn accumulate_on<'a>(
        &mut self,
        stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        factor: f64,
        grads: impl IntoIterator<Item = Grad<'a>>,
    ) -> Result<()> {
        self.accumulate_on_stream(Some(stream), factor, grads)
    }

    /// Takes one step with the accumulated gradients, and clears them, even if the step is skipped.
    ///
    /// `weights` must include every tensor that has an accumulated gradient. Other tensors are
    /// unchanged.
    pub fn step_accumulated<'a>(
        &mut self,
        weights: impl IntoIterator<Item = WeightMut<'a>>,
    ) -> Result<Report<'_>> {
        self.step_accumulated_with(Controls::new(), weights)
    }

    /// As [`step_accumulated`](Self::step_accumulated), with the controls of
    /// [`step_with`](Self::step_with).
    pub fn step_accumulated_with<'a>(
        &mut self,
        controls: Controls<'_>,
        weights: impl IntoIterator<Item = WeightMut<'a>>,
    ) -> Result<Report<'_>> {
        let weights: Vec<_> = weights.into_iter().collect();
        let mut is_passed = vec![false; self.entries.len()];
        for weight in &weights {
            is_passed[self.resolve_param(weight.param)?] = true;
        }
        let is_omitted = |&index: &usize| !is_passed[index] && self.grad_sums.get(index).is_some();
        if let Some(index) = (0..is_passed.len()).find(is_omitted) {
            let problem = Problem::WeightsLeftOut("it has accumulated gradients");
            return Err(self.tensor_error(index, index, problem));
        }

        let sums = mem::take(&mut self.grad_sums);
        let updates = weights.into_iter().filter_map(|WeightMut { param, array, copy }| {
            let grad = sums.get(param.index as usize)?.as_array_ref();
            Some(Operands { param, weight: array, grad, copy })
        });
        let result = self.take_step(controls, updates);
        self.grad_sums = sums;
        result?;
        self.grad_sums.clear();
        Ok(self.report())
    }

    /// Whether gradients have been accumulated since the last step.
    pub fn has_accumulated(&self) -> bool {
        self.grad_sums.pending_count > 0
    }

    /// Discards the gradients accumulated since the last step, and frees their buffers.
    pub fn discard_accumulated(&mut self) {
        self.grad_sums = GradSums::default();
    }

    fn accumulate_on_stream<'a>(
        &mut self,
        stream: Option<&cuda::Stream>,
        factor: f64,
        grads: impl IntoIterator<Item = Grad<'a>>,
    ) -> Result<()> {
        check_option((factor as f32).is_finite(), "factor", "finite", factor)?;
        self.stepper.check_whole()?;
        self.check_stream(stream)?;
        let device = self.device.clone();
        let mut borrows = Borrows::new(&device, stream)?;
        if borrows.is_capturing {
            return Err(Error::Capture("replays would outlive the borrows of `accumulate`"));
        }
        self.call_count += 1;
        self.grad_sums.sums.resize_with(self.entries.len(), || None);
        let (mut addends, mut indices) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for (position, Grad { param, array }) in grads.into_iter().enumerate() {
            let index = self.resolve_param(param)?;
            if self.entries[index].is_trainable() {
                let location = usize::from(device.is_gpu() && array.context_id().is_none());
                let addend = self.prepare_addend(index, array, &mut borrows);
                let to_error = |error| self.attribute_to_tensor(position, index, error);
                addends[location].push(addend.map_err(to_error)?);
                indices[location].push(index);
            }
        }

        let lists = addends.iter().enumerate().filter(|(_, list)| !list.is_empty());
        // Validate both lists first, so that a bad address in one leaves the other's sums unchanged.
        for (location, addends) in lists.clone() {
            let accumulator = match &mut self.grad_sums.accumulators[location] {
                Some(accumulator) => accumulator,
                none => none.insert(Accumulator::new([&device, &device.without_gpu()][location])?),
            };
            accumulator
                .validate(&Accumulation { addends, ..Accumulation::default() })
                .map_err(|error| self.add_tensor_name(&indices[location], error))?;
        }

        let GradSums { accumulators, sums, pending_count } = &mut self.grad_sums;
        let (factor, streams) = (factor as f32, [Some(borrows.raw_stream), None]);
        // The GPU pass runs first, since only it can still fail.
        let result = borrows.run_ordered(|| {
            for (location, addends) in lists {
                let accumulator =
                    accumulators[location].as_mut().expect("created during validation");
                let pass =
                    Accumulation { addends, factor, stream: streams[location], capturable: false };
                // SAFETY: each gradient is borrowed and each sum is owned. Both have their addend's
                // length and device, and no sum is listed twice. `run_ordered` orders their other uses.
                unsafe { accumulator.add(&pass) }.map_err(|error| match error {
                    // The pass may have run, so a retry could add the micro-batch twice.
                    Error::Driver { .. } => error.interrupted(),
                    other => other,
                })?;
            }
            Ok(())
        });
        if let Err(Error::Interrupted(_)) = result {
            self.stepper.interrupt();
        }
        result?;
        for index in indices.into_iter().flatten() {
            let sum = sums[index].as_mut().expect("created by `prepare_addend`");
            *pending_count += usize::from(!mem::replace(&mut sum.is_pending, true));
        }
        Ok(())
    }

    /// Validates `grad`, and allocates a sum for tensor `index` on the same device if it has none.
    fn prepare_addend<'s, 'a: 's>(
        &mut self,
        index: usize,
        grad: ArrayRef<'a>,
        borrows: &mut Borrows<'s>,
    ) -> Result<Addend> {
        let (len, context_id) = (self.entries[index].len, grad.context_id());
        if mem::replace(&mut self.entries[index].last_call, self.call_count) == self.call_count {
            return Err(Error::Argument(Problem::Repeated));
        }
        self.check_operand("gradient", &self.entries[index], &grad).map_err(Error::Argument)?;
        let sum = match &mut self.grad_sums.sums[index] {
            Some(sum) if sum.values.as_array_ref().context_id() == context_id => sum,
            Some(sum) if sum.is_pending => {
                let problem =
                    wrong_device("gradient", sum.values.as_array_ref().context_id(), context_id);
                return Err(Error::Argument(problem));
            }
            vacant => {
                let device = if context_id.is_some() { &self.device } else { &Device::cpu() };
                vacant.insert(GradSum { values: Buffer::zeros(device, len)?, is_pending: false })
            }
        };
        let (first, sum) =
            (!sum.is_pending, borrows.register_internal(sum.values.as_array_mut().0));
        Ok(Addend { len, grad: borrows.register(grad)?, sum, first })
    }
}
