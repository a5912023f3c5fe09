//! Compiles the GPU kernels into `OUT_DIR`, from where the crate embeds them. docs/building.md lists
//! the environment variables that it reads.

mod build {
    mod arch;
    pub mod cuda;
    pub mod hip;
    mod toolchain;
}

use std::{env, path::PathBuf};

fn main() {
    if let Err(error) = build_kernels() {
        eprintln!("error: {error:#}");
        std::process::exit(1);
    }
}

fn build_kernels() -> anyhow::Result<()> {
    println!("cargo::rerun-if-changed=cuda");
    println!("cargo::rerun-if-changed=hip");
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    if cfg!(feature = "cuda") {
        build::cuda::build_fatbin(&output_directory.join("kernels.fatbin"))?;
    }
    if cfg!(feature = "hip") {
        build::hip::build_bundle(&output_directory.join("kernels.hipfb"))?;
    }
    Ok(())
}
