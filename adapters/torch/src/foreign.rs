//! Offload from a *foreign* device: an accelerator that the crate has no driver for, such as an XPU.
//! `_step/transfers.py` is the Python side.

use dlpark::ffi::DLDataType;
use fused_adam::Error;
use fused_adam::multi_tensor::Address;
use fused_adam::multi_tensor::transfers::{Direction, Piece, Transfers, Waiter};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::view::{Location, TensorView, parse_weight_dtype};

/// The metadata of a tensor on a foreign device, with a synthetic address.
#[pyclass(module = "fused_adam._native", frozen)]
pub struct ForeignTensor {
    tensor: Py<PyAny>,
    address: Address,
    device_index: i32,
    dtype: Option<DLDataType>,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

#[pymethods]
impl ForeignTensor {
    #[new]
    fn new(tensor: Bound<'_, PyAny>, address: Address) -> PyResult<Self> {
        let device_index: Option<i32> = tensor.getattr("device")?.getattr("index")?.extract()?;
        Ok(Self {
            address,
            device_index: device_index.unwrap_or(0),
            dtype: parse_weight_dtype(tensor.getattr("dtype")?.str()?.to_str()?),
            shape: tensor.getattr("shape")?.extract()?,
            strides: tensor.call_method0("stride")?.extract()?,
            tensor: tensor.unbind(),
        })
    }
}

impl ForeignTensor {
    /// Returns `None` unless `object` is a `ForeignTensor` of a supported dtype.
    #[cold]
    pub fn read_view<'a>(object: &'a Bound<'_, PyAny>) -> Option<TensorView<'a>> {
        let Self { address, device_index, dtype, shape, strides, .. } =
            object.cast_exact::<Self>().ok()?.get();
        let (location, len) =
            (Location::Foreign(*device_index), shape.iter().product::<i64>() as usize);
        Some(TensorView { address: *address, location, dtype: (*dtype)?, len, shape, strides })
    }

    /// The tensor inside a `ForeignTensor`, or any other `object` itself.
    pub fn unwrap<'a, 'py>(object: &'a Bound<'py, PyAny>) -> &'a Bound<'py, PyAny> {
        object.cast_exact::<Self>().map_or(object, |foreign| foreign.get().tensor.bind(object.py()))
    }
}

/// The driver of a foreign device: an instance of `TorchTransfers` in `_step/transfers.py`. Only torch
/// can copy to and from such a device, so the step reacquires the GIL for each of these calls.
pub struct TorchTransfers(pub Py<PyAny>);

impl TorchTransfers {
    fn call_method(&self, name: &str, args: impl for<'py> PyCallArgs<'py>) -> Result<(), Error> {
        Python::attach(|py| self.0.call_method1(py, name, args).map(drop))
            .map_err(to_transfer_error)
    }
}

fn to_transfer_error(error: PyErr) -> Error {
    Error::Transfer(Box::new(error))
}

// SAFETY: the Python class implements each method's contract with torch's streams and events.
unsafe impl Transfers for TorchTransfers {
    fn pin(&mut self, buffer_index: usize, bytes: usize) -> Result<Address, Error> {
        Python::attach(|py| self.0.call_method1(py, "pin", (buffer_index, bytes))?.extract(py))
            .map_err(to_transfer_error)
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        self.call_method("synchronize", ())
    }

    fn copy(&mut self, direction: Direction, regions: &[Piece], event: usize) -> Result<(), Error> {
        let regions: Vec<_> =
            regions.iter().map(|region| (region.device, region.host, region.bytes)).collect();
        self.call_method("copy", (matches!(direction, Direction::Download), regions, event))
    }

    fn wait(&mut self, waiter: Waiter, event: usize) -> Result<(), Error> {
        let method = match waiter {
            Waiter::Host => "wait_on_host",
            Waiter::Downloads => "wait_on_download_stream",
            Waiter::Caller => "wait_on_current_stream",
        };
        self.call_method(method, (event,))
    }

    fn drain(&mut self) {
        // This fails only after the device or the interpreter has shut down. torch's allocator does not
        // reuse pinned memory before its copies have run in any case.
        Python::try_attach(|py| drop(self.0.call_method0(py, "drain")));
    }
}
