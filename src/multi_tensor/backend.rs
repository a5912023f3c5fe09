//! The backends that execute a `Stepper`'s plans.

use crate::error::{Error, Result};
use crate::gpu::{Launcher, driver::Handle};
use crate::offload::{CpuOffload, Ring, transfers::Transfers};
use crate::{address::Address, cpu::StepRunner, kernel_abi::Status, plan::Plan};

/// Executes plans on one kind of device. A step calls `begin`, `prepare` and `update` in that order,
/// and then `end` even if one of them failed.
///
/// The unsafe methods require that `plan` was built without error, from arguments that meet the
/// preconditions of `Stepper::begin` or, for `accumulate_on_host`, of `Stepper::add_on_host`.
pub trait Backend: Send + Sync {
    /// Allocates what the step needs and computes the sums of squares. Changes no weight or state.
    unsafe fn begin(&mut self, plan: &Plan, stream: Option<Handle>, capturable: bool)
    -> Result<()>;

    /// The address of the global sum of squares, or 0 if the step does not compute it.
    fn sum_of_squares_address(&mut self, plan: &Plan) -> Address;

    /// Runs the part of the second phase whose failure leaves weights and state unchanged.
    unsafe fn prepare(&mut self, _plan: &Plan) -> Result<()> {
        Ok(())
    }

    /// Completes the step. A failure may leave weights and state partly written.
    unsafe fn update(&mut self, plan: &Plan) -> Result<()>;

    /// Waits for any work that a failed or abandoned step left queued.
    fn end(&mut self) {}

    /// Adds `factor` times each gradient to its sum in host memory, and waits for the result.
    unsafe fn accumulate_on_host(
        &mut self,
        plan: &Plan,
        factor: f32,
        stream: Option<Handle>,
    ) -> Result<()>;

    /// Waits for all queued steps.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for all queued steps, and returns the status.
    fn read_status(&self) -> Result<Status>;

    /// Returns the status after a recent step if one is available without blocking.
    fn poll_status(&mut self) -> Result<Option<Status>>;

    /// Waits for all queued steps, and replaces the status.
    fn write_status(&mut self, status: Status) -> Result<()>;
}

/// Runs the entire step on the CPU.
pub struct CpuBackend {
    pub runner: StepRunner,
    /// Stages the arrays of an external device. `None` if all arrays are in host memory.
    pub ring: Option<Ring<dyn Transfers>>,
}

impl Backend for CpuBackend {
    unsafe fn begin(&mut self, plan: &Plan, _: Option<Handle>, _: bool) -> Result<()> {
        if let Some(ring) = &mut self.ring {
            ring.reserve_for_update(plan)?;
            ring.synchronize()?;
        }
        // SAFETY: the trait's preconditions make every address valid, and the ring is synchronized.
        unsafe {
            self.runner.sum_squares(plan, |cpu, loss_scale, per_tensor| match &mut self.ring {
                Some(ring) => ring.sum_squares(cpu, plan, loss_scale, per_tensor),
                None => Ok(cpu.sum_squares(&plan.descriptors, loss_scale, per_tensor)),
            })
        }
    }

    fn sum_of_squares_address(&mut self, plan: &Plan) -> Address {
        self.runner.scaling_args(plan).global_sum_ptr as Address
    }

    unsafe fn update(&mut self, plan: &Plan) -> Result<()> {
        // SAFETY: as in `begin`, which has queued no upload on the ring.
        unsafe {
            self.runner.apply(plan, |cpu, coefficients, rejected| match &mut self.ring {
                Some(ring) => ring.update(cpu, plan, coefficients, rejected),
                None => {
                    cpu.update(&plan.descriptors, coefficients, plan.all().tiles, rejected);
                    Ok(())
                }
            })
        }
    }

    unsafe fn accumulate_on_host(
        &mut self,
        plan: &Plan,
        factor: f32,
        _: Option<Handle>,
    ) -> Result<()> {
        // SAFETY: the trait's preconditions make the gradients and the sums valid.
        unsafe {
            match &mut self.ring {
                Some(ring) => ring.accumulate(&self.runner.cpu, &plan.descriptors, factor)?,
                None => self.runner.cpu.accumulate(&plan.descriptors, factor),
            }
        }
        Ok(())
    }

    fn read_status(&self) -> Result<Status> {
        Ok(self.runner.status)
    }

    fn poll_status(&mut self) -> Result<Option<Status>> {
        Ok(Some(self.runner.status))
    }

    fn write_status(&mut self, status: Status) -> Result<()> {
        self.runner.status = status;
        Ok(())
    }
}

/// Runs the step on a GPU, except that the CPU updates the groups with `Offload::Cpu`.
pub struct GpuBackend {
    pub launcher: Launcher,
    pub offload: CpuOffload,
}

impl Backend for GpuBackend {
    unsafe fn begin(
        &mut self,
        plan: &Plan,
        stream: Option<Handle>,
        capturable: bool,
    ) -> Result<()> {
        // SAFETY: the trait's preconditions are the launcher's, and the calls are in its order.
        unsafe {
            self.launcher.begin(plan, stream, capturable)?;
            let host_sums = self.offload.begin(plan, &self.launcher)?;
            self.launcher.sum_squares(plan, host_sums)
        }
    }

    fn sum_of_squares_address(&mut self, plan: &Plan) -> Address {
        self.launcher.scaling_args(plan).global_sum_ptr as Address
    }

    unsafe fn prepare(&mut self, plan: &Plan) -> Result<()> {
        // SAFETY: as in `begin`.
        unsafe { self.launcher.prepare(plan) }
    }

    unsafe fn update(&mut self, plan: &Plan) -> Result<()> {
        // SAFETY: as in `begin`.
        unsafe {
            self.launcher.update(plan)?;
            self.offload.apply(plan, &mut self.launcher)?;
            self.launcher.finish()
        }
    }

    fn end(&mut self) {
        // The caller already has an error, or abandoned the step. The next step retries the wait.
        let _ = self.launcher.wait_if_unfinished();
    }

    unsafe fn accumulate_on_host(
        &mut self,
        plan: &Plan,
        factor: f32,
        stream: Option<Handle>,
    ) -> Result<()> {
        let stream = stream.unwrap_or(self.launcher.queue.stream);
        // SAFETY: the trait's preconditions make the stream, the gradients and the sums valid.
        unsafe {
            if self.launcher.gpu().enter()?.is_capturing(stream)? {
                return Err(Error::Capture("gradient accumulation on the host cannot be captured"));
            }
            self.offload.accumulate(&plan.descriptors, factor, stream)
        }
    }

    fn wait(&self) -> Result<()> {
        self.launcher.wait()
    }

    fn read_status(&self) -> Result<Status> {
        self.launcher.read_status()
    }

    fn poll_status(&mut self) -> Result<Option<Status>> {
        self.launcher.poll_status()
    }

    fn write_status(&mut self, status: Status) -> Result<()> {
        self.launcher.write_status(status)
    }
}
