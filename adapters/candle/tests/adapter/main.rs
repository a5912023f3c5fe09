//! The adapter's tests. Each runs on the CPU and, in a build with the `cuda` feature, on the first GPU.
//!
//! Only `example` and `graphs` run candle's kernels. The other modules also run on the mock driver.

mod checkpoints;
mod example;
mod gpu;
mod graphs;
mod membership;
mod options;
mod steps;
mod support;
mod validation;

use std::process::ExitCode;

use anyhow::Result;
use candle_core::Device;
use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn(&Device) -> Result<()>);

/// Lists a module's tests as its `TESTS`.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}
use tests;

fn main() -> Result<ExitCode> {
    if let Some(result) = example::run_as_child() {
        return result.map(|()| ExitCode::SUCCESS);
    }
    let shared_tests = [
        steps::TESTS,
        options::TESTS,
        validation::TESTS,
        checkpoints::TESTS,
        graphs::TESTS,
        membership::TESTS,
        example::gpt::TESTS,
        example::finetune::TESTS,
    ]
    .concat();
    let needs_network = |(name, _): &Test| name.contains("::downloaded_");
    let cpu_trials = shared_tests.iter().map(|test| {
        make_trial("cpu", || Ok(Device::Cpu), *test).with_ignored_flag(needs_network(test))
    });
    let cuda_trials = shared_tests.iter().chain(gpu::TESTS).map(|test| {
        make_trial("cuda", || Device::new_cuda(0), *test)
            .with_ignored_flag(!cfg!(feature = "cuda") || needs_network(test))
    });
    let trials = cpu_trials.chain(cuda_trials).collect();
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    if conclusion.num_ignored > 0 {
        println!(
            "skipped {} tests: `cuda::` needs `--features cuda` and a GPU, and `::downloaded_` needs the \
             network and `--ignored`",
            conclusion.num_ignored
        );
    }
    Ok(conclusion.exit_code())
}

fn make_trial(
    prefix: &str,
    open_device: fn() -> candle_core::Result<Device>,
    (path, test): Test,
) -> Trial {
    let name = path.replacen(env!("CARGO_CRATE_NAME"), prefix, 1);
    Trial::test(name, move || test(&open_device()?).map_err(|error| format!("{error:?}").into()))
}
