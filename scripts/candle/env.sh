# shellcheck shell=bash
# Sourced after scripts/env.sh by the scripts that build with candle's `cuda` feature.

# candle links cuBLAS, cuRAND and NVRTC. NVIDIA's stubs suffice for linking: 400 kB instead of 500 MB.
stubs=$TOOLS/candle-link/targets/x86_64-linux/lib/stubs
[[ -d $stubs ]] || micromamba create -q -y -p "$TOOLS/candle-link" -c conda-forge --no-deps \
  libcublas-dev=13.1.0.3 libcurand-dev=10.4.0.35 cuda-nvrtc-dev=13.0.88

toolkit=$TOOLS/cuda/targets/x86_64-linux/lib
export LIBRARY_PATH=$stubs:$toolkit/stubs:$toolkit${LIBRARY_PATH:+:$LIBRARY_PATH}
export NVCC=$PWD/scripts/candle/nvcc
