// The HIP platform layer: the primitives that cuda/kernels.cuh requires.
#include <hip/hip_runtime.h>
#include <stdint.h>

__device__ __forceinline__ unsigned get_warp_size() { return warpSize; }

__device__ __forceinline__ unsigned get_warp_index() {
  return __builtin_amdgcn_readfirstlane(threadIdx.x / get_warp_size());
}

// The next three functions are collective: all lanes of the wavefront must call them.
__device__ __forceinline__ uint32_t shuffle_xor(uint32_t value, unsigned lane_mask) {
  return __shfl_xor(value, lane_mask);
}

__device__ __forceinline__ bool vote_any(bool condition) { return __any(condition); }

__device__ __forceinline__ void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Both have an error of at most 1 ulp.
__device__ __forceinline__ float estimate_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
__device__ __forceinline__ float estimate_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  return __builtin_bit_cast(_Float16, bits);
}

__device__ __forceinline__ uint16_t float_to_half(float x) {
  // An optimization barrier. The compiler would fuse a preceding fma with the conversion, and so
  // round once where the other backends round twice.
  asm("" : "+v"(x));
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
}

// An explicit address space selects global_* instructions instead of the slower flat_* ones.
template <class T>
__device__ __forceinline__ T* as_global(uint64_t address) {
  return (T*)reinterpret_cast<__attribute__((address_space(1))) T*>(address);
}

__device__ __forceinline__ void store_uint4(uint64_t address, const uint32_t* word) {
  using Word4 = uint32_t __attribute__((ext_vector_type(4)));
  *as_global<Word4>(address) = Word4{word[0], word[1], word[2], word[3]};
}

#include "../cuda/kernels.cuh"
