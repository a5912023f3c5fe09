//! Builds the crate's tensor descriptor for one parameter, or reports why it cannot.
//!
//! Every address is read again in every step, since no cache could detect `state["exp_avg"].data = x`.

use fused_adam::multi_tensor::{Address, Array, Tensor};
use fused_adam::state::{Layout, Slot};
use fused_adam::{Group, Offload};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyTuple, PyType};

use crate::mapped;
use crate::reader::TensorReader;
use crate::sharding::ShardingTable;
use crate::state_spec::{StateKeys, StateSpec, StorageKind};
use crate::view::{Location, TensorView};

/// The result of adding a parameter to a batch. Python can resolve the two that start with `Needs`,
/// and raises an error for those after them.
#[pyclass(module = "fused_adam._native", frozen, eq)]
#[pyo3(rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AddResult {
    Added,
    /// The gradient is unreadable, or its strides differ from the weight's.
    NeedsGradCopy,
    /// The state is missing, or is not in the format that the group's options require.
    NeedsStateConversion,
    /// The weight is not a plain, dense, readable tensor of a supported dtype.
    InvalidWeight,
    GradShapeMismatch,
    GradDeviceMismatch,
    /// As `InvalidWeight`, for the tensor that receives the weight's 16-bit copy.
    InvalidCopy,
    CopyShapeMismatch,
    CopyStrideMismatch,
    CopyDeviceMismatch,
}

/// The objects that a step reads and writes for one parameter.
pub struct Operands<'a, 'py> {
    /// For a `DTensor`, `weight` and `grad` are the local tensors.
    pub weight: &'a Bound<'py, PyAny>,
    pub grad: &'a Bound<'py, PyAny>,
    pub copy: Option<&'a Bound<'py, PyAny>>,
    /// `optimizer.state[param]`.
    pub entry: &'a Bound<'py, PyDict>,
    /// For a `DTensor`, its index in the [`ShardingTable`].
    pub sharding: Option<usize>,
}

/// Builds the tensor descriptors of one step.
pub struct DescriptorBuilder {
    pub reader: TensorReader,
    pub shardings: ShardingTable,
    state_keys: &'static [StateKeys],
    /// The gradients and state tensors of the descriptors. Another thread may drop its references to
    /// them while the step runs without the GIL.
    keep_alive: Vec<Py<PyAny>>,
    /// A copy of the current weight's shape and strides, since a dictionary lookup may run Python code.
    weight_dims: Vec<i64>,
    has_mapped_memory: bool,
}

impl DescriptorBuilder {
    pub fn new(py: Python<'_>, reader: TensorReader, dtensor_class: Option<Py<PyType>>) -> Self {
        Self {
            reader,
            shardings: ShardingTable::new(dtensor_class),
            state_keys: StateKeys::all(py),
            keep_alive: Vec::new(),
            weight_dims: Vec::new(),
            has_mapped_memory: mapped::has_allocations(),
        }
    }

    pub fn reserve(&mut self, param_count: usize) {
        self.keep_alive.reserve(param_count * Slot::ALL.len());
    }

    /// The index of `param`'s sharding, or `None` if `param` is not a `DTensor`.
    #[inline(always)]
    pub fn find_sharding(&mut self, param: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        if self.reader.is_plain(param) {
            return Ok(None);
        }
        self.shardings.find_or_insert(param, &mut self.reader.prefetcher)
    }

