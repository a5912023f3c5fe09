//! Adds, lists, freezes, resets and removes tensors.

use xxhash_rust::xxh3::xxh3_64;

use super::adam::Adam;
use super::entry::{Details, Entry, FROZEN, REMOVED};
use super::handles::{GroupId, Param};
use super::rules::{TensorInfo, element_count};
use crate::dtype::{DType, Element};
use crate::error::{Error, Problem, Result};
use crate::{options::Group, state::Slot};

/// The set of tensors, which may change between steps.
impl Adam {
    /// Adds a tensor of `len` weights of type `T` to the default group.
    ///
    /// `name` must be unique. It keys the tensor in checkpoints, and seeds its stochastic rounding.
    pub fn add<T: Element>(&mut self, name: &str, len: usize) -> Result<Param> {
        self.add_to::<T>(self.default_group(), name, len)
    }

    /// As [`add`](Self::add), to any group.
    pub fn add_to<T: Element>(&mut self, group: GroupId, name: &str, len: usize) -> Result<Param> {
        self.add_typed(group, name, T::DTYPE, len)
    }

    /// As [`add_to`](Self::add_to), for a type that is known only at run time.
    pub fn add_typed(
        &mut self,
        group: GroupId,
        name: &str,
        dtype: DType,
        len: usize,
    ) -> Result<Param> {
        self.insert(group, name, dtype, len, None)
    }

