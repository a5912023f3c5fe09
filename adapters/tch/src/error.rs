//! Error types.

use tch::{Device, Kind};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a call into this crate. No weight or state changed, unless the error is
/// [`fused_adam::Error::Interrupted`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A variable failed validation.
    #[error("variable `{name}`: {problem}")]
    Variable {
        /// The variable's name in the store.
        name: String,
        /// The cause.
        problem: Problem,
    },
    /// libtorch or the core crate does not support the device.
    #[error("the device must be the CPU or a primary CUDA context, but is {0}")]
    Backend(String),
    /// libtorch is built for the CPU or for ROCm.
    #[error("a GPU step requires a CUDA build of libtorch: {0}")]
    NoCuda(Box<dyn std::error::Error + Send + Sync>),
    /// The core crate rejected an option, a step or a checkpoint, or the device failed.
    #[error(transparent)]
    Adam(#[from] fused_adam::Error),
    /// A call into tch failed.
    #[error(transparent)]
    Tch(#[from] tch::TchError),
}

/// Why a variable failed validation. `operand` is "weight", "gradient", "copy" or "master weight".
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Problem {
    #[error("the {operand} must be Float, Half or BFloat16, but is {found:?}")]
    Kind { operand: &'static str, found: Kind },
    #[error("the {operand} must have shape {expected:?}, but has {found:?}")]
    Shape { operand: &'static str, expected: Vec<i64>, found: Vec<i64> },
    #[error("the {operand} must be on the optimizer's device, {expected:?}, but is on {found:?}")]
    Device { operand: &'static str, expected: Device, found: Device },
    #[error("the {operand} must be dense and contiguous, and not a negated view")]
    Layout { operand: &'static str },
    #[error("both the weight and its copy have a gradient; use only one in the forward pass")]
    TwoGradients,
    #[error("the optimizer has no variable with this name")]
    Unknown,
}

impl Problem {
    #[cold]
    pub(crate) fn with_name(self, name: &str) -> Error {
        Error::Variable { name: name.into(), problem: self }
    }
}
