//! Gradient accumulation in f32, over caller-owned memory.

use std::fmt;

use super::planner::{Planner, Target};
use super::step::Accumulation;
use crate::{cpu::Cpu, device::Device, error::Result, gpu::Launcher};

/// Adds the gradients of a micro-batch to f32 sums, in one pass over all tensors. The result is
/// bitwise identical on every device. A step can then take the sums as its gradients.
pub struct Accumulator {
    planner: Planner,
    executor: Executor,
}

enum Executor {
    Cpu(Cpu),
    Gpu(Box<Launcher>),
}

impl Accumulator {
    /// Creates an accumulator for `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let (target, executor) = match device.queue() {
            None => (Target::Cpu, Executor::Cpu(device.cpu_executor()?)),
            Some(queue) => {
                (Target::Gpu, Executor::Gpu(Box::new(Launcher::new(queue, device.tuning)?)))
            }
        };
        Ok(Self { planner: Planner::new(target), executor })
    }

    /// Adds each gradient to its sum. On a GPU this only queues the work, after this accumulator's
    /// earlier work. If an argument is rejected, no sum has changed.
    ///
    /// # Safety
    ///
    /// The preconditions of [`Stepper::begin`](super::Stepper::begin) on memory, the stream and
    /// replays apply. Also, no sum may overlap another sum or a gradient.
    pub unsafe fn add(&mut self, accumulation: &Accumulation<'_>) -> Result<()> {
        let Accumulation { factor, stream, capturable, .. } = *accumulation;
        let plan = self.planner.plan_accumulation(accumulation)?;
        // SAFETY: planning succeeded, and the caller guarantees that the memory is valid.
        unsafe {
            match &mut self.executor {
                Executor::Cpu(cpu) => cpu.accumulate(&plan.descriptors, factor),
                Executor::Gpu(launcher) => {
                    let result = launcher
                        .begin(plan, stream, capturable)
                        .and_then(|()| launcher.accumulate(plan, factor))
                        .and_then(|()| launcher.finish());
                    result.and(launcher.wait_if_unfinished())?;
                }
            }
        }
        Ok(())
    }

    /// Runs only the validation of [`add`](Self::add).
    pub(crate) fn validate(&mut self, accumulation: &Accumulation<'_>) -> Result<()> {
        self.planner.plan_accumulation(accumulation).map(drop)
    }

    /// Waits for all queued accumulations. Dropping the accumulator also waits for them.
    pub fn wait(&self) -> Result<()> {
        match &self.executor {
            Executor::Cpu(_) => Ok(()),
            Executor::Gpu(launcher) => launcher.wait(),
        }
    }
}

impl fmt::Debug for Accumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tensor_count = self.planner.plan().descriptors.len();
        f.debug_struct("Accumulator").field("tensors", &tensor_count).finish_non_exhaustive()
    }
}
