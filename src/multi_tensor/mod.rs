//! The step over caller-owned memory, including the state.
//!
//! This layer is for a framework that stores the optimizer state itself. Other programs should use
//! [`Adam`](crate::Adam), the safe API on top of it.
//!
//! A step has two phases. [`Stepper::begin`] validates the step and, if a norm is needed, sums the
//! squares of the gradients; it changes no weight and no state. [`Pending::apply`] updates them. To
//! clip across devices or ranks, all-reduce [`Pending::sums`] between the phases.
//!
//! ```
//! use fused_adam::multi_tensor::{Array, Step, Stepper, Tensor};
//! use fused_adam::{Device, Group};
//!
//! let (mut weight, grad) = ([1.0f32], [0.5f32]);
//! let (mut exp_avg, mut exp_avg_sq, mut count) = ([0.0f32], [0.0f32], 0u64);
//! let tensor = Tensor {
//!     len: 1,
//!     weight: Array { address: weight.as_mut_ptr() as usize, ..Array::default() },
//!     grad: Array { address: grad.as_ptr() as usize, ..Array::default() },
//!     exp_avg: exp_avg.as_mut_ptr() as usize,
//!     exp_avg_sq: exp_avg_sq.as_mut_ptr() as usize,
//!     step: &raw mut count as usize,
//!     ..Tensor::default()
//! };
//! let group = Group::default().lr(0.1).weight_decay(0.0);
//! let step = Step { tensors: &[tensor], groups: &[group], ..Step::default() };
//!
//! let mut stepper = Stepper::new(&Device::cpu())?;
//! // SAFETY: every address is that of a local of the right type and length.
//! unsafe { stepper.begin(&step) }?.apply()?;
//! assert!((weight[0] - 0.9).abs() < 1e-6);
//! # Ok::<(), fused_adam::Error>(())
//! ```

mod accumulator;
mod backend;
mod outcome;
mod pinned;
mod planner;
mod step;
mod stepper;

pub(crate) use self::planner::Aliasing;
pub use self::step::{Accumulation, Addend, Array, Step, Tensor, TensorNorms};
pub use self::stepper::{Pending, Stepper};
pub use self::{accumulator::Accumulator, outcome::Outcome, pinned::Pinned};
pub use crate::math::norm::{SUM_WORDS, unscaler};
pub use crate::{address::Address, offload::transfers};
