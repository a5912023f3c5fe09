//! The two phases of a step, on any backend.

use std::fmt;

use super::backend::{Backend, CpuBackend, GpuBackend};
use super::outcome::Outcome;
use super::planner::{Aliasing, Planner, Target};
use super::step::{Accumulation, Step};
use crate::error::{Error, Result};
use crate::offload::{CpuOffload, Ring, transfers::Transfers};
use crate::{address::Address, cpu::StepRunner, device::Device, gpu::Launcher, kernel_abi::Status};

/// Takes steps on one device. It caches descriptor tables and staging memory between steps, and keeps
/// the running totals of [`Outcome`], but holds no tensor's state.
pub struct Stepper {
    planner: Planner,
    /// Separate from `planner`, so that `add_on_host` does not invalidate the step's tables.
    accumulation_planner: Planner,
    backend: Box<dyn Backend>,
    is_poisoned: bool,
}

impl Stepper {
    /// Creates a stepper for `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let cpu = device.cpu_executor()?;
        Ok(match device.queue() {
            None => Self::with_backend(
                CpuBackend { runner: StepRunner::new(cpu), ring: None },
                Target::Cpu,
            ),
            Some(queue) => {
                let launcher = Launcher::new(queue, device.tuning)?;
                let offload = CpuOffload::new(cpu, queue, device.tuning);
                Self::with_backend(GpuBackend { launcher, offload }, Target::Gpu)
            }
        })
    }

    /// Creates a stepper for a device that the crate has no driver for, accessed through `transfers`.
    ///
    /// The CPU does all the work, with `host`'s threads and tuning. So every group needs
    /// [`Offload::Cpu`](crate::Offload::Cpu), the addresses in a [`Step`] that end in `_at` are in
    /// host memory, and its `stream` is ignored. A norm costs one more download of the gradients.
    pub fn with_transfers(host: &Device, transfers: impl Transfers + 'static) -> Result<Self> {
        let runner = StepRunner::new(host.cpu_executor()?);
        let ring = Some(Ring::<dyn Transfers>::new(Box::new(transfers), host.tuning));
        Ok(Self::with_backend(CpuBackend { runner, ring }, Target::Foreign))
    }

    fn with_backend(backend: impl Backend + 'static, target: Target) -> Self {
        Self {
            planner: Planner::new(target),
            accumulation_planner: Planner::new(target),
            backend: Box::new(backend),
            is_poisoned: false,
        }
    }

    /// Adds gradients on the device to f32 sums in host memory, and waits for the result. A group
    /// with [`Offload::Cpu`](crate::Offload::Cpu) can take those sums as its gradients, so the
    /// device's gradients can be freed as soon as this returns.
    ///
    /// The result is bitwise identical to an [`Accumulator`](super::Accumulator)'s. After an
    /// [`Error::Interrupted`] the sums are partly written, but weights and state are unchanged, and
    /// steps are still allowed.
    ///
    /// # Safety
    ///
    /// As for [`Accumulator::add`](super::Accumulator::add), with each sum in host memory.
    pub unsafe fn add_on_host(&mut self, accumulation: &Accumulation<'_>) -> Result<()> {
        let plan = self.accumulation_planner.plan_accumulation(accumulation)?;
        // SAFETY: planning succeeded, and the caller guarantees that the memory is valid.
        unsafe { self.backend.accumulate_on_host(plan, accumulation.factor, accumulation.stream) }
    }

    /// Validates `step` and runs its first phase. After an error, nothing has changed.
    ///
    /// Empty tensors are allowed. Null or misaligned addresses, options out of range and overlap
    /// between the tensors' arrays are rejected.
    ///
    /// # Safety
    ///
    /// - Every address in `step` has the type, length and device that its field documents, and
    ///   `step.stream` is a live stream of this device.
    /// - That memory stays allocated, and nothing else writes it or reads what the step writes, until
    ///   the step has completed. On the CPU, and for host memory, that is when [`Pending::apply`]
    ///   returns. For GPU memory it is in stream order.
    /// - If the step is captured, the same holds for every replay, no replay overlaps another step
    ///   of this stepper, and the stepper outlives the last replay.
    pub unsafe fn begin(&mut self, step: &Step<'_>) -> Result<Pending<'_>> {
        // SAFETY: the preconditions are the same, and `Unknown` claims nothing about overlap.
        unsafe { self.begin_with_aliasing(step, Aliasing::Unknown) }
    }

    /// # Safety
    ///
    /// As for [`begin`](Self::begin), and `aliasing` must hold for `step`.
    pub(crate) unsafe fn begin_with_aliasing(
        &mut self,
        step: &Step<'_>,
        aliasing: Aliasing,
    ) -> Result<Pending<'_>> {
        self.check_whole()?;
        self.planner.plan_step(step, aliasing)?;
        // Created first, so that its drop also ends a step whose first phase fails.
        let pending = Pending { stepper: self };
        let Self { planner, backend, .. } = &mut *pending.stepper;
        // SAFETY: planning succeeded, and the caller guarantees that the memory is valid.
        unsafe { backend.begin(planner.plan(), step.stream, step.capturable) }?;
        Ok(pending)
    }

    /// Waits for the last step and returns its outcome. Once a step has been captured, this
    /// synchronizes the device, since a replay may be on any stream.
    pub fn outcome(&self) -> Result<Outcome> {
        Ok(Outcome::new(&self.read_status()?))
    }

    /// Returns the outcome of a recent step without blocking. Call it once after each step.
    ///
    /// On the CPU that is the last step. On a GPU each call returns the download that an earlier call
    /// started, if it has completed, so rely on the totals. It returns `None` if the last step was
    /// captured: use [`outcome`](Self::outcome) for replays.
    pub fn poll(&mut self) -> Result<Option<Outcome>> {
        Ok(self.backend.poll_status()?.as_ref().map(Outcome::new))
    }

    /// Poisons the stepper: every step fails with [`Error::Broken`] until [`resume`](Self::resume).
    ///
    /// A step that fails with [`Error::Interrupted`] does this itself. Call it if your own work has
    /// left the state partly written, as when only some of several devices have applied a step.
    pub fn interrupt(&mut self) {
        self.is_poisoned = true;
    }

    /// Allows steps again. Call it once you have restored the weights and the state.
    pub fn resume(&mut self) {
        self.is_poisoned = false;
    }

    /// Returns [`Error::Broken`] if the stepper is [poisoned](Self::interrupt).
    pub fn check_whole(&self) -> Result<()> {
        if self.is_poisoned { Err(Error::Broken) } else { Ok(()) }
    }

    /// Waits for all queued steps.
    pub(crate) fn wait(&self) -> Result<()> {
        self.backend.wait()
    }

    pub(crate) fn read_status(&self) -> Result<Status> {
        self.backend.read_status()
    }

    pub(crate) fn write_status(&mut self, status: Status) -> Result<()> {
        self.backend.write_status(status)
    }
}

