// Kernels for the mock driver's own tests. Each takes the address of its output.
#include "platform.h"

// Sums the thread indices of each warp.
__global__ void warp_sum(uint64_t out) {
  uint32_t sum = threadIdx.x;
  for (unsigned mask = 1; mask < get_warp_size(); mask *= 2) sum += shuffle_xor(sum, mask);
  if (threadIdx.x == 0) *as_global<uint32_t>(out) = sum;
}

// Thread 0 reads what the last thread wrote.
template <bool kBarrier>
__global__ void broadcast_value(uint64_t out) {
  __shared__ uint32_t value;
  if (threadIdx.x == blockDim.x - 1) value = 7;
  if (kBarrier) __syncthreads();
  if (threadIdx.x == 0) *as_global<uint32_t>(out) = value;
}

__global__ void divergent_shuffle(uint64_t) {
  if (threadIdx.x % 2) shuffle_xor(0, 1);
}

__global__ void divergent_barrier(uint64_t) {
  if (threadIdx.x < get_warp_size()) __syncthreads();
}

__global__ void store_word(uint64_t out) { *as_global<uint32_t>(out) = __float_as_uint(1); }

const mock_driver::Kernel mock_driver::kKernels[] = {
    KERNEL(warp_sum),
    KERNEL(broadcast_value<true>),
    KERNEL(broadcast_value<false>),
    KERNEL(divergent_shuffle),
    KERNEL(divergent_barrier),
    KERNEL(store_word),
    {},
};
