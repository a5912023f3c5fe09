//! Asks libtorch for two properties that DLPack does not expose: whether a tensor's storage is large
//! enough for it, and whether its negation bit is set.
//!
//! A step checks both for every operand. torch's Python methods would more than double the step's host
//! time, so this module calls functions that libtorch exports.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use fused_adam::multi_tensor::Address;
use libloading::Library;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;

/// The address of an `at::Tensor`, which consists of one pointer to a `TensorImpl`.
type TensorHandle = *const c_void;
/// A getter of torch's stable C interface. It returns 0 on success.
type Getter<T> = unsafe extern "C" fn(TensorHandle, *mut T) -> i32;
/// A function of that interface that returns an enum's value.
type Constant = unsafe extern "C" fn() -> i32;

pub struct Inspector {
    storage_bytes: Getter<i64>,
    storage_offset: Getter<i64>,
    is_neg: unsafe extern "C" fn(TensorHandle) -> bool,
    numel: Getter<i64>,
    data_ptr: Getter<*mut c_void>,
    dtype: Getter<i32>,
    device_type: Getter<i32>,
    device_index: Getter<i32>,
    int64: i32,
    cpu: i32,
    /// torch uses this device type for AMD GPUs too.
    cuda: i32,
}

/// The addresses of a tensor's C++ objects in torch 2.11 to 2.16. They are unverified, so they may only
/// be prefetched.
pub struct ObjectAddresses {
    pub tensor_impl: usize,
    pub storage_impl: usize,
    pub autograd_meta: usize,
    pub version_counter: usize,
}

/// `THPVariable` stores its `at::Tensor` directly after the Python object header.
fn get_handle(tensor: &Bound<'_, PyAny>) -> TensorHandle {
    tensor.as_ptr().wrapping_add(1).cast()
}

impl Inspector {
    /// Returns `None` if `library`, torch's extension module, lacks a function, or if the tensor
    /// `sample` does not have the layout that [`get_handle`] assumes.
    pub fn load(library: &Library, sample: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let tensor_impl: usize = sample.getattr("_cdata")?.extract()?;
        let object_size: usize = sample.get_type().getattr("__basicsize__")?.extract()?;
        let has_expected_layout = object_size >= size_of::<PyObject>() + size_of::<usize>()
            // SAFETY: the object is large enough to contain this word, and the header keeps it aligned.
            && unsafe { get_handle(sample).cast::<usize>().read() } == tensor_impl;
        Ok(has_expected_layout.then(|| Self::load_symbols(library)).flatten())
    }

    fn load_symbols(library: &Library) -> Option<Self> {
        // SAFETY: torch keeps the signatures of its C interface stable, and CPython never unloads the
        // library. The mangled name encodes its signature: `at::native::is_neg(const Tensor&)`, which
        // the C interface of torch 2.11 lacks.
        unsafe {
            let get_constant = |name: &str| Some(library.get::<Constant>(name).ok()?());
            Some(Self {
                storage_bytes: *library.get("aoti_torch_get_storage_size").ok()?,
                storage_offset: *library.get("aoti_torch_get_storage_offset").ok()?,
                is_neg: *library.get("_ZN2at6native6is_negERKNS_6TensorE").ok()?,
                numel: *library.get("aoti_torch_get_numel").ok()?,
                data_ptr: *library.get("aoti_torch_get_data_ptr").ok()?,
                dtype: *library.get("aoti_torch_get_dtype").ok()?,
                device_type: *library.get("aoti_torch_get_device_type").ok()?,
                device_index: *library.get("aoti_torch_get_device_index").ok()?,
                int64: get_constant("aoti_torch_dtype_int64")?,
                cpu: get_constant("aoti_torch_device_type_cpu")?,
                cuda: get_constant("aoti_torch_device_type_cuda")?,
            })
        }
    }

    /// # Safety
    ///
    /// `tensor` is an instance of `torch.Tensor`.
    #[inline(always)]
    pub unsafe fn get_object_addresses(&self, tensor: &Bound<'_, PyAny>) -> ObjectAddresses {
        // SAFETY: `load` has verified the handle's offset. The handle points to a live `TensorImpl`,
        // which is longer than twenty words in every release.
        unsafe {
            let tensor_impl = get_handle(tensor).cast::<*const [usize; 6]>().read();
            let [_vtable, _refcount, storage_impl, autograd_meta, _extra_meta, version_counter] =
                tensor_impl.read();
            let tensor_impl = tensor_impl.addr();
            ObjectAddresses { tensor_impl, storage_impl, autograd_meta, version_counter }
        }
    }

    /// Whether the storage holds `len` elements of `element_size` bytes after the tensor's offset, and
    /// the negation bit is clear.
    ///
    /// # Safety
    ///
    /// `tensor` is an instance of `torch.Tensor`.
    #[inline(always)]
    pub unsafe fn is_readable(
        &self,
        tensor: &Bound<'_, PyAny>,
        len: usize,
        element_size: usize,
    ) -> bool {
        let handle = get_handle(tensor);
        // SAFETY: `load` has verified the handle's offset, and `tensor` keeps the handle alive. None of
        // these functions throws or runs Python code.
        let (is_neg, storage_bytes, offset) = unsafe {
            let is_neg = (self.is_neg)(handle);
            (
                is_neg,
                call_getter(self.storage_bytes, handle),
                call_getter(self.storage_offset, handle),
            )
        };
        let (Some(storage_bytes), Some(offset)) = (storage_bytes, offset) else { return false };
        !is_neg && (offset as usize + len).saturating_mul(element_size) <= storage_bytes as usize
    }

    /// The address of a step counter, if `tensor` is one readable int64 on the GPU `gpu_index`, or on
    /// the host for `None`. A scalar has no layout to compare, so this is four times as fast as DLPack.
    ///
    /// # Safety
    ///
    /// `tensor` is an instance of `torch.Tensor`.
    #[inline]
    pub unsafe fn get_counter_address(
        &self,
        tensor: &Bound<'_, PyAny>,
        gpu_index: Option<i32>,
    ) -> Option<Address> {
        let handle = get_handle(tensor);
        let device_type = gpu_index.map_or(self.cpu, |_| self.cuda);
        // SAFETY: as in `is_readable`.
        unsafe {
            let is_counter = call_getter(self.dtype, handle)? == self.int64
                && call_getter(self.numel, handle)? == 1
                && call_getter(self.device_type, handle)? == device_type
                && (gpu_index.is_none() || call_getter(self.device_index, handle) == gpu_index)
                && self.is_readable(tensor, 1, size_of::<i64>());
            let address = is_counter.then(|| call_getter(self.data_ptr, handle))??;
            (!address.is_null()).then(|| address.expose_provenance())
        }
    }
}

/// # Safety
///
/// `handle` belongs to a live tensor.
#[inline(always)]
unsafe fn call_getter<T>(getter: Getter<T>, handle: TensorHandle) -> Option<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the handle is valid, and a getter that succeeds has written its result.
    unsafe { (getter(handle, value.as_mut_ptr()) == 0).then(|| value.assume_init()) }
}
