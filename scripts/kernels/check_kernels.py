"""Compiles the kernels with the real GPU compilers and the build script's flags; checks the output.

It requires exact arithmetic, vectorized accesses, bounded register use and no spills, and limits
the instruction counts of NVIDIA's fast paths. It needs no GPU. Run it as `scripts/test kernels`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fast_paths import check_fast_paths

MAX_COMPILE_SECONDS = 20  # of CPU time, for one architecture
MAX_REGISTERS = 64  # so that four blocks of 256 threads fit on a multiprocessor
AMD_ARCHS = "gfx90a", "gfx942", "gfx1100"
# The checks of individual kernels apply to the norm kernel and the three update kernels.
HOT_KERNEL, HOT_KERNEL_COUNT = "norm|update", 4

# Self-checks: each of these changes to the flags must cause violations of the given categories.
# They fail if a compiler's output changes so that a pattern no longer matches.
REMOVED_NVCC_FLAGS = {
    "--ftz=false": ["flush to zero"],
    "--fmad=false": ["contraction"],
    "--prec-div=true": ["approximate divide"],
    "--prec-sqrt=true": ["approximate function"],
}
ADDED_CLANG_FLAGS = {
    "-ffp-contract=fast": ["contraction"],
    "-fgpu-flush-denormals-to-zero": ["flush to zero"],
    "-fno-hip-fp32-correctly-rounded-divide-sqrt": ["approximate divide", "approximate function"],
}


@dataclass
class Report:
    """The result for one set of flags. Each violation has the form `category: details`."""

    violations: list[str]
    compile_seconds: float
    instruction_table: str = ""


Checker = Callable[[list[str], Path], Report]
Job = Callable[[Path], str]


def read_build_flags(feature: str) -> list[str]:
    """Returns the build script's compiler flags for the Cargo feature `cuda` or `hip`."""
    # With its own feature set, this build does not invalidate those of the other checks.
    command = ["cargo", "check", "--quiet", "--no-default-features", "--features", feature]
    output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"])
    for message in map(json.loads, output.splitlines()):
        if any(name.startswith("FUSED_ADAM_") for name, _ in message.get("env", [])):
            path = Path(message["out_dir"], "kernels.options")
            if path.exists():
                return path.read_text().splitlines()
    sys.exit(f"the build with the feature {feature} compiled no kernels")


def run_compiler(*command: str | Path) -> tuple[str, float]:
    """Returns the diagnostics and the user CPU time, which is independent of the system load."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        diagnostics = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{diagnostics}")
    return diagnostics, usage.ru_utime


def find_forbidden(text: str, patterns: dict[str, str]) -> Iterator[str]:
    """Yields a violation for each distinct match. `patterns` maps categories to regexes."""
    for category, pattern in patterns.items():
        for match, count in Counter(match[0] for match in re.finditer(pattern, text)).items():
            yield f"{category}: {count} x {match}"


def count_per_kernel(assembly: str, *patterns: str) -> list[tuple[str, list[int]]]:
    """Returns each hot kernel's name, and the number of its lines that match each pattern."""
    _, *sections = re.split(r"(?m)^(?:\.visible \.entry )?(fused_adam_\w+)[(:]", assembly)
    kernels = [
        (name, [len(re.findall(f"(?:{pattern}).*", body)) for pattern in patterns])
        for name, body in zip(sections[::2], sections[1::2], strict=True)
        if re.search(HOT_KERNEL, name)
    ]
    if len(kernels) != HOT_KERNEL_COUNT:
        sys.exit(f"expected {HOT_KERNEL_COUNT} norm and update kernels, but parsed {kernels}")
    return kernels


def check_vectorization(assembly: str, load_pattern: str, store_pattern: str) -> Iterator[str]:
    # The thresholds exceed the accesses to the tensor descriptors and the coefficients alone.
    for kernel, (loads, stores) in count_per_kernel(assembly, load_pattern, store_pattern):
        if loads < 12:
            yield f"narrow access: {kernel} has {loads} 16-byte loads, expected at least 12"
        if "update" in kernel and stores < 8:
            yield f"narrow access: {kernel} has {stores} 16-byte stores, expected at least 8"


