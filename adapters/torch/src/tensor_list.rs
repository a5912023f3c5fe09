//! Collects the tensor descriptors of one step, by device group.

use std::mem;
use std::sync::{Mutex, PoisonError};

use fused_adam::multi_tensor::Tensor;
use fused_adam::{Group, Moments};
use pyo3::exceptions::PyIndexError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyType};
use rustc_hash::FxHashMap;

use crate::descriptor::{AddResult, DescriptorBuilder, Operands};
use crate::device::DeviceGroup;
use crate::error::{Position, describe_param};
use crate::foreign::ForeignTensor;
use crate::options::{GroupOptions, convert_option, disable_quantization};
use crate::prefetch::Prefetcher;
use crate::reader::TensorReader;
use crate::sharding::PlacementCache;
use crate::view::Location;

/// A parameter's position, the parameter and its gradient.
type ParamGrad<'py> = (Position, Bound<'py, PyAny>, Bound<'py, PyAny>);

/// The position that [`TensorList`] has encoded in a descriptor's `key`.
pub fn get_position(descriptor: &Tensor) -> Position {
    ((descriptor.key >> 32) as usize, descriptor.key as u32 as usize)
}

/// Speeds up a scan that repeats the previous one. No result depends on it.
#[pyclass(module = "fused_adam._native", frozen)]
#[derive(Default)]
pub struct ScanCache(Mutex<(Prefetcher, PlacementCache)>);

#[pymethods]
impl ScanCache {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

impl ScanCache {
    /// Exchanges the contents with `builder`'s, so that no lock is held while a scan runs Python code.
    fn swap_with(&self, builder: &mut DescriptorBuilder) {
        let (prefetcher, placements) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        mem::swap(prefetcher, &mut builder.reader.prefetcher);
        mem::swap(placements, &mut builder.shardings.placement_cache);
    }
}

/// The tensors of one step.
#[pyclass(module = "fused_adam._native")]
pub struct TensorList {
    pub(crate) builder: DescriptorBuilder,
    pub(crate) param_groups: Py<PyList>,
    /// The options of each of `param_groups`, followed by those that `unquantized_groups` points to.
    pub(crate) groups: Vec<Group>,
    /// Maps a parameter group's index to that of its variant with bf16 moments instead of int8.
    unquantized_groups: FxHashMap<usize, usize>,
    pub(crate) device_groups: Vec<(DeviceGroup, Vec<Tensor>)>,
    /// For each of `param_groups`, the number of parameters in the preceding groups.
    group_offsets: Vec<usize>,
    /// The number of parameters in all groups.
    #[pyo3(get)]
    pub(crate) param_count: usize,
    /// Whether the step computes a norm, which must be reduced separately for each sharding.
    needs_norm: bool,
    /// Whether the step only computes the norm, and so reads no weights, state or options.
    norm_only: bool,
    /// The learning rates that are tensors on a device, by index into `groups`.
    #[pyo3(get)]
    device_lrs: Py<PyDict>,
    /// The weights and copies that the step writes.
    #[pyo3(get)]
    written_tensors: Py<PyList>,
}

#[pymethods]
impl TensorList {
    #[new]
    #[pyo3(signature = (param_groups, defaults, *, dtensor_class, use_inspector, needs_norm, norm_only))]
    fn new(
        param_groups: Bound<'_, PyList>,
        defaults: &Bound<'_, PyDict>,
        dtensor_class: Option<Py<PyType>>,
        use_inspector: bool,
        needs_norm: bool,
        norm_only: bool,
    ) -> PyResult<Self> {
        let py = defaults.py();
        let mut reader = TensorReader::new(use_inspector)?;
        let (mut groups, device_lrs) = (Vec::with_capacity(param_groups.len()), PyDict::new(py));
        let (mut group_offsets, mut param_count) = (Vec::with_capacity(param_groups.len()), 0);
        for (group_index, group) in param_groups.iter().enumerate() {
            group_offsets.push(param_count);
            param_count += group.get_item(intern!(py, "params"))?.len()?;
            if norm_only {
                continue;
            }
            let options = GroupOptions { group: group.cast()?, defaults };
            let group = groups.push_mut(options.parse_without_lr()?);
            let Some(lr) = options.get(intern!(py, "lr"))? else { continue };
            if reader.is_plain(&lr)
                && reader.read_view(&lr).is_none_or(|view| view.location != Location::Host)
            {
                device_lrs.set_item(group_index, lr)?;
            } else {
                group.lr = convert_option("lr", &lr, |lr| lr.extract())?;
            }
        }
        Ok(Self {
            builder: DescriptorBuilder::new(py, reader, dtensor_class),
            param_groups: param_groups.unbind(),
            groups,
            unquantized_groups: FxHashMap::default(),
            device_groups: Vec::new(),
            group_offsets,
            param_count,
            needs_norm,
            norm_only,
            device_lrs: device_lrs.unbind(),
            written_tensors: PyList::empty(py).unbind(),
        })
    }

