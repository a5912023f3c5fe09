//! The [`Adam`] struct, its constructors, and its groups and options.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{collections::HashMap, fmt};

use super::{
    entry::Entry, grad_sums::GradSums, handles::GroupId, norm_buffers::NormBuffers, rules::Rules,
    settings::Settings, store::Store,
};
use crate::error::{Error, Result};
use crate::multi_tensor::{Stepper, Tensor};
use crate::options::{Config, Group, LossScale, check_max_norm, validate_scaling};
use crate::{device::Device, kernel_abi::Status, state::Layout};

/// Adam or AdamW over any number of named tensors. The [crate documentation](crate) has an example.
///
/// It owns the moments, remainders and step counts, which it allocates at a tensor's first step. The
/// caller owns the weights and gradients, and each step borrows them.
pub struct Adam {
    /// Distinguishes this optimizer's handles from another's.
    pub(super) id: u32,
    pub(super) device: Device,
    /// Must drop before `store` and `norm_buffers`: its drop waits for the steps that use them.
    pub(super) stepper: Stepper,
    pub(super) settings: Settings,
    pub(super) rules: Rules,
    /// The options that the rules start from: the `Config`'s.
    pub(super) base_options: Group,
    /// Each distinct result of the rules, with the index of its group.
    pub(super) rule_groups: Vec<(Group, usize)>,
    /// A removed tensor keeps its entry, so that the indices in handles stay valid.
    pub(super) entries: Vec<Entry>,
    pub(super) index_by_name: HashMap<Box<str>, usize>,
    /// The state, indexed like `entries`.
    pub(super) store: Store,
    pub(super) norm_buffers: NormBuffers,
    pub(super) grad_sums: GradSums,
    /// The tensors of the current step, and the entry index of each.
    pub(super) step_tensors: Vec<Tensor>,
    pub(super) step_indices: Vec<usize>,
    pub(super) last_step: LastStep,
    /// Counts the calls that take a list of tensors, to detect a duplicate by [`Entry::last_call`].
    pub(super) call_count: u64,
    pub(super) steps: u64,
}

#[derive(Default)]
pub(super) struct LastStep {
    /// The step's `Adam::call_count`, or 0 before the first step.
    pub call: u64,
    /// The entry indices of its tensors.
    pub indices: Vec<usize>,
}

impl Adam {
    /// Creates an optimizer with only the default group, and no tensors.
    pub fn new(device: &Device, config: Config) -> Result<Self> {
        Self::with_rules(device, config, Rules::new())
    }