def check_ptx(ptx: str) -> Iterator[str]:
    # cuda/quotient.cuh corrects these two estimates. No compiler flag emits equal numbers of them.
    estimates = r"\brsqrt\.approx\.ftz\.f32", r"\brcp\.approx\.ftz\.f32"
    for kernel, (rsqrt, rcp) in count_per_kernel(ptx, *estimates):
        if rsqrt != rcp:
            yield f"approximate function: {kernel} has {rsqrt} rsqrt but {rcp} rcp estimates"
    forbidden = {
        "approximate divide": r"\b(div|rcp)\.(approx|full)[.a-z0-9]*",
        "approximate function": r"\b(r?sqrt|ex2|lg2|sin|cos|tanh)\.approx[.a-z0-9]*",
        "flush to zero": r"\b[a-z][.a-z0-9]*\.ftz[.a-z0-9]*",
        # ptxas may fuse exactly those operations that have no rounding modifier.
        "contraction": r"\b(add|sub|mul)(\.ftz)?\.f(32|64)",
    }
    yield from find_forbidden(re.sub("|".join(estimates), "", ptx), forbidden)
    yield from check_vectorization(
        ptx, r"ld\.global(?:\.nc)?\.v4\.[bfu]32", r"st\.global\.v4\.[bfu]32"
    )


def check_ptxas_statistics(text: str) -> Iterator[str]:
    yield from find_forbidden(text, {"spill": r"\b[1-9]\d* bytes (stack frame|spill \w+)"})
    entries = re.findall(r"(?s)Compiling entry function '(\w+)'.*?Used (\d+) registers", text)
    registers = {kernel: int(count) for kernel, count in entries if re.search(HOT_KERNEL, kernel)}
    if len(registers) != HOT_KERNEL_COUNT:
        yield f"parse error: expected registers of {HOT_KERNEL_COUNT} kernels, got {registers}"
    for kernel, count in registers.items():
        if count > MAX_REGISTERS:
            yield f"registers: {kernel} uses {count}, expected at most {MAX_REGISTERS}"


def check_nvidia(flags: list[str], directory: Path) -> Report:
    options = ["--cubin", "--keep", f"--keep-dir={directory}", "--ptxas-options=-v"]
    cubin = directory / "kernels.cubin"
    statistics, seconds = run_compiler("nvcc", *flags, *options, "cuda/kernels.cu", "-o", cubin)
    ptx = (directory / "kernels.ptx").read_text()
    return Report([*check_ptx(ptx), *check_ptxas_statistics(statistics)], seconds)


def check_nvidia_with_fast_paths(flags: list[str], directory: Path) -> Report:
    report = check_nvidia(flags, directory)
    violations, table = check_fast_paths(directory / "kernels.cubin")
    return Report(report.violations + violations, report.compile_seconds, table)


def compile_amd(flags: list[str], directory: Path) -> tuple[str, float]:
    """Returns the assembly and the CPU time."""
    # Debian's hipcc is too old for gfx942 and gfx1100. It only wraps clang, so call clang.
    device_libraries = f"--rocm-device-lib-path={os.environ['TOOLS']}/rocm/lib/amdgcn/bitcode"
    clang = ["clang-19", "-x", "hip", "--cuda-device-only", "--rocm-path=/usr", device_libraries]
    output = directory / "kernels.s"
    _, seconds = run_compiler(*clang, "-S", "hip/kernels.hip", *flags, "-o", output)
    return output.read_text(), seconds