    /// Adds each parameter of the groups that has a gradient and needs no copy or conversion. Returns
    /// the other parameters that have a gradient, which without `fast_path` are all of them.
    ///
    /// It records the sharding of every `DTensor`, with or without a gradient, so that all ranks call the
    /// same collectives in the same order.
    #[pyo3(signature = (state, cache, *, fast_path = true))]
    fn scan_groups<'py>(
        &mut self,
        state: &Bound<'py, PyDict>,
        cache: &ScanCache,
        fast_path: bool,
    ) -> PyResult<Vec<ParamGrad<'py>>> {
        let py = state.py();
        // A lookup in `state` would call `Tensor.__hash__`, which is implemented in Python.
        let mut entries = FxHashMap::with_capacity_and_hasher(state.len(), Default::default());
        entries.extend(state.iter().map(|(param, entry)| (param.as_ptr(), entry)));
        self.builder.reserve(entries.len());
        cache.swap_with(&mut self.builder);
        self.builder.reader.prefetcher.rewind();

        let mut remaining = Vec::new();
        for (group_index, group) in self.param_groups.bind(py).clone().iter().enumerate() {
            for (index, param) in group.get_item(intern!(py, "params"))?.try_iter()?.enumerate() {
                let (position, param) = ((group_index, index), param?);
                self.builder.reader.record_param(&param);
                let grad = param.getattr(intern!(py, "grad"))?;
                let entry = entries.get(&param.as_ptr());
                if !self.scan_param(position, &param, &grad, entry, fast_path)? {
                    remaining.push((position, param, grad));
                }
            }
        }

