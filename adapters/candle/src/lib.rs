//! A fused AdamW for [candle](candle_core), on the CPU or, with the `cuda` feature, on an NVIDIA GPU.
//!
//! To use it as a drop-in replacement, import this [`AdamW`] instead of [`candle_nn::AdamW`]:
//!
//! ```
//! use candle_core::{Device, Var};
//! use candle_nn::{Optimizer, ParamsAdamW};
//! use fused_adam_candle::AdamW;
//!
//! let x = Var::new(1f32, &Device::Cpu)?;
//! let mut optimizer = AdamW::new(vec![x.clone()], ParamsAdamW::default())?;
//! optimizer.backward_step(&x.sqr()?)?;
//! assert!(x.to_scalar::<f32>()? < 1.0);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! [`AdamW::builder`] adds parameter groups, clipping, loss scaling, low-precision moments, offload,
//! freezing, gradient accumulation and checkpoints. See [the manual](fused_adam::manual::candle).

#![forbid(unsafe_code)]

// Each module imports only from the groups below it.
mod builder;
mod checkpoint;
mod compat;
mod master_weights;
mod membership;
mod step;

mod borrow;
mod optimizer;

mod report;
mod variables;

mod elements;

mod error;

pub use fused_adam::{
    self, Config, Controls, Group, LoadOptions, Loaded, LossScaler, Metadata, Moments, Offload,
    Rules, Schedule, TensorInfo,
};

pub use crate::builder::Builder;
pub use crate::error::{Error, Problem, Result};
pub use crate::optimizer::AdamW;
pub use crate::report::Report;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
