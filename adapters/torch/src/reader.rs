//! Reads the metadata of Python tensors.

use std::mem::MaybeUninit;
use std::slice;

use dlpark::ffi::DLDataType;
use fused_adam::multi_tensor::Address;
use pyo3::exceptions::PyValueError;
use pyo3::ffi::PyType_IsSubtype;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::foreign::ForeignTensor;
use crate::inspector::{Inspector, ObjectAddresses};
use crate::libtorch::Libtorch;
use crate::prefetch::{Prefetcher, prefetch};
use crate::view::{Location, TensorView, get_dtype_name};

pub struct TensorReader {
    pub libtorch: &'static Libtorch,
    /// If this is `None`, Python checks each tensor's storage before it passes the tensor.
    inspector: Option<&'static Inspector>,
    /// The first plain subclass of `torch.Tensor` that was read. It is nearly always `Parameter`.
    plain_subclass: Option<Py<PyType>>,
    pub prefetcher: Prefetcher,
}

impl TensorReader {
    pub fn new(use_inspector: bool) -> PyResult<Self> {
        let libtorch = Libtorch::get()?;
        let inspector = libtorch.inspector.as_ref().filter(|_| use_inspector);
        Ok(Self { libtorch, inspector, plain_subclass: None, prefetcher: Prefetcher::default() })
    }

    /// Whether [`read_view`](Self::read_view) checks a tensor's storage size and negation bit.
    pub fn checks_storage(&self) -> bool {
        self.inspector.is_some()
    }

    /// Whether `object` is a tensor that does not override `__torch_dispatch__`. For a wrapper subclass
    /// such as `DTensor`, DLPack reports address 0 and the global shape without an error.
    pub fn is_plain(&mut self, object: &Bound<'_, PyAny>) -> bool {
        let has_class = |class: &Py<PyType>| object.get_type_ptr().cast() == class.as_ptr();
        has_class(&self.libtorch.tensor_class)
            || self.plain_subclass.as_ref().is_some_and(has_class)
            || self.is_plain_subclass(object.get_type())
    }

    #[cold]
    fn is_plain_subclass(&mut self, subclass: Bound<'_, PyType>) -> bool {
        let class = self.libtorch.tensor_class.bind(subclass.py());
        let dispatch = intern!(class.py(), "__torch_dispatch__");
        let is_plain = subclass.is_subclass(class).unwrap_or(false)
            && matches!(
                (subclass.getattr(dispatch), class.getattr(dispatch)),
                (Ok(method), Ok(base_method)) if method.is(&base_method)
            );
        if is_plain {
            self.plain_subclass.get_or_insert(subclass.unbind());
        }
        is_plain
    }

    /// Returns `None` unless `object` is a [`ForeignTensor`], or a plain strided tensor on the host or
    /// a GPU whose storage holds its values.
    #[inline(always)]
    pub fn read_view<'a>(&mut self, object: &'a Bound<'_, PyAny>) -> Option<TensorView<'a>> {
        if !self.is_plain(object) {
            return ForeignTensor::read_view(object);
        }
        // SAFETY: a plain object is an instance of `torch.Tensor`.
        unsafe { self.record_tensor(object) };
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: `object` is an instance of `torch.Tensor`, and this thread has the GIL.
        if unsafe { (self.libtorch.fill_dltensor)(object.as_ptr().cast(), tensor.as_mut_ptr()) }
            != 0
        {
            drop(PyErr::take(object.py()));
            return None;
        }
        // SAFETY: the call succeeded, so it has initialized the struct.
        let tensor = unsafe { tensor.assume_init() };
        let (shape, strides) = match usize::try_from(tensor.ndim).ok()? {
            0 => (&[][..], &[][..]),
            // SAFETY: the tensor owns `ndim` sizes and strides, until Python code changes it.
            ndim => unsafe {
                (
                    slice::from_raw_parts(tensor.shape, ndim),
                    slice::from_raw_parts(tensor.strides, ndim),
                )
            },
        };
        let len = shape.iter().map(|&size| size as usize).product();
        let location = Location::from_dlpack(tensor.device)?;
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        let element_size = usize::from(tensor.dtype.bits / 8);
        let is_readable = match self.inspector {
            _ if len == 0 => true,
            _ if tensor.data.is_null() => false,
            // SAFETY: `object` is an instance of `torch.Tensor`.
            Some(inspector) => unsafe { inspector.is_readable(object, len, element_size) },
            None => true,
        };
        is_readable.then_some(TensorView {
            address,
            location,
            dtype: tensor.dtype,
            len,
            shape,
            strides,
        })
    }

