// The kernel entry points, in launch order. Include this after a platform layer such as kernels.cu.
//
// Every floating-point operation must be correctly rounded and none may be contracted; build/ sets
// the compiler flags. Each header is bitwise equivalent to the file of the same name in src/math/.
#pragma once

#include "accumulate.cuh"
#include "norm.cuh"
#include "prepare.cuh"
#include "tile_iterator.cuh"

extern "C" {

__global__ void __launch_bounds__(MAX_THREADS, 4) fused_adam_accumulate(const AccumulateArgs args) {
  accumulate_gradients(args);
}

__global__ void __launch_bounds__(MAX_THREADS, 4) fused_adam_norm(const NormArgs args) {
  sum_squares(args);
}

__global__ void __launch_bounds__(MAX_THREADS, 1) fused_adam_prepare(const PrepareArgs args) {
  prepare_step(args);
}

__global__ void __launch_bounds__(MAX_THREADS, 4) fused_adam_update_f32(const UpdateArgs args) {
  update_chunk<F32Moment>(args);
}

__global__ void __launch_bounds__(MAX_THREADS, 4) fused_adam_update_bf16(const UpdateArgs args) {
  update_chunk<Bf16Moment>(args);
}

__global__ void __launch_bounds__(MAX_THREADS, 4) fused_adam_update_int8(const UpdateArgs args) {
  update_chunk<Int8Moment>(args);
}
}
