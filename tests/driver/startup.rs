//! Startup on machines with no usable GPU. A process loads only one driver, so each case runs in a
//! child process, the probe.

use std::{
    path::PathBuf,
    process::{self, Command},
};

use crate::prelude::*;

crate::tests! {
    Standalone(no_driver_falls_back),
    StandaloneMock(no_device_falls_back),
    StandaloneMock(unsupported_gpu_falls_back),
    StandaloneMock(old_driver_falls_back) on cuda,
    Standalone(toolkit_stub_falls_back) on cuda,
    StandaloneMock(error_names_libcuda_that_fails_to_initialize) on cuda,
    StandaloneMock(second_libcuda_is_rejected_only_if_first_is_in_use) on cuda,
    StandaloneMock(framework_with_different_runtime_is_rejected) on hip,
}

/// The environment variable that makes this program the probe. Its value is the backend's name.
const PROBE_ENV: &str = "FUSED_ADAM_TEST_PROBE";
/// The environment variable that makes the probe initialize `libcuda.so.1` first, as PyTorch does.
const INIT_DRIVER_ENV: &str = "FUSED_ADAM_TEST_INIT_DRIVER";

/// In the probe, prints the opened GPU, or checks the CPU fallback and prints its reason. Returns
/// `None` in the parent process.
pub fn run_as_probe() -> Option<ExitCode> {
    let name = env::var(PROBE_ENV).ok()?;
    let backend = BACKENDS.iter().find(|backend| backend.name() == name)?;
    // Emulate panic=abort, so that the crate cannot pass by catching a panic from cudarc.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::abort();
    }));
    if env::var_os(INIT_DRIVER_ENV).is_some() {
        initialize_driver().unwrap();
    }
    println!("{}", open_or_fall_back(*backend).unwrap());
    Some(ExitCode::SUCCESS)
}

fn initialize_driver() -> Result<()> {
    // SAFETY: the mock driver is never unloaded, and the signature matches cuda.h.
    let code =
        unsafe { Library::new("libcuda.so.1")?.get::<extern "C" fn(u32) -> u32>("cuInit")?(0) };
    ensure!(code == 0, "cuInit returned {code}, expected 0");
    Ok(())
}

fn open_or_fall_back(backend: &dyn Backend) -> Result<String> {
    let error = match backend.open(0) {
        Err(error @ Error::Unavailable { .. }) => error.to_string(),
        Ok(device) => return Ok(format!("opened {device}")),
        other => bail!("expected a device or Error::Unavailable, but got {other:?}"),
    };
    let device = Device::auto();
    ensure!(!device.is_gpu());
    // With no device, every call to a real runtime fails, including `hipGetLastError`.
    let left_error = MockDriver::find(backend).is_some() && backend.take_last_error();
    ensure!(!left_error, "the fallback left the thread's last error set");
    ensure!(device.fallback_reason().is_some_and(|reason| reason.contains(&error)));

    let mut adam = Adam::new(&device, Config::adam(0.1))?;
    let (param, mut weight) = (adam.add::<f32>("w", 1)?, Buffer::from_slice(&device, &[1f32])?);
    adam.step([param.with(&mut weight, &[0.5f32])])?;
    assert_all_near(&weight.to_vec()?, 0.9);
    Ok(error)
}

/// Runs the probe in the environment that `configure` sets. It must print all `phrases`.
fn check_probe(
    backend: &dyn Backend,
    configure: impl FnOnce(&mut Command) -> &mut Command,
    phrases: &[&str],
) -> Result<Completion> {
    let output =
        configure(Command::new(env::current_exe()?).env(PROBE_ENV, backend.name())).output()?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(output.status.success(), "the probe failed with {}:\n{stderr}", output.status);
    for phrase in phrases {
        ensure!(stdout.contains(phrase), "expected `{phrase}` in: {stdout}");
    }
    Ok(Completion::Completed)
}

fn check_mock_machine(backend: &dyn Backend, name: &str, phrases: &[&str]) -> Result<Completion> {
    check_probe(backend, |probe| probe.env("MOCK_DRIVER_MACHINE", name), phrases)
}

/// Without LD_LIBRARY_PATH, CUDA finds no library. HIP's library is linked, so the probe runs AMD's
/// real runtime with no device.
fn no_driver_falls_back(backend: &dyn Backend) -> Result<Completion> {
    let device_nodes = ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"];
    // A package can install NVIDIA's library on a machine with no device.
    let libraries = Command::new("/sbin/ldconfig").arg("-p").output();
    let has_no_libcuda =
        libraries.is_ok_and(|list| !String::from_utf8_lossy(&list.stdout).contains("libcuda.so"));
    if !has_no_libcuda || device_nodes.iter().any(|device| Path::new(device).exists()) {
        return Ok(Completion::ignored_with("requires Linux with no GPU driver"));
    }
    let phrases: &[_] = match backend.name() {
        "cuda" => &["cannot load libcuda", "install NVIDIA's driver"],
        _ => &["sees no device"],
    };
    check_probe(backend, |probe| probe.env_remove("LD_LIBRARY_PATH"), phrases)
}