impl fmt::Debug for Stepper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tensor_count = self.planner.plan().descriptors.len();
        f.debug_struct("Stepper").field("tensors", &tensor_count).finish_non_exhaustive()
    }
}

/// A step between its two phases. Dropping it abandons the step with nothing changed.
#[derive(Debug)]
#[must_use = "the step changes nothing until it is applied"]
pub struct Pending<'a> {
    stepper: &'a mut Stepper,
}

impl Pending<'_> {
    /// The device address of the [`SUM_WORDS`](super::SUM_WORDS) words of the sum of squares, or
    /// `None` if the step needs no norm. On a GPU they are ready in the order of the step's stream.
    pub fn sums(&mut self) -> Option<Address> {
        let Stepper { planner, backend, .. } = &mut *self.stepper;
        let address = backend.sum_of_squares_address(planner.plan());
        (address != 0).then_some(address)
    }

    /// Decides whether to skip the step, advances the step counts and updates every tensor. On a GPU
    /// this only queues the work, unless the CPU updates a group.
    pub fn apply(self) -> Result<()> {
        let Stepper { planner, backend, is_poisoned, .. } = &mut *self.stepper;
        // SAFETY: the preconditions of `begin` hold until this step has completed.
        let result = unsafe {
            backend.prepare(planner.plan())?;
            backend.update(planner.plan())
        };
        // The step counts have advanced, so a failed update cannot be rolled back.
        result.inspect_err(|_| *is_poisoned = true).map_err(Error::interrupted)
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.stepper.backend.end();
    }
}
