//! Measures the step between real forward and backward passes, which evict the caches, leave candle's
//! threads spinning and allocate the gradients at new addresses.

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_nn::{Optimizer, ParamsAdamW};
use fused_adam_candle::AdamW;

use crate::comparison::{print_heading, print_row};
use crate::model::Gpt;
use crate::timing::{Timer, measure_medians};

const BATCH_SIZE: usize = 4;
const CONTEXT_LEN: usize = 64;

pub fn run_gpt(timer: &Timer, device: &Device) -> Result<()> {
    print_heading("in a GPT's training loop", "candle");
    let sizes: &[_] = if timer.dry_run { &[(1, 1)] } else { &[(2, 4), (6, 12)] };
    for &(layers, heads) in sizes {
        let mut baseline = Trainer::<candle_nn::AdamW>::new(timer, device, layers, heads)?;
        let mut fused = Trainer::<AdamW>::new(timer, device, layers, heads)?;
        let [candle_step, candle_iteration, fused_step, fused_iteration] =
            measure_medians(timer.rounds, || {
                let (candle_step, candle_iteration) = baseline.run_iteration(timer, device)?;
                let (fused_step, fused_iteration) = fused.run_iteration(timer, device)?;
                Ok([candle_step, candle_iteration, fused_step, fused_iteration])
            })?;
        let (millions, tokens) = (fused.param_count as f64 / 1e6, BATCH_SIZE * CONTEXT_LEN);
        print_row(&format!("{millions:.1}M parameters: step"), [candle_step, fused_step], None);
        let iteration = [candle_iteration, fused_iteration];
        print_row(&format!("  full iteration, {tokens} tokens"), iteration, None);
    }
    Ok(())
}

struct Trainer<O> {
    model: Gpt,
    optimizer: O,
    param_count: usize,
    rng: fastrand::Rng,
}

impl<O: Optimizer<Config = ParamsAdamW>> Trainer<O> {
    /// Creates a trainer and runs one warm-up iteration.
    fn new(timer: &Timer, device: &Device, layers: usize, heads: usize) -> Result<Self> {
        let (model, vars) = Gpt::new(layers, heads, CONTEXT_LEN, device)?;
        let param_count = vars.all_vars().iter().map(|var| var.elem_count()).sum();
        let optimizer = O::new(vars.all_vars(), ParamsAdamW::default())?;
        let mut trainer = Self { model, optimizer, param_count, rng: fastrand::Rng::with_seed(0) };
        trainer.run_iteration(timer, device)?;
        Ok(trainer)
    }

    /// Returns the durations of the optimizer step and of the full iteration, in seconds.
    fn run_iteration(&mut self, timer: &Timer, device: &Device) -> Result<(f64, f64)> {
        let bytes = (0..BATCH_SIZE * (CONTEXT_LEN + 1)).map(|_| self.rng.u32(..256)).collect();
        let sequences = Tensor::from_vec(bytes, (BATCH_SIZE, CONTEXT_LEN + 1), device)?;
        let (grads, grad_time) =
            timer.time_call(|| Ok(self.model.loss(&sequences)?.backward()?))?;
        let ((), step_time) = timer.time_call(|| Ok(self.optimizer.step(&grads)?))?;
        Ok((step_time, grad_time + step_time))
    }
}
