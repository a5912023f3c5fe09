//! Tests that every backend must pass. Each runs as `BACKEND::MODULE::NAME`, once per CPU
//! instruction set and GPU driver, and on a GPU also once per offload mode.
//!
//! The tests of an unavailable backend are reported as ignored, with the reason. If
//! `FUSED_ADAM_REQUIRE` names that backend, the run fails instead, regardless of test filters.

mod accumulation;
mod accumulator;
mod arithmetic;
mod call_sequences;
mod checkpoint_editor;
mod checkpoints;
mod clipping;
#[path = "../common/dyn_buffer.rs"]
mod dyn_buffer;
mod ema;
mod fixture;
mod golden;
mod master_weights;
mod memory;
mod model_files;
mod precision;
mod prelude;
mod properties;
mod reconfiguration;
mod reference;
#[path = "../common/required.rs"]
mod required;
mod rng;
mod rules;
mod schedules;
mod tensor_lists;
mod tensor_norms;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use prelude::*;

/// The device and offload mode that a test runs with.
#[derive(Clone)]
struct Backend {
    device: Device,
    offload: Offload,
}

impl Backend {
    /// The reference that the other backends are compared with.
    fn scalar() -> Self {
        Self { device: Device::cpu().with_simd(Simd::Scalar).unwrap(), offload: Offload::None }
    }

    /// Whether a GPU's step runs on the CPU, and therefore accepts host memory.
    fn uses_cpu_offload(&self) -> bool {
        self.offload == Offload::Cpu
    }

    fn upload<T: Element>(&self, values: &[T]) -> Buffer<T> {
        Buffer::from_slice(&self.device, values).unwrap()
    }

    /// With this config, one step from p = 1 with g = 0.5 gives p = 0.9, m = 0.05 and v = 0.00025.
    fn config(&self) -> Config {
        Config::adamw(0.1).weight_decay(0.0).offload(self.offload)
    }
}

type Test = (&'static str, fn(&Backend));

/// Lists a module's tests.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[$crate::Test] = &[$((stringify!($name), $name)),*];
    };
}

use tests;

macro_rules! modules {
    ($($name:ident),* $(,)?) => { &[$((stringify!($name), $name::TESTS)),*] };
}

#[rustfmt::skip]
const MODULES: &[(&str, &[Test])] = modules![
    golden, reference, properties, call_sequences, schedules, arithmetic, tensor_lists, memory,
    precision, ema, clipping, tensor_norms, accumulator, master_weights, checkpoints, model_files,
    reconfiguration, rules, accumulation,
];

/// Each mode with its suffix in test names. A CPU backend runs only the first.
const OFFLOAD_MODES: &[(&str, Offload)] =
    &[("", Offload::None), ("::offload", Offload::Cpu), ("::mapped", Offload::Mapped)];

fn main() -> ExitCode {
    let cpus = Simd::ALL.iter().map(|&simd| {
        let name = simd.to_string().to_lowercase().replace('-', "");
        (name, Device::cpu().with_simd(simd))
    });
    let gpus = [("cuda".to_owned(), Device::cuda(0)), ("hip".to_owned(), Device::hip(0))];

    let mut trials = Vec::new();
    for (name, device) in cpus.chain(gpus) {
        let is_required = required::is_required(&name);
        match device {
            Ok(device) => {
                let mode_count = if device.is_gpu() { OFFLOAD_MODES.len() } else { 1 };
                for &(suffix, offload) in &OFFLOAD_MODES[..mode_count] {
                    let backend = Backend { device: device.clone(), offload };
                    trials.extend(create_trials(&format!("{name}{suffix}"), &backend));
                }
            }
            Err(error) => {
                if !env::args().any(|argument| argument == "--list") {
                    eprintln!("skipping backend {name}: {error}");
                }
                assert!(!is_required, "FUSED_ADAM_REQUIRE names {name}, but {error}");
                let trial = Trial::test(format!("{name}::all"), move || Err(error.into()));
                trials.push(trial.with_ignored_flag(true));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn create_trials(prefix: &str, backend: &Backend) -> Vec<Trial> {
    let device = &backend.device;
    let is_real_gpu = device.is_gpu() && !device.to_string().to_lowercase().contains("mock device");
    let runs_huge = is_real_gpu || env::var_os("FUSED_ADAM_HUGE").is_some();
    let mut trials = Vec::new();
    for &(module, tests) in MODULES {
        for &(name, test) in tests {
            let backend = backend.clone();
            trials.push(Trial::ignorable_test(format!("{prefix}::{module}::{name}"), move || {
                if name.starts_with("huge_") && !runs_huge {
                    let reason = "needs 30 GB; set FUSED_ADAM_HUGE to run it without a real GPU";
                    return Ok(Completion::ignored_with(reason));
                }
                test(&backend);
                Ok(Completion::Completed)
            }));
        }
    }
    trials
}
