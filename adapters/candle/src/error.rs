//! Error types.

use candle_core::{DType, DeviceLocation, Shape};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a call into this crate. `?` converts it to candle's error.
///
/// The call changed nothing, unless the error is [`fused_adam::Error::Interrupted`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A variable failed validation.
    #[error("variable `{name}`: {problem}")]
    Variable {
        /// The variable's name, or `#` and its index if the optimizer has no names.
        name: String,
        /// The cause.
        problem: Problem,
    },
    /// [`Builder::build`](crate::Builder::build) was given a map with no variables.
    #[error("the `VarMap` is empty; build the model before its optimizer")]
    EmptyMap,
    /// The variables have no names, so a checkpoint cannot identify them.
    #[error(
        "a checkpoint needs names, since the order of `VarMap::all_vars` differs between runs; \
         create the optimizer with `AdamW::builder`"
    )]
    Unnamed,
    /// The core crate rejected an option, a step or a checkpoint, or the device failed.
    #[error(transparent)]
    Adam(#[from] fused_adam::Error),
    /// A call into candle failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// Why a variable failed validation. `operand` is "weight", "gradient", "copy" or "master weight".
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Problem {
    #[error("the {operand} must be f32, f16 or bf16, but is {}", found.as_str())]
    DType { operand: &'static str, found: DType },
    #[error("the {operand} must have shape {expected:?}, but has {found:?}")]
    Shape { operand: &'static str, expected: Shape, found: Shape },
    #[error("the {operand} is on {found:?}, but must use the optimizer's `Device` ({expected:?})")]
    Device { operand: &'static str, expected: DeviceLocation, found: DeviceLocation },
    #[error("the device must be the CPU or, with this crate's `cuda` feature, CUDA, but is {0:?}")]
    Backend(DeviceLocation),
    #[error("the {operand} shares storage with `{other}`, which the step writes")]
    Shared { operand: &'static str, other: String },
    #[error("tied weights must be in one group, but `{0}` is in another")]
    TiedAcrossGroups(String),
    #[error(
        "the predicate matches only some names of this tied weight; `remove` all of them, then `add` \
         the ones to keep"
    )]
    TiedInPart,
    #[error("both the weight and its copy have a gradient; use only one in the forward pass")]
    TwoGradients,
    #[error("a copy is already registered")]
    TwoCopies,
    #[error(
        "inserted into the `VarMap` after the optimizer was built, so it would not be trained or \
         saved; call `add_new`, or exclude it with `build_named`"
    )]
    Joined,
    #[error(
        "`save_model` cannot save an integer dtype; exclude it with `build_named` and save it separately"
    )]
    Integers,
    #[error("another variable has the same name")]
    NameTaken,
    #[error("the optimizer has no variable with this name")]
    Unknown,
}

impl Problem {
    #[cold]
    pub(crate) fn with_name(self, name: &str) -> Error {
        Error::Variable { name: name.into(), problem: self }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
