//! Wraps the crate's `Stepper`.

use std::mem;
use std::sync::{Mutex, PoisonError};

use fused_adam::multi_tensor::Stepper;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::device::PyDevice;
use crate::error::{to_python_error, to_retryable_error};
use crate::foreign::TorchTransfers;
use crate::view::Location;

/// Runs the steps of one device group.
#[pyclass(module = "fused_adam._native", name = "Stepper")]
pub struct PyStepper {
    /// `None` while a `PendingStep` owns it. The mutex only makes the class `Sync`: PyO3 checks borrows.
    stepper: Mutex<Option<Box<Stepper>>>,
    gpu_index: Option<i32>,
    foreign_index: Option<i32>,
    /// The totals of skipped steps and rejected elements that `poll_status` has reported.
    reported_totals: (u64, u64),
}

#[pymethods]
impl PyStepper {
    #[new]
    fn new(device: &PyDevice) -> PyResult<Self> {
        let stepper = Stepper::new(&device.device).map_err(to_retryable_error)?;
        Ok(Self::wrap(stepper, device.gpu_index, None))
    }

    /// A stepper that computes on the CPU `host`, for tensors on the accelerator `foreign_index`.
    #[staticmethod]
    fn with_transfers(host: &PyDevice, foreign_index: i32, transfers: Py<PyAny>) -> PyResult<Self> {
        let stepper = Stepper::with_transfers(&host.device, TorchTransfers(transfers));
        Ok(Self::wrap(stepper.map_err(to_python_error)?, None, Some(foreign_index)))
    }

    /// Returns the skipped-step and rejected-element counts since the last call, and the flat indices of
    /// the latest non-finite parameters. Returns `None` if both counts are 0. Does not synchronize.
    ///
    /// It never raises, because the preceding step has been applied and must not appear to have failed.
    /// The next call reports what this one missed, and the next step raises any persistent error.
    fn poll_status(&mut self) -> Option<(u64, u64, Vec<usize>)> {
        let outcome = self.get_mut().ok()?.poll().ok()??;
        let totals = (outcome.total_skipped, outcome.total_rejected);
        let previous = mem::replace(&mut self.reported_totals, totals);
        (totals != previous)
            .then(|| (totals.0 - previous.0, totals.1 - previous.1, outcome.non_finite_tensors()))
    }

    /// Raises if a step failed after it began to write, and `clear_poison` was not called since.
    fn check_not_poisoned(&mut self) -> PyResult<()> {
        self.get_mut()?.check_whole().map_err(to_python_error)
    }

    /// Makes every step raise until `clear_poison` is called.
    fn poison(&mut self) -> PyResult<()> {
        self.get_mut().map(Stepper::interrupt)
    }

    fn clear_poison(&mut self) -> PyResult<()> {
        self.get_mut().map(Stepper::resume)
    }
}

impl PyStepper {
    fn wrap(stepper: Stepper, gpu_index: Option<i32>, foreign_index: Option<i32>) -> Self {
        let stepper = Mutex::new(Some(Box::new(stepper)));
        Self { stepper, gpu_index, foreign_index, reported_totals: (0, 0) }
    }

    /// Raises unless this stepper can access tensors in `location`.
    pub fn check_location(&self, location: Location) -> PyResult<()> {
        let Self { gpu_index, foreign_index, .. } = *self;
        if (location.gpu_index(), location.foreign_index()) == (gpu_index, foreign_index) {
            return Ok(());
        }
        Err(PyValueError::new_err(format!(
            "the stepper must be for {location}, but has gpu_index {gpu_index:?} and foreign_index \
             {foreign_index:?}"
        )))
    }

    pub fn get_mut(&mut self) -> PyResult<&mut Stepper> {
        self.as_option().as_deref_mut().ok_or_else(make_reentrancy_error)
    }

    /// Moves the stepper out, until [`restore`](Self::restore) is called.
    pub fn take(&mut self) -> PyResult<Box<Stepper>> {
        self.as_option().take().ok_or_else(make_reentrancy_error)
    }

    pub fn restore(&mut self, stepper: Box<Stepper>) {
        *self.as_option() = Some(stepper);
    }

    fn as_option(&mut self) -> &mut Option<Box<Stepper>> {
        self.stepper.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

fn make_reentrancy_error() -> PyErr {
    PyRuntimeError::new_err("the optimizer was called from within its own step")
}
