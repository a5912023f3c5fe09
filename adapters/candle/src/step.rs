//! Optimizer steps and gradient accumulation.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use fused_adam::Controls;

use crate::borrow;
use crate::elements::{Elements, ElementsMut, dispatch};
use crate::error::Result;
use crate::optimizer::AdamW;
use crate::report::Report;

impl AdamW {
    /// Like [`Optimizer::step`](candle_nn::Optimizer::step), with `controls` such as device-resident
    /// scalars or a norm reduction across ranks.
    ///
    /// The variables are locked during a [`Controls::reduce_norm`] callback, so it must not access them.
    pub fn step_with(&mut self, controls: Controls<'_>, grads: &GradStore) -> Result<Report<'_>> {
        self.take_deferred_error()?;
        let pairs = self.variables.collect_grads(&self.adam, grads)?;
        let variables = pairs.iter().map(|&(variable, _)| variable);
        borrow::with_tensors(pairs.iter().map(|(_, grad)| &**grad), |grads| {
            borrow::with_variables_mut(variables.clone(), |weights| {
                let operands = variables.zip(weights).zip(grads);
                let updates = operands.map(|((variable, (weight, copy)), grad)| {
                    let param = variable.param;
                    let update =
                        dispatch!(&mut weight => dispatch!(&grad => param.with(weight, grad)));
                    match copy {
                        Some(copy) => dispatch!(&mut copy => update.copy_to(copy)),
                        None => update,
                    }
                });
                Ok(self.adam.step_with(controls, updates).map(drop)?)
            })
        })?;
        Ok(self.report())
    }

    /// Multiplies `loss` by the loss scale, if there is one, and adds `factor` times its gradients to
    /// f32 accumulators. For the mean of `n` batches, `factor` is `1 / n`.
    ///
    /// [`step_accumulated`](Self::step_accumulated) then takes the step.
    pub fn backward_accumulate(&mut self, loss: &Tensor, factor: f64) -> Result<()> {
        self.accumulate(&self.backward(loss)?, factor)
    }

    /// Like [`backward_accumulate`](Self::backward_accumulate), for `grads` of an already scaled loss:
    /// see [`Adam::accumulate`](fused_adam::Adam::accumulate).
    pub fn accumulate(&mut self, grads: &GradStore, factor: f64) -> Result<()> {
        let pairs = self.variables.collect_grads(&self.adam, grads)?;
        borrow::with_tensors(pairs.iter().map(|(_, grad)| &**grad), |grads| {
            let params = pairs.iter().map(|(variable, _)| variable.param);
            let grads = params.zip(grads).map(|(param, grad)| dispatch!(&grad => param.grad(grad)));
            Ok(self.adam.accumulate(factor, grads)?)
        })
    }

    /// Takes one step with the gradients accumulated since the previous step.
    pub fn step_accumulated(&mut self) -> Result<Report<'_>> {
        self.step_accumulated_with(Controls::new())
    }

    /// Like [`step_accumulated`](Self::step_accumulated), with `controls`: see
    /// [`step_with`](Self::step_with).
    pub fn step_accumulated_with(&mut self, controls: Controls<'_>) -> Result<Report<'_>> {
        self.take_deferred_error()?;
        let unfrozen: Vec<_> = self.variables.iter_unfrozen(&self.adam).collect();
        borrow::with_weights_mut(unfrozen.into_iter(), |weights| {
            self.adam.step_accumulated_with(controls, weights).map(drop)
        })?;
        Ok(self.report())
    }

    /// Computes the gradients of `loss` times the loss scale.
    pub(crate) fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let scale = self.loss_scale()?;
        // The scaled loss may overflow the dtype of `loss`.
        let scaled = if scale == 1.0 { loss } else { &(loss.to_dtype(DType::F32)? * scale)? };
        Ok(scaled.backward()?)
    }

    fn take_deferred_error(&mut self) -> Result<()> {
        self.deferred_error.take().map_or(Ok(()), |error| Err(error.into()))
    }
}
