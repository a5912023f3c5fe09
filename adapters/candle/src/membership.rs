//! Adds, removes, freezes and resets variables.

use std::collections::HashSet;

use candle_core::Var;
use fused_adam::{GroupId, TensorInfo};

use crate::elements;
use crate::error::{Problem, Result};
use crate::optimizer::AdamW;
use crate::variables::Variable;

/// Methods that take a `predicate` evaluate it for each name of each variable, and return the number of
/// matching variables.
impl AdamW {
    /// Adds `var`, with the options that the [`rules`](crate::Builder::rules) assign to it.
    ///
    /// If `var` is already registered, `name` becomes an alias of it, as for tied weights.
    pub fn add(&mut self, name: &str, var: &Var) -> Result<()> {
        self.add_to_group(self.adam.default_group(), name, var)
    }

    /// Adds the variables that were inserted into the `VarMap` since [`build`](crate::Builder::build),
    /// in name order, and returns their names. After an error, the preceding ones remain added.
    pub fn add_new(&mut self) -> Result<Vec<String>> {
        let new_vars = self.variables.collect_new(&self.adam);
        new_vars.iter().try_for_each(|(name, var)| self.add(name, var))?;
        Ok(new_vars.into_iter().map(|(name, _)| name).collect())
    }

    /// Excludes variables from steps and from [`missing`](crate::Report::missing).
    ///
    /// candle still computes their gradients, unless the model calls `detach` on their outputs.
    pub fn freeze(&mut self, predicate: impl Fn(&TensorInfo<'_>) -> bool) -> Result<usize> {
        let params = self.adam.select(predicate);
        self.adam.freeze(params.iter().copied())?;
        Ok(params.len())
    }

    /// Includes frozen variables in steps again.
    pub fn unfreeze(&mut self, predicate: impl Fn(&TensorInfo<'_>) -> bool) -> Result<usize> {
        let params = self.adam.select(predicate);
        self.adam.unfreeze(params.iter().copied())?;
        Ok(params.len())
    }

    /// Whether the variable `name` is frozen.
    pub fn is_frozen(&self, name: &str) -> Result<bool> {
        Ok(self.adam.is_frozen(self.get_variable(name)?.param)?)
    }

    /// Clears the moments, EMAs and step counts of variables: see
    /// [`Adam::reset`](fused_adam::Adam::reset).
    pub fn reset(&mut self, predicate: impl Fn(&TensorInfo<'_>) -> bool) -> Result<usize> {
        let params = self.adam.select(predicate);
        self.adam.reset(params.iter().copied())?;
        Ok(params.len())
    }

    /// Removes variables and frees their state. Later checkpoints and exports omit them.
    ///
    /// `predicate` must match all names of a tied weight, so that removing an output head cannot also
    /// remove the embedding by accident.
    pub fn remove(&mut self, predicate: impl Fn(&TensorInfo<'_>) -> bool) -> Result<usize> {
        let params = self.adam.select(&predicate);
        let kept: HashSet<_> = self.adam.select(|tensor| !predicate(tensor)).into_iter().collect();
        let tied = params.iter().find(|param| kept.contains(param));
        if let Some(variable) = self.variables.iter().find(|v| Some(&v.param) == tied) {
            return Err(Problem::TiedInPart.with_name(&variable.name));
        }
        self.adam.remove(params.iter().copied())?;
        self.variables.drop_removed(&self.adam);
        Ok(params.len())
    }

    pub(crate) fn add_to_group(&mut self, group: GroupId, name: &str, var: &Var) -> Result<()> {
        if self.adam.param(name).is_some() {
            return Err(Problem::NameTaken.with_name(name));
        }
        // candle's optimizers also skip integer variables.
        if !var.dtype().is_float() {
            self.variables.skipped_integer.get_or_insert_with(|| name.into());
            return Ok(());
        }
        if let Some(tied) = self.variables.find_tied(var).filter(|_| self.has_names) {
            if tied.initial_group != group {
                return Err(Problem::TiedAcrossGroups(tied.name.clone()).with_name(name));
            }
            return Ok(self.adam.add_alias(tied.param, name)?);
        }
        let dtype = elements::check_dtype("weight", var).map_err(|e| e.with_name(name))?;
        self.variables.check_new("weight", var).map_err(|e| e.with_name(name))?;
        let param = self.adam.add_shaped(group, name, dtype, var.dims())?;
        let (name, weight) = (name.into(), var.clone());
        self.variables.push(Variable { name, param, initial_group: group, weight, copy: None });
        Ok(())
    }
}
