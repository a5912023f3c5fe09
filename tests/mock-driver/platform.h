// The platform layer that compiles the kernels for the host, as cuda/kernels.cu does for NVIDIA.
// Include it once, in a file that is named kernels.cpp (see shared.ld) and defines `kKernels`.
#pragma once

#include <immintrin.h>
#include <math.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "call.h"
#include "grid.h"
#include "memory.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

#define threadIdx (mock_driver::kernel_context.thread)
#define blockIdx (mock_driver::kernel_context.block)
#define blockDim (mock_driver::kernel_context.block_size)
#define gridDim (mock_driver::kernel_context.grid_size)

namespace {

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// An atomic operation over PCIe is slow on NVIDIA GPUs, and may be lost on AMD GPUs.
template <class T>
T& check_atomic_target(T* target) {
  if (mock_driver::is_pinned(reinterpret_cast<uint64_t>(target))) {
    mock_driver::raise_fault("an atomic operation targets host memory");
  }
  return *target;
}

// Fibers switch only at barriers and shuffles, so ordinary accesses are atomic and ordered.
template <class T>
T fetch_add(T* target, T value) {
  const T old = check_atomic_target(target);
  *target = old + value;
  return old;
}
inline void atomicMax(unsigned long long* target, unsigned long long value) {
  if (check_atomic_target(target) < value) *target = value;
}
inline unsigned atomicAdd(unsigned* target, unsigned value) { return fetch_add(target, value); }
inline unsigned long long atomicAdd(unsigned long long* target, unsigned long long value) {
  return fetch_add(target, value);
}
inline void __threadfence() {}

inline void __syncthreads(int line = __builtin_LINE()) { mock_driver::wait_at_barrier(line); }
inline unsigned get_warp_size() { return mock_driver::kernel_context.warp_size; }
inline uint32_t shuffle_xor(uint32_t value, unsigned lane_mask, int line = __builtin_LINE()) {
  return mock_driver::shuffle_warp(value, lane_mask, line);
}
inline unsigned get_warp_index() { return threadIdx.x / get_warp_size(); }
inline void sync_warp(int line = __builtin_LINE()) { mock_driver::shuffle_warp(0, 0, line); }
inline bool vote_any(bool condition, int line = __builtin_LINE()) {
  return mock_driver::vote_any(condition, line);
}

using std::max, std::min;
inline unsigned __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto select_byte = [&](int k) {
    return (bytes >> (selectors >> 4 * k & 7) * 8 & 0xff) << 8 * k;
  };
  return select_byte(0) | select_byte(1) | select_byte(2) | select_byte(3);
}

// The worst case that cuda/quotient.cuh allows: a relative error of up to 2^-22 in either
// direction, with subnormal operands and results flushed to zero.
template <class Exact>
float simulate_estimate(float x, Exact exact) {
  const auto flush_subnormal = [](float y) { return fabsf(y) < 0x1p-126f ? 0 : y; };
  const double error = bit_cast<uint32_t>(x) * 0x9e3779b1 >> 31 ? 0x3p-24 : -0x3p-24;
  return flush_subnormal(exact(flush_subnormal(x)) * (1 + error));
}
inline float estimate_reciprocal(float x) {
  return simulate_estimate(x, [](double y) { return 1 / y; });
}
inline float estimate_rsqrt(float x) {
  return simulate_estimate(x, [](double y) { return 1 / sqrt(y); });
}

inline uint32_t __float_as_uint(float value) { return bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return bit_cast<float>(bits); }
inline float half_to_float(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint16_t float_to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

template <class T>
T* as_global(uint64_t address) {
  if (address % alignof(T) != 0) {
    mock_driver::raise_fault("%s accesses %#" PRIx64 ", which is not aligned to %zu bytes",
                             mock_driver::kernel_context.kernel->name, address, alignof(T));
  }
  return reinterpret_cast<T*>(
      mock_driver::resolve_address(address, sizeof(T), mock_driver::kernel_context.device));
}

inline void store_uint4(uint64_t address, const uint32_t* word) {
  struct alignas(16) Word4 {
    uint32_t word[4];
  };
  *as_global<Word4>(address) = {word[0], word[1], word[2], word[3]};
}

template <class Argument>
Argument deduce_argument_type(void (*)(Argument));

template <auto kFunction>
constexpr mock_driver::Kernel describe_kernel(const char* name) {
  using Argument = decltype(deduce_argument_type(kFunction));
  return {name, sizeof(Argument), [](const void* bytes) {
            Argument argument;
            std::memcpy(&argument, bytes, sizeof argument);
            kFunction(argument);
          }};
}

}  // namespace

#define KERNEL(name) describe_kernel<name>(#name)
