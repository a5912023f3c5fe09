//! The error messages for a driver or a GPU that cannot run this build's kernels.

/// The oldest major CUDA version that is known to compile the kernels.
const MIN_TOOLKIT_MAJOR: u32 = 12;

const REBUILD_HINT: &str = "rebuild with CUDA_HOME set to its directory";

/// How the build script compiled the embedded kernels.
pub struct BuildInfo {
    /// nvcc's version, such as `13.0`.
    pub release: &'static str,
    /// The compiled architectures, such as `sm_90 compute_90`.
    pub targets: &'static str,
    /// All architectures that this nvcc supports, such as `sm_75 sm_80 sm_90`.
    pub supported_targets: &'static str,
}

impl BuildInfo {
    /// For a driver that supports only CUDA `major.minor` and earlier.
    pub fn describe_old_driver(&self, major: u32, minor: u32) -> String {
        let message = format!(
            "the driver supports CUDA {major}.{minor}, but the kernels were built with {}; update \
             the driver",
            self.release
        );
        if major < MIN_TOOLKIT_MAJOR {
            return message;
        }
        let toolkit = format!("a CUDA {major} toolkit no newer than {major}.{minor}");
        format!("{message}, or install {toolkit} and {REBUILD_HINT}")
    }

    /// For a GPU whose compute capability `arch`, such as 70, matches none of `targets`.
    pub fn describe_unsupported_gpu(&self, arch: u32) -> String {
        let Self { release, targets, supported_targets } = self;
        let (name, setting) = (format!("sm_{arch}"), format!("FUSED_ADAM_CUDA_ARCH={arch}"));
        let cause = format!("the GPU is {name}, but the kernels were built for {targets}");
        if supported_targets.split(' ').any(|target| target == name) {
            return format!("{cause}; rebuild with {setting}");
        }
        // CUDA 13 removed the architectures before Turing.
        let toolkit = if arch < 75 { "a CUDA 12 toolkit" } else { "a newer CUDA toolkit" };
        format!(
            "{cause}, and nvcc {release} cannot compile for it; install {toolkit}, and \
             {REBUILD_HINT} and {setting}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUILD: BuildInfo =
        BuildInfo { release: "13.0", targets: "sm_90", supported_targets: "sm_75 sm_80 sm_90" };

    #[test]
    fn another_toolkit_is_suggested_only_if_nvcc_cannot_target_the_gpu() {
        let message = BUILD.describe_unsupported_gpu(80);
        assert!(message.ends_with("sm_90; rebuild with FUSED_ADAM_CUDA_ARCH=80"));
        for (arch, toolkit) in [(70, "a CUDA 12 toolkit"), (88, "a newer CUDA toolkit")] {
            let message = BUILD.describe_unsupported_gpu(arch);
            assert!(message.contains(toolkit) && message.contains("CUDA_HOME"), "{message}");
        }
    }

    #[test]
    fn older_toolkit_is_suggested_only_if_it_compiles_the_kernels() {
        let message = BUILD.describe_old_driver(12, 4);
        assert!(message.contains("no newer than 12.4 and rebuild with CUDA_HOME"));
        assert!(BUILD.describe_old_driver(11, 4).ends_with("update the driver"));
    }
}
