//! The results of a step.

use fused_adam::Adam;

use crate::error::Result;

/// The results of the last step. On a GPU, every method except [`missing`](Self::missing) blocks until
/// that step has completed.
#[derive(Debug)]
pub struct Report<'a> {
    pub(crate) step: fused_adam::Report<'a>,
    pub(crate) adam: &'a Adam,
}

impl<'a> Report<'a> {
    /// The names of the unfrozen variables that had no gradient.
    ///
    /// Check this once for each new model. candle's `layer_norm`, `rms_norm`, `softmax_last_dim` and
    /// `rope` have no backward pass, and silently disconnect the autograd graph.
    pub fn missing(&self) -> Vec<&'a str> {
        self.step.missing()
    }

    /// The global norm of the unscaled gradients before clipping, or infinity if any element was
    /// non-finite. `None` without clipping or loss scaling.
    pub fn grad_norm(&self) -> Result<Option<f64>> {
        Ok(self.step.grad_norm()?)
    }

    /// Each variable's name and unscaled gradient norm, which is 0 if it had no gradient. `None` without
    /// `max_tensor_norm`.
    pub fn grad_norms(&self) -> Result<Option<Vec<(&'a str, f32)>>> {
        let names = self.adam.tensors().map(|(_, tensor)| tensor.name);
        Ok(self.step.grad_norms()?.map(|norms| names.zip(norms).collect()))
    }

    /// The variables that had a non-finite value: see [`fused_adam::Report::non_finite_tensors`].
    pub fn non_finite_tensors(&self) -> Result<Vec<&'a str>> {
        Ok(self.step.non_finite_tensors()?)
    }

    /// Whether the step was skipped, because of an overflow or the caller's skip flag.
    pub fn skipped(&self) -> Result<bool> {
        Ok(self.step.skipped()?)
    }

    /// The total number of skipped steps.
    pub fn skipped_steps(&self) -> Result<u64> {
        Ok(self.step.skipped_steps()?)
    }

    /// The number of elements that were left unchanged because their update was non-finite.
    pub fn rejected(&self) -> Result<u64> {
        Ok(self.step.rejected()?)
    }
}
