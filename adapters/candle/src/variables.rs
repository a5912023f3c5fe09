//! The registry of an optimizer's variables, and the validation of their weights, copies and gradients.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::PoisonError;
use std::{fmt, iter, mem, ptr, slice};

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, TensorId, Var};
use candle_nn::VarMap;
use fused_adam::{Adam, GroupId, Param};

use crate::elements;
use crate::error::{Problem, Result};

#[derive(Debug)]
pub struct Variable {
    pub name: String,
    pub param: Param,
    /// The group that the variable was added to, before rules were applied.
    pub initial_group: GroupId,
    pub weight: Var,
    pub copy: Option<Var>,
}

impl Variable {
    /// The weight, followed by the copy if there is one.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        iter::once(&*self.weight).chain(self.copy.as_deref())
    }

    pub fn check_shape(&self, operand: &'static str, tensor: &Tensor) -> Result<(), Problem> {
        let (expected, actual) = (self.weight.shape(), tensor.shape());
        if expected == actual {
            return Ok(());
        }
        Err(Problem::Shape { operand, expected: expected.clone(), found: actual.clone() })
    }
}

/// Invariant: no two weights or copies share storage, so a step can lock all of them for writing.
#[derive(Debug)]
pub struct Variables {
    device: Device,
    list: Vec<Variable>,
    index_by_param: HashMap<Param, usize>,
    /// Keyed by [`get_storage_id`] of each weight and copy.
    index_by_storage: HashMap<usize, usize>,
    /// The name of the first integer variable. Integer variables are not in `list`.
    pub skipped_integer: Option<String>,
    source: Option<SourceMap>,
}

/// The `VarMap` that the optimizer was built from.
struct SourceMap {
    map: VarMap,
    /// The length of `map` when a scan last found no unregistered variable in it.
    checked_len: Option<usize>,
    removed: HashSet<TensorId>,
}

impl fmt::Debug for SourceMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a VarMap")
    }
}

