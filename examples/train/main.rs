//! Trains a small byte-level language model, with the optimizer on a GPU if one is available.
//!
//! ```sh
//! cargo run --release --example train
//! cargo run --release --example train -- book.txt --weights bf16 --moments int8 --max-grad-norm 1
//! ```
//!
//! The forward and backward passes run on the CPU. All optimizer calls are in `trainer.rs`.

mod model;
mod text;
mod trainer;

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use fused_adam::{Config, Device, Element, LossScaler, Moments, bf16, f16};
use indicatif::{ProgressBar, ProgressStyle};
use num_traits::AsPrimitive;

use crate::text::Text;
use crate::trainer::Trainer;

const PEAK_LR: f64 = 3e-3;
const BATCH_SIZE: usize = 128;

/// Trains a small byte-level language model.
#[derive(Parser)]
struct Args {
    /// The training text, which may contain any bytes [default: the Apache licence]
    file: Option<PathBuf>,
    /// The dtype of weights and gradients; f16 enables dynamic loss scaling
    #[arg(long, default_value = "f32")]
    weights: WeightDtype,
    /// The storage format of the moments: f32, bf16 or int8
    #[arg(long, default_value_t)]
    moments: Moments,
    /// Round 16-bit weights stochastically, and keep no remainder
    #[arg(long)]
    no_master_weights: bool,
    /// Clip the global gradient norm to this value
    #[arg(long, value_name = "MAX_NORM")]
    max_grad_norm: Option<f64>,
    /// On a GPU, keep the optimizer's state in host memory
    #[arg(long)]
    offload: bool,
    /// The seed for weight initialization, batch sampling and stochastic rounding
    #[arg(long, default_value_t)]
    seed: u64,
    /// The number of training steps
    #[arg(long, default_value = "2000")]
    steps: NonZero<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum WeightDtype {
    F32,
    Bf16,
    F16,
}

impl Args {
    fn config(&self) -> Config {
        let mut config = Config::adamw(PEAK_LR)
            .weight_decay(0.1)
            .moments(self.moments)
            .master_weights(!self.no_master_weights)
            .offload(self.offload)
            .seed(self.seed);
        config.max_grad_norm = self.max_grad_norm;
        if self.weights == WeightDtype::F16 {
            config = config.loss_scale(LossScaler::default());
        }
        config
    }
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(args: &Args) -> Result<()> {
    let text = args.file.as_deref().map_or(Ok(Text::built_in()), Text::read)?;
    let device = Device::auto();
    writeln!(io::stdout(), "device: {device}")?;
    if let Some(reason) = device.fallback_reason() {
        writeln!(io::stdout(), "no GPU: {reason}")?;
    }
    match args.weights {
        WeightDtype::F32 => train::<f32>(args, &device, &text),
        WeightDtype::Bf16 => train::<bf16>(args, &device, &text),
        WeightDtype::F16 => train::<f16>(args, &device, &text),
    }
}

fn train<T: Element + Into<f32>>(args: &Args, device: &Device, text: &Text) -> Result<()>
where
    f32: AsPrimitive<T>,
{
    let mut rng = fastrand::Rng::with_seed(args.seed);
    let mut trainer = Trainer::<T>::new(device, args.config(), &model::init_weights(&mut rng))?;
    let (count, dtype, moments) = (model::count_parameters(), T::DTYPE, args.moments);
    let bytes = text.len();
    writeln!(io::stdout(), "{count} {dtype} weights, {moments} moments, {bytes} bytes of text")?;

    let steps = args.steps.get();
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
    let progress = ProgressBar::new(steps as u64).with_style(style);
    let (mut losses, mut step_times) = (Vec::new(), Vec::new());
    for step in 1..=steps {
        let batch = text.sample_windows(&mut rng, BATCH_SIZE);
        let (loss, grads) = model::compute_loss_and_grads(&trainer.read_weights()?, &batch);
        step_times.push(trainer.step(&grads, compute_lr(step, steps))?);
        losses.push(loss);
        if step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(10)) {
            let mean_loss = losses.iter().sum::<f64>() / losses.len() as f64;
            let details = trainer.describe_last_step()?;
            let line = format!("step {step:>6}  loss {mean_loss:.4}{details}");
            progress.suspend(|| writeln!(io::stdout(), "{line}"))?;
            losses.clear();
        }
        progress.inc(1);
    }
    progress.finish_and_clear();

    // The evaluation windows do not depend on the seed, so final losses are comparable.
    let loss = model::compute_loss(&trainer.read_weights()?, &text.strided_windows(32_768));
    writeln!(io::stdout(), "final loss: {loss:.4} nats per byte")?;
    step_times.sort();
    writeln!(io::stdout(), "median optimizer step: {:.1?}", step_times[steps / 2])?;
    Ok(())
}

/// Linear warmup over the first 5% of the steps, then linear decay to zero. `step` starts at 1.
fn compute_lr(step: usize, steps: usize) -> f64 {
    let progress = step as f64 / (steps + 1) as f64;
    PEAK_LR * f64::min(progress / 0.05, (1.0 - progress) / 0.95)
}
