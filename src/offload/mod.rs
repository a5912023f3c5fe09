//! CPU passes over tensors whose weights, gradients or 16-bit copies are on another device.
//!
//! Every pass is staged through a [`Ring`]. Only its [`Transfers`](transfers::Transfers) depends on
//! the device.

mod gpu;
mod passes;
mod ring;
mod streams;
pub mod transfers;

pub use self::{gpu::CpuOffload, ring::Ring};