    /// The address of a step counter, if `object` is one int64 in `location`.
    pub fn read_counter(
        &mut self,
        object: &Bound<'_, PyAny>,
        location: Location,
    ) -> Option<Address> {
        let Some(inspector) = self.inspector.filter(|_| self.is_plain(object)) else {
            return self.read_view(object)?.flat_address(DLDataType::I64, 1, location);
        };
        // SAFETY: a plain object is an instance of `torch.Tensor`.
        unsafe {
            self.record_tensor(object);
            inspector.get_counter_address(object, location.gpu_index())
        }
    }

    /// The address of a contiguous `tensor`. Raises unless it has this `dtype`, `len` and `location`.
    pub fn read_flat(
        &mut self,
        tensor: &Bound<'_, PyAny>,
        name: &str,
        dtype: DLDataType,
        len: usize,
        location: Location,
    ) -> PyResult<Address> {
        let view = self.read_view(tensor);
        if let Some(address) = view.and_then(|view| view.flat_address(dtype, len, location)) {
            return Ok(address);
        }
        Err(PyValueError::new_err(format!(
            "{name} must be a contiguous {} tensor of {len} element(s) on {location}, but is {} with \
             shape {} on {}",
            get_dtype_name(dtype),
            tensor.getattr("dtype")?,
            tensor.getattr("shape")?,
            tensor.getattr("device")?,
        )))
    }

    /// Records the cache lines that reading `param.grad` touches.
    #[inline(always)]
    pub fn record_param(&mut self, param: &Bound<'_, PyAny>) {
        if let Some(addresses) = self.get_object_addresses(param) {
            self.prefetcher.record::<1>(param.as_ptr().addr());
            self.prefetcher.record::<1>(addresses.tensor_impl);
            self.prefetcher.record::<2>(addresses.autograd_meta);
        }
    }

    /// Prefetches the cache lines that incrementing `tensor`'s version counter touches.
    #[inline(always)]
    pub fn prefetch_version_counter(&self, tensor: &Bound<'_, PyAny>) {
        /// The byte offset of `TensorImpl::key_set_`, which identifies an inference tensor.
        const KEY_SET_OFFSET: usize = 160;
        if let Some(addresses) = self.get_object_addresses(tensor) {
            prefetch(addresses.version_counter);
            prefetch(addresses.tensor_impl + KEY_SET_OFFSET);
        }
    }

    /// # Safety
    ///
    /// `tensor` is an instance of `torch.Tensor`.
    #[inline(always)]
    unsafe fn record_tensor(&mut self, tensor: &Bound<'_, PyAny>) {
        if let Some(inspector) = self.inspector {
            // SAFETY: the caller's precondition.
            let addresses = unsafe { inspector.get_object_addresses(tensor) };
            self.prefetcher.record::<1>(tensor.as_ptr().addr());
            self.prefetcher.record::<4>(addresses.tensor_impl);
            self.prefetcher.record::<2>(addresses.storage_impl);
        }
    }

    #[inline(always)]
    fn get_object_addresses(&self, object: &Bound<'_, PyAny>) -> Option<ObjectAddresses> {
        let (inspector, tensor_class) = (self.inspector?, self.libtorch.tensor_class.as_ptr());
        // SAFETY: both pointers are live types, and the inspector only gets a `torch.Tensor`.
        unsafe {
            let is_tensor = PyType_IsSubtype(object.get_type_ptr(), tensor_class.cast()) != 0;
            is_tensor.then(|| inspector.get_object_addresses(object))
        }
    }
}

/// Borrows the elements of a contiguous tensor in host memory. `name` is for error messages.
///
/// # Safety
///
/// `T` corresponds to `dtype`, the tensor's storage is large enough for it, and the tensor does not
/// change while the slice is alive.
pub unsafe fn borrow_host_elements<'a, T>(
    tensor: &'a Bound<'_, PyAny>,
    name: &str,
    dtype: DLDataType,
) -> PyResult<&'a [T]> {
    let len = tensor.call_method0(intern!(tensor.py(), "numel"))?.extract()?;
    let data =
        TensorReader::new(false)?.read_flat(tensor, name, dtype, len, Location::Host)? as *const T;
    match len {
        0 => Ok(&[]),
        // SAFETY: the tensor has `len` contiguous, aligned elements of type `T` at `data`.
        _ if data.is_aligned() => Ok(unsafe { slice::from_raw_parts(data, len) }),
        _ => Err(PyValueError::new_err(format!(
            "{name} must be aligned to {} bytes, but is at {data:p}",
            align_of::<T>()
        ))),
    }
}
