//! Adds released gradients to f32 accumulators in host memory.

use dlpark::ffi::DLDataType;
use fused_adam::multi_tensor::{Accumulation, Addend};
use pyo3::prelude::*;

use crate::device::DeviceGroup;
use crate::error::to_python_error;
use crate::reader::TensorReader;
use crate::stepper::PyStepper;
use crate::thread_pool::set_thread_count;
use crate::view::Location;

/// Gradients on one device, each with its accumulator.
#[pyclass(module = "fused_adam._native")]
pub struct AccumulationBatch {
    reader: TensorReader,
    addends: Vec<Addend>,
    /// The gradients' location, or `None` while the batch is empty.
    location: Option<Location>,
    keep_alive: Vec<Py<PyAny>>,
}

#[pymethods]
impl AccumulationBatch {
    #[new]
    #[pyo3(signature = (*, use_inspector))]
    fn new(use_inspector: bool) -> PyResult<Self> {
        let reader = TensorReader::new(use_inspector)?;
        Ok(Self { reader, addends: Vec::new(), location: None, keep_alive: Vec::new() })
    }

    /// Returns `false` unless `grad` is readable and has `accumulator`'s layout. With `overwrite`, the
    /// accumulator's previous values are ignored.
    #[pyo3(signature = (grad, accumulator, *, overwrite))]
    fn try_add(
        &mut self,
        grad: Bound<'_, PyAny>,
        accumulator: Bound<'_, PyAny>,
        overwrite: bool,
    ) -> bool {
        let mut dims = Vec::new();
        if let Some(sum) = self.reader.read_view(&accumulator).map(|view| view.copy_into(&mut dims))
            && (sum.location == Location::Host && sum.dtype == DLDataType::F32 && sum.is_dense())
            && let Some(view) = self.reader.read_view(&grad)
            && let Some(array) = view.to_array()
            && view.has_layout_of(&sum)
            && *self.location.get_or_insert(view.location) == view.location
        {
            self.addends.push(Addend {
                len: view.len,
                grad: array,
                sum: sum.address,
                first: overwrite,
            });
            self.keep_alive.extend([grad.unbind(), accumulator.unbind()]);
            return true;
        }
        false
    }

    /// The device group whose stepper downloads the gradients, or `None` if the batch is empty.
    #[getter]
    fn device_group(&self) -> Option<DeviceGroup> {
        self.location.map(|location| DeviceGroup { location, sharding: None, norm_only: false })
    }

    /// Adds the gradients to their accumulators, after the work on the current stream.
    fn run(&self, py: Python<'_>, stepper: &mut PyStepper, thread_count: usize) -> PyResult<()> {
        let Some(location) = self.location else { return Ok(()) };
        set_thread_count(thread_count);
        let stream = self.reader.libtorch.get_current_stream(py, location)?;
        let accumulation = Accumulation { addends: &self.addends, stream, ..Default::default() };
        stepper.check_location(location)?;
        let stepper = stepper.get_mut()?;
        // SAFETY: each address belongs to a tensor whose dtype, size, layout and device were checked, and
        // that `keep_alive` references. The package accesses an accumulator from one thread at a time.
        py.detach(|| unsafe { stepper.add_on_host(&accumulation) }).map_err(to_python_error)
    }
}
