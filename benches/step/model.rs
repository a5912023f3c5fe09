//! Random tensors on a device, and optimizers that step them.

use anyhow::{Result, ensure};
use fused_adam::{Adam, Buffer, DType, Device, Element, Param, bf16, f16};
use num_traits::AsPrimitive;

use crate::case::{Layout, StepSpec};
use crate::tensor::{Buffers, Tensor, Unaligned, UnalignedCuda};

/// Weights and gradients. Compared optimizers share them, so memory placement favours neither.
pub struct Model {
    pub spec: StepSpec,
    pub lengths: Vec<usize>,
    tensors: Tensors,
}

enum Tensors {
    Borrowable(Vec<Box<dyn Tensor>>),
    CudaViews(Vec<UnalignedCuda>),
}

pub struct Optimizer {
    pub adam: Adam,
    params: Vec<Param>,
}

impl Model {
    pub fn new(device: &Device, spec: StepSpec, lengths: Vec<usize>) -> Result<Self> {
        let mut generator = TensorGenerator::new(spec);
        let tensors = match device.cuda_stream() {
            Some(stream) if spec.layout == Layout::Unaligned => {
                let upload = |len: &usize| {
                    let (weight, grad) = generator.generate::<f32, f32>(len + 1);
                    let (weight, grad) = (stream.clone_htod(&weight)?, stream.clone_htod(&grad)?);
                    stream.synchronize()?;
                    Ok(UnalignedCuda { weight, grad })
                };
                Tensors::CudaViews(lengths.iter().map(upload).collect::<Result<_>>()?)
            }
            _ => {
                let shapes = lengths.iter().zip(spec.dtypes.iter().cycle());
                let tensors =
                    shapes.map(|(&len, &dtypes)| generator.create_tensor(device, dtypes, len));
                Tensors::Borrowable(tensors.collect::<Result<_>>()?)
            }
        };
        Ok(Self { spec, lengths, tensors })
    }

    /// Creates an optimizer whose state is not yet allocated.
    pub fn create_optimizer(&self, device: &Device) -> Result<Optimizer> {
        let mut adam = Adam::new(device, self.spec.config)?;
        let shapes = self.lengths.iter().zip(self.spec.dtypes.iter().cycle());
        let add = |(index, (&len, &(dtype, _))): (usize, (&usize, &(DType, DType)))| {
            let group = if self.spec.group_per_tensor {
                adam.add_group(|group| group.lr(group.lr / (index + 1) as f64))?
            } else {
                adam.default_group()
            };
            adam.add_typed(group, &format!("layers.{index}.weight"), dtype, len)
        };
        let params = shapes.enumerate().map(add).collect::<Result<_, _>>()?;
        Ok(Optimizer { adam, params })
    }

    /// Runs one step, which is asynchronous on a GPU.
    pub fn step(&mut self, Optimizer { adam, params }: &mut Optimizer) -> Result<()> {
        match &mut self.tensors {
            Tensors::Borrowable(tensors) => {
                adam.step(tensors.iter_mut().zip(params).map(|(t, p)| t.borrow_update(*p)))?;
            }
            Tensors::CudaViews(tensors) => {
                let mut views: Vec<_> = tensors
                    .iter_mut()
                    .map(|t| (t.weight.slice_mut(1..), t.grad.slice(1..)))
                    .collect();
                adam.step(views.iter_mut().zip(params).map(|((w, g), p)| p.with(w, g)))?;
            }
        }
        Ok(())
    }
}

impl Optimizer {
    /// Fails if a step was skipped or rejected elements, which would make its timing too low.
    pub fn validate(&self) -> Result<()> {
        let report = self.adam.report();
        ensure!(report.skipped_steps()? == 0, "a timed step was skipped");
        ensure!(report.rejected()? == 0, "a timed step rejected non-finite elements");
        Ok(())
    }
}

/// Fills tensors with a repeating random sequence, because sampling every element is too slow.
struct TensorGenerator {
    layout: Layout,
    rng: fastrand::Rng,
    weights: Vec<f32>,
    grads: Vec<f32>,
}

impl TensorGenerator {
    /// Prime, so that blocks of a tensor differ, and too long for a branch predictor to learn.
    const PERIOD: usize = 262_139;

    fn new(spec: StepSpec) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut uniform = |scale: f32, density: f32| -> Vec<f32> {
            let sample =
                |_| if rng.f32() < density { scale * (2.0 * rng.f32() - 1.0) } else { 0.0 };
            (0..Self::PERIOD).map(sample).collect()
        };
        let (weights, grads) = (uniform(0.1, 1.0), uniform(spec.grad_scale, spec.grad_density));
        Self { layout: spec.layout, rng, weights, grads }
    }

    fn generate<W: Element, G: Element>(&mut self, len: usize) -> (Vec<W>, Vec<G>)
    where
        f32: AsPrimitive<W> + AsPrimitive<G>,
    {
        let start = self.rng.usize(..Self::PERIOD);
        (repeat_cyclically(&self.weights, start, len), repeat_cyclically(&self.grads, start, len))
    }

    fn create_tensor(
        &mut self,
        device: &Device,
        dtypes: (DType, DType),
        len: usize,
    ) -> Result<Box<dyn Tensor>> {
        match dtypes {
            (DType::F32, DType::F32) => self.create_typed::<f32, f32>(device, len),
            (DType::F32, DType::Bf16) => self.create_typed::<f32, bf16>(device, len),
            (DType::F16, DType::F16) => self.create_typed::<f16, f16>(device, len),
            (DType::Bf16, DType::F32) => self.create_typed::<bf16, f32>(device, len),
            (DType::Bf16, DType::Bf16) => self.create_typed::<bf16, bf16>(device, len),
            _ => unreachable!("no `Row` has the dtypes {dtypes:?}"),
        }
    }

    fn create_typed<W: Element, G: Element>(
        &mut self,
        device: &Device,
        len: usize,
    ) -> Result<Box<dyn Tensor>>
    where
        f32: AsPrimitive<W> + AsPrimitive<G>,
    {
        if self.layout == Layout::Unaligned {
            let (weight, grad) = self.generate::<W, G>(len + 1);
            return Ok(Box::new(Unaligned { weight, grad }));
        }
        let (weight, grad) = self.generate::<W, G>(len);
        let upload_grad = || Buffer::from_slice(device, &grad);
        Ok(Box::new(Buffers {
            weight: Buffer::from_slice(device, &weight)?,
            grad: upload_grad()?,
            alternate_grad: (self.layout == Layout::Moving).then(upload_grad).transpose()?,
        }))
    }
}

/// Returns `len` values of `period`, starting at `start` and wrapping around.
fn repeat_cyclically<T: Element>(period: &[f32], start: usize, len: usize) -> Vec<T>
where
    f32: AsPrimitive<T>,
{
    let mut values = Vec::with_capacity(len);
    values.extend(period[start..].iter().chain(&period[..start]).take(len).map(|x| x.as_()));
    while values.len() < len {
        values.extend_from_within(..period.len().min(len - values.len()));
    }
    values
}