    /// Returns the location whose stepper updates the parameter, and its descriptor. The caller sets
    /// `group`, `key` and `index`.
    #[inline(always)]
    pub fn build(
        &mut self,
        operands: &Operands<'_, '_>,
        group: &Group,
    ) -> Result<(Location, Tensor), AddResult> {
        let Self { reader, shardings, state_keys, keep_alive, weight_dims, has_mapped_memory } =
            self;
        let weight = reader.read_view(operands.weight).ok_or(AddResult::InvalidWeight)?;
        let weight = weight.copy_into(weight_dims);
        let array =
            weight.to_array().filter(|_| weight.is_dense()).ok_or(AddResult::InvalidWeight)?;
        let grad = reader.read_view(operands.grad).ok_or(AddResult::NeedsGradCopy)?;
        let grad = check_grad(&grad, &weight, group)?;
        let mut descriptor = Tensor { len: weight.len, weight: array, grad, ..Tensor::default() };

        let mut location = weight.location;
        if let Some(copy) = operands.copy {
            let copy = reader.read_view(copy).ok_or(AddResult::InvalidCopy)?;
            descriptor.copy = Some(check_copy(&copy, &weight, group)?);
            location = copy.location;
        }

        reader.prefetcher.record_dict(operands.entry);
        let entry = StateEntry {
            dict: operands.entry,
            keys: state_keys,
            weight: &weight,
            sharding: operands.sharding,
            layout: Layout::of(group, array.dtype, weight.len),
            has_mapped_memory: *has_mapped_memory,
        };
        entry
            .read_addresses(&mut descriptor, reader, shardings, keep_alive)
            .ok_or(AddResult::NeedsStateConversion)?;
        keep_alive.push(operands.grad.clone().unbind());
        Ok((location, descriptor))
    }

    /// As [`build`](Self::build), for a norm-only pass, which accepts any dense gradient.
    pub fn build_for_norm(&mut self, grad: &Bound<'_, PyAny>) -> Option<(Location, Tensor)> {
        let view = self.reader.read_view(grad).filter(TensorView::is_dense)?;
        let descriptor = Tensor { len: view.len, grad: view.to_array()?, ..Tensor::default() };
        self.keep_alive.push(grad.clone().unbind());
        Some((view.location, descriptor))
    }
}

#[inline(always)]
fn check_grad(
    grad: &TensorView<'_>,
    weight: &TensorView<'_>,
    group: &Group,
) -> Result<Array, AddResult> {
    let array = grad.to_array().ok_or(AddResult::NeedsGradCopy)?;
    let has_same_layout = grad.has_layout_of(weight);
    (has_same_layout || grad.shape == weight.shape).ok_or(AddResult::GradShapeMismatch)?;
    // `release_gradients` accumulates the gradients of offloaded groups in host memory.
    let is_offloaded = || grad.location == Location::Host && group.offload == Offload::Cpu;
    (grad.location == weight.location || is_offloaded()).ok_or(AddResult::GradDeviceMismatch)?;
    has_same_layout.ok_or(AddResult::NeedsGradCopy)?;
    Ok(array)
}

fn check_copy(
    copy: &TensorView<'_>,
    weight: &TensorView<'_>,
    group: &Group,
) -> Result<Array, AddResult> {
    let array = copy.to_array().ok_or(AddResult::InvalidCopy)?;
    let is_flat = copy.len == weight.len && copy.is_contiguous();
    (is_flat || copy.shape == weight.shape).ok_or(AddResult::CopyShapeMismatch)?;
    let has_same_layout = copy.has_layout_of(weight) || is_flat && weight.is_contiguous();
    has_same_layout.ok_or(AddResult::CopyStrideMismatch)?;
    // Only an offloaded step transfers a copy from host memory to a device.
    let is_offloaded = weight.location == Location::Host && group.offload == Offload::Cpu;
    (copy.location == weight.location || is_offloaded).ok_or(AddResult::CopyDeviceMismatch)?;
    Ok(array)
}

/// One parameter's dictionary in `optimizer.state`, and the layout that it must have.
struct StateEntry<'a, 'py> {
    dict: &'a Bound<'py, PyDict>,
    keys: &'a [StateKeys],
    weight: &'a TensorView<'a>,
    sharding: Option<usize>,
    layout: Layout,
    has_mapped_memory: bool,
}

