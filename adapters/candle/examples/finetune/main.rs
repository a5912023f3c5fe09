//! Fine-tunes a pretrained BERT for sentence classification: first a new head, then the whole model. If
//! it is interrupted, the same command resumes from the last checkpoint.
//!
//! ```sh
//! cargo run --release -p fused-adam-candle --example finetune -- --out target/finetune
//! ```
//!
//! Add `--features cuda` for a GPU.

mod data;
pub(crate) mod model;
mod pretrained;

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::Optimizer;
use clap::Parser;
use fused_adam_candle::{AdamW, Config, LoadOptions, LossScaler, Metadata, Rules, Schedule};

use self::data::Dataset;
use self::model::{BertConfig, Classifier, is_head};

/// Fine-tunes a pretrained BERT to classify sentences, and resumes an interrupted run.
#[derive(Parser)]
struct Args {
    /// The output directory for downloads, the checkpoint and the final weights
    #[arg(long)]
    out: PathBuf,
    /// Steps between checkpoints
    #[arg(long, default_value = "10")]
    save_every: NonZero<u64>,
    /// Train on the CPU, even in a build with CUDA
    #[arg(long)]
    cpu: bool,
    #[command(flatten)]
    run: Run,
}

/// The options that must be unchanged to resume from a checkpoint, which stores their `Debug` output.
#[derive(clap::Args, Debug)]
struct Run {
    /// A BERT on the Hugging Face Hub, or a directory with its config, tokenizer and weights
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// A TSV file with a label and a sentence on each line [default: a small built-in data set]
    #[arg(long)]
    data: Option<PathBuf>,
    /// The dtype of the weights: f32, f16 or, on a GPU, bf16
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Total number of optimizer steps
    #[arg(long, default_value = "40")]
    steps: u64,
    /// Initial steps that train only the head
    #[arg(long, default_value = "20")]
    head_steps: u64,
    /// The head's peak learning rate
    #[arg(long, default_value = "1e-2")]
    lr: f64,
    /// The encoder's peak learning rate
    #[arg(long, default_value = "5e-5")]
    encoder_lr: f64,
    /// Sentences per micro-batch
    #[arg(long, default_value = "4")]
    batch: NonZero<usize>,
    /// Micro-batches per optimizer step (gradient accumulation)
    #[arg(long, default_value = "2")]
    accumulate: NonZero<usize>,
}

pub(crate) fn main() -> Result<()> {
    let Args { out, save_every, cpu, run } = Args::parse();
    let device = if cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let resolve_file = |file| pretrained::resolve_file(&run.model, file, &out);
    let bert_config = BertConfig::read(&resolve_file("config.json")?)?;
    let data = Dataset::new(run.data.as_deref(), &resolve_file("tokenizer.json")?, &device)?;
    let (model, vars) = Classifier::new(&bert_config, data.class_count, run.dtype, &device)?;

    let mut config = Config::adamw(run.lr).max_grad_norm(1.0);
    if run.dtype == DType::F16 {
        config = config.loss_scale(LossScaler { init_scale: 256.0, ..LossScaler::default() });
    }
    let rules = Rules::new()
        .when(|tensor| tensor.rank() < 2, |group| group.weight_decay(0.0))
        .when(|tensor| !is_head(tensor.name), move |group| group.lr(run.encoder_lr));
    let mut optimizer = AdamW::builder(config).rules(rules).build(&vars)?;
    let schedule = Schedule::cosine(run.lr, run.steps).warmup(run.steps / 10).hold(run.head_steps);

    let checkpoint = out.join("checkpoint.safetensors");
    let metadata = Metadata::from([("run".into(), format!("{run:?} on data {:x}", data.hash))]);
    if checkpoint.try_exists()? {
        let hint = format!("cannot resume {}; choose another --out", checkpoint.display());
        let loaded = optimizer.load_model(&checkpoint, LoadOptions::new());
        let saved = loaded.with_context(|| hint.clone())?.metadata;
        ensure!(saved == metadata, "{hint}\nexpected {metadata:?}, but it has {saved:?}");
        println!("resuming after step {}", optimizer.steps());
    } else {
        let weights = resolve_file("model.safetensors")?;
        let loaded = optimizer.load_weights(weights, LoadOptions::new().partial())?;
        let missing = loaded.fresh.iter().find(|name| !is_head(name));
        ensure!(missing.is_none(), "{} has no weights named {missing:?}", run.model);
        println!("new: {:?}\nunused: {:?}", loaded.fresh, loaded.unused);
        optimizer.freeze(|tensor| !is_head(tensor.name))?;
    }
    println!("accuracy before: {:.2}", model.accuracy(&data.validation_batch()?)?);

    for step in optimizer.steps()..run.steps {
        if step == run.head_steps {
            println!("unfroze {} variables", optimizer.unfreeze(|_| true)?);
        }
        let (mut loss, grad_factor) = (0.0, 1.0 / run.accumulate.get() as f64);
        for batch in data.sample_batches(step, run.batch.get()).take(run.accumulate.get()) {
            let batch_loss = model.loss(&batch?, step < run.head_steps)?;
            optimizer.backward_accumulate(&batch_loss, grad_factor)?;
            loss += grad_factor * f64::from(batch_loss.to_scalar::<f32>()?);
        }
        optimizer.set_learning_rate(schedule.at(step));
        let missing = optimizer.step_accumulated()?.missing();
        ensure!(missing.is_empty(), "no gradient for {missing:?}");

        if optimizer.steps() % save_every == 0 || optimizer.steps() == run.steps {
            optimizer.save_model(&checkpoint, &metadata)?;
        }
        println!("step {}: loss {loss:.3}", optimizer.steps());
    }

    println!("accuracy after: {:.2}", model.accuracy(&data.validation_batch()?)?);
    let weights = out.join("model.safetensors");
    optimizer.export_masters(&weights)?;
    println!("saved the f32 weights to {}", weights.display());
    Ok(())
}
