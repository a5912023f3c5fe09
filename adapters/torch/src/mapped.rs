//! Pinned host memory that torch sees as GPU memory, for the state of `offload="mapped"`.
//!
//! As a GPU tensor, the state is accessed in stream order, so no reader sees a partial step. torch's
//! pinned allocator is not used because it rounds each size up to a power of two.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use dlpark::ffi::{DLDataType, DLDevice, DLDeviceType};
use dlpark::metadata::Fixed;
use dlpark::versioned::Dlpack;
use fused_adam::multi_tensor::{Address, Pinned};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::device::PyDevice;
use crate::error::to_retryable_error;

/// Maps the address of each live allocation to its size in bytes and the allocation.
type Registry = BTreeMap<Address, (usize, Weak<Allocation>)>;

fn lock_registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(BTreeMap::new());
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Most programs map no memory, and can skip the lookup of each address.
pub fn has_allocations() -> bool {
    !lock_registry().is_empty()
}

pub fn contains(address: Address) -> bool {
    let registry = lock_registry();
    let preceding = registry.range(..=address).next_back();
    preceding.is_some_and(|(start, (bytes, _))| address - start < *bytes)
}

struct Allocation {
    memory: Pinned,
    bytes: usize,
    /// As in torch's allocator, deallocation is ordered after the stream that was current at allocation.
    stream: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock_registry().remove(&self.memory.address());
        // SAFETY: torch never destroys its streams. The wait fails only after the device has shut down.
        let _ = unsafe { self.memory.wait(self.stream) };
    }
}

/// A reference to one allocation. Each tensor on the allocation holds another.
#[pyclass(module = "fused_adam._native", frozen)]
pub struct MappedMemory(Arc<Allocation>);

#[pymethods]
impl MappedMemory {
    /// Allocates `size` zeroed bytes for `device`, whose current stream is `stream`.
    #[new]
    fn new(py: Python<'_>, device: &PyDevice, size: usize, stream: usize) -> PyResult<Self> {
        let memory =
            py.detach(|| Pinned::zeros(&device.device, size)).map_err(to_retryable_error)?;
        let allocation = Arc::new(Allocation { memory, bytes: size, stream });
        lock_registry().insert(allocation.memory.address(), (size, Arc::downgrade(&allocation)));
        Ok(Self(allocation))
    }

    /// The allocation that starts at `address`, if there is one.
    #[staticmethod]
    fn find(address: Address) -> Option<Self> {
        lock_registry().get(&address)?.1.upgrade().map(Self)
    }

    /// A capsule for `torch.from_dlpack`: the whole allocation as uint8, on the given DLPack device.
    fn to_dlpack(&self, device_type: u32, device_index: i32) -> PyResult<Dlpack> {
        let metadata = Fixed::new([self.0.bytes], [1]).prepare();
        let metadata = metadata.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let mut tensor = metadata.initialize(self.0.clone());
        tensor
            .set_data(ptr::with_exposed_provenance_mut(self.0.memory.address()))
            .set_device(DLDevice {
                device_type: DLDeviceType(device_type),
                device_id: device_index,
            })
            .set_dtype(DLDataType::U8);
        // SAFETY: the context keeps the allocation alive, and the host and the GPU can both write it.
        Ok(unsafe { tensor.finish() })
    }
}