def check_amd_assembly(assembly: str) -> Iterator[str]:
    forbidden = {
        # These round an fma directly to f16, or flush subnormals.
        "inexact instruction": r"\bv_(fma_mix(lo|hi)_f16|mad_mix\w*|(mad|mac)[a-z_]*_f32)",
        "flush to zero": r"amdhsa_float_denorm_mode_[0-9_]+ [012]",
        "spill": r"\.(vgpr_spill_count|private_segment_fixed_size): +[1-9]\d*",
    }
    yield from find_forbidden(assembly, forbidden)
    # v_sqrt and v_rcp are approximate. The compiler's exact sequences start with them, and end in a
    # class test and a fixup respectively. cuda/quotient.cuh corrects one v_rcp for each v_rsq.
    opcodes = "v_sqrt_f32", "v_cmp_class_f32", "v_rcp_f32", "v_div_fixup_f32", "v_rsq_f32"
    for kernel, (sqrt, class_tests, rcp, fixups, rsq) in count_per_kernel(assembly, *opcodes):
        if sqrt > class_tests:
            yield f"approximate function: {kernel} has {sqrt} v_sqrt but {class_tests} class tests"
        if rcp != fixups + rsq:
            yield f"approximate divide: {kernel} has {rcp} v_rcp but {fixups + rsq} corrections"
        if "update" in kernel and not (sqrt and rcp):
            yield f"parse error: {kernel} has {sqrt} v_sqrt and {rcp} v_rcp, expected some of each"
    yield from check_vectorization(
        assembly, "global_load_(?:dwordx4|b128)", "global_store_(?:dwordx4|b128)"
    )


def check_amd(flags: list[str], directory: Path) -> Report:
    assembly, seconds = compile_amd(flags, directory)
    violations = list(check_amd_assembly(assembly))
    # An fma does not show whether the source requested it, but disabling contraction must not
    # change any vector instruction.
    uncontracted, _ = compile_amd([*flags, "-ffp-contract=off"], directory)
    vector_instruction = re.compile(r"(?m)^[ \t]v_.*")
    if vector_instruction.findall(assembly) != vector_instruction.findall(uncontracted):
        violations.append("contraction: -ffp-contract=off changes the instructions")
    return Report(violations, seconds)


def expect_no_violations(checker: Checker, flags: list[str], arch: str, directory: Path) -> str:
    report = checker(flags, directory)
    seconds = report.compile_seconds
    if report.violations:
        sys.exit("\n".join([f"{arch}:", *report.violations]))
    if seconds >= MAX_COMPILE_SECONDS:
        sys.exit(f"{arch} compiled in {seconds:.1f} s, expected under {MAX_COMPILE_SECONDS} s")
    line = f"{arch:<8} exact, vectorized, no spills, compiled in {seconds:.1f} s"
    return f"{line}\n{report.instruction_table}" if arch == "sm_90" else line


def expect_violations(
    checker: Checker, flags: list[str], categories: list[str], directory: Path
) -> str:
    actual = {violation.split(":")[0] for violation in checker(flags, directory).violations}
    if not actual.issuperset(categories):
        sys.exit(f"expected {categories} with {' '.join(flags)}, but detected {sorted(actual)}")
    return f"self-check detects {' and '.join(categories)}"


def create_cuda_jobs() -> Iterator[Job]:
    build_flags = read_build_flags("cuda")
    flags = [flag for flag in build_flags if not flag.startswith("-gencode=")]
    archs = re.findall(r"(?m)sm_\w+$", "\n".join(build_flags))
    for arch in archs:
        arch_flags = [*flags, f"-arch={arch}"]
        yield partial(expect_no_violations, check_nvidia_with_fast_paths, arch_flags, arch)
    for removed_flag, categories in REMOVED_NVCC_FLAGS.items():
        harmful_flags = [*(flag for flag in flags if flag != removed_flag), f"-arch={archs[0]}"]
        yield partial(expect_violations, check_nvidia, harmful_flags, categories)


def create_hip_jobs() -> Iterator[Job]:
    flags = [flag for flag in read_build_flags("hip") if not flag.startswith("--offload-arch=")]
    for arch in AMD_ARCHS:
        yield partial(expect_no_violations, check_amd, [*flags, f"--offload-arch={arch}"], arch)
    for added_flag, categories in ADDED_CLANG_FLAGS.items():
        harmful_flags = [*flags, f"--offload-arch={AMD_ARCHS[0]}", added_flag]
        yield partial(expect_violations, check_amd, harmful_flags, categories)


def run_job(job: Job) -> str:
    with tempfile.TemporaryDirectory() as directory:
        return job(Path(directory))


def main() -> None:
    job_factories = {"cuda": create_cuda_jobs, "hip": create_hip_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=job_factories)
    jobs = [job for backend in parser.parse_args().backends for job in job_factories[backend]()]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        for output in executor.map(run_job, jobs):
            print(output, flush=True)


if __name__ == "__main__":
    main()