fn no_device_falls_back(backend: &dyn Backend) -> Result<Completion> {
    check_mock_machine(backend, "no-device", &["sees no device"])
}

fn unsupported_gpu_falls_back(backend: &dyn Backend) -> Result<Completion> {
    let phrases: &[_] = match backend.name() {
        "cuda" => &["the GPU is sm_50", "built for sm_", "FUSED_ADAM_CUDA_ARCH=50"],
        _ => &["built for gfx", "FUSED_ADAM_HIP_ARCH"],
    };
    check_mock_machine(backend, "uncovered-gpu", phrases)
}

fn old_driver_falls_back(backend: &dyn Backend) -> Result<Completion> {
    check_mock_machine(backend, "old-driver", &["supports CUDA 11.4", "update the driver"])
}

fn toolkit_stub_falls_back(backend: &dyn Backend) -> Result<Completion> {
    let Some(stub_directory) = env::var_os("FUSED_ADAM_TEST_STUBS") else {
        return Ok(Completion::ignored_with("requires FUSED_ADAM_TEST_STUBS"));
    };
    let phrases = ["the toolkit's stub", "install NVIDIA's driver"];
    check_probe(backend, |probe| probe.env("LD_LIBRARY_PATH", stub_directory), &phrases)
}

fn find_mock_library(name: &str) -> Result<PathBuf> {
    let directories = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut files = env::split_paths(&directories).map(|directory| directory.join(name));
    let file = files.find(|file| file.exists());
    Ok(std::path::absolute(file.with_context(|| format!("{name} is not on LD_LIBRARY_PATH"))?)?)
}

/// Puts a copy of `library`, named `libcuda.so`, before the mock driver on the search path. If
/// torch has initialized the driver, the crate must reject the copy and suggest a fix that works.
/// Otherwise the probe must print `expected_without_torch`.
fn check_shadowing_library(
    backend: &dyn Backend,
    library: &Path,
    expected_without_torch: &str,
) -> Result<Completion> {
    let (link_directory, shadow_directory) = (tempdir()?, tempdir()?);
    let driver = find_mock_library("libcuda.so.1")?;
    let shadow = shadow_directory.path().join("libcuda.so");
    fs::copy(library, &shadow)?;
    let directories = [link_directory.path(), shadow_directory.path(), driver.parent().unwrap()];
    let library_path = ("LD_LIBRARY_PATH", &*env::join_paths(directories)?);
    check_probe(backend, |probe| probe.envs([library_path]), &[expected_without_torch])?;

    let torch_env = [library_path, (INIT_DRIVER_ENV, "1".as_ref())];
    let diagnosis = format!("{} is loaded instead of the driver", shadow.display());
    let fix = format!("ln -s {} libcuda.so", driver.display());
    check_probe(backend, |probe| probe.envs(torch_env), &[&diagnosis, &fix])?;
    ensure!(Command::new("sh").args(["-c", &fix]).current_dir(&link_directory).status()?.success());
    check_probe(backend, |probe| probe.envs(torch_env), &["opened CUDA device 0"])
}

/// The stub simulates the native Linux driver that a package can install under WSL2.
fn error_names_libcuda_that_fails_to_initialize(backend: &dyn Backend) -> Result<Completion> {
    let Some(stub_directory) = env::var_os("FUSED_ADAM_TEST_STUBS") else {
        return Ok(Completion::ignored_with("requires FUSED_ADAM_TEST_STUBS"));
    };
    let stub = Path::new(&stub_directory).join("libcuda.so");
    check_shadowing_library(backend, &stub, "is loaded instead of the driver")
}

fn second_libcuda_is_rejected_only_if_first_is_in_use(backend: &dyn Backend) -> Result<Completion> {
    check_shadowing_library(backend, &find_mock_library("libcuda.so.1")?, "opened CUDA device 0")
}

fn framework_with_different_runtime_is_rejected(backend: &dyn Backend) -> Result<Completion> {
    let (crate_runtime, directory) = (find_mock_library(backend.library_name())?, tempdir()?);
    let framework_runtime = directory.path().join("libamdhip64.so");
    fs::copy(&crate_runtime, &framework_runtime)?;
    let get_error_message =
        || Device::hip_shared_with(0, &framework_runtime).unwrap_err().to_string();
    ensure!(get_error_message().contains("not a library that this process has loaded"));

    // SAFETY: the library is a copy of the mock driver.
    let _loaded = unsafe { Library::new(&framework_runtime) }?;
    let message = get_error_message();
    ensure!(message.matches("uses HIP 5.").count() == 2, "{message}");
    for file in [&crate_runtime, &framework_runtime] {
        ensure!(message.contains(&format!("({})", file.display())), "{message}");
    }
    ensure!(Device::hip_shared_with(0, &crate_runtime)?.is_gpu());
    Ok(Completion::Completed)
}
