// The real kernels, compiled for the host.
#include "platform.h"

#include "cuda/kernels.cuh"

const mock_driver::Kernel mock_driver::kKernels[] = {
    KERNEL(fused_adam_accumulate),
    KERNEL(fused_adam_norm),
    KERNEL(fused_adam_prepare),
    KERNEL(fused_adam_update_f32),
    KERNEL(fused_adam_update_bf16),
    KERNEL(fused_adam_update_int8),
    {},
};
