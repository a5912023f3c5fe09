//! The optimizer and its options.

use fused_adam::{Adam, Group, GroupId, LossScale};

use crate::error::Result;
use crate::report::Report;
use crate::variables::{Variable, Variables};

/// AdamW over candle variables, which it updates in place in one pass.
///
/// Construct it like [`candle_nn::AdamW`], or with [`builder`](Self::builder). The trait
/// [`candle_nn::Optimizer`] provides `step`, `backward_step` and `set_learning_rate`.
#[derive(Debug)]
pub struct AdamW {
    pub(crate) adam: Adam,
    pub(crate) variables: Variables,
    /// Whether the caller supplied the names. Generated names are not stable across runs.
    pub(crate) has_names: bool,
    /// The first error of a setter whose candle signature cannot return one. The next step returns it.
    pub(crate) deferred_error: Option<fused_adam::Error>,
}

impl AdamW {
    /// The results of the last step.
    pub fn report(&self) -> Report<'_> {
        Report { step: self.adam.report(), adam: &self.adam }
    }

    /// The number of steps taken, including those before a resume: see [`Adam::steps`].
    pub fn steps(&self) -> u64 {
        self.adam.steps()
    }

    /// The underlying optimizer, for reading options, moments and step counts by variable name.
    pub fn adam(&self) -> &Adam {
        &self.adam
    }

    /// The underlying optimizer, for setting moments and step counts or discarding accumulated
    /// gradients. Add and remove variables only through this adapter, which holds their tensors.
    pub fn adam_mut(&mut self) -> &mut Adam {
        &mut self.adam
    }

    /// The group of the variable `name`.
    pub fn group_of(&self, name: &str) -> Result<GroupId> {
        Ok(self.adam.group_of(self.get_variable(name)?.param)?)
    }

    /// Changes a group's options from the next step on, as [`Adam::set_group`] does.
    pub fn set_group(
        &mut self,
        group: GroupId,
        configure: impl FnOnce(Group) -> Group,
    ) -> Result<()> {
        Ok(self.adam.set_group(group, configure)?)
    }

    /// Sets the maximum global gradient norm. `None` disables global clipping.
    pub fn set_max_grad_norm(&mut self, max_norm: Option<f64>) -> Result<()> {
        Ok(self.adam.set_max_grad_norm(max_norm)?)
    }

    /// Sets the maximum norm of each variable's gradient. `None` disables per-tensor clipping.
    pub fn set_max_tensor_norm(&mut self, max_norm: Option<f64>) -> Result<()> {
        Ok(self.adam.set_max_tensor_norm(max_norm)?)
    }

    /// The factor to multiply the next loss by if you call `backward` directly: see
    /// [`Adam::loss_scale`]. `backward_step` applies it automatically.
    pub fn loss_scale(&self) -> Result<f64> {
        Ok(self.adam.loss_scale()?)
    }

    /// Sets the loss scale. `None` disables loss scaling.
    pub fn set_loss_scale(&mut self, scale: Option<LossScale>) -> Result<()> {
        Ok(self.adam.set_loss_scale(scale)?)
    }

    pub(crate) fn get_variable(&self, name: &str) -> Result<&Variable> {
        self.variables.get(&self.adam, name)
    }
}
