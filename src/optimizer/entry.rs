//! An optimizer's record of one tensor, excluding its state.

use std::slice;

use super::rules::TensorInfo;
use crate::dtype::DType;

/// Sentinels for [`Entry::last_call`]. Both exceed any call count, so the one comparison that detects
/// a duplicate in a step also detects them.
pub const FROZEN: u64 = u64::MAX - 1;
pub const REMOVED: u64 = u64::MAX;

pub struct Entry {
    pub dtype: DType,
    pub len: usize,
    pub group: usize,
    /// Selects the tensor's random bits for stochastic rounding.
    pub key: u64,
    /// The `Adam::call_count` of the last call that listed the tensor, or [`FROZEN`] or [`REMOVED`].
    pub last_call: u64,
    /// The fields that a step does not read.
    pub details: Box<Details>,
}

pub struct Details {
    /// The primary name, followed by the aliases.
    pub names: Vec<Box<str>>,
    pub shape: Option<Box<[usize]>>,
    /// Whether the rules chose the tensor's group.
    pub follows_rules: bool,
    /// The `Adam::call_count` when the tensor was added or last unfrozen.
    pub trainable_since: u64,
}

impl Entry {
    pub fn name(&self) -> &str {
        &self.details.names[0]
    }

    pub fn info(&self) -> TensorInfo<'_> {
        let shape = self.details.shape.as_deref().unwrap_or(slice::from_ref(&self.len));
        TensorInfo { name: self.name(), dtype: self.dtype, shape }
    }

    /// [`info`](Self::info) under each of the tensor's names.
    pub fn infos(&self) -> impl Iterator<Item = TensorInfo<'_>> {
        self.details.names.iter().map(|name| TensorInfo { name, ..self.info() })
    }

    pub fn is_trainable(&self) -> bool {
        self.last_call < FROZEN
    }

    pub fn is_removed(&self) -> bool {
        self.last_call == REMOVED
    }
}