        // Gradients may have new placement tuples in every step, so the cache needs a bound.
        if self.builder.shardings.placement_cache.len() > 8 * self.param_count {
            self.builder.shardings.placement_cache = PlacementCache::default();
        }
        cache.swap_with(&mut self.builder);
        Ok(remaining)
    }

    /// As `scan_groups`, for only the listed parameters, whose `gradients` are not in `.grad`.
    #[pyo3(signature = (state, gradients, *, fast_path = true))]
    fn scan_gradients<'py>(
        &mut self,
        state: &Bound<'py, PyDict>,
        gradients: Vec<ParamGrad<'py>>,
        fast_path: bool,
    ) -> PyResult<Vec<ParamGrad<'py>>> {
        let mut remaining = Vec::new();
        for (position, param, grad) in gradients {
            let entry = state.get_item(&param)?;
            if !self.scan_param(position, &param, &grad, entry.as_ref(), fast_path)? {
                remaining.push((position, param, grad));
            }
        }
        Ok(remaining)
    }

    /// Adds `param` unless it needs a copy or a conversion. `weight` and `grad` are local tensors.
    /// `force_bf16_moments` replaces int8 moments by bf16 for this parameter.
    #[pyo3(signature = (position, param, *, weight, grad, copy, entry, force_bf16_moments))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn try_add<'py>(
        &mut self,
        position: Position,
        param: &Bound<'py, PyAny>,
        weight: &Bound<'py, PyAny>,
        grad: &Bound<'py, PyAny>,
        copy: Option<&Bound<'py, PyAny>>,
        entry: &Bound<'py, PyDict>,
        force_bf16_moments: bool,
    ) -> PyResult<AddResult> {
        let group_index = if force_bf16_moments {
            self.get_unquantized_group(param.py(), position.0)?
        } else {
            position.0
        };
        let sharding = self.builder.find_sharding(param)?;
        self.add_param(
            position,
            group_index,
            param,
            &Operands { weight, grad, copy, entry, sharding },
        )
    }

    /// Adds the squares of `values` to the norm as `param`'s part, without updating `param`. `values` is
    /// the local gradient or its norm. Returns `false` unless `values` is a dense, readable tensor.
    ///
    /// The loss scale does not apply to `values`.
    fn try_add_to_norm(
        &mut self,
        position: Position,
        param: &Bound<'_, PyAny>,
        values: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let sharding = self.builder.find_sharding(param)?;
        self.add_to_norm(position, sharding, values)
    }

    /// Whether nothing has been added.
    #[getter]
    fn is_empty(&self) -> bool {
        self.device_groups.iter().all(|(_, descriptors)| descriptors.is_empty())
    }

    /// The mesh and placements for each `DeviceGroup.sharding`.
    #[getter]
    fn shardings(&self, py: Python<'_>) -> Vec<(Py<PyAny>, Py<PyAny>)> {
        self.builder.shardings.to_vec(py)
    }

    /// A parameter's index among those of all groups.
    fn get_flat_index(&self, position: Position) -> PyResult<usize> {
        Ok(get_for_group(&self.group_offsets, position.0)? + position.1)
    }

    /// The name of the parameter at `flat_index`, for messages.
    fn describe_param(&self, py: Python<'_>, flat_index: usize) -> String {
        let group_index =
            self.group_offsets.partition_point(|&offset| offset <= flat_index).saturating_sub(1);
        let offset = self.group_offsets.get(group_index).copied().unwrap_or_default();
        describe_param(self.param_groups.bind(py), (group_index, flat_index - offset))
    }

    /// Returns the device groups, in the order in which `begin` takes their inputs.
    ///
    /// The first one reports the norm and skipped steps, so it has to see the loss scale. If no group
    /// does, this adds an empty one, so that a rank without gradients gets the norm too.
    fn finalize_device_groups(&mut self) -> Vec<DeviceGroup> {
        let norm_only = self.norm_only;
        if self.device_groups.iter().all(|(group, _)| group.norm_only != norm_only) {
            self.get_descriptors(DeviceGroup {
                location: Location::Host,
                sharding: None,
                norm_only,
            });
        }
        self.device_groups.sort_by_key(|(group, _)| group.norm_only);
        self.device_groups.iter().map(|&(group, _)| group).collect()
    }
}

impl TensorList {
    /// Prefetches what `torch.autograd.graph.increment_version` touches for `written_tensors`.
    pub fn prefetch_version_counters(&self, py: Python<'_>) {
        for tensor in self.written_tensors.bind(py) {
            self.builder.reader.prefetch_version_counter(&tensor);
        }
    }

