//! The optimizer, and its synchronization with the `VarStore`.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use fused_adam::{Adam, Config, Param, Raw, Rules};
use tch::nn::{VarStore, Variables};
use tch::{COptimizer, Kind, Tensor};

use crate::error::{Problem, Result};
use crate::libtorch::{self, Device};
use crate::variables::{Variable, get_tensor_id};

/// AdamW over the variables of a [`VarStore`], which it updates in place in one pass.
///
/// Like tch's optimizers, it tracks the store. A variable that is added to the store trains from the
/// next step on, a removed one is dropped, and one with `requires_grad` false is frozen.
#[derive(Debug)]
pub struct AdamW {
    /// Must be declared before `variables`: its `Drop` waits for the queued steps that use their memory.
    pub(crate) adam: Adam,
    pub(crate) device: Device,
    pub(crate) variables: Vec<Variable>,
    store: Arc<Mutex<Variables>>,
    /// The name and [`get_tensor_id`] of each tensor in the store that was already added or skipped.
    seen: HashSet<(String, usize)>,
    /// The tensor IDs in the store's iteration order, for a fast check that the store is unchanged.
    store_ids: Vec<usize>,
    /// Used only for `zero_grad`, because tch has no other way to free a gradient.
    pub(crate) grad_clearer: COptimizer,
}

impl AdamW {
    /// Creates an optimizer on the device of `store`, with the options of `config` for every variable.
    pub fn new(store: &VarStore, config: Config) -> Result<Self> {
        Self::with_rules(store, config, Rules::new())
    }

    /// Like [`new`](Self::new), with `rules` that set options by each variable's name and shape.
    pub fn with_rules(store: &VarStore, config: Config, rules: Rules) -> Result<Self> {
        let device = libtorch::open_device(store.device())?;
        Self::with_adam(store, Adam::with_rules(&device, config, rules)?)
    }

    /// Adds the variables of `store` to `adam`, which lets the caller select and configure the device.
    pub fn with_adam(store: &VarStore, adam: Adam) -> Result<Self> {
        let mut optimizer = Self {
            device: Device::new(adam.device())?,
            adam,
            variables: Vec::new(),
            store: store.variables_.clone(),
            seen: HashSet::new(),
            store_ids: Vec::new(),
            grad_clearer: make_grad_clearer([])?,
        };
        optimizer.sync_with_store()?;
        Ok(optimizer)
    }

    /// The underlying optimizer, for reading options, state and reports by variable name.
    pub fn adam(&self) -> &Adam {
        &self.adam
    }

    /// The underlying optimizer, for changing groups, clipping and the loss scale, and for resetting or
    /// removing tensors.
    pub fn adam_mut(&mut self) -> &mut Adam {
        &mut self.adam
    }