    /// As [`add_typed`](Self::add_typed), with the tensor's `shape`. Checkpoints record it, and a
    /// load rejects a different one.
    ///
    /// If `group` is the default group, the optimizer's [`Rules`](crate::Rules) choose the actual group.
    pub fn add_shaped(
        &mut self,
        group: GroupId,
        name: &str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Param> {
        self.insert(group, name, dtype, element_count(shape), Some(shape))
    }

    /// Gives a tensor another name, for tied weights. The rules must give both names the same options.
    ///
    /// An export writes the weights under each name, and a load accepts any of the names.
    pub fn add_alias(&mut self, param: Param, name: &str) -> Result<()> {
        let index = self.resolve_param(param)?;
        let entry = &self.entries[index];
        let reject = |problem| Err(Error::Tensor { index, name: Some(name.into()), problem });
        if self.index_by_name.contains_key(name) {
            return reject(Problem::NameTaken);
        }
        let options =
            |name| self.rules.apply(&TensorInfo { name, ..entry.info() }, self.base_options);
        if entry.details.follows_rules && options(name)? != options(entry.name())? {
            return reject(Problem::TiedAcrossRules(entry.name().into()));
        }
        self.index_by_name.insert(name.into(), index);
        self.entries[index].details.names.push(name.into());
        Ok(())
    }

    /// The tensor with this name or alias.
    pub fn param(&self, name: &str) -> Option<Param> {
        self.index_by_name.get(name).map(|&index| self.handle(index))
    }

    /// Every tensor, frozen or not, in the order in which they were added.
    pub fn tensors(&self) -> impl Iterator<Item = (Param, TensorInfo<'_>)> {
        self.live_entries().map(|(index, entry)| (self.handle(index), entry.info()))
    }

    /// The tensors that `predicate` accepts under any of their names.
    pub fn select(&self, predicate: impl Fn(&TensorInfo<'_>) -> bool) -> Vec<Param> {
        let selected =
            self.live_entries().filter(|(_, entry)| entry.infos().any(|info| predicate(&info)));
        selected.map(|(index, _)| self.handle(index)).collect()
    }

    /// The group that a tensor is in.
    pub fn group_of(&self, param: Param) -> Result<GroupId> {
        let index = self.entries[self.resolve_param(param)?].group as u32;
        Ok(GroupId { optimizer: self.id, index })
    }

    /// The indices of the rules that match no tensor, which usually indicates a misspelled name.
    pub fn unused_rules(&self) -> Vec<usize> {
        let rule_entries = || self.live_entries().filter(|(_, entry)| entry.details.follows_rules);
        let rules = self.rules.predicates().enumerate();
        let unused = rules
            .filter(|(_, predicate)| !rule_entries().any(|(_, entry)| predicate(&entry.info())));
        unused.map(|(position, _)| position).collect()
    }

    /// Makes steps skip these tensors, and excludes them from the norm and from
    /// [`Report::missing`](crate::Report::missing).
    ///
    /// They keep their state, which [`reset`](Self::reset) frees. Their accumulated gradients are
    /// discarded.
    pub fn freeze(&mut self, params: impl IntoIterator<Item = Param>) -> Result<()> {
        self.resolve_params(params)?.into_iter().for_each(|index| self.set_frozen(index, true));
        Ok(())
    }

    /// Makes these tensors trainable again, with the state that they had.
    pub fn unfreeze(&mut self, params: impl IntoIterator<Item = Param>) -> Result<()> {
        self.resolve_params(params)?.into_iter().for_each(|index| self.set_frozen(index, false));
        Ok(())
    }

    /// Whether a tensor is [frozen](Self::freeze).
    pub fn is_frozen(&self, param: Param) -> Result<bool> {
        Ok(!self.entries[self.resolve_param(param)?].is_trainable())
    }

    /// Frees these tensors' moments, EMAs and step counts. Their master weights are unchanged. On a
    /// GPU this waits for the optimizer's steps.
    pub fn reset(&mut self, params: impl IntoIterator<Item = Param>) -> Result<()> {
        self.free_state(&self.resolve_params(params)?, |slot| slot == Slot::Remainder)
    }

    /// Removes these tensors, and frees their state. Their names may be reused, and their handles
    /// are rejected from now on. On a GPU this waits for the optimizer's steps.
    ///
    /// Each call takes time linear in the number of tensors, so remove many in one call.
    pub fn remove(&mut self, params: impl IntoIterator<Item = Param>) -> Result<()> {
        let indices = self.resolve_params(params)?;
        self.free_state(&indices, |_| false)?;
        for &index in &indices {
            self.grad_sums.free(index);
            self.entries[index].last_call = REMOVED;
            for name in &self.entries[index].details.names {
                self.index_by_name.remove(name);
            }
        }
        Ok(())
    }

    pub(super) fn set_frozen(&mut self, index: usize, frozen: bool) {
        let entry = &mut self.entries[index];
        if frozen {
            entry.last_call = FROZEN;
            self.grad_sums.free(index);
        } else if !entry.is_trainable() {
            (entry.last_call, entry.details.trainable_since) = (0, self.call_count);
        }
    }

    fn insert(
        &mut self,
        group: GroupId,
        name: &str,
        dtype: DType,
        len: usize,
        shape: Option<&[usize]>,
    ) -> Result<Param> {
        let (mut group, index) = (self.resolve_group(group)?, self.entries.len());
        let reject = |problem| Err(Error::Tensor { index, name: Some(name.into()), problem });
        if self.index_by_name.contains_key(name) {
            return reject(Problem::NameTaken);
        }
        if len > isize::MAX as usize / 16 {
            return reject(Problem::TooLarge { operand: "state" });
        }
        let follows_rules = group == 0 && !self.rules.is_empty();
        if follows_rules {
            let Some(shape) = shape else { return reject(Problem::NoShape) };
            let options =
                self.rules.apply(&TensorInfo { name, dtype, shape }, self.base_options)?;
            group = self.get_or_add_rule_group(options)?;
        }
        self.index_by_name.insert(name.into(), index);
        let (names, shape, trainable_since) =
            (vec![name.into()], shape.map(Box::from), self.call_count);
        let details = Box::new(Details { names, shape, follows_rules, trainable_since });
        let key = xxh3_64(name.as_bytes());
        self.entries.push(Entry { dtype, len, group, key, last_call: 0, details });
        self.store.push(len);
        Ok(self.handle(index))
    }

    /// Returns the index of the group for `options`, a result of the rules, and creates it if needed.
    fn get_or_add_rule_group(&mut self, options: Group) -> Result<usize> {
        if let Some(&(_, group)) = self.rule_groups.iter().find(|(other, _)| *other == options) {
            return Ok(group);
        }
        let group = self.settings.add_group_relative(options, self.base_options.lr)?;
        self.rule_groups.push((options, group));
        Ok(group)
    }

    fn free_state(&mut self, indices: &[usize], keep: fn(Slot) -> bool) -> Result<()> {
        self.stepper.wait()?;
        // SAFETY: all steps have completed, and the contract of `capture` forbids later replays.
        unsafe { self.store.retain(indices, keep) };
        Ok(())
    }

    fn resolve_params(&self, params: impl IntoIterator<Item = Param>) -> Result<Vec<usize>> {
        params.into_iter().map(|param| self.resolve_param(param)).collect()
    }

    fn handle(&self, index: usize) -> Param {
        Param { optimizer: self.id, index: index as u32 }
    }
}
