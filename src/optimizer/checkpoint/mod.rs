//! The checkpoint format: an optimizer's arrays and their manifest, as one safetensors file.
//! [The manual](crate::manual::checkpoints#format-version-2) specifies it.
//! [`weights_file`] reads and writes safetensors files that hold only weights.

mod atomic_file;
mod contents;
mod error;
mod manifest;
mod open;
mod save;
mod stream;
mod weights_file;

pub use self::contents::{Contents, Field, Metadata, Progress, TensorRecord};
pub use self::weights_file::{WeightsFile, write_weights};
pub use self::{error::mismatch_error, open::Checkpoint, save::save};
