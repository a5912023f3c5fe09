//! The result of a step, decoded from the backend's status.

use crate::kernel_abi::{NON_FINITE_LOG_LEN, Status};
use crate::math::non_finite::decode_latest;

/// The result of the last step, and running totals over all steps.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The norm of the unscaled gradients before clipping, if the step computed it. It is infinite
    /// if any gradient was not finite.
    pub grad_norm: Option<f64>,
    /// Whether the step was skipped, because of an overflow or the caller's flag.
    pub skipped: bool,
    /// The number of elements that kept their weight and moments because a new value or their
    /// tensor's norm was not finite.
    pub rejected: u64,
    /// The total number of skipped steps.
    pub total_skipped: u64,
    /// The total number of rejected elements.
    pub total_rejected: u64,
    non_finite_log: [u64; NON_FINITE_LOG_LEN as usize],
    steps: u32,
}

impl Outcome {
    pub(super) fn new(status: &Status) -> Self {
        Self {
            grad_norm: (status.has_norm != 0).then_some(status.grad_norm),
            skipped: status.skipped != 0,
            rejected: status.rejected.wrapping_sub(status.previously_rejected),
            total_skipped: status.skipped_steps,
            total_rejected: status.rejected,
            non_finite_log: status.non_finite_log,
            steps: status.steps,
        }
    }

    /// The [`index`](super::Tensor::index) of each tensor that had a rejected element or a non-finite
    /// gradient, in the latest step that had any. A step that the caller's flag skipped has none.
    ///
    /// It reports at most one index for each value of `index % 32`: the lowest.
    pub fn non_finite_tensors(&self) -> Vec<usize> {
        decode_latest(&self.non_finite_log).1
    }

    /// Whether [`non_finite_tensors`](Self::non_finite_tensors) are those of the last step.
    pub(crate) fn is_last_step_non_finite(&self) -> bool {
        (self.skipped || self.rejected > 0) && decode_latest(&self.non_finite_log).0 == self.steps
    }
}
