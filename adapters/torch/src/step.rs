//! Runs the two phases of a step on all device groups of a batch.

use std::sync::{Mutex, PoisonError};

use dlpark::ffi::DLDataType;
use fused_adam::multi_tensor::{
    Address, Pending, SUM_WORDS, Step, Stepper, Tensor, TensorNorms, unscaler,
};
use fused_adam::{Error, LossScale, Problem};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use self_cell::{MutBorrow, self_cell};

use crate::error::{describe_param, to_python_error, to_retryable_error};
use crate::reader::TensorReader;
use crate::stepper::PyStepper;
use crate::tensor_list::{TensorList, get_position};
use crate::thread_pool::set_thread_count;
use crate::view::Location;

/// The named tuple of `_step/options.py`. Its tensors arrive through [`DeviceInputs`].
type StepOptions<'py> = (Option<f64>, Option<f64>, Py<PyAny>, u64, Bound<'py, PyAny>, Py<PyAny>);

/// The stepper and the scalar tensors of one device group: `DeviceInputs` in `_step/executor.py`, which
/// documents the fields.
#[derive(FromPyObject)]
pub struct DeviceInputs<'py> {
    stepper: Bound<'py, PyStepper>,
    lrs: Bound<'py, PyDict>,
    loss_scale: Option<Bound<'py, PyAny>>,
    found_inf: Option<Bound<'py, PyAny>>,
    sum_of_squares: Option<Bound<'py, PyAny>>,
    grad_norm: Option<Bound<'py, PyAny>>,
    per_tensor_sums: Option<Bound<'py, PyAny>>,
    grad_norms: Option<Bound<'py, PyAny>>,
}

/// Reads the addresses of one device group's scalar tensors, and keeps those tensors alive.
struct InputReader<'a> {
    reader: &'a mut TensorReader,
    location: Location,
    keep_alive: &'a mut Vec<Py<PyAny>>,
}

impl InputReader<'_> {
    fn read(
        &mut self,
        tensor: &Bound<'_, PyAny>,
        name: &str,
        dtype: DLDataType,
        len: usize,
    ) -> PyResult<Address> {
        self.keep_alive.push(tensor.clone().unbind());
        self.reader.read_flat(tensor, name, dtype, len, self.location)
    }

    fn read_f32(
        &mut self,
        tensor: Option<Bound<'_, PyAny>>,
        name: &str,
    ) -> PyResult<Option<Address>> {
        tensor.map(|tensor| self.read(&tensor, name, DLDataType::F32, 1)).transpose()
    }
}

type UnappliedStep<'a> = Option<Pending<'a>>;

self_cell!(
    /// A stepper, together with the step that borrows it.
    struct BegunStep {
        owner: MutBorrow<Box<Stepper>>,
        #[not_covariant]
        dependent: UnappliedStep,
    }
);

/// A step that has been validated and has summed its squares, but has changed nothing.
///
/// It owns the steppers until it is applied. As a context manager, it aborts the step on exit otherwise.
#[pyclass(module = "fused_adam._native")]
pub struct PendingStep {
    /// The mutex only makes the class `Sync`: PyO3 checks borrows.
    steps: Mutex<Vec<(Py<PyStepper>, BegunStep)>>,
    /// The batch and the scalar tensors.
    keep_alive: Vec<Py<PyAny>>,
}

