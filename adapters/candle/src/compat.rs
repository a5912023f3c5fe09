//! The API of [`candle_nn::AdamW`], which makes [`AdamW`] a drop-in replacement.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use fused_adam::{Config, Controls, Group};

use crate::optimizer::AdamW;

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    /// Trains the floating-point variables among `vars`, and names them by index: `#0`, `#1` and so on.
    /// A variable that is listed twice is an error.
    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let mut config = Config::default();
        config.group = apply_params(config.group, &params);
        let names = (0..).map(|index| format!("#{index}"));
        Ok(Self::builder(config).build_optimizer(names.zip(vars).collect(), false)?)
    }

    /// Updates the variables that have a gradient. [`AdamW::report`] lists the others.
    fn step(&mut self, grads: &GradStore) -> Result<()> {
        self.step_with(Controls::new(), grads)?;
        Ok(())
    }

    /// Multiplies `loss` by the loss scale, if there is one, and takes a step with its gradients.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.step(&self.backward(loss)?)
    }

    /// The learning rate of the default group.
    fn learning_rate(&self) -> f64 {
        self.params().lr
    }

    /// Sets the default group's learning rate, and scales the other groups' proportionally. An invalid
    /// `lr` changes nothing, and the next step returns the error.
    fn set_learning_rate(&mut self, lr: f64) {
        let result = self.adam.set_lr(lr);
        self.defer_error(result);
    }
}

impl AdamW {
    /// Like [`Optimizer::new`], with candle's defaults for every option except `lr`.
    pub fn new_lr(vars: Vec<Var>, lr: f64) -> Result<Self> {
        Self::new(vars, ParamsAdamW { lr, ..ParamsAdamW::default() })
    }

    /// The options of the default group.
    pub fn params(&self) -> ParamsAdamW {
        let group = self.adam.group(self.adam.default_group()).expect("default group exists");
        let Group { lr, betas: (beta1, beta2), eps, weight_decay, .. } = *group;
        ParamsAdamW { lr, beta1, beta2, eps, weight_decay }
    }

    /// Sets the default group's options, and scales the other groups' learning rates proportionally.
    /// Invalid `params` change nothing, and the next step returns the error.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        let (adam, configure) = (&mut self.adam, |group| apply_params(group, &params));
        let result = (configure(Group::default()).validate())
            .and_then(|()| adam.set_lr(params.lr))
            .and_then(|()| adam.set_group(adam.default_group(), configure));
        self.defer_error(result);
    }

    fn defer_error(&mut self, result: fused_adam::Result<()>) {
        self.deferred_error = self.deferred_error.take().or(result.err());
    }
}

fn apply_params(group: Group, params: &ParamsAdamW) -> Group {
    let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = *params;
    group.lr(lr).betas((beta1, beta2)).eps(eps).weight_decay(weight_decay)
}
