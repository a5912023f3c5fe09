//! Compiles cuda/ with nvcc.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, bail, ensure};

use super::arch::Targets;
use super::toolchain::{self, CommandError, get_env, get_first_env, run_command};

/// The last four override `--use_fast_math` for the standard operators: it would flush subnormals,
/// contract to FMAs, and make `/` and `sqrtf` approximate.
const FLAGS: [&str; 8] = [
    "-std=c++17",
    "-O3",
    "--use_fast_math",
    "-lineinfo",
    "--ftz=false",
    "--fmad=false",
    "--prec-div=true",
    "--prec-sqrt=true",
];

/// The kernels have no host code, so the host compiler only preprocesses. These flags make nvcc accept
/// a host compiler and headers that are newer than it supports.
const HOST_FLAGS: [&str; 2] = [
    "-allow-unsupported-compiler",
    // With this macro, glibc 2.41 declares `cospi`, and 2.42 `rsqrt`, in conflict with CUDA's headers.
    "-U_GNU_SOURCE",
];

const ARCH_VARIABLE: &str = "FUSED_ADAM_CUDA_ARCH";

/// The values of `BuildInfo` in src/gpu/cuda. All are empty if the kernels are not built.
#[derive(Default)]
struct BuildInfo {
    release: String,
    targets: String,
    supported_targets: String,
}

/// Writes the fatbin, or an empty file if the kernels are not built.
pub fn build_fatbin(fatbin: &Path) -> Result<()> {
    let is_required = match get_env("FUSED_ADAM_CUDA").as_deref() {
        None => false,
        Some("1") => true,
        Some("0") => {
            return skip_build(fatbin, "it was built with FUSED_ADAM_CUDA=0; rebuild without that");
        }
        Some(other) => bail!("FUSED_ADAM_CUDA is `{other}`; it must be 0, 1 or unset"),
    };
    let compilers =
        toolchain::find_programs("nvcc", &["CUDA_HOME", "CUDA_PATH"], "/usr/local/cuda");
    let Some((nvcc, fallbacks)) = compilers.split_first() else {
        let not_found = "nvcc is neither on PATH nor under CUDA_HOME or CUDA_PATH";
        ensure!(!is_required, "FUSED_ADAM_CUDA=1, but {not_found}");
        let reason = "the build found no nvcc; install the CUDA toolkit and rebuild with \
                      FUSED_ADAM_CUDA=1";
        return skip_build(fatbin, reason);
    };
    let error = match compile_kernels(nvcc, fatbin) {
        Ok(info) => return emit_build_info(&info, ""),
        Err(error) => error,
    };
    let nvcc = nvcc.display();
    let cause = error.downcast_ref().map_or_else(|| format!("{error:#}"), CommandError::summarize);
    // A build under pip puts a working nvcc last on PATH, possibly after a broken or outdated one.
    for fallback in fallbacks {
        if let Ok(info) = compile_kernels(fallback, fatbin) {
            let fallback = fallback.display();
            println!("cargo::warning=building with {fallback}, because {nvcc} failed ({cause})");
            return emit_build_info(&info, "");
        }
    }
    if is_required || error.downcast_ref() == Some(&ARCH_VARIABLE) {
        return Err(error);
    }
    // A broken toolkit must not fail the build for a user who needs only the CPU.
    let reason = format!(
        "{nvcc} could not build the kernels ({cause}); fix that and rebuild with \
         FUSED_ADAM_CUDA=1, which shows the full error"
    );
    println!("cargo::warning=building without CUDA: {reason}");
    skip_build(fatbin, &reason)
}

fn compile_kernels(nvcc: &Path, fatbin: &Path) -> Result<BuildInfo> {
    println!("cargo::rerun-if-changed={}", nvcc.display());
    for variable in ["NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }

    let version = run_command(Command::new(nvcc).arg("--version"))?;
    let release = version.split("release ").nth(1).and_then(|suffix| suffix.split(',').next());
    let release = release.context("the output of `nvcc --version` has no release")?.to_owned();

    let codes = run_command(Command::new(nvcc).arg("--list-gpu-code"))?;
    let codes: Vec<&str> = codes.split_whitespace().collect();
    let supported: Vec<u32> =
        codes.iter().filter_map(|code| code.strip_prefix("sm_")?.parse().ok()).collect();
    let targets = match get_first_env(&[ARCH_VARIABLE, "TORCH_CUDA_ARCH_LIST"]) {
        Some((ARCH_VARIABLE, list)) => Targets::parse(&list, &supported).context(ARCH_VARIABLE)?,
        Some((name, list)) => {
            let (targets, ignored) = Targets::parse_leniently(&list, &supported)?;
            if !ignored.is_empty() {
                let cause = format!("nvcc {release} does not support {ignored:?} in {name}");
                println!("cargo::warning={cause}; building {targets}");
            }
            targets
        }
        None => Targets::default_for(&supported)?,
    };

    let mut command = Command::new(nvcc);
    command.args(FLAGS).args(HOST_FLAGS).args(targets.to_gencode_flags());
    toolchain::write_options(fatbin, &command)?;
    // nvcc preprocesses with cl.exe, which is on PATH only in a developer prompt.
    if cfg!(windows)
        && let Some(cl) = find_msvc_tools::find_tool(std::env::consts::ARCH, "cl.exe")
    {
        command.envs(cl.env().into_iter().cloned());
    }
    run_command(command.args(["--threads=0", "-fatbin", "cuda/kernels.cu", "-o"]).arg(fatbin))?;
    Ok(BuildInfo { release, targets: targets.to_string(), supported_targets: codes.join(" ") })
}

fn skip_build(fatbin: &Path, reason: &str) -> Result<()> {
    fs::write(fatbin, [])?;
    emit_build_info(&BuildInfo::default(), reason)
}

fn emit_build_info(info: &BuildInfo, skip_reason: &str) -> Result<()> {
    println!("cargo::rustc-env=FUSED_ADAM_NVCC_RELEASE={}", info.release);
    println!("cargo::rustc-env=FUSED_ADAM_NVCC_TARGETS={}", info.supported_targets);
    println!("cargo::rustc-env=FUSED_ADAM_CUDA_TARGETS={}", info.targets);
    println!("cargo::rustc-env=FUSED_ADAM_CUDA_SKIP_REASON={skip_reason}");
    Ok(())
}