/// Validates the step and sums the squares of its gradients. `inputs` has one item per device group.
#[pyfunction]
pub fn begin<'py>(
    batch: &Bound<'py, TensorList>,
    inputs: Vec<DeviceInputs<'py>>,
    options: StepOptions<'py>,
    thread_count: usize,
) -> PyResult<PendingStep> {
    let py = batch.py();
    let (max_grad_norm, max_tensor_norm, _, seed, loss_scale, _) = options;
    let keep_alive = vec![batch.clone().into_any().unbind()];
    let mut pending = PendingStep { steps: Mutex::default(), keep_alive };
    let batch = &mut *batch.try_borrow_mut()?;
    if inputs.len() != batch.device_groups.len() {
        let (expected, actual) = (batch.device_groups.len(), inputs.len());
        return Err(PyValueError::new_err(format!(
            "inputs must have {expected} items, not {actual}"
        )));
    }
    set_thread_count(thread_count);

    for ((group, descriptors), inputs) in batch.device_groups.iter().zip(inputs) {
        let stream = batch.builder.reader.libtorch.get_current_stream(py, group.location)?;
        let mut reader = InputReader {
            reader: &mut batch.builder.reader,
            // The CPU computes the steps of a foreign device.
            location: if group.location.gpu_index().is_some() {
                group.location
            } else {
                Location::Host
            },
            keep_alive: &mut pending.keep_alive,
        };
        let mut step = Step {
            tensors: descriptors,
            max_grad_norm,
            norm_only: group.norm_only,
            skip_at: reader.read_f32(inputs.found_inf, "found_inf")?,
            overflow_checked: true,
            grad_norm_at: reader.read_f32(inputs.grad_norm, "grad_norm")?,
            seed,
            stream,
            capturable: true,
            ..Step::default()
        };
        if let Some(sum) = &inputs.sum_of_squares {
            step.sums_at = Some(reader.read(sum, "sum_of_squares", DLDataType::I64, SUM_WORDS)?);
        }
        if let (Some(limit), Some(sums), Some(norms)) =
            (max_tensor_norm, &inputs.per_tensor_sums, &inputs.grad_norms)
        {
            let count = batch.param_count;
            let sums_at =
                reader.read(sums, "per_tensor_sums", DLDataType::I64, count * SUM_WORDS)?;
            let norms_at = reader.read(norms, "grad_norms", DLDataType::F32, count)?;
            step.tensor_norms = Some(TensorNorms { limit, count, sums_at, norms_at });
        }
        let mut lr_addresses = Vec::new();
        if !group.norm_only {
            for (group_index, lr) in &inputs.lrs {
                lr_addresses
                    .push((group_index.extract()?, reader.read(&lr, "lr", DLDataType::F32, 1)?));
            }
            step.groups = &batch.groups;
            step.lr_at = &lr_addresses;
            step.loss_scale_at = reader.read_f32(inputs.loss_scale, "grad_scale")?;
            if step.loss_scale_at.is_none() {
                step.loss_scale = loss_scale.extract::<Option<f64>>()?.map(LossScale::Fixed);
            }
        }

        let mut owner = inputs.stepper.try_borrow_mut()?;
        owner.check_location(group.location)?;
        let stepper = MutBorrow::new(owner.take()?);
        let result = py.detach(|| {
            BegunStep::try_new_or_recover(stepper, |stepper| {
                // SAFETY: each address belongs to a tensor whose dtype, size, layout and device were
                // checked, and that `pending` keeps alive. torch reuses GPU memory only in the order of
                // the current stream. As for torch's optimizers, a captured graph is valid only while
                // the optimizer, which owns this stepper and the state, is alive.
                unsafe { stepper.borrow_mut().begin(&step) }.map(Some)
            })
        });
        match result {
            Ok(begun) => pending.steps().push((inputs.stepper.clone().unbind(), begun)),
            Err((stepper, error)) => {
                owner.restore(stepper.into_inner());
                return Err(name_params_in_error(error, batch.param_groups.bind(py), descriptors));
            }
        }
    }
    batch.prefetch_version_counters(py);
    Ok(pending)
}

#[pymethods]
impl PendingStep {
    /// Updates every device group. A failure after the first write poisons all their steppers.
    fn apply(&mut self, py: Python<'_>) -> PyResult<()> {
        let steps = self.steps();
        let result = py.detach(|| {
            steps.iter_mut().enumerate().try_for_each(|(index, (_, begun))| {
                match begun.with_dependent_mut(|_, step| step.take().map_or(Ok(()), Pending::apply))
                {
                    Err(error) if index > 0 && !matches!(error, Error::Interrupted(_)) => {
                        Err(Error::Interrupted(Box::new(error)))
                    }
                    result => result,
                }
            })
        });
        self.restore_steppers(py, matches!(result, Err(Error::Interrupted(_))));
        result.map_err(to_python_error)
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        self.restore_steppers(py, false);
    }
}

impl PendingStep {
    fn steps(&mut self) -> &mut Vec<(Py<PyStepper>, BegunStep)> {
        self.steps.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Aborts each step that has not been applied, and returns the steppers to their owners.
    fn restore_steppers(&mut self, py: Python<'_>, poison: bool) {
        for (owner, begun) in self.steps().drain(..) {
            let mut stepper = begun.into_owner().into_inner();
            if poison {
                stepper.interrupt();
            }
            owner.borrow_mut(py).restore(stepper);
        }
    }
}

impl Drop for PendingStep {
    fn drop(&mut self) {
        if !self.steps().is_empty() {
            Python::attach(|py| self.restore_steppers(py, false));
        }
    }
}

/// The power of two by which the norm pass multiplies gradients before it squares them.
#[pyfunction]
pub fn get_unscale_factor(loss_scale: f64) -> f32 {
    unscaler(loss_scale)
}

/// Replaces the descriptor indices in `error` by parameter names.
fn name_params_in_error(
    error: Error,
    param_groups: &Bound<'_, PyList>,
    descriptors: &[Tensor],
) -> PyErr {
    let Error::Tensor { index, problem, .. } = error else { return to_retryable_error(error) };
    let describe = |index: usize| describe_param(param_groups, get_position(&descriptors[index]));
    PyValueError::new_err(match problem {
        Problem::Overlap { operand, other, other_operand } => {
            let (name, other_name) = (describe(index), describe(other));
            format!("{name}: the {operand} overlaps the {other_operand} of {other_name}")
        }
        problem => format!("{}: {problem}", describe(index)),
    })
}
