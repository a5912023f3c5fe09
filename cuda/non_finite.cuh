// The log of tensors that had a non-finite value. src/math/non_finite.rs describes its format.
#pragma once

#include "kernel_abi.h"

__device__ __forceinline__ void log_non_finite(Status& status, uint32_t step, uint32_t index) {
  uint64_t* entry = &status.non_finite_log[index % NON_FINITE_LOG_LEN];
  atomicMax(reinterpret_cast<unsigned long long*>(entry), uint64_t{step} << 32 | ~index);
}
