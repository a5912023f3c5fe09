//! The weights on the device, and the optimizer that steps them.

use std::time::{Duration, Instant};

use anyhow::Result;
use fused_adam::{Adam, Buffer, Config, Device, Element, Param};
use ndarray::Array2;
use num_traits::AsPrimitive;

use crate::model::{SHAPES, Tensors};

pub struct Trainer<T: Element> {
    adam: Adam,
    tensors: Vec<Tensor<T>>,
}

struct Tensor<T: Element> {
    param: Param,
    weight: Buffer<T>,
    grad: Buffer<T>,
}

impl<T: Element + Into<f32>> Trainer<T>
where
    f32: AsPrimitive<T>,
{
    pub fn new(device: &Device, config: Config, initial: &Tensors) -> Result<Self> {
        let mut adam = Adam::new(device, config)?;
        let no_decay = adam.add_group(|group| group.weight_decay(0.0))?;
        let mut tensors = Vec::new();
        for ((name, _), values) in SHAPES.iter().zip(initial) {
            let group = if name.ends_with(".bias") { no_decay } else { adam.default_group() };
            let values: Vec<T> = values.iter().map(|value| value.as_()).collect();
            tensors.push(Tensor {
                param: adam.add_to::<T>(group, name, values.len())?,
                weight: Buffer::from_slice(device, &values)?,
                grad: Buffer::zeros(device, values.len())?,
            });
        }
        Ok(Self { adam, tensors })
    }

    /// The weights for a forward pass. As usual in mixed precision, they exclude the remainders.
    pub fn read_weights(&self) -> Result<Tensors> {
        let mut weights = Tensors::default();
        for ((matrix, tensor), (_, shape)) in weights.iter_mut().zip(&self.tensors).zip(SHAPES) {
            *matrix = Array2::from_shape_vec(shape, tensor.weight.to_vec()?)?.mapv(T::into);
        }
        Ok(weights)
    }

    /// Runs one optimizer step and returns its duration.
    pub fn step(&mut self, grads: &Tensors, lr: f64) -> Result<Duration> {
        // A 16-bit backward pass would scale the loss instead, which scales the gradients equally.
        let scale = self.adam.loss_scale()? as f32;
        for (tensor, grad) in self.tensors.iter_mut().zip(grads) {
            tensor.grad.write(&grad.iter().map(|g| (g * scale).as_()).collect::<Vec<T>>())?;
        }
        self.adam.set_lr(lr)?;

        let start = Instant::now();
        self.adam.step(self.tensors.iter_mut().map(|t| t.param.with(&mut t.weight, &t.grad)))?;
        // Needed only for timing, because a GPU step is asynchronous.
        self.adam.device().synchronize()?;
        Ok(start.elapsed())
    }

    /// Formats the gradient norm and the loss scale, if clipping or loss scaling is enabled.
    pub fn describe_last_step(&self) -> Result<String> {
        let report = self.adam.report();
        let mut description = String::new();
        if let Some(norm) = report.grad_norm()? {
            description += &format!("  gradient norm {norm:.3}");
        }
        let (scale, skipped) = (self.adam.loss_scale()?, report.skipped_steps()?);
        if scale != 1.0 || skipped > 0 {
            description += &format!("  loss scale {scale}, {skipped} skipped");
        }
        Ok(description)
    }
}
