//! All options of an optimizer, and the ratios between its groups' learning rates.

use crate::error::{Error, Problem, Result, check_option};
use crate::options::{Config, Group, LossScale};

#[derive(Clone)]
pub struct Settings {
    /// The first is the default group.
    pub groups: Vec<Group>,
    /// One per group. The default group's holds its last nonzero `lr`.
    pub lr_ratios: Vec<LrRatio>,
    pub max_grad_norm: Option<f64>,
    pub max_tensor_norm: Option<f64>,
    pub loss_scale: Option<LossScale>,
    pub seed: u64,
}

/// The ratio of a group's learning rate to the default group's.
///
/// It is stored as a pair of learning rates. So it survives an `lr` of 0, and a schedule that
/// returns to `default_lr` gives exactly `group_lr`.
#[derive(Clone, Copy)]
pub struct LrRatio {
    pub group_lr: f64,
    pub default_lr: f64,
}

impl LrRatio {
    /// The ratio 1, for a group whose `lr` equals the default group's.
    fn unit(lr: f64) -> Self {
        Self { group_lr: lr, default_lr: lr }
    }

    /// The group's learning rate when the default group's is `lr`.
    fn scale(self, lr: f64) -> Result<f64> {
        if self.group_lr == self.default_lr {
            return Ok(lr);
        }
        if self.default_lr == 0.0 {
            return Err(Error::Argument(Problem::NoLrRatio));
        }
        Ok(self.group_lr * (lr / self.default_lr))
    }
}

/// Which group of a checkpoint holds the tensors of one of the optimizer's groups.
#[derive(Clone, Copy, PartialEq)]
pub enum GroupSource {
    /// The saved group with this index.
    Group(usize),
    /// None: the checkpoint has none of the group's tensors.
    NewTensors,
    /// None: the optimizer's group is empty.
    NoTensors,
}

impl Settings {
    pub fn new(config: Config) -> Result<Self> {
        config.validate()?;
        let Config { group, max_grad_norm, max_tensor_norm, loss_scale, seed } = config;
        let (groups, lr_ratios) = (vec![group], vec![LrRatio::unit(group.lr)]);
        Ok(Self { groups, lr_ratios, max_grad_norm, max_tensor_norm, loss_scale, seed })
    }

    pub fn add_group(&mut self, group: Group) -> Result<()> {
        group.validate()?;
        let has_default_lr = group.lr == self.groups[0].lr;
        check_option(has_default_lr || group.lr >= 0.0, "lr", "at least 0", group.lr)?;
        let decay = group.weight_decay;
        let has_default_decay = decay == self.groups[0].weight_decay;
        check_option(has_default_decay || decay >= 0.0, "weight_decay", "at least 0", decay)?;
        let default_lr = if has_default_lr { group.lr } else { self.lr_ratios[0].default_lr };
        self.lr_ratios.push(LrRatio { group_lr: group.lr, default_lr });
        self.groups.push(group);
        Ok(())
    }

    /// Adds a group whose learning rate is `group.lr` when the default group's is `default_lr`.
    /// Returns its index.
    pub fn add_group_relative(&mut self, group: Group, default_lr: f64) -> Result<usize> {
        Config { group, ..Config::default() }.validate()?;
        let ratio = LrRatio { group_lr: group.lr, default_lr };
        let group = group.lr(ratio.scale(self.groups[0].lr)?);
        group.validate()?;
        self.lr_ratios.push(ratio);
        self.groups.push(group);
        Ok(self.groups.len() - 1)
    }

    /// Replaces one group's options. A changed `lr` updates the lr ratios.
    pub fn set_group(&mut self, index: usize, group: Group) -> Result<()> {
        group.validate()?;
        let old_lr = std::mem::replace(&mut self.groups[index], group).lr;
        if group.lr != old_lr && index != 0 {
            self.lr_ratios[index] = self.current_ratio(group.lr);
        } else if group.lr != old_lr {
            self.remember_default_lr();
            for other in 1..self.groups.len() {
                // A group that a schedule took to 0 along with the default group keeps its ratio.
                if old_lr != 0.0 || self.groups[other].lr != 0.0 {
                    self.lr_ratios[other] = self.current_ratio(self.groups[other].lr);
                }
            }
        }
        Ok(())
    }