    /// Sets the learning rate, and keeps the ratios between groups: see [`Adam::set_lr`].
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        Ok(self.adam.set_lr(lr)?)
    }

    /// Makes each step also write the f32 variable `name` to `copy`, which must be f16 or bf16.
    ///
    /// The forward pass may use either tensor, and the step reads the gradient of the one that was used.
    /// That gradient must be on the same device as the variable `name`.
    pub fn set_copy(&mut self, name: &str, copy: &Tensor) -> Result<()> {
        let index = self.find_index(name)?;
        self.variables[index].check_shape("copy", copy)?;
        self.device.check_tensor("copy", copy).map_err(|e| e.with_name(name))?;
        self.grad_clearer.add_parameters(copy, 0)?;
        self.variables[index].copy = Some(copy.shallow_clone());
        Ok(())
    }

    /// Returns the master weights of the variable `name`, as an f32 tensor on the CPU.
    pub fn master_weights(&mut self, name: &str) -> Result<Tensor> {
        self.read_tensor(name, |adam, param, weight| adam.master_weights(param, weight))
    }

    /// Returns the EMA of the variable `name`, as an f32 tensor on the CPU: see [`Adam::ema`].
    pub fn ema(&mut self, name: &str) -> Result<Tensor> {
        self.read_tensor(name, |adam, param, weight| adam.ema(param, weight))
    }

    /// Sets the variable `name` and its optional copy to `values`. The optimizer keeps the low bits that
    /// the variable's dtype cannot represent: see [`Adam::set_master_weights`].
    pub fn set_master_weights(&mut self, name: &str, values: &Tensor) -> Result<()> {
        let index = self.find_index(name)?;
        let (variable, _no_grad) = (&mut self.variables[index], tch::no_grad_guard());
        variable.check_shape("master weight", values)?;
        let values = Vec::<f32>::try_from(values.f_to_kind(Kind::Float)?.f_reshape(-1)?)?;
        let mut borrowed = variable.borrow_memory(&self.device)?;
        self.adam.set_master_weights(variable.param, &mut borrowed.weight, &values)?;
        if let Some(copy) = &mut variable.copy {
            copy.f_copy_(&variable.weight)?;
        }
        variable.increment_version()
    }

    /// Synchronizes membership, and freezes or unfreezes each variable whose `requires_grad` changed.
    pub(crate) fn sync_with_store(&mut self) -> Result<()> {
        self.reconcile_variable_list()?;
        for variable in &mut self.variables {
            match (variable.last_requires_grad, variable.requires_grad()) {
                (true, false) => self.adam.freeze([variable.param])?,
                (false, true) => self.adam.unfreeze([variable.param])?,
                _ => continue,
            }
            variable.last_requires_grad = !variable.last_requires_grad;
        }
        Ok(())
    }

    /// Drops the variables that were removed from the store or from `adam`, and adds the new ones.
    pub(crate) fn reconcile_variable_list(&mut self) -> Result<()> {
        self.variables.retain(|variable| self.adam.group_of(variable.param).is_ok());
        let store = self.store.clone();
        let store = store.lock().unwrap_or_else(PoisonError::into_inner);
        let iter_ids = || store.named_variables.values().map(get_tensor_id);
        if iter_ids().eq(self.store_ids.iter().copied()) {
            return Ok(());
        }
        let current_ids: HashSet<_> = iter_ids().collect();
        let is_removed = |v: &Variable| !current_ids.contains(&get_tensor_id(&v.weight));
        self.adam.remove(self.variables.iter().filter(|v| is_removed(v)).map(|v| v.param))?;
        self.variables.retain(|variable| !is_removed(variable));
        self.seen.retain(|(_, id)| current_ids.contains(id));
        self.add_new_variables(&store)?;
        let copies = self.variables.iter().filter_map(|variable| variable.copy.as_ref());
        let weights = store.trainable_variables.iter().map(|var| &var.tensor);
        self.grad_clearer = make_grad_clearer(weights.chain(copies))?;
        self.store_ids = iter_ids().collect();
        Ok(())
    }

    fn add_new_variables(&mut self, store: &Variables) -> Result<()> {
        let trainable_ids: HashSet<_> =
            store.trainable_variables.iter().map(|var| get_tensor_id(&var.tensor)).collect();
        let mut param_by_id: HashMap<_, _> =
            self.variables.iter().map(|v| (get_tensor_id(&v.weight), v.param)).collect();
        let mut entries: Vec<_> = store.named_variables.iter().collect();
        entries.sort_by_key(|&(name, _)| name);

        for (name, weight) in entries {
            let id = get_tensor_id(weight);
            if self.seen.contains(&(name.clone(), id)) {
                continue;
            }
            let is_trainable = trainable_ids.contains(&id);
            match (param_by_id.get(&id), self.device.check_tensor("weight", weight)) {
                (Some(&tied), _) => self.adam.add_alias(tied, name)?,
                (None, Ok(dtype)) if is_trainable || weight.device() == self.device.tch => {
                    let shape: Vec<_> = weight.size().iter().map(|&size| size as usize).collect();
                    let param =
                        self.adam.add_shaped(self.adam.default_group(), name, dtype, &shape)?;
                    param_by_id.insert(id, param);
                    self.variables.push(Variable {
                        name: name.clone(),
                        param,
                        weight: weight.shallow_clone(),
                        copy: None,
                        is_trainable,
                        last_requires_grad: true,
                    });
                }
                (None, Err(problem)) if is_trainable => return Err(problem.with_name(name)),
                // A buffer with an unsupported dtype, device or layout, such as a mask.
                (None, _) => {}
            }
            self.seen.insert((name.clone(), id));
        }
        Ok(())
    }

    fn find_index(&mut self, name: &str) -> Result<usize> {
        self.sync_with_store()?;
        let param = self.adam.param(name);
        let index = self.variables.iter().position(|variable| Some(variable.param) == param);
        index.ok_or_else(|| Problem::Unknown.with_name(name))
    }

    fn read_tensor(
        &mut self,
        name: &str,
        read_values: fn(&Adam, Param, &Raw) -> fused_adam::Result<Vec<f32>>,
    ) -> Result<Tensor> {
        let index = self.find_index(name)?;
        let variable = &self.variables[index];
        let borrowed = variable.borrow_memory(&self.device)?;
        let values = read_values(&self.adam, variable.param, &borrowed.weight)?;
        Ok(Tensor::f_from_slice(&values)?.f_reshape(variable.weight.size())?)
    }
}

fn make_grad_clearer<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<COptimizer> {
    let mut grad_clearer = COptimizer::sgd(0.0, 0.0, 0.0, 0.0, false)?;
    tensors.into_iter().try_for_each(|tensor| grad_clearer.add_parameters(tensor, 0))?;
    Ok(grad_clearer)
}
