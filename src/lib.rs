//! Adam and AdamW over a whole model in one step, bitwise identical on CUDA, HIP and CPU SIMD.
//!
//! ```
//! use fused_adam::{Adam, Buffer, Config, Device, bf16};
//!
//! let device = Device::auto();
//! let mut adam = Adam::new(&device, Config::adamw(3e-4).weight_decay(0.1).max_grad_norm(1.0))?;
//! let no_decay = adam.add_group(|group| group.weight_decay(0.0))?;
//! let w = adam.add::<bf16>("fc.weight", 12)?;
//! let b = adam.add_to::<f32>(no_decay, "fc.bias", 4)?;
//!
//! let mut weight = Buffer::from_slice(&device, &[bf16::ONE; 12])?;
//! let mut bias = Buffer::<f32>::zeros(&device, 4)?;
//! let weight_grad = Buffer::from_slice(&device, &[bf16::ONE; 12])?;
//! let bias_grad = Buffer::from_slice(&device, &[1.0f32; 4])?;
//!
//! let report = adam.step([w.with(&mut weight, &weight_grad), b.with(&mut bias, &bias_grad)])?;
//! assert_eq!(report.grad_norm()?, Some(4.0));
//! # Ok::<(), fused_adam::Error>(())
//! ```
//!
//! [`Adam`] owns the optimizer state, and borrows the weights and gradients for each step. They may
//! be slices, [`Buffer`]s and their views, cudarc slices, or [`Raw`] addresses. If a framework owns
//! the state too, use [`multi_tensor`].
//!
//! The [`manual`] explains each task with an example. Start with [taking steps](manual::steps).
//!
//! In a debug build, a CPU step is slower than a naive loop. To optimize this crate in debug
//! builds, add this to your workspace's `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package.fused-adam]
//! opt-level = 3
//! ```

#![cfg_attr(
    not(all(feature = "checkpoints", feature = "cuda")),
    allow(dead_code, reason = "items that only an optional feature uses have no `cfg`")
)]

#[cfg(target_endian = "big")]
compile_error!(
    "GPUs and checkpoints are little-endian, and this crate assumes that the host is too"
);

// The layers, highest first. A module imports only from those below it, which tests/layers.rs
// checks. The blank lines keep rustfmt from sorting them.
pub mod manual;

mod optimizer;

pub mod multi_tensor;

mod memory;

mod device;

mod offload;

mod cpu;

mod gpu;

mod plan;

pub mod state;

mod math;

mod options;

mod tuning;

mod error;

mod dtype;

mod kernel_abi;

mod address;

#[cfg(feature = "cuda")]
pub use cudarc;
pub use half::{bf16, f16};

pub use crate::cpu::{Simd, ThreadPool};
pub use crate::dtype::{DType, Element, Moments};
pub use crate::error::{CheckpointProblem, Error, Problem, Result};
pub use crate::memory::{Buffer, Raw, Storage, StorageMut, Untyped, View, ViewMut};
pub use crate::optimizer::{
    Adam, Controls, Grad, GroupId, Param, Report, Rules, Schedule, Sums, TensorInfo, Update,
    Weight, WeightMut,
};
#[cfg(feature = "checkpoints")]
pub use crate::optimizer::{LoadOptions, Loaded, Metadata};
pub use crate::options::{Config, Group, LossScale, LossScaler, Offload};
pub use crate::{device::Device, tuning::Tuning};
