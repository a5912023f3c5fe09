//! The result of a step.

use std::cell::OnceCell;

use super::{adam::Adam, entry::Entry};
use crate::{error::Result, multi_tensor::Outcome};

/// The result of the last step. On a GPU, the first query waits for that step; dropping the report
/// unread does not.
#[derive(Debug)]
pub struct Report<'a> {
    adam: &'a Adam,
    outcome: OnceCell<Outcome>,
}

impl Adam {
    /// The report of the last step, or of the last replay of a captured one.
    pub fn report(&self) -> Report<'_> {
        Report { adam: self, outcome: OnceCell::new() }
    }
}

impl<'a> Report<'a> {
    /// The names of the tensors that are not frozen but received no gradient. This does not wait.
    pub fn missing(&self) -> Vec<&'a str> {
        let Adam { entries, last_step, .. } = self.adam;
        let expects_grad =
            |entry: &Entry| entry.is_trainable() && entry.details.trainable_since < last_step.call;
        let mut is_missing: Vec<_> = entries.iter().map(expects_grad).collect();
        last_step.indices.iter().for_each(|&index| is_missing[index] = false);
        let missing = entries.iter().zip(is_missing).filter(|&(_, is_missing)| is_missing);
        missing.map(|(entry, _)| entry.name()).collect()
    }

    /// The norm of the unscaled gradients before clipping, which is infinite if any was not finite.
    /// It is `None` without clipping or loss scaling, since the step then does not compute it.
    pub fn grad_norm(&self) -> Result<Option<f64>> {
        Ok(self.outcome()?.grad_norm)
    }

    /// The norm of each tensor's unscaled gradient before clipping, in the order of [`Adam::tensors`],
    /// or 0 for a tensor that was not in the step. It is `None` without `max_tensor_norm`.
    pub fn grad_norms(&self) -> Result<Option<Vec<f32>>> {
        self.adam.stepper.wait()?;
        // SAFETY: all steps have completed, and they reserved the buffers on this device.
        let norms = unsafe { self.adam.norm_buffers.read(self.adam.device.gpu()) }?;
        let Some(norms) = norms else { return Ok(None) };
        let get_norm = |(index, _): (usize, _)| norms.get(index).copied().unwrap_or(0.0);
        Ok(Some(self.adam.live_entries().map(get_norm).collect()))
    }

    /// The names of the tensors that had a rejected element or a non-finite gradient norm. It
    /// returns at most 32 of them, always including the first.
    pub fn non_finite_tensors(&self) -> Result<Vec<&'a str>> {
        let outcome = self.outcome()?;
        let is_current = outcome.is_last_step_non_finite();
        let indices = outcome.non_finite_tensors().into_iter().filter(|_| is_current);
        Ok(indices.map(|index| self.adam.entries[index].name()).collect())
    }

    /// Whether the step was skipped, because of an overflow or the caller's flag.
    pub fn skipped(&self) -> Result<bool> {
        Ok(self.outcome()?.skipped)
    }

    /// The total number of skipped steps.
    pub fn skipped_steps(&self) -> Result<u64> {
        Ok(self.outcome()?.total_skipped)
    }

    /// The number of elements that kept their weight and moments because a new value or their
    /// tensor's norm was not finite.
    pub fn rejected(&self) -> Result<u64> {
        Ok(self.outcome()?.rejected)
    }

    fn outcome(&self) -> Result<Outcome> {
        if let Some(outcome) = self.outcome.get() {
            return Ok(*outcome);
        }
        let outcome = self.adam.stepper.outcome()?;
        Ok(*self.outcome.get_or_init(|| outcome))
    }
}