/// Equal for live tensors that share storage. candle's `same_storage` is private.
fn get_storage_id(tensor: &Tensor) -> usize {
    ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

impl Variables {
    pub fn new(device: Device) -> Self {
        let (list, index_by_param, index_by_storage) = Default::default();
        Self { device, list, index_by_param, index_by_storage, skipped_integer: None, source: None }
    }

    /// Keeps `map`, to detect variables that are inserted into it later.
    pub fn set_source(&mut self, map: VarMap) {
        self.source = Some(SourceMap { map, checked_len: None, removed: HashSet::new() });
    }

    pub fn iter(&self) -> slice::Iter<'_, Variable> {
        self.list.iter()
    }

    pub fn iter_unfrozen<'v>(&'v self, adam: &Adam) -> impl Iterator<Item = &'v Variable> {
        self.list.iter().filter(|variable| matches!(adam.is_frozen(variable.param), Ok(false)))
    }

    pub fn get(&self, adam: &Adam, name: &str) -> Result<&Variable> {
        Ok(&self.list[self.find_index(adam, name)?])
    }

    /// Returns the variable whose weight shares storage with `var`.
    pub fn find_tied(&self, var: &Var) -> Option<&Variable> {
        self.find_owner(var).filter(|owner| get_storage_id(&owner.weight) == get_storage_id(var))
    }

    /// Validates a weight or a copy before it is registered.
    pub fn check_new(&self, operand: &'static str, var: &Var) -> Result<(), Problem> {
        self.check_device(operand, var)?;
        self.check_disjoint(operand, var)
    }

    pub fn push(&mut self, variable: Variable) {
        let index = self.list.len();
        self.index_by_param.insert(variable.param, index);
        let entries = variable.tensors().map(|tensor| (get_storage_id(tensor), index));
        self.index_by_storage.extend(entries);
        self.list.push(variable);
    }

    /// Fails if the source map has an unregistered variable, which a load or a save would omit.
    pub fn check_all_registered(&self) -> Result<()> {
        self.check_registered(|_| true, None).map(drop)
    }

    pub fn set_copy(&mut self, adam: &Adam, name: &str, copy: Var) -> Result<()> {
        let index = self.find_index(adam, name)?;
        let variable = &self.list[index];
        (variable.copy.is_none().ok_or(Problem::TwoCopies))
            .and_then(|()| elements::check_dtype("copy", &copy))
            .and_then(|_| variable.check_shape("copy", &copy))
            .and_then(|()| self.check_new("copy", &copy))
            .map_err(|problem| problem.with_name(name))?;
        self.index_by_storage.insert(get_storage_id(&copy), index);
        self.list[index].copy = Some(copy);
        Ok(())
    }

    /// Drops the variables that were removed from `adam`.
    pub fn drop_removed(&mut self, adam: &Adam) {
        (self.index_by_param, self.index_by_storage) = Default::default();
        for variable in mem::take(&mut self.list) {
            if adam.param(&variable.name) == Some(variable.param) {
                self.push(variable);
            } else if let Some(source) = &mut self.source {
                source.removed.extend(variable.tensors().map(Tensor::id));
                // A replacement under the same name would not change the map's length.
                source.checked_len = None;
            }
        }
    }

    /// Returns the source map's unregistered variables and new aliases of registered ones, by name.
    pub fn collect_new(&self, adam: &Adam) -> Vec<(String, Var)> {
        let Some(SourceMap { map, removed, .. }) = &self.source else { return Vec::new() };
        let vars = map.data().lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = |&(name, var): &(&String, &Var)| {
            self.is_unregistered(var, removed)
                || (self.find_tied(var).is_some() && adam.param(name).is_none())
        };
        let mut new_vars: Vec<_> =
            vars.iter().filter(is_new).map(|(name, var)| (name.clone(), var.clone())).collect();
        new_vars.sort_by(|(a, _), (b, _)| a.cmp(b));
        new_vars
    }

    /// Pairs each unfrozen variable that has a gradient in `grads` with that gradient.
    pub fn collect_grads<'v, 'g>(
        &'v mut self,
        adam: &Adam,
        grads: &'g GradStore,
    ) -> Result<Vec<(&'v Variable, Cow<'g, Tensor>)>> {
        let checked_len = self.source.as_ref().and_then(|source| source.checked_len);
        let checked_len = self.check_registered(|var| grads.get(var).is_some(), checked_len)?;
        self.source.iter_mut().for_each(|source| source.checked_len = checked_len);
        let mut pairs = Vec::with_capacity(self.list.len());
        for variable in self.iter_unfrozen(adam) {
            let grad = self.get_grad(variable, grads).map_err(|e| e.with_name(&variable.name))?;
            match grad {
                Some(grad) if grad.is_contiguous() => pairs.push((variable, Cow::Borrowed(grad))),
                Some(grad) => pairs.push((variable, Cow::Owned(grad.contiguous()?))),
                None => {}
            }
        }
        Ok(pairs)
    }

    /// Fails if the source map has an unregistered variable for which `is_required` is true. Skips the
    /// scan if the map's length equals `checked_len`. Returns the next [`SourceMap::checked_len`].
    fn check_registered(
        &self,
        is_required: impl Fn(&Var) -> bool,
        checked_len: Option<usize>,
    ) -> Result<Option<usize>> {
        let Some(SourceMap { map, removed, .. }) = &self.source else { return Ok(None) };
        // The caller may hold the map's lock, so blocking on it could deadlock.
        let Some(vars) = map.data().try_lock().ok().filter(|vars| Some(vars.len()) != checked_len)
        else {
            return Ok(checked_len);
        };
        let unregistered: Vec<_> =
            vars.iter().filter(|(_, var)| self.is_unregistered(var, removed)).collect();
        match unregistered.iter().filter(|(_, var)| is_required(var)).map(|(name, _)| name).min() {
            Some(name) => Err(Problem::Joined.with_name(name)),
            None => Ok(unregistered.is_empty().then_some(vars.len())),
        }
    }

    fn is_unregistered(&self, var: &Var, removed: &HashSet<TensorId>) -> bool {
        var.dtype().is_float() && self.find_owner(var).is_none() && !removed.contains(&var.id())
    }

    /// Returns the validated gradient of `variable` or of its copy.
    fn get_grad<'g>(
        &self,
        variable: &Variable,
        grads: &'g GradStore,
    ) -> Result<Option<&'g Tensor>, Problem> {
        let copy_grad = variable.copy.as_ref().and_then(|copy| grads.get(copy));
        let grad = match (grads.get(&variable.weight), copy_grad) {
            (None, None) => return Ok(None),
            (Some(grad), None) | (None, Some(grad)) => grad,
            (Some(_), Some(_)) => return Err(Problem::TwoGradients),
        };
        elements::check_dtype("gradient", grad)?;
        variable.check_shape("gradient", grad)?;
        self.check_device("gradient", grad)?;
        // A non-contiguous gradient is copied before the step, so it may alias a weight.
        if grad.is_contiguous() {
            self.check_disjoint("gradient", grad)?;
        }
        Ok(Some(grad))
    }

    fn find_index(&self, adam: &Adam, name: &str) -> Result<usize> {
        let index = adam.param(name).and_then(|param| self.index_by_param.get(&param));
        index.copied().ok_or_else(|| Problem::Unknown.with_name(name))
    }

    /// Returns the variable whose weight or copy shares storage with `tensor`.
    fn find_owner(&self, tensor: &Tensor) -> Option<&Variable> {
        self.index_by_storage.get(&get_storage_id(tensor)).map(|&index| &self.list[index])
    }

    /// Rejects a `tensor` that aliases storage which the step writes. Locking both would deadlock.
    fn check_disjoint(&self, operand: &'static str, tensor: &Tensor) -> Result<(), Problem> {
        let Some(owner) = self.find_owner(tensor) else { return Ok(()) };
        Err(Problem::Shared { operand, other: owner.name.clone() })
    }

    /// Two candle devices on the same GPU may use different streams, which the core crate cannot detect.
    /// Whether a CPU tensor is valid depends on the group's offload option, so the step checks that.
    fn check_device(&self, operand: &'static str, tensor: &Tensor) -> Result<(), Problem> {
        let device = tensor.device();
        if device.is_cpu() || device.same_device(&self.device) {
            return Ok(());
        }
        Err(Problem::Device { operand, expected: self.device.location(), found: device.location() })
    }
}
