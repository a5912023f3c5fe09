//! Optimizer steps and gradient accumulation.

use fused_adam::{Controls, Report};
use tch::{Kind, Tensor};

use crate::error::Result;
use crate::optimizer::AdamW;
use crate::variables::{Borrowed, Gradient};

/// On a GPU, these methods enqueue their work on libtorch's current stream.
impl AdamW {
    /// Clears the gradients, backpropagates `loss` times the loss scale, if there is one, and steps.
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<Report<'_>> {
        self.backward(loss)?;
        self.step()
    }

    /// Frees every gradient, as tch's optimizers do.
    pub fn zero_grad(&mut self) -> Result<()> {
        self.reconcile_variable_list()?;
        Ok(self.grad_clearer.zero_grad()?)
    }

    /// Takes one step over the variables that have a gradient. It never writes the gradients.
    pub fn step(&mut self) -> Result<Report<'_>> {
        self.step_with(Controls::new())
    }

    /// Like [`step`](Self::step), with `controls` such as device-resident scalars or a norm reduction
    /// across ranks. The current stream overrides a stream in `controls`.
    pub fn step_with(&mut self, controls: Controls<'_>) -> Result<Report<'_>> {
        let (controls, grads) = (self.with_current_stream(controls)?, self.collect_grads()?);
        let borrow = |(index, _): &(usize, _)| self.variables[*index].borrow_memory(&self.device);
        let mut borrowed = grads.iter().map(borrow).collect::<Result<Vec<_>>>()?;
        let updates = borrowed.iter_mut().zip(&grads).map(|(v, (_, grad))| v.bind_update(grad));
        self.adam.step_with(controls, updates)?;
        grads.iter().try_for_each(|&(index, _)| self.variables[index].increment_version())?;
        Ok(self.adam.report())
    }

    /// Clears the gradients, backpropagates `loss` times the loss scale, if there is one, and calls
    /// [`accumulate`](Self::accumulate).
    pub fn backward_accumulate(&mut self, loss: &Tensor, factor: f64) -> Result<()> {
        self.backward(loss)?;
        self.accumulate(factor)
    }

    /// Adds `factor` times each gradient to an f32 accumulator, and frees the gradients. For the mean of
    /// `n` batches, `factor` is `1 / n`.
    pub fn accumulate(&mut self, factor: f64) -> Result<()> {
        let grads = self.collect_grads()?;
        let grads = grads.iter().map(|(index, grad)| self.variables[*index].param.grad(&grad.raw));
        match self.device.current_stream()? {
            Some(stream) => self.adam.accumulate_on(&stream, factor, grads)?,
            None => self.adam.accumulate(factor, grads)?,
        }
        self.zero_grad()
    }

    /// Takes one step with the gradients accumulated since the previous step.
    pub fn step_accumulated(&mut self) -> Result<Report<'_>> {
        self.step_accumulated_with(Controls::new())
    }

    /// Like [`step_accumulated`](Self::step_accumulated), with `controls`: see
    /// [`step_with`](Self::step_with).
    pub fn step_accumulated_with(&mut self, controls: Controls<'_>) -> Result<Report<'_>> {
        self.sync_with_store()?;
        let controls = self.with_current_stream(controls)?;
        let mut unfrozen: Vec<_> =
            self.variables.iter_mut().filter(|v| v.last_requires_grad).collect();
        let borrowed = unfrozen.iter().map(|variable| variable.borrow_memory(&self.device));
        let mut borrowed = borrowed.collect::<Result<Vec<_>>>()?;
        let weights = borrowed.iter_mut().map(Borrowed::weight_mut);
        self.adam.step_accumulated_with(controls, weights)?;
        unfrozen.iter_mut().try_for_each(|variable| variable.increment_version())?;
        Ok(self.adam.report())
    }

    fn with_current_stream<'a>(&self, controls: Controls<'a>) -> Result<Controls<'a>> {
        Ok(self.device.current_stream()?.iter().fold(controls, Controls::stream))
    }

    fn backward(&mut self, loss: &Tensor) -> Result<()> {
        self.zero_grad()?;
        let scale = self.adam.loss_scale()?;
        // The scaled loss may overflow the dtype of `loss`.
        let scaled =
            if scale == 1.0 { loss } else { &loss.f_to_kind(Kind::Float)?.f_mul_scalar(scale)? };
        Ok(scaled.f_backward()?)
    }

    /// Returns the index and gradient of each unfrozen variable that has a gradient.
    fn collect_grads(&mut self) -> Result<Vec<(usize, Gradient)>> {
        self.sync_with_store()?;
        let mut grads = Vec::with_capacity(self.variables.len());
        let unfrozen = self.variables.iter().enumerate().filter(|(_, v)| v.last_requires_grad);
        for (index, variable) in unfrozen {
            grads.extend(variable.borrow_grad(&self.device)?.map(|grad| (index, grad)));
        }
        Ok(grads)
    }
}
