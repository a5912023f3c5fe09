// The random bits of stochastic rounding: a hash of seed, key, step count and element index.
#pragma once

#include "kernel_abi.h"

__device__ __forceinline__ uint64_t hash_splitmix64(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

__device__ __forceinline__ void set_random_keys(Coefficients& c, uint64_t seed, uint64_t key,
                                                uint64_t step) {
  const uint64_t hash = hash_splitmix64(hash_splitmix64(hash_splitmix64(seed) ^ key) ^ step);
  c.index_key = static_cast<uint32_t>(hash);
  c.moment_key = static_cast<uint32_t>(hash >> 32);
  c.weight_key = static_cast<uint32_t>(hash_splitmix64(hash));
}

// 16 bits each for the weight and the two moments.
struct RandomBits {
  uint32_t p, m, v;
};

// For element `first + i`. `first` is aligned to a pack, so adding `i` does not carry into bit 32.
__device__ __forceinline__ RandomBits get_random_bits(const Coefficients& c, uint64_t first,
                                                      unsigned i) {
  const uint32_t high = static_cast<uint32_t>(first >> 32) * 0x85ebca6b;
  uint32_t x = (static_cast<uint32_t>(first) + high + c.index_key + i) * 0x9e3779b1;
  x ^= x >> 15;
  const uint32_t moments = (x ^ c.moment_key) * 0x2c1b3c6d;
  const uint32_t weight = (x ^ c.weight_key) * 0x297a2d39;
  return {weight >> 16, __byte_perm(moments, 0, 0x4432), __byte_perm(moments, 0, 0x4410)};
}
