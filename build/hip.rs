//! Compiles hip/ with hipcc.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, bail, ensure};

use super::arch::split_entries;
use super::toolchain::{find_programs, get_first_env, run_command, write_options};

const DEFAULT_ARCHS: [&str; 12] = [
    "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1150",
    "gfx1151", "gfx1200", "gfx1201",
];

/// HIP contracts to FMAs by default. The last two flags are its defaults, which the kernels require.
const FLAGS: [&str; 5] = [
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    "-fno-gpu-flush-denormals-to-zero",
];

/// Writes the bundle of code objects.
pub fn build_bundle(bundle: &Path) -> Result<()> {
    let compilers = find_programs("hipcc", &["HIP_PATH", "ROCM_PATH"], "/opt/rocm");
    let not_found = "the `hip` feature needs hipcc, on PATH or under HIP_PATH or ROCM_PATH";
    let hipcc = compilers.first().context(not_found)?;
    let compile = |source: &Path, archs: &[&str]| {
        let mut command = Command::new(hipcc);
        // Without HIP_PLATFORM, hipcc delegates to nvcc if it finds one.
        command.env("HIP_PLATFORM", "amd").args(FLAGS);
        command.args(archs.iter().map(|arch| format!("--offload-arch={arch}")));
        write_options(bundle, &command)?;
        run_command(command.arg("--genco").arg(source).arg("-o").arg(bundle))
    };

    let requested = get_first_env(&["FUSED_ADAM_HIP_ARCH", "PYTORCH_ROCM_ARCH"]);
    let mut archs = Vec::new();
    if let Some((name, list)) = &requested {
        archs.extend(split_entries(list));
        ensure!(!archs.is_empty(), "{name} must list at least one architecture, not {list:?}");
        if let Some(arch) = archs.iter().find(|arch| !arch.starts_with("gfx")) {
            bail!("{name}: `{arch}` is not an architecture such as gfx90a");
        }
    } else {
        // Probe each target: hipcc cannot list them, and each also needs a device library.
        let empty = bundle.with_file_name("empty.hip");
        fs::write(&empty, [])?;
        archs.extend(DEFAULT_ARCHS.into_iter().filter(|arch| compile(&empty, &[arch]).is_ok()));
        if archs.is_empty() {
            // The compilation below then fails with hipcc's error message.
            archs.extend(DEFAULT_ARCHS);
        }
    }
    compile(Path::new("hip/kernels.hip"), &archs)?;
    println!("cargo::rustc-env=FUSED_ADAM_HIP_TARGETS={}", archs.join(" "));
    Ok(())
}