impl<'py> StateEntry<'_, 'py> {
    /// Sets the address of each state field in `descriptor`. Returns `None` if any needs conversion.
    #[inline(always)]
    fn read_addresses(
        &self,
        descriptor: &mut Tensor,
        reader: &mut TensorReader,
        shardings: &mut ShardingTable,
        keep_alive: &mut Vec<Py<PyAny>>,
    ) -> Option<()> {
        let weight = self.weight;
        let location =
            if self.layout.offload() == Offload::Cpu { Location::Host } else { weight.location };
        let (mut key_count, mut is_quantized) = (0, false);
        for (slot, format) in self.layout.slots() {
            let spec = StateSpec { slot, format };
            let mut tensor = self.get(self.keys[slot as usize].get(format)?)?;
            if let Some(sharding) = self.sharding
                && let StorageKind::Elementwise | StorageKind::Remainder = spec.kind()
            {
                tensor = shardings.get_local_tensor(sharding, &tensor, &mut reader.prefetcher)?;
            }
            let address = match spec.kind() {
                StorageKind::Counter => reader.read_counter(&tensor, location)?,
                StorageKind::Quantized => {
                    is_quantized = true;
                    let bytes = format.bytes(weight.len);
                    reader.read_view(&tensor)?.flat_address(spec.dlpack_dtype(), bytes, location)?
                }
                kind @ (StorageKind::Elementwise | StorageKind::Remainder) => {
                    let view = reader.read_view(&tensor)?;
                    let has_layout = match kind {
                        StorageKind::Remainder => view.has_remainder_layout_of(weight),
                        _ => view.has_layout_of(weight),
                    };
                    (has_layout && view.dtype == spec.dlpack_dtype() && view.location == location)
                        .then_some(view.address)?
                }
            };
            if spec.kind() != StorageKind::Counter && !self.has_expected_mapping(address) {
                return None;
            }
            *descriptor.address_mut(slot) = address;
            keep_alive.push(tensor.unbind());
            key_count += 1;
        }
        if is_quantized {
            key_count += self.check_quantized_layout()?;
        }
        (self.dict.len() == key_count || !self.has_conflicting_keys()).then_some(())
    }

    /// torch presents mapped memory as an ordinary GPU tensor, so only the address identifies it.
    #[inline(always)]
    fn has_expected_mapping(&self, address: Address) -> bool {
        let is_on_gpu = self.weight.location.gpu_index().is_some() && self.weight.len != 0;
        match self.layout.offload() {
            Offload::Mapped if is_on_gpu => mapped::contains(address),
            Offload::None if is_on_gpu => !(self.has_mapped_memory && mapped::contains(address)),
            _ => true,
        }
    }

    #[inline(always)]
    fn get(&self, key: impl IntoPyObject<'py>) -> Option<Bound<'py, PyAny>> {
        self.dict.get_item(key).ok().flatten()
    }

    /// If the quantized state has the weight's shape and strides, returns how many keys record those.
    fn check_quantized_layout(&self) -> Option<usize> {
        let py = self.dict.py();
        tuple_equals(&self.get(intern!(py, "int8_shape"))?, self.weight.shape).then_some(())?;
        match self.get(intern!(py, "int8_strides")) {
            Some(strides) => tuple_equals(&strides, self.weight.strides).then_some(2),
            None => self.weight.is_contiguous().then_some(1),
        }
    }

    /// Whether the entry has a state field that this step would leave stale, or a field in a second
    /// format, which the user has added to replace the current one.
    fn has_conflicting_keys(&self) -> bool {
        Slot::ALL.into_iter().any(|slot| {
            let format = self.layout.format(slot);
            let is_disabled = format.is_none() && slot.option().is_some();
            !is_disabled
                && self.keys[slot as usize].except(format).any(|key| self.get(key).is_some())
        })
    }
}

fn tuple_equals(object: &Bound<'_, PyAny>, expected: &[i64]) -> bool {
    object.cast_exact::<PyTuple>().is_ok_and(|tuple| {
        tuple.len() == expected.len()
            && tuple.iter_borrowed().zip(expected).all(|(item, &value)| {
                item.is_exact_instance_of::<PyInt>() && item.extract::<i64>().ok() == Some(value)
            })
    })
}
