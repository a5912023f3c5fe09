//! Benchmarks this crate's `AdamW` against tch's, both with clipping, on the first GPU or else the CPU.
//!
//! ```sh
//! cargo bench -p fused-adam-tch
//! cargo bench -p fused-adam-tch -- --dry-run       # the same code on small sizes, in seconds
//! cargo bench -p fused-adam-tch -- -w lora,tiny
//! ```

#[path = "../../../benches/common/comparison.rs"]
mod comparison;
#[path = "../../../benches/common/timing.rs"]
mod timing;
#[path = "../../../benches/common/workload.rs"]
mod workload;

use anyhow::Result;
use clap::Parser;
use fused_adam_tch::{AdamW, Config};
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Cuda, Device, Tensor};

use crate::timing::{Timer, TimingArgs};
use crate::workload::{Workload, get_cli_name, shrink_for_dry_run};

const TARGET_SPEEDUP: f64 = 4.0;

/// Benchmarks clipped AdamW steps against tch's. A missed target is reported, but is not an error.
#[derive(Parser)]
#[command(bin_name = "cargo bench -p fused-adam-tch --")]
struct Args {
    /// The workloads to measure
    #[arg(short, long, value_delimiter = ',', default_value = "gpt2,lora")]
    workload: Vec<Workload>,
    /// Step on the CPU, even if there is a GPU
    #[arg(long)]
    cpu: bool,
    #[command(flatten)]
    timing: TimingArgs,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available() };
    let optimizer = AdamW::new(&make_model(&[1], device), Config::default())?;
    println!("device: {}", optimizer.adam().device());
    let timer = Timer::new(args.timing, comparison::SAMPLE_SIZE, move || {
        if let Device::Cuda(ordinal) = device {
            Cuda::synchronize(ordinal as i64);
        }
        Ok(())
    });
    comparison::print_heading("f32, clipped", "tch");
    for workload in args.workload {
        let lengths = workload.lengths();
        let lengths = if timer.dry_run { shrink_for_dry_run(lengths) } else { lengths };
        let has_target = matches!(workload, Workload::Gpt2 | Workload::Lora) && !timer.dry_run;
        let times = measure_step(&timer, &lengths, device)?;
        comparison::print_row(&get_cli_name(workload), times, has_target.then_some(TARGET_SPEEDUP));
    }
    Ok(())
}

/// Returns the median seconds of a warm step of tch's optimizer and of the fused one.
fn measure_step(timer: &Timer, lengths: &[usize], device: Device) -> Result<[f64; 2]> {
    let (baseline_model, fused_model) = (make_model(lengths, device), make_model(lengths, device));
    let mut baseline = nn::AdamW::default().build(&baseline_model, 1e-3)?;
    let mut fused = AdamW::new(&fused_model, Config::adamw(1e-3).max_grad_norm(1.0))?;
    // tch scales the gradients in place, and only if their norm exceeds `max_norm`. Decreasing
    // `max_norm` makes it clip in every step, as the fused optimizer does.
    let mut max_norm = 1.0;
    timer.time_interleaved(|optimizer_index| match optimizer_index {
        0 => {
            max_norm *= 0.999;
            baseline.clip_grad_norm(max_norm);
            baseline.step();
            Ok(())
        }
        _ => Ok(fused.step().map(drop)?),
    })
}

/// Returns a store of random weights with random gradients.
fn make_model(lengths: &[usize], device: Device) -> VarStore {
    let store = VarStore::new(device);
    for (index, &len) in lengths.iter().enumerate() {
        let weight = store.root().randn_standard(&format!("{index:06}"), &[len as i64]);
        weight.dot(&Tensor::randn_like(&weight)).backward();
    }
    store
}
