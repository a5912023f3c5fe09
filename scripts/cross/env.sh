# shellcheck shell=bash
# Sourced after scripts/env.sh by the checks that build for other targets.
#
# conda-forge has the standard libraries of those targets only for Rust 1.94, which is older than the
# crate requires. rustc-wrapper enables the features that were stabilized after 1.94.
export PATH=$TOOLS/rust-cross/bin:$PATH CARGO_TARGET_DIR=$TARGET/cross FUSED_ADAM_CUDA=0
export RUSTC_WORKSPACE_WRAPPER=$PWD/scripts/cross/rustc-wrapper RUSTFLAGS=-Dwarnings
