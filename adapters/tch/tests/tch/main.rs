//! The adapter's tests. Each runs on the CPU and on the first GPU.
//!
//! Without a GPU the `cuda::` tests are ignored, unless `FUSED_ADAM_REQUIRE` includes `cuda`.

mod checkpoints;
mod gpu;
#[path = "../../../../tests/common/required.rs"]
mod required;
mod steps;
mod support;
mod validation;

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use tch::{Cuda, Device};

type Test = (&'static str, fn(Device) -> Result<()>);

/// Lists a module's tests as its `TESTS`.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}
use tests;

fn main() -> ExitCode {
    let no_gpu = !Cuda::is_available();
    if no_gpu {
        assert!(!required::is_required("cuda"), "CUDA is required, but libtorch has no GPU");
        eprintln!("not run on cuda: libtorch has no GPU");
    }
    let make_trial = |prefix, device, &(path, test): &Test| {
        let name = path.replacen(env!("CARGO_CRATE_NAME"), prefix, 1);
        Trial::test(name, move || test(device).map_err(|error| format!("{error:?}").into()))
    };
    let shared_tests = [steps::TESTS, checkpoints::TESTS, validation::TESTS].concat();
    let cpu_trials = shared_tests.iter().map(|test| make_trial("cpu", Device::Cpu, test));
    let cuda_trials = shared_tests.iter().chain(gpu::TESTS);
    let cuda_trials =
        cuda_trials.map(|test| make_trial("cuda", Device::Cuda(0), test).with_ignored_flag(no_gpu));
    // libtorch's random number generator is process-global.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, cpu_trials.chain(cuda_trials).collect()).exit_code()
}
