//! A fused AdamW for [tch], on the CPU or on an NVIDIA GPU.
//!
//! ```
//! use fused_adam_tch::{AdamW, Config};
//! use tch::{Device, Kind, Tensor, nn};
//!
//! let store = nn::VarStore::new(Device::cuda_if_available());
//! let model = nn::linear(store.root() / "fc", 4, 2, Default::default());
//! let mut optimizer = AdamW::new(&store, Config::adamw(3e-4).max_grad_norm(1.0))?;
//!
//! let input = Tensor::ones([8, 4], (Kind::Float, store.device()));
//! optimizer.backward_step(&input.apply(&model).square().mean(Kind::Float))?;
//! # Ok::<(), fused_adam_tch::Error>(())
//! ```
//!
//! [`AdamW`] runs [`fused_adam::Adam`] on the tensors of a `VarStore`, and supports all of its options.
//! [The manual](fused_adam::manual::tch) covers installation, training and fine-tuning.

// Each module imports only from the groups below it.
mod checkpoint;
mod step;

mod optimizer;

mod variables;

mod libtorch;

mod error;

pub use fused_adam::{
    self, Config, Controls, Group, LoadOptions, Loaded, LossScaler, Metadata, Moments, Offload,
    Report, Rules, Schedule, TensorInfo,
};

pub use crate::error::{Error, Problem, Result};
pub use crate::optimizer::AdamW;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tch.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
