//! How each state field of the crate is stored in `optimizer.state[param]`.
//!
//! The crate defines the fields (`Slot`) and their formats. This module adds a dictionary key and a torch
//! dtype to each, and is Python's only source of that information.

use bytemuck::cast_slice;
use dlpark::ffi::DLDataType;
use fused_adam::state::{Format, Layout, Slot, codec};
use fused_adam::{DType, Moments, Offload};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyDict, PyString};

use crate::error::to_python_error;
use crate::options::{GroupOptions, disable_quantization};
use crate::reader::borrow_host_elements;
use crate::view::{get_dtype_name, parse_weight_dtype, to_weight_dtype};

/// The kind of tensor that stores a state field.
#[pyclass(module = "fused_adam._native", frozen, eq)]
#[pyo3(rename_all = "UPPERCASE")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StorageKind {
    /// One integer.
    Counter,
    /// One number per element, with the weight's layout.
    Elementwise,
    /// Flat bytes of blockwise-quantized values, in the weight's memory order.
    Quantized,
    /// Two bytes per element, in an extra last dimension, that extend a 16-bit weight to f32.
    Remainder,
}

/// One state field in one format.
#[pyclass(module = "fused_adam._native", frozen, eq)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StateSpec {
    pub slot: Slot,
    pub format: Format,
}

#[pymethods]
impl StateSpec {
    /// The field's name, which is the same in every format.
    #[getter]
    fn name(&self) -> &'static str {
        self.slot.name()
    }

    /// The option that enables an optional field. While it is off, an existing field keeps its values.
    #[getter]
    fn option(&self) -> Option<&'static str> {
        self.slot.option()
    }

    /// The dictionary key. It is interned, so that a step's lookup compares only addresses.
    #[getter]
    fn key<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        PyString::intern(py, &self.format_key())
    }

    /// `key`, followed by any other key that a loaded state may have for this field and format.
    #[getter]
    fn accepted_keys(&self) -> Vec<String> {
        match self.kind() {
            // The `state_dict` of release 0.1 has the remainder under its name.
            StorageKind::Remainder => vec![self.format_key(), self.name().into()],
            _ => vec![self.format_key()],
        }
    }

    #[getter]
    #[inline(always)]
    pub fn kind(&self) -> StorageKind {
        match self.format {
            Format::Count => StorageKind::Counter,
            Format::Bf16Remainder | Format::F16Remainder => StorageKind::Remainder,
            format if format.has_blocks() => StorageKind::Quantized,
            _ => StorageKind::Elementwise,
        }
    }

    /// The name of the tensor's torch dtype.
    #[getter]
    fn dtype(&self) -> &'static str {
        get_dtype_name(self.dlpack_dtype())
    }

    /// For a remainder, the name of the weight's torch dtype.
    #[getter]
    fn weight_dtype(&self) -> PyResult<&'static str> {
        Ok(get_dtype_name(self.get_weight_dtypes()?.0))
    }

    /// The number of elements in a quantization block.
    #[getter]
    fn block_size(&self) -> usize {
        self.format.block_len()
    }

    /// The field's size in bytes for a weight of `numel` elements.
    fn get_nbytes(&self, numel: usize) -> usize {
        self.format.bytes(numel)
    }

    /// Encodes a contiguous f32 tensor in host memory, and returns the stored bytes.
    fn encode<'py>(&self, values: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyByteArray>> {
        // SAFETY: the element type matches, the package has checked the storage's size, and no Python
        // code runs while the slice is in use.
        let elements = unsafe { borrow_host_elements(values, "values", DLDataType::F32) }?;
        Ok(PyByteArray::new(values.py(), &self.format.encode(elements).map_err(to_python_error)?))
    }

    /// Decodes a contiguous uint8 tensor in host memory, and returns the bytes of `numel` f32 values.
    fn decode<'py>(
        &self,
        encoded: &Bound<'py, PyAny>,
        numel: usize,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        // SAFETY: as in `encode`.
        let bytes = unsafe { borrow_host_elements(encoded, "encoded", DLDataType::U8) }?;
        let values = self.format.decode(bytes, numel).map_err(to_python_error)?;
        Ok(PyByteArray::new(encoded.py(), cast_slice(&values)))
    }

    /// Combines a 16-bit weight and its remainder, both contiguous and in host memory, and returns the
    /// bytes of the f32 master weight.
    fn join_master<'py>(
        &self,
        weight: &Bound<'py, PyAny>,
        remainder: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let (dlpack_dtype, dtype) = self.get_weight_dtypes()?;
        // SAFETY: as in `encode`. The only Python code that runs in between is `Tensor.numel`.
        let (high, low) = unsafe {
            let high = borrow_host_elements::<u16>(weight, "weight", dlpack_dtype)?;
            (high, borrow_host_elements(remainder, "remainder", DLDataType::U8)?)
        };
        let values = codec::join(dtype, cast_slice(high), Some(low)).map_err(to_python_error)?;
        Ok(PyByteArray::new(weight.py(), cast_slice(&values)))
    }

    /// The inverse of `join_master`: returns the bytes of the weight and of the remainder.
    fn split_master<'py>(
        &self,
        master: &Bound<'py, PyAny>,
    ) -> PyResult<(Bound<'py, PyByteArray>, Bound<'py, PyByteArray>)> {
        // SAFETY: as in `encode`.
        let elements = unsafe { borrow_host_elements(master, "master", DLDataType::F32) }?;
        let (weight, remainder) =
            codec::split(self.get_weight_dtypes()?.1, elements).map_err(to_python_error)?;
        Ok((PyByteArray::new(master.py(), &weight), PyByteArray::new(master.py(), &remainder)))
    }
}