    /// Sets the default group's learning rate, and scales every other group's in proportion.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        // A nonzero `lr` is applied even if it is unchanged, since a load may have changed the
        // default group but not a group that the checkpoint lacked.
        if lr == 0.0 && self.groups[0].lr == 0.0 {
            return Ok(());
        }
        let mut groups = self.groups.iter().zip(&self.lr_ratios);
        groups.try_for_each(|(group, ratio)| group.lr(ratio.scale(lr)?).validate())?;
        for (group, ratio) in self.groups.iter_mut().zip(&self.lr_ratios) {
            group.lr = ratio.scale(lr)?;
        }
        self.remember_default_lr();
        Ok(())
    }

    /// Adopts the options of `saved`, except those that determine how state is stored. `sources`
    /// has one entry per group of `self`.
    ///
    /// Each saved group passes its options to one target group: the one that has its tensors. If
    /// several do, the others are new, and keep their options.
    pub fn inherit(&mut self, saved: &Self, sources: &[GroupSource]) {
        use GroupSource::{NewTensors, NoTensors};
        let mut targets = vec![None; saved.groups.len()];
        for (index, &source) in sources.iter().enumerate() {
            if let GroupSource::Group(source) = source
                && (targets[source].is_none() || source == index)
            {
                targets[source] = Some(index);
            }
        }
        // An empty group can be matched only by its index.
        for (index, target) in targets.iter_mut().enumerate() {
            *target = target.or((sources.get(index) == Some(&NoTensors)).then_some(index));
        }
        // The default group drives the schedule. So unless it has saved tensors, it is a target of
        // the saved default group. It is the only target if its tensors are new, or if rules have
        // distributed the saved group's tensors over several groups.
        let default_target_count =
            sources.iter().filter(|&&source| source == GroupSource::Group(0)).count();
        let default_source = if let GroupSource::Group(source) = sources[0] { source } else { 0 };
        if sources[0] == NewTensors || sources[0] == NoTensors && default_target_count != 1 {
            targets[0] = Some(0);
        }
        let targets =
            targets.iter().enumerate().filter_map(|(source, &target)| Some((source, target?)));
        let targets = targets.chain((sources[0] == NoTensors).then_some((0, 0)));

        for (source, target) in targets {
            self.lr_ratios[target] = saved.ratio_relative_to(source, default_source);
            let (current, saved) = (self.groups[target], saved.groups[source]);
            self.groups[target] = Group {
                ema: saved.ema.or(current.ema),
                moments: current.moments,
                master_weights: current.master_weights,
                offload: current.offload,
                ..saved
            };
        }
        // A program that enables these relies on them, even if the saved run did not.
        self.max_grad_norm = saved.max_grad_norm.or(self.max_grad_norm);
        self.max_tensor_norm = saved.max_tensor_norm.or(self.max_tensor_norm);
        self.loss_scale = saved.loss_scale.or(self.loss_scale);
        self.seed = saved.seed;
    }

    /// The lr ratio of group `index` relative to group `default`.
    fn ratio_relative_to(&self, index: usize, default: usize) -> LrRatio {
        // A schedule may have taken every `lr` to 0, so use the last nonzero values.
        let base_lr = self.lr_ratios[0].default_lr;
        let lr =
            |group: usize| self.lr_ratios[group].scale(base_lr).unwrap_or(self.groups[group].lr);
        match default {
            0 => self.lr_ratios[index],
            _ => LrRatio { group_lr: lr(index), default_lr: lr(default) },
        }
    }

    fn remember_default_lr(&mut self) {
        if self.groups[0].lr != 0.0 {
            self.lr_ratios[0] = LrRatio::unit(self.groups[0].lr);
        }
    }

    fn current_ratio(&self, group_lr: f64) -> LrRatio {
        LrRatio { group_lr, default_lr: self.lr_ratios[0].default_lr }
    }
}