    /// Returns whether the parameter was added or has no gradient.
    #[inline(always)]
    fn scan_param<'py>(
        &mut self,
        position: Position,
        param: &Bound<'py, PyAny>,
        grad: &Bound<'py, PyAny>,
        entry: Option<&Bound<'py, PyAny>>,
        fast_path: bool,
    ) -> PyResult<bool> {
        let sharding = self.builder.find_sharding(param)?;
        if grad.is_none() || !(fast_path && self.builder.reader.checks_storage()) {
            return Ok(grad.is_none());
        }
        let local_tensors;
        let (weight, grad) = match sharding {
            None => (param, grad),
            Some(index) => {
                let DescriptorBuilder { shardings, reader, .. } = &mut self.builder;
                local_tensors = [param, grad].map(|tensor| {
                    shardings.get_local_tensor(index, tensor, &mut reader.prefetcher)
                });
                let [Some(weight), Some(grad)] = &local_tensors else { return Ok(false) };
                (weight, grad)
            }
        };
        if self.norm_only {
            return self.add_to_norm(position, sharding, grad);
        }
        let Some(Ok(entry)) = entry.map(Bound::cast) else { return Ok(false) };
        let operands = Operands { weight, grad, copy: None, entry, sharding };
        Ok(self.add_param(position, position.0, param, &operands)? == AddResult::Added)
    }

    /// `group_index` is an index into `self.groups`.
    fn add_param(
        &mut self,
        position: Position,
        group_index: usize,
        param: &Bound<'_, PyAny>,
        operands: &Operands<'_, '_>,
    ) -> PyResult<AddResult> {
        let group = get_for_group(&self.groups, group_index)?;
        let (location, descriptor) = match self.builder.build(operands, group) {
            Ok(built) => built,
            Err(result) => return Ok(result),
        };
        let written_tensors = self.written_tensors.bind(param.py());
        written_tensors.append(param)?;
        if operands.sharding.is_some() {
            written_tensors.append(ForeignTensor::unwrap(operands.weight))?;
        }
        if let Some(copy) = operands.copy {
            written_tensors.append(ForeignTensor::unwrap(copy))?;
        }
        let device_group = DeviceGroup { location, sharding: operands.sharding, norm_only: false };
        self.push(position, device_group, Tensor { group: group_index, ..descriptor })?;
        Ok(AddResult::Added)
    }

    fn add_to_norm(
        &mut self,
        position: Position,
        sharding: Option<usize>,
        values: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let Some((location, descriptor)) = self.builder.build_for_norm(values) else {
            return Ok(false);
        };
        self.push(position, DeviceGroup { location, sharding, norm_only: true }, descriptor)?;
        Ok(true)
    }

    #[inline(always)]
    fn push(&mut self, position: Position, group: DeviceGroup, descriptor: Tensor) -> PyResult<()> {
        // The key seeds stochastic rounding. A position is the same in every step and on every replica.
        let key = (position.0 as u64) << 32 | position.1 as u64;
        let index = self.get_flat_index(position)?;
        // Without a norm, all shardings on a device share one launch.
        let group = DeviceGroup { sharding: group.sharding.filter(|_| self.needs_norm), ..group };
        self.get_descriptors(group).push(Tensor { key, index, ..descriptor });
        Ok(())
    }

    fn get_descriptors(&mut self, group: DeviceGroup) -> &mut Vec<Tensor> {
        match self.device_groups.iter().position(|(existing, _)| *existing == group) {
            Some(index) => &mut self.device_groups[index].1,
            None => {
                &mut self.device_groups.push_mut((group, Vec::with_capacity(self.param_count))).1
            }
        }
    }

    /// The index in `self.groups` of the variant of a parameter group that has no int8 moments.
    fn get_unquantized_group(&mut self, py: Python<'_>, group_index: usize) -> PyResult<usize> {
        let group = *get_for_group(&self.groups, group_index)?;
        if group.moments != Moments::Int8 {
            return Ok(group_index);
        }
        if let Some(&index) = self.unquantized_groups.get(&group_index) {
            return Ok(index);
        }
        let (index, device_lrs) = (self.groups.len(), self.device_lrs.bind(py));
        self.groups.push(disable_quantization(group));
        if let Some(lr) = device_lrs.get_item(group_index)? {
            device_lrs.set_item(index, lr)?;
        }
        self.unquantized_groups.insert(group_index, index);
        Ok(index)
    }
}

fn get_for_group<T>(items: &[T], group_index: usize) -> PyResult<&T> {
    items.get(group_index).ok_or_else(|| {
        PyIndexError::new_err(format!("parameter group {group_index} was added during the step"))
    })
}
