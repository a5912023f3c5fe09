//! Trains a small GPT on a text file. If it is interrupted, the same command resumes from the last
//! checkpoint.
//!
//! ```sh
//! cargo run --release -p fused-adam-candle --example gpt -- LICENSE-APACHE --out target/gpt
//! ```
//!
//! Add `--features cuda` for a GPU.

mod model;

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::Optimizer;
use clap::Parser;
use fused_adam_candle::{AdamW, Config, LoadOptions, Metadata, Moments, Rules, Schedule};
use indicatif::{ProgressBar, ProgressStyle};
use xxhash_rust::xxh3::xxh3_64;

use self::model::Gpt;

/// Trains a small GPT on the bytes of a text file, and resumes an interrupted run.
#[derive(Parser)]
struct Args {
    /// The text file to train on
    text: PathBuf,
    /// The output directory for the checkpoint and the final weights
    #[arg(long)]
    out: PathBuf,
    /// Steps between checkpoints
    #[arg(long, default_value = "50")]
    save_every: NonZero<u64>,
    /// Train on the CPU, even in a build with CUDA
    #[arg(long)]
    cpu: bool,
    /// Offload the optimizer state to host memory
    #[arg(long)]
    offload: bool,
    #[command(flatten)]
    run: Run,
}

/// The options that must be unchanged to resume from a checkpoint, which stores their `Debug` output.
#[derive(clap::Args, Debug)]
struct Run {
    /// Total number of optimizer steps
    #[arg(long, default_value = "300")]
    steps: NonZero<u64>,
    /// Learning rate warmup steps
    #[arg(long, default_value = "20")]
    warmup: u64,
    /// The peak learning rate
    #[arg(long, default_value = "3e-3")]
    lr: f64,
    /// Sequences per micro-batch
    #[arg(long, default_value = "8")]
    batch: NonZero<usize>,
    /// Micro-batches per optimizer step (gradient accumulation)
    #[arg(long, default_value = "2")]
    accumulate: NonZero<usize>,
    /// Context length in bytes
    #[arg(long, default_value = "64")]
    context: NonZero<usize>,
    /// Transformer blocks
    #[arg(long, default_value = "2")]
    layers: usize,
    /// Attention heads, of 32 channels each
    #[arg(long, default_value = "4")]
    heads: NonZero<usize>,
    /// The storage format of the moments: f32, bf16 or int8
    #[arg(long, default_value = "f32")]
    moments: Moments,
}

pub(crate) fn main() -> Result<()> {
    let Args { text, out, save_every, cpu, offload, run } = Args::parse();
    let text = fs::read(&text).with_context(|| format!("cannot read {}", text.display()))?;
    let (len, context) = (text.len(), run.context.get());
    ensure!(len > context, "the text must be longer than --context {context}, but has {len} bytes");
    let device = if cpu { Device::Cpu } else { Device::cuda_if_available(0)? };

    let (model, vars) = Gpt::new(run.layers, run.heads.get(), context, &device)?;
    let config = Config::adamw(run.lr).betas((0.9, 0.95)).weight_decay(0.1).max_grad_norm(1.0);
    let rules = Rules::new().when(|tensor| tensor.rank() < 2, |group| group.weight_decay(0.0));
    let mut optimizer =
        AdamW::builder(config.moments(run.moments).offload(offload)).rules(rules).build(&vars)?;
    println!("training on {}", optimizer.adam().device());

    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let checkpoint = out.join("checkpoint.safetensors");
    let metadata =
        Metadata::from([("run".into(), format!("{run:?} on text {:x}", xxh3_64(&text)))]);
    if checkpoint.try_exists()? {
        let hint = format!("cannot resume {}; choose another --out", checkpoint.display());
        let loaded = optimizer.load_model(&checkpoint, LoadOptions::new());
        let saved = loaded.with_context(|| hint.clone())?.metadata;
        ensure!(saved == metadata, "{hint}\nexpected {metadata:?}, but it has {saved:?}");
        println!("resuming after step {}", optimizer.steps());
    }
    let (completed, steps) = (optimizer.steps(), run.steps.get());
    let schedule = Schedule::cosine(run.lr, steps).warmup(run.warmup).floor(run.lr / 10.0);
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left, {msg}")?;
    let bar = ProgressBar::new(steps).with_style(style).with_position(completed);
    bar.reset_eta();

    for step in completed + 1..=steps {
        let (mut loss, grad_factor) = (0.0, 1.0 / run.accumulate.get() as f64);
        for sequences in run.sample_batches(step, &text, &device) {
            let batch_loss = model.loss(&sequences?)?;
            optimizer.backward_accumulate(&batch_loss, grad_factor)?;
            loss += grad_factor * f64::from(batch_loss.to_scalar::<f32>()?);
        }
        optimizer.set_learning_rate(schedule.at(optimizer.steps()));
        let report = optimizer.step_accumulated()?;
        ensure!(report.missing().is_empty(), "no gradient for {:?}", report.missing());
        let norm = report.grad_norm()?.context("clipping computes the norm")?;
        let status = format!("loss {loss:.3}, gradient norm {norm:.3}");
        bar.set_message(status.clone());
        bar.inc(1);
        if step % save_every == 0 || step == steps {
            optimizer.save_model(&checkpoint, &metadata)?;
            bar.suspend(|| println!("step {step}: {status}"));
        }
    }
    bar.finish_and_clear();
    let weights = out.join("model.safetensors");
    optimizer.export_masters(&weights)?;
    println!("saved the weights to {}", weights.display());
    Ok(())
}

impl Run {
    /// Seeds the RNG with `step`, so that a checkpoint needs no data loader state.
    fn sample_batches(
        &self,
        step: u64,
        text: &[u8],
        device: &Device,
    ) -> impl Iterator<Item = candle_core::Result<Tensor>> {
        let mut rng = fastrand::Rng::with_seed(step);
        let (batch, len) = (self.batch.get(), self.context.get() + 1);
        (0..self.accumulate.get()).map(move |_| {
            let bytes = (0..batch).flat_map(|_| &text[rng.usize(..=text.len() - len)..][..len]);
            Tensor::from_vec(bytes.map(|&byte| u32::from(byte)).collect(), (batch, len), device)
        })
    }
}
