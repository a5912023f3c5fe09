//! Times steps through the Rust API, against a memory-bandwidth roofline measured in the same run.
//!
//! ```sh
//! cargo bench                                    # every section but `sweep` and `scaling`
//! cargo bench -- --dry-run                       # the same code on small sizes, in seconds
//! cargo bench -- steps -w gpt2,lora -r f32-clip
//! ```

mod bandwidth_loop;
mod case;
mod harness;
mod model;
mod roofline;
mod sections;
mod table;
mod tensor;
#[path = "../common/timing.rs"]
mod timing;
#[path = "../common/workload.rs"]
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use fused_adam::Device;

use crate::case::Row;
use crate::harness::Harness;
use crate::sections::Section;
use crate::timing::TimingArgs;
use crate::workload::Workload;

/// Times Adam steps against the memory-bandwidth roofline, and compares each with its target.
///
/// A missed target is reported but is not an error. FUSED_ADAM_SIMD and RAYON_NUM_THREADS set the
/// CPU instruction set and thread count.
#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Args {
    /// What to measure [default: all but sweep and scaling]
    sections: Vec<Section>,
    /// Only these workloads
    #[arg(short, long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Only these rows. With --workload and one section, times every workload and row combination,
    /// even those that the section does not list
    #[arg(short, long, value_delimiter = ',')]
    row: Vec<Row>,
    /// The device to benchmark
    #[arg(short, long, default_value = "auto")]
    device: DeviceName,
    #[command(flatten)]
    timing: TimingArgs,
    /// Also write the results of sweep to FILE as JSON Lines
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceName {
    Auto,
    Cpu,
    Cuda,
    Hip,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = match args.device {
        DeviceName::Auto => Device::auto(),
        DeviceName::Cpu => Device::cpu(),
        DeviceName::Cuda => Device::cuda(0)?,
        DeviceName::Hip => Device::hip(0)?,
    };
    println!("device: {device}");
    if let Some(reason) = device.fallback_reason() {
        println!("no GPU: {reason}");
    }
    let mut harness = Harness::new(&args, device)?;
    let sections = if args.sections.is_empty() { Section::DEFAULT } else { &args.sections };
    for section in sections {
        section.run(&mut harness)?;
    }
    harness.finish()
}
