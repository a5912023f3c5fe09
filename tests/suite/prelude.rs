//! The imports that the test modules share.

pub use std::{env, fmt::Debug, fs, iter::zip, ops::Range, path::Path, thread};

pub use fused_adam::{DType::*, cudarc::driver::DeviceSlice, multi_tensor::*, *};
pub use tempfile::{NamedTempFile, tempdir};

pub(crate) use crate::{Backend, checkpoint_editor::*, dyn_buffer::*, fixture::*, rng::Rng};