impl StateSpec {
    /// The key of a byte tensor names its format, so that no other optimizer reads it as numbers.
    fn format_key(self) -> String {
        let suffix = match self.format {
            Format::Bf16Remainder => "_bf16",
            Format::F16Remainder => "_f16",
            format if format.has_blocks() => "_int8",
            _ => "",
        };
        format!("{}{suffix}", self.name())
    }

    fn get_weight_dtypes(self) -> PyResult<(DLDataType, DType)> {
        match self.format {
            Format::Bf16Remainder => Ok((DLDataType::BF16, DType::Bf16)),
            Format::F16Remainder => Ok((DLDataType::F16, DType::F16)),
            _ => Err(PyValueError::new_err(format!("{} is not a remainder", self.name()))),
        }
    }

    #[inline(always)]
    pub fn dlpack_dtype(self) -> DLDataType {
        match self.format {
            Format::Count => DLDataType::I64,
            Format::F32 => DLDataType::F32,
            Format::Bf16 => DLDataType::BF16,
            _ => DLDataType::U8,
        }
    }
}

/// Every format of every state field, ordered by field.
#[pyfunction]
pub fn list_state_specs() -> Vec<StateSpec> {
    let mut specs = Vec::new();
    for slot in Slot::ALL {
        for moments in [Moments::F32, Moments::Bf16, Moments::Int8] {
            for dtype in [DType::Bf16, DType::F16] {
                let spec = StateSpec { slot, format: slot.format(moments, dtype) };
                if !specs.contains(&spec) {
                    specs.push(spec);
                }
            }
        }
    }
    specs
}

/// The interned `accepted_keys` of each format of one state field.
pub struct StateKeys(Vec<(Format, Py<PyString>)>);

impl StateKeys {
    /// The keys of all fields, indexed by `Slot`.
    pub fn all(py: Python<'_>) -> &'static [Self] {
        static ALL: PyOnceLock<[StateKeys; Slot::ALL.len()]> = PyOnceLock::new();
        let intern_keys = |spec: StateSpec| {
            let keys = spec.accepted_keys().into_iter();
            keys.map(move |key| (spec.format, PyString::intern(py, &key).unbind()))
        };
        ALL.get_or_init(py, || {
            Slot::ALL.map(|slot| {
                let specs = list_state_specs().into_iter().filter(|spec| spec.slot == slot);
                Self(specs.flat_map(intern_keys).collect())
            })
        })
    }

    /// The key that a step reads for `format`.
    #[inline(always)]
    pub fn get(&self, format: Format) -> Option<&Py<PyString>> {
        self.0.iter().find(|(key_format, _)| *key_format == format).map(|(_, key)| key)
    }

    /// All keys except the one that a step reads for `format`.
    pub fn except(&self, format: Option<Format>) -> impl Iterator<Item = &Py<PyString>> {
        let excluded = format.and_then(|format| self.get(format));
        let keys = self.0.iter().map(|(_, key)| key);
        keys.filter(move |key| excluded.is_none_or(|excluded| !excluded.is(*key)))
    }
}

/// The state that a parameter needs under its group's options.
#[pyclass(module = "fused_adam._native", frozen, get_all)]
pub struct StateRequirements {
    /// The fields that a step uses.
    required: Vec<StateSpec>,
    /// The optional fields whose option is off, in the formats that they would have.
    disabled: Vec<StateSpec>,
    /// Whether the state is in host memory and the CPU updates it.
    is_offloaded: bool,
    /// Whether the state is in host memory and a GPU updates it.
    is_mapped: bool,
}

#[pymethods]
impl StateRequirements {
    /// `dtype` is the name of the weight's torch dtype. `force_bf16_moments` overrides int8 only.
    #[new]
    #[pyo3(signature = (group, defaults, dtype, *, force_bf16_moments = false))]
    fn new<'py>(
        group: &Bound<'py, PyDict>,
        defaults: &Bound<'py, PyDict>,
        dtype: &str,
        force_bf16_moments: bool,
    ) -> PyResult<Self> {
        let group = GroupOptions { group, defaults }.parse_without_lr()?;
        let group = if force_bf16_moments { disable_quantization(group) } else { group };
        // State may be loaded for a weight whose dtype the step would reject.
        let dtype = parse_weight_dtype(dtype).and_then(to_weight_dtype).unwrap_or(DType::F32);
        let layout = Layout::of(&group, dtype, 0);
        let to_spec = |slot: Slot| StateSpec { slot, format: slot.format(group.moments, dtype) };
        let is_disabled = |slot: &Slot| slot.option().is_some() && layout.format(*slot).is_none();
        Ok(Self {
            required: layout.slots().map(|(slot, format)| StateSpec { slot, format }).collect(),
            disabled: Slot::ALL.into_iter().filter(is_disabled).map(to_spec).collect(),
            is_offloaded: layout.offload() == Offload::Cpu,
            is_mapped: layout.offload() == Offload::Mapped,
        })
    }
}
