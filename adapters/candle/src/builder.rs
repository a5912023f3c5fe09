//! Builds an optimizer, and assigns named variables to parameter groups.

use std::fmt;
use std::sync::PoisonError;

use candle_core::{Device, Var};
use candle_nn::VarMap;
use fused_adam::{Adam, Config, Device as AdamDevice, Group, Rules};

use crate::elements;
use crate::error::{Error, Result};
use crate::optimizer::AdamW;
use crate::variables::Variables;

type Predicate<'a> = Box<dyn Fn(&str, &Var) -> bool + 'a>;
type ConfigureDevice<'a> = Box<dyn FnOnce(AdamDevice) -> fused_adam::Result<AdamDevice> + 'a>;

/// Builds an [`AdamW`] over named variables. Created by [`AdamW::builder`].
#[must_use]
pub struct Builder<'a> {
    config: Config,
    rules: Rules,
    groups: Vec<(Predicate<'a>, Group)>,
    copies: Vec<(String, Var)>,
    configure_device: ConfigureDevice<'a>,
}

impl AdamW {
    /// Returns a builder that takes the default group, clipping, loss scale and seed from `config`.
    ///
    /// ```
    /// # use candle_core::{DType, Device};
    /// # use candle_nn::{VarBuilder, VarMap};
    /// # use fused_adam_candle::{AdamW, Config, Rules};
    /// # let vars = VarMap::new();
    /// # candle_nn::linear(4, 2, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu).pp("fc"))?;
    /// let optimizer = AdamW::builder(Config::adamw(3e-4).weight_decay(0.1).max_grad_norm(1.0))
    ///     .rules(Rules::new().when(|tensor| tensor.rank() < 2, |group| group.weight_decay(0.0)))
    ///     .build(&vars)?;
    /// assert_ne!(optimizer.group_of("fc.bias")?, optimizer.group_of("fc.weight")?);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn builder<'a>(config: Config) -> Builder<'a> {
        Builder {
            config,
            rules: Rules::new(),
            groups: Vec::new(),
            copies: Vec::new(),
            configure_device: Box::new(Ok),
        }
    }
}

impl<'a> Builder<'a> {
    /// Sets each variable's options by `rules`, which also apply to variables that are added later.
    pub fn rules(self, rules: Rules) -> Self {
        Self { rules, ..self }
    }

    /// Adds a group for the variables that match `predicate` and no earlier group. It may be empty, and
    /// rules do not apply to it.
    ///
    /// `configure` receives the default group's options and returns this group's.
    pub fn group(
        mut self,
        predicate: impl Fn(&str, &Var) -> bool + 'a,
        configure: impl FnOnce(Group) -> Group,
    ) -> Self {
        self.groups.push((Box::new(predicate), configure(self.config.group)));
        self
    }

    /// Makes each step also write the f32 variable `name` to `copy`, which must be f16 or bf16.
    ///
    /// The forward pass may use either tensor, and the step reads the gradient of the one that was used.
    /// That gradient must be on the same device as the variable `name`.
    pub fn copy(mut self, name: &str, copy: &Var) -> Self {
        self.copies.push((name.into(), copy.clone()));
        self
    }

    /// Configures the instruction set, thread pool or tuning of the device inferred from the variables.
    pub fn device(
        self,
        configure_device: impl FnOnce(AdamDevice) -> fused_adam::Result<AdamDevice> + 'a,
    ) -> Self {
        Self { configure_device: Box::new(configure_device), ..self }
    }

    /// Builds an optimizer over the floating-point variables that are currently in `map`.
    ///
    /// They must be on one device, except that a group with `Offload::Cpu` may be on the CPU. A variable
    /// with several names (tied weights) is updated once, under the name that sorts first.
    ///
    /// Build the model first: an empty `map` is an error. A step also fails if it gets a gradient for a
    /// variable that was inserted into `map` later, until [`AdamW::add_new`] registers it.
    pub fn build(self, map: &VarMap) -> Result<AdamW> {
        // Poisoning is harmless: a panic in another thread cannot leave the map inconsistent.
        let vars = map.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        if vars.is_empty() {
            return Err(Error::EmptyMap);
        }
        let mut optimizer = self.build_named(vars)?;
        optimizer.variables.set_source(map.clone());
        Ok(optimizer)
    }

    /// Like [`build`](Self::build), for any named variables, such as the trainable subset of a model.
    pub fn build_named(
        self,
        vars: impl IntoIterator<Item = (impl Into<String>, Var)>,
    ) -> Result<AdamW> {
        let mut vars: Vec<_> = vars.into_iter().map(|(name, var)| (name.into(), var)).collect();
        vars.sort_by(|(a, _), (b, _)| a.cmp(b));
        self.build_optimizer(vars, true)
    }

    pub(crate) fn build_optimizer(
        self,
        vars: Vec<(String, Var)>,
        has_names: bool,
    ) -> Result<AdamW> {
        let float_vars = vars.iter().filter(|(_, var)| var.dtype().is_float());
        let (device, adam_device) = find_device(float_vars.chain(&self.copies))?;
        let adam_device = (self.configure_device)(adam_device)?;
        let mut adam = Adam::with_rules(&adam_device, self.config, self.rules)?;
        let groups = self.groups.iter().map(|&(_, options)| adam.add_group(|_| options));
        let groups = groups.collect::<Result<Vec<_>, _>>()?;

        let mut optimizer =
            AdamW { adam, variables: Variables::new(device), has_names, deferred_error: None };
        for (name, var) in &vars {
            let index = self.groups.iter().position(|(predicate, _)| predicate(name, var));
            let group = index.map_or(optimizer.adam.default_group(), |index| groups[index]);
            optimizer.add_to_group(group, name, var)?;
        }
        for (name, copy) in self.copies {
            optimizer.variables.set_copy(&optimizer.adam, &name, copy)?;
        }
        Ok(optimizer)
    }
}

/// Returns the first GPU among `vars`, or else the CPU, as a device of each library.
fn find_device<'a>(
    mut vars: impl Iterator<Item = &'a (String, Var)>,
) -> Result<(Device, AdamDevice)> {
    let Some((name, var)) = vars.find(|(_, var)| !var.device().is_cpu()) else {
        return Ok((Device::Cpu, AdamDevice::cpu()));
    };
    let adam_device = elements::convert_gpu(var.device()).map_err(|e| e.with_name(name))?;
    Ok((var.device().clone(), adam_device))
}

impl fmt::Debug for Builder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.config).finish_non_exhaustive()
    }
}
