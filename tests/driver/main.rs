//! Tests of the crate's use of a GPU driver: startup, streams, graphs, offload and failures.
//!
//! Each test runs once for each backend. Tests that need the mock driver (tests/mock-driver) are
//! ignored on a real GPU. Without a driver all tests are ignored, unless `FUSED_ADAM_REQUIRE` names
//! the backend. `scripts/test gpu-paths` runs all of them on the mock driver.

#[path = "../common/dyn_buffer.rs"]
mod dyn_buffer;
mod fixture;
mod prelude;
#[path = "../common/required.rs"]
mod required;

mod call_counts;
mod concurrent_captures;
mod devices;
mod drops;
mod failures;
mod graphs;
mod model_changes;
mod offload;
mod ranks;
mod slices;
mod startup;
mod streams;

use std::sync::OnceLock;

use libtest_mimic::{Arguments, Trial};

use crate::{prelude::*, required::is_required};

/// A test function. The variant gives the environment that it requires.
#[derive(Clone, Copy)]
enum TestFn {
    Gpu(fn(&Gpu) -> Result<()>),
    MockDriver(fn(&Gpu, &MockDriver) -> Result<()>),
    /// The test opens no GPU through the harness, and checks its own prerequisites.
    Standalone(fn(&dyn Backend) -> Result<Completion>),
    /// Like `Standalone`, but the harness checks for the mock driver.
    StandaloneMock(fn(&dyn Backend) -> Result<Completion>),
}

#[derive(Clone, Copy)]
struct Test {
    path: &'static str,
    function: TestFn,
    /// The only backend that the test runs on, or "" for all.
    only_backend: &'static str,
}

/// Defines a module's `TESTS` list.
macro_rules! tests {
    ($($function:ident($name:ident) $(on $backend:ident)?,)*) => {
        pub const TESTS: &[crate::Test] = &[$(crate::Test {
            path: concat!(module_path!(), "::", stringify!($name)),
            function: crate::TestFn::$function($name),
            only_backend: stringify!($($backend)?),
        },)*];
    };
}
use tests;

fn main() -> ExitCode {
    if let Some(code) = startup::run_as_probe() {
        return code;
    }
    let lacks_hip = is_required("hip") && !cfg!(feature = "hip");
    assert!(!lacks_hip, "FUSED_ADAM_REQUIRE names hip, but the `hip` feature is disabled");
    let modules = [
        startup::TESTS,
        devices::TESTS,
        call_counts::TESTS,
        streams::TESTS,
        drops::TESTS,
        slices::TESTS,
        graphs::TESTS,
        concurrent_captures::TESTS,
        ranks::TESTS,
        offload::TESTS,
        failures::TESTS,
        model_changes::TESTS,
    ];
    let mut trials = Vec::new();
    for &backend in BACKENDS {
        // Creating a real GPU's context is slow, so the tests of a backend share one.
        let gpu = Arc::new(OnceLock::new());
        for Test { path, function, only_backend } in modules.concat() {
            if !only_backend.is_empty() && only_backend != backend.name() {
                continue;
            }
            let name = path.replacen(module_path!(), backend.name(), 1);
            let gpu = gpu.clone();
            let runner = move || {
                run_test(backend, &gpu, function).map_err(|error| format!("{error:?}").into())
            };
            trials.push(Trial::ignorable_test(name, runner));
        }
    }
    // The mock driver's counters and the restrictions of a global capture are process-wide.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn run_test(
    backend: &'static dyn Backend,
    gpu: &OnceLock<Result<Gpu>>,
    function: TestFn,
) -> Result<Completion> {
    let built_in = Device::built_in().iter().any(|(name, _)| name.to_lowercase() == backend.name());
    match function {
        TestFn::StandaloneMock(_) if built_in && MockDriver::find(backend).is_none() => {
            return Ok(Completion::ignored_with(MockDriver::MISSING_REASON));
        }
        TestFn::Standalone(test) | TestFn::StandaloneMock(test) if built_in => {
            return test(backend);
        }
        _ => {}
    }
    let gpu = match gpu.get_or_init(|| Gpu::open(backend)) {
        Ok(gpu) => gpu,
        Err(error) if is_required(backend.name()) => {
            bail!("FUSED_ADAM_REQUIRE is set, but {error}")
        }
        Err(error) => return Ok(Completion::ignored_with(error)),
    };
    backend.make_current(&gpu.device);
    match (function, &MockDriver::find(backend)) {
        (TestFn::Gpu(test), None) => test(gpu)?,
        (TestFn::Gpu(test), Some(mock)) => mock.check_no_leaks(|| test(gpu))?,
        (TestFn::MockDriver(test), Some(mock)) => mock.check_no_leaks(|| test(gpu, mock))?,
        _ => return Ok(Completion::ignored_with(MockDriver::MISSING_REASON)),
    }
    ensure!(!backend.take_last_error(), "the test left the thread's last error set");
    Ok(Completion::Completed)
}
