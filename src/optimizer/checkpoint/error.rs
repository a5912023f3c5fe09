//! Errors of reading and writing files.

use std::{fmt::Display, io, path::Path};

use crate::error::{CheckpointProblem, Error};

/// An error to which the file's path has not been attached yet.
pub enum FileError {
    Checkpoint(CheckpointProblem),
    Other(Error),
}

impl FileError {
    pub fn with_path(self, path: &Path) -> Error {
        match self {
            Self::Checkpoint(problem) => Error::Checkpoint { path: path.into(), problem },
            Self::Other(error) => error,
        }
    }
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        Self::Checkpoint(error.into())
    }
}

impl From<Error> for FileError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub fn corrupt(cause: impl ToString) -> FileError {
    FileError::Checkpoint(CheckpointProblem::Damaged(cause.to_string()))
}

/// The file is valid, but does not match the optimizer.
pub fn mismatch_error(path: &Path, cause: String) -> Error {
    Error::Checkpoint { path: path.into(), problem: CheckpointProblem::Mismatch(cause) }
}

/// The file is valid, but its tensor `name` cannot be converted to the optimizer's format or type.
pub fn conversion_error(path: &Path, name: &str, cause: impl Display) -> Error {
    mismatch_error(path, format!("`{name}` cannot be converted: {cause}"))
}