    /// Creates an optimizer whose `rules` determine the options of each tensor that is added with
    /// [`add_shaped`](Self::add_shaped).
    ///
    /// A learning rate that a rule sets is stored as a ratio to that of `config`, which
    /// [`set_lr`](Self::set_lr) preserves.
    pub fn with_rules(device: &Device, config: Config, rules: Rules) -> Result<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let settings = Settings::new(config)?;
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            device: device.clone(),
            stepper: Stepper::new(device)?,
            settings,
            rules,
            base_options: config.group,
            rule_groups: vec![(config.group, 0)],
            entries: Vec::new(),
            index_by_name: HashMap::new(),
            store: Store::new(device.gpu()),
            norm_buffers: NormBuffers::default(),
            grad_sums: GradSums::default(),
            step_tensors: Vec::new(),
            step_indices: Vec::new(),
            last_step: LastStep::default(),
            call_count: 0,
            steps: 0,
        })
    }

    /// The device that steps run on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of steps taken, including skipped steps and excluding graph replays. A checkpoint
    /// stores it, so it can drive a [`Schedule`](crate::Schedule) and tell where a run resumes.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Sets [`steps`](Self::steps), as for a new phase of training. Per-tensor step counts do not
    /// change.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
    }

    /// The group with the options of the [`Config`].
    pub fn default_group(&self) -> GroupId {
        GroupId { optimizer: self.id, index: 0 }
    }

    /// Adds a group. `configure` maps the default group's options to the new group's.
    pub fn add_group(&mut self, configure: impl FnOnce(Group) -> Group) -> Result<GroupId> {
        self.settings.add_group(configure(self.settings.groups[0]))?;
        Ok(GroupId { optimizer: self.id, index: self.settings.groups.len() as u32 - 1 })
    }

    /// All groups, starting with the default group.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = GroupId> + use<> {
        let optimizer = self.id;
        (0..self.settings.groups.len() as u32).map(move |index| GroupId { optimizer, index })
    }

    /// A group's options.
    pub fn group(&self, group: GroupId) -> Result<&Group> {
        Ok(&self.settings.groups[self.resolve_group(group)?])
    }

    /// Changes a group's options from the next step on.
    ///
    /// Changing `moments`, `master_weights` or `offload` converts the group's state immediately.
    /// That waits for the optimizer's steps, and needs memory for both the old and the new state.
    pub fn set_group(
        &mut self,
        group: GroupId,
        configure: impl FnOnce(Group) -> Group,
    ) -> Result<()> {
        let index = self.resolve_group(group)?;
        let (old, new) = (self.settings.groups[index], configure(self.settings.groups[index]));
        new.validate()?;
        let storage_options = |group: Group| (group.moments, group.master_weights, group.offload);
        if storage_options(old) != storage_options(new) {
            let members = self
                .live_entries()
                .filter(|&(member, entry)| entry.group == index && self.store.has_state(member));
            let layouts = members.map(|(member, entry)| {
                (member, self.store.layout(member).converted(&new, entry.dtype))
            });
            let layouts: Vec<_> = layouts.collect();
            if !layouts.is_empty() {
                self.stepper.wait()?;
                // SAFETY: all steps have completed, and the contract of `capture` forbids later replays.
                unsafe { self.store.convert(&layouts) }?;
            }
        }
        self.settings.set_group(index, new)
    }

    /// Sets the default group's learning rate, and scales every other group's in proportion.
    ///
    /// The ratios are those that the groups were created with, or that [`set_group`](Self::set_group)
    /// last gave them. They survive an `lr` of 0, and a checkpoint stores them.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        self.settings.set_lr(lr)
    }

    /// The maximum global gradient norm, if one is set.
    pub fn max_grad_norm(&self) -> Option<f64> {
        self.settings.max_grad_norm
    }

    /// Sets or clears the maximum global gradient norm.
    pub fn set_max_grad_norm(&mut self, max_norm: Option<f64>) -> Result<()> {
        validate_scaling(max_norm, None)?;
        self.settings.max_grad_norm = max_norm;
        Ok(())
    }

    /// The maximum per-tensor gradient norm, if one is set.
    pub fn max_tensor_norm(&self) -> Option<f64> {
        self.settings.max_tensor_norm
    }

    /// Sets or clears the maximum per-tensor gradient norm.
    pub fn set_max_tensor_norm(&mut self, max_norm: Option<f64>) -> Result<()> {
        check_max_norm("max_tensor_norm", max_norm)?;
        self.settings.max_tensor_norm = max_norm;
        Ok(())
    }

    /// The factor to multiply the next loss by: 1 without loss scaling.
    ///
    /// A dynamic scale depends on the last step, so on a GPU this then waits for that step.
    pub fn loss_scale(&self) -> Result<f64> {
        let adjusted = match self.settings.loss_scale {
            Some(LossScale::Dynamic(_)) => self.stepper.read_status()?.loss_scale,
            _ => 0.0,
        };
        let initial = self.settings.loss_scale.map_or(1.0, |scale| scale.initial());
        Ok(if adjusted == 0.0 { initial } else { adjusted.into() })
    }

    /// Sets or clears the loss scale. A dynamic scale restarts at `init_scale`, which waits for the GPU.
    pub fn set_loss_scale(&mut self, scale: Option<LossScale>) -> Result<()> {
        validate_scaling(None, scale)?;
        self.grad_sums.check_empty("set_loss_scale")?;
        if let Some(LossScale::Dynamic(_)) = scale {
            let status = self.stepper.read_status()?;
            self.stepper.write_status(Status { loss_scale: 0.0, growth_tracker: 0, ..status })?;
        }
        self.settings.loss_scale = scale;
        Ok(())
    }

    /// The entries that have not been removed, with their indices.
    pub(super) fn live_entries(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.entries.iter().enumerate().filter(|(_, entry)| !entry.is_removed())
    }

    /// Runs `write`. If it fails, the state may be partly written, so steps fail until the next load.
    pub(super) fn poison_on_error<T>(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        write(self).inspect_err(|_| self.stepper.interrupt()).map_err(Error::interrupted)
    }

    /// The state layout that the current options require for tensor `index`.
    #[inline(always)]
    pub(super) fn required_layout(&self, index: usize) -> Layout {
        let Entry { dtype, len, group, .. } = self.entries[index];
        Layout::of(&self.settings.groups[group], dtype, len)
    }
}

impl fmt::Debug for Adam {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adam")
            .field("device", &self.device)
            .field("groups", &self.settings.groups)
            .field("tensors", &self.live_entries().count())
            .finish_non_exhaustive()
    }
}
