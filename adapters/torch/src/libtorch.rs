//! The entry points of the torch that is loaded in this process.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;

use dlpark::ffi::{DLDeviceType, DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLTensor};
use libloading::Library;
use pyo3::exceptions::{PyImportError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use crate::inspector::Inspector;
use crate::thread_pool::TorchThreadPool;
use crate::view::Location;

static LIBTORCH: OnceLock<Libtorch> = OnceLock::new();

pub struct Libtorch {
    /// `torch.Tensor`.
    pub tensor_class: Py<PyType>,
    /// The file of torch's extension module.
    pub path: PathBuf,
    /// Fills in a `DLTensor` for an instance of `tensor_class`. It is cheaper than `data_ptr()` alone.
    pub fill_dltensor: unsafe extern "C" fn(*mut c_void, *mut DLTensor) -> c_int,
    current_stream: unsafe extern "C" fn(DLDeviceType, i32, *mut *mut c_void) -> c_int,
    /// These two are `None` where torch's extension module does not lead to their symbols, as on Windows.
    pub inspector: Option<Inspector>,
    pub thread_pool: Option<TorchThreadPool>,
    _library: Library,
}

/// Looks up the entry points of torch's extension module at `path`. `sample` is a plain
/// `torch.Tensor`. Returns whether the inspector and torch's thread pool are available.
#[pyfunction]
pub fn load_libtorch(path: PathBuf, sample: &Bound<'_, PyAny>) -> PyResult<(bool, bool)> {
    let tensor_class = sample.get_type();
    let capsule = tensor_class.getattr("__dlpack_c_exchange_api__")?;
    let api = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
    // SAFETY: a capsule of this name holds a function table with static lifetime. Every version starts
    // with the same header, which is checked before any function is called.
    let api = unsafe { api.cast::<DLPackExchangeAPI>().as_ref() };
    let version = api.header.version.major;
    let (DLPACK_MAJOR_VERSION, Some(fill_dltensor), Some(current_stream)) =
        (version, api.dltensor_from_py_object_no_sync, api.current_work_stream)
    else {
        return Err(PyImportError::new_err(format!(
            "torch must provide all of version {DLPACK_MAJOR_VERSION} of DLPack's C exchange API, \
             but provides version {version} or lacks a function; upgrade torch"
        )));
    };
    // SAFETY: the module is already loaded, so no initializer runs.
    let library = unsafe { Library::new(&path) }.map_err(|error| {
        PyImportError::new_err(format!("cannot open {}: {error}", path.display()))
    })?;
    let libtorch = Libtorch {
        tensor_class: tensor_class.unbind(),
        path,
        fill_dltensor,
        current_stream,
        inspector: Inspector::load(&library, sample)?,
        thread_pool: TorchThreadPool::load(&library),
        _library: library,
    };
    let libtorch = LIBTORCH.get_or_init(|| libtorch);
    Ok((libtorch.inspector.is_some(), libtorch.thread_pool.is_some()))
}

impl Libtorch {
    pub fn get() -> PyResult<&'static Self> {
        LIBTORCH.get().ok_or_else(|| PyRuntimeError::new_err("load_libtorch was not called"))
    }

    /// torch's current stream for `location`, if that is a GPU.
    pub fn get_current_stream(
        &self,
        py: Python<'_>,
        location: Location,
    ) -> PyResult<Option<usize>> {
        let Location::Gpu(device) = location else { return Ok(None) };
        let mut stream = ptr::null_mut();
        // SAFETY: the device is that of a torch tensor, and `py` proves that this thread has the GIL.
        match unsafe { (self.current_stream)(device.device_type, device.device_id, &mut stream) } {
            0 => Ok(Some(stream.expose_provenance())),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
