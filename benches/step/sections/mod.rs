//! The benchmark's sections, each of which prints one table.

mod host;
mod lifecycle;
mod scaling;
mod simd;
mod steps;
mod sweep;

use anyhow::Result;
use clap::ValueEnum;

use crate::harness::Harness;

#[derive(Clone, Copy, ValueEnum)]
pub enum Section {
    /// The main workloads, against the roofline
    Steps,
    /// Shapes and options that the code is not tuned for, against the roofline
    Untuned,
    /// Host overhead per tensor
    Host,
    /// AVX2 versus AVX-512, on a CPU that has both
    Simd,
    /// The first step, save and load
    Lifecycle,
    /// Launch configurations versus the default, on a GPU
    Sweep,
    /// Time and memory for up to 100,000 tensors and a billion elements; needs 9 GB
    Scaling,
}

impl Section {
    pub const DEFAULT: &[Self] =
        &[Self::Steps, Self::Untuned, Self::Host, Self::Simd, Self::Lifecycle];

    pub fn run(self, harness: &mut Harness) -> Result<()> {
        match self {
            Self::Steps => steps::run(harness, "Steps", steps::TUNED_CASES),
            Self::Untuned => {
                steps::run(harness, "Untuned shapes and options", steps::UNTUNED_CASES)
            }
            Self::Host => host::run(harness),
            Self::Simd => simd::run(harness),
            Self::Lifecycle => lifecycle::run(harness),
            Self::Sweep => sweep::run(harness),
            Self::Scaling => scaling::run(harness),
        }
    }
}
