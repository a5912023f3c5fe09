//! Benchmarks this crate's `AdamW` against candle's.
//!
//! ```sh
//! cargo bench -p fused-adam-candle                     # add `--features cuda` for a GPU
//! cargo bench -p fused-adam-candle -- --dry-run        # the same code on small sizes, in seconds
//! cargo bench -p fused-adam-candle -- steps -w lora,tiny
//! ```

#[path = "../../../../benches/common/comparison.rs"]
mod comparison;
#[path = "../../examples/gpt/model.rs"]
mod model;
mod steps;
#[path = "../../../../benches/common/timing.rs"]
mod timing;
mod training;
#[path = "../../../../benches/common/workload.rs"]
mod workload;

use anyhow::Result;
use candle_core::{Device, Var};
use clap::{Parser, ValueEnum};
use fused_adam_candle::AdamW;

use crate::timing::{Timer, TimingArgs};
use crate::workload::Workload;

/// Benchmarks AdamW steps against candle's. A missed target is reported, but is not an error.
#[derive(Parser)]
#[command(bin_name = "cargo bench -p fused-adam-candle --")]
struct Args {
    /// The sections to run [default: all]
    sections: Vec<Section>,
    /// The workloads of `steps`
    #[arg(short, long, value_delimiter = ',', default_value = "gpt2,lora,tiny,mlp,odd,micro")]
    workload: Vec<Workload>,
    /// Step on the CPU, even in a build with CUDA
    #[arg(long)]
    cpu: bool,
    #[command(flatten)]
    timing: TimingArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Section {
    /// Only the optimizer step, in f32
    Steps,
    /// Odd lengths with clipping, bf16, many groups, and offset or mostly zero gradients
    Untuned,
    /// From 1,000 variables to 100,000, or on a GPU to 10,000
    Scaling,
    /// The step inside the training loop of a GPT
    Training,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    println!("device: {}", AdamW::new_lr(vec![Var::new(0f32, &device)?], 0.0)?.adam().device());
    let timed_device = device.clone();
    let synchronize = move || Ok(timed_device.synchronize()?);
    let timer = Timer::new(args.timing, comparison::SAMPLE_SIZE, synchronize);
    let all_sections = Section::value_variants();
    for section in if args.sections.is_empty() { all_sections } else { &args.sections } {
        match section {
            Section::Steps => steps::run_f32(&timer, &device, &args.workload)?,
            Section::Untuned => steps::run_variants(&timer, &device)?,
            Section::Scaling => steps::run_scaling(&timer, &device)?,
            Section::Training => training::run_gpt(&timer, &device)?,
        }
    }
    Ok(())
}
