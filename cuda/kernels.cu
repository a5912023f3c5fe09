// The CUDA platform layer: the primitives that kernels.cuh requires.
#include <cuda_fp16.h>
#include <stdint.h>

__device__ __forceinline__ unsigned get_warp_size() { return 32; }

// The warp's index in its thread block. The shuffle tells the compiler that it is warp-uniform.
// Otherwise the compiler emits a second copy of each loop, for divergent lanes.
__device__ __forceinline__ unsigned get_warp_index() {
  return __shfl_sync(0xffffffff, threadIdx.x / get_warp_size(), 0);
}

// The next three functions are collective: all lanes of the warp must call them.
__device__ __forceinline__ uint32_t shuffle_xor(uint32_t value, unsigned lane_mask) {
  return __shfl_xor_sync(0xffffffff, value, lane_mask);
}

__device__ __forceinline__ bool vote_any(bool condition) {
  return __any_sync(0xffffffff, condition);
}

// Also orders the lanes' memory accesses.
__device__ __forceinline__ void sync_warp() { __syncwarp(); }

// Estimates of 1 / x and 1 / sqrt(x), for normal operands and results. PTX guarantees an error of
// at most 1 ulp for the first, and a relative error of at most 2^-22.9 for the second.
__device__ __forceinline__ float estimate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float estimate_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

__device__ __forceinline__ uint16_t float_to_half(float x) {
  return __half_as_ushort(__float2half_rn(x));
}

// An explicit address space avoids generic addressing, and lets the compiler move loads ahead of
// shared-memory stores.
template <class T>
__device__ __forceinline__ T* as_global(uint64_t address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// One 16-byte store. nvcc often splits the assignment of a 4-word struct into four stores.
__device__ __forceinline__ void store_uint4(uint64_t address, const uint32_t* word) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3])
               : "memory");
}

#include "kernels.cuh"
