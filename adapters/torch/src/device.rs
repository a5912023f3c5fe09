//! The devices that a step runs on.

use fused_adam::Device;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::error::to_retryable_error;
use crate::libtorch::Libtorch;
use crate::thread_pool::set_thread_count;
use crate::view::Location;

/// The CPU or one GPU. Opening a GPU makes it the calling thread's current device.
#[pyclass(module = "fused_adam._native", name = "Device", frozen)]
pub struct PyDevice {
    pub device: Device,
    pub gpu_index: Option<i32>,
}

#[pymethods]
impl PyDevice {
    /// `is_hip` says whether torch is built for AMD GPUs.
    #[new]
    #[pyo3(signature = (gpu_index = None, *, is_hip = false))]
    fn new(gpu_index: Option<u16>, is_hip: bool) -> PyResult<Self> {
        let libtorch = Libtorch::get()?;
        let device = match gpu_index {
            None => Ok(Device::cpu()),
            Some(index) if is_hip => Device::hip_shared_with(index.into(), &libtorch.path),
            Some(index) => Device::cuda(index.into()),
        };
        let mut device = device.map_err(to_retryable_error)?;
        if let Some(thread_pool) = libtorch.thread_pool {
            device = device.with_thread_pool(thread_pool);
        }
        Ok(Self { device, gpu_index: gpu_index.map(Into::into) })
    }

    /// Describes the hardware, as a step with `thread_count` threads uses it.
    fn describe(&self, thread_count: usize) -> String {
        set_thread_count(thread_count);
        self.device.to_string()
    }
}

/// Maps each GPU backend in this build to its architectures.
#[pyfunction]
pub fn get_gpu_backends(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    Device::built_in().into_py_dict(py)
}

/// Identifies the tensors that one stepper processes: those on one device whose sum of squares is
/// reduced over the same ranks.
#[pyclass(module = "fused_adam._native", frozen, eq, hash)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceGroup {
    pub location: Location,
    /// An index into `TensorList.shardings`, or `None` for plain tensors.
    #[pyo3(get)]
    pub sharding: Option<usize>,
    /// Whether the tensors only contribute to the norm.
    pub norm_only: bool,
}

#[pymethods]
impl DeviceGroup {
    #[getter]
    fn gpu_index(&self) -> Option<i32> {
        self.location.gpu_index()
    }

    /// The index of an accelerator that the crate has no driver for.
    #[getter]
    fn foreign_index(&self) -> Option<i32> {
        self.location.foreign_index()
    }
}
