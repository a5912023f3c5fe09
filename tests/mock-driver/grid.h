// Kernel execution: one block at a time, with one fiber for each GPU thread.
//
// One warp at a time runs up to the next barrier, and the order of blocks and warps is reversed in
// every other launch of a kernel. This exposes missing barriers and order-dependent results.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mock_driver {

struct Dim3 {
  unsigned x, y = 1, z = 1;
};

struct Kernel {
  const char* name;
  size_t argument_size;
  void (*run)(const void* argument);
  mutable uint64_t launch_count = 0;
};
extern const Kernel kKernels[];  // terminated by an entry with a null name

void run_grid(const Kernel& kernel, const void* argument, unsigned block_count,
              unsigned thread_count, int device);

// The declarations below are for kernel code.

struct KernelContext {
  Dim3 thread, block, block_size, grid_size;
  unsigned warp_size;
  int device;
  const Kernel* kernel;
  const void* argument;
};
extern KernelContext kernel_context;

// Every thread of the block must call this, from the same source `line`.
void wait_at_barrier(int line);

// Every lane of the warp must call this, from the same source `line` with the same `lane_mask`.
uint32_t shuffle_warp(uint32_t value, unsigned lane_mask, int line);

// Returns whether `condition` holds in any lane. Every lane must call this from the same `line`.
bool vote_any(bool condition, int line);

}  // namespace mock_driver
