//! [`Adam`]: the safe optimizer that owns its state, with named tensors, groups and checkpoints.
//!
//! `adam` defines the struct. `tensors`, `step`, `accumulate`, `state`, `weights`, `report`,
//! `validate` and `files` add its methods, and the other modules define its parts.

mod accumulate;
mod adam;
mod borrows;
#[cfg(feature = "checkpoints")]
mod checkpoint;
mod controls;
mod entry;
#[cfg(feature = "checkpoints")]
mod files;
mod grad_sums;
mod handles;
mod norm_buffers;
mod report;
mod rules;
mod schedule;
mod settings;
mod state;
mod step;
mod store;
mod tensors;
mod validate;
mod weights;

pub use self::controls::{Controls, Sums};
pub use self::handles::{Grad, GroupId, Param, Update, Weight, WeightMut};
pub use self::rules::{Rules, TensorInfo};
pub use self::{adam::Adam, report::Report, schedule::Schedule};
#[cfg(feature = "checkpoints")]
pub use self::{
    checkpoint::Metadata,
    files::{LoadOptions, Loaded},
};
