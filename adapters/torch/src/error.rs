//! Converts the crate's errors to Python exceptions.

use fused_adam::Error;
use pyo3::create_exception;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;

/// The index of a parameter's group, and the parameter's index in that group.
pub type Position = (usize, usize);

create_exception!(
    fused_adam._native,
    DriverOutOfMemory,
    PyRuntimeError,
    "The GPU driver ran out of memory in a call that changed nothing, so the call can be retried."
);

/// As [`to_python_error`], for a call that has changed no weight or state.
pub fn to_retryable_error(error: Error) -> PyErr {
    match error {
        Error::GpuOutOfMemory { .. } => DriverOutOfMemory::new_err(error.to_string()),
        _ => to_python_error(error),
    }
}

pub fn to_python_error(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::InvalidOption { .. } | Error::Tensor { .. } | Error::Argument(_) => {
            PyValueError::new_err(message)
        }
        Error::Unavailable { backend: backend @ ("CUDA" | "HIP"), .. } => {
            PyRuntimeError::new_err(format!("{message}. {}", format_rebuild_hint(backend)))
        }
        // An exception from `TorchTransfers` propagates unchanged.
        Error::Transfer(cause) => cause
            .downcast::<PyErr>()
            .map_or_else(|_| PyRuntimeError::new_err(message), |error| *error),
        Error::Broken => PyRuntimeError::new_err(
            "an earlier step was interrupted and left the weights and state partly written; \
             restore the model from a checkpoint, and then call load_state_dict",
        ),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// Without these flags, pip would keep the installed package or reuse a cached wheel.
fn format_rebuild_hint(backend: &str) -> String {
    let feature =
        if backend == "HIP" { "--config-settings=build-args=--features=hip " } else { "" };
    format!(
        "If the package has to be rebuilt, run `pip install --force-reinstall --no-deps \
         --no-cache-dir {feature}./adapters/torch` in a checkout of its source, on a machine with Rust"
    )
}

/// Names a parameter for a message: by `param_names` if its group has them, and otherwise by position.
#[pyfunction]
pub fn describe_param(param_groups: &Bound<'_, PyList>, position: Position) -> String {
    let (group_index, index) = position;
    let get_name = || param_groups.get_item(group_index)?.get_item("param_names")?.get_item(index);
    get_name().map_or_else(
        |_| format!("parameter {index} of group {group_index}"),
        |name| format!("parameter `{name}`"),
    )
}
