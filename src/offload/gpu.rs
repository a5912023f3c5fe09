//! The CPU's part of a GPU step, for groups with `Offload::Cpu`. The GPU decides whether the step
//! is skipped.

use bytemuck::cast_slice_mut;

use super::{ring::Ring, streams::StreamTransfers};
use crate::cpu::{Cpu, Rejected, SumsOfSquares, prepare_tensors};
use crate::gpu::{HostSums, Launcher, Queue, driver::Handle};
use crate::kernel_abi::{Coefficients, TensorDescriptor};
use crate::math::norm::{SUM_WORDS, get_loss_scale, is_skip_requested};
use crate::plan::{Placement, Plan};
use crate::{error::Result, tuning::Tuning};

pub struct CpuOffload {
    cpu: Cpu,
    ring: Ring<StreamTransfers>,
    coefficients: Vec<Coefficients>,
    /// The rejected elements and non-finite tensors of the current step.
    rejected: Rejected,
}

impl CpuOffload {
    pub fn new(cpu: Cpu, queue: &Queue, tuning: Tuning) -> Self {
        let ring =
            Ring::new(Box::new(StreamTransfers::new(queue.gpu.clone(), queue.stream)), tuning);
        Self { cpu, ring, coefficients: Vec::new(), rejected: Rejected::default() }
    }

    /// Allocates the staging memory while the step can still fail cleanly. If the step needs a
    /// norm, returns the sums of squares of the gradients that are in host memory.
    ///
    /// # Safety
    ///
    /// The plan's step must meet the preconditions of `Stepper::begin`, and `launcher` must have
    /// begun it.
    pub unsafe fn begin(&mut self, plan: &Plan, launcher: &Launcher) -> Result<Option<HostSums>> {
        self.rejected = Rejected::default();
        if plan.offloaded().descriptors.is_empty() {
            return Ok(None);
        }
        self.ring.transfers.caller_stream = launcher.stream;
        self.ring.reserve_for_update(plan)?;

        let on_host = &plan.descriptors[plan.section(Placement::Staged).descriptors.end..];
        if on_host.is_empty() || !plan.needs_sum_of_squares() {
            return Ok(None);
        }
        self.ring.synchronize()?;
        // SAFETY: the caller guarantees valid addresses. After the wait, no queued work writes the
        // loss scale or these gradients, which a copy on the stream may have produced.
        unsafe {
            let scaling = launcher.scaling_args(plan);
            let device_scale = launcher.read_f32(scaling.loss_scale_ptr)?;
            let loss_scale =
                get_loss_scale(&scaling, device_scale, &launcher.read_device_status()?);
            let mut per_tensor = vec![[0; SUM_WORDS]; scaling.tensor_count as usize];
            let SumsOfSquares { global, non_finite, .. } =
                self.cpu.sum_squares(on_host, loss_scale, &mut per_tensor);
            if !non_finite.is_empty()
                && !is_skip_requested(launcher.read_f32(scaling.skip_flag_ptr)?)
            {
                self.rejected.tensors = non_finite;
            }
            Ok(Some(HostSums { global, per_tensor }))
        }
    }

    /// As [`Ring::accumulate`], ordered after the work on `stream`.
    ///
    /// # Safety
    ///
    /// As for [`Ring::accumulate`], and `stream` must be live.
    pub unsafe fn accumulate(
        &mut self,
        descriptors: &[TensorDescriptor],
        factor: f32,
        stream: Handle,
    ) -> Result<()> {
        // `stream` need not wait for the last step's uploads, since none reads the gradient buffer.
        self.ring.transfers.caller_stream = stream;
        // SAFETY: the preconditions are the same.
        unsafe { self.ring.accumulate(&self.cpu, descriptors, factor) }
    }

    /// Updates the offloaded tensors, if there are any. On return their uploads are queued, ahead
    /// of the caller's next work on the step's stream.
    ///
    /// # Safety
    ///
    /// As for [`begin`](Self::begin), and `launcher` must have queued `prepare`.
    pub unsafe fn apply(&mut self, plan: &Plan, launcher: &mut Launcher) -> Result<()> {
        let descriptors = &plan.descriptors[plan.offloaded().descriptors];
        if descriptors.is_empty() {
            return Ok(());
        }
        self.ring.synchronize()?;
        // SAFETY: after the wait, no queued work writes the status, the gradients or a learning rate.
        let status = unsafe { launcher.read_device_status() }?;
        if status.skipped == 0 {
            // SAFETY: the wait above, and the preconditions: these tensors' state is in host
            // memory, and so is each array that their placement does not stage.
            unsafe {
                let device_lrs = plan.groups.iter().map(|group| launcher.read_f32(group.lr_ptr));
                let device_lrs = device_lrs.collect::<Result<Vec<_>>>()?;
                let norms_ptr = plan.scaling.tensor_norms_ptr;
                let mut norms = vec![0f32; plan.scaling.tensor_count as usize];
                launcher.gpu().read(cast_slice_mut(&mut norms), norms_ptr as Handle)?;
                let get_lr = |group: usize| device_lrs[group];
                let coefficients = &mut self.coefficients;
                prepare_tensors(plan, descriptors, get_lr, &status, &norms, coefficients);
                self.ring.update(&self.cpu, plan, coefficients, &mut self.rejected)?;
            }
        }
        launcher.add_host_result(status.steps, self.rejected.element_count, &self.rejected.tensors);
        Ok(())
    }
}
