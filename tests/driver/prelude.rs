//! The imports that the test modules and fixtures share.

pub use std::{assert_matches, env, fs, path::Path, process::ExitCode, sync::Arc, thread};

pub use anyhow::{Context, Result, bail, ensure};
pub use fused_adam::{
    cudarc::driver::{CudaContext, CudaStream},
    multi_tensor::*,
    *,
};
pub use libloading::Library;
pub use libtest_mimic::Completion;
pub use tempfile::{NamedTempFile, tempdir};

pub(crate) use crate::{dyn_buffer::*, fixture::*};
