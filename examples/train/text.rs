//! The training text, and the windows drawn from it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::model::Window;

/// Enough bytes for at least one [`Window`].
pub struct Text(Vec<u8>);

impl Text {
    pub fn built_in() -> Self {
        Self(include_bytes!("../../LICENSE-APACHE").into())
    }

    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes = fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let (len, min_len) = (bytes.len(), size_of::<Window>());
        ensure!(len > 0, "{name} is empty");
        ensure!(len >= min_len, "{name} is too short: {len} bytes, expected at least {min_len}");
        Ok(Self(bytes))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn sample_windows(&self, rng: &mut fastrand::Rng, count: usize) -> Vec<Window> {
        let windows = self.0.array_windows();
        (0..count).filter_map(|_| rng.choice(windows.clone())).copied().collect()
    }

    /// Up to `max_count` evenly spaced windows.
    pub fn strided_windows(&self, max_count: usize) -> Vec<Window> {
        self.0.array_windows().step_by(self.len().div_ceil(max_count)).copied().collect()
    }
}
