//! The state fields of a tensor, and their storage formats.
//!
//! [`Layout::of`] is the single definition of which fields a tensor needs. Validation, backends and
//! checkpoints iterate over its [`Slot`]s, and so does a framework that allocates the state for
//! [`multi_tensor`](crate::multi_tensor). [`Format::decode`] and [`Format::encode`] convert moments
//! to and from `f32`, and [`codec`] converts master weights.
//!
//! ```
//! use fused_adam::{DType, Group, Moments, state::Layout};
//!
//! let layout = Layout::of(&Group::default().moments(Moments::Int8), DType::Bf16, 64);
//! let fields: Vec<_> = layout.slots().map(|(slot, _)| (slot.name(), layout.bytes(slot))).collect();
//! assert_eq!(fields, [("step", 8), ("exp_avg", 68), ("exp_avg_sq", 68), ("remainder", 128)]);
//! ```

pub mod codec;
mod layout;

pub use self::layout::{Format, Layout, Slot};
