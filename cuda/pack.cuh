// Loads and stores a pack: the N consecutive elements that one thread holds in registers.
//
// Loading is separate from decoding, so that a kernel can issue all its loads before the first use.
#pragma once

#include "kernel_abi.h"

#define UNROLLED(i, count) _Pragma("unroll") for (unsigned i = 0; i < (count); ++i)

__device__ __forceinline__ unsigned get_lane_index() { return threadIdx.x % get_warp_size(); }

struct TailMask {
  // The number of the pack's elements that are in bounds. The others load as 0 and are not stored.
  unsigned count;
  // True if the pack is known at compile time to be full, and aligned in every array.
  bool is_full_aligned;
};

// N elements in their storage format. 16-bit elements occupy the first N / 2 words.
template <unsigned N>
struct Pack {
  uint32_t word[N];

  __device__ __forceinline__ uint32_t get_u16(unsigned i) const {
    return i % 2 ? word[i / 2] >> 16 : word[i / 2] & 0xffff;
  }
  // Sets element `i` to the low 16 bits of `bits`. Calls must be in ascending order of `i`.
  __device__ __forceinline__ void set_u16(unsigned i, uint32_t bits) {
    word[i / 2] = i % 2 ? __byte_perm(word[i / 2], bits, 0x5410) : bits;
  }
  // As `set_u16`, with the high 16 bits.
  __device__ __forceinline__ void set_u16_from_high(unsigned i, uint32_t bits) {
    word[i / 2] = i % 2 ? __byte_perm(word[i / 2], bits, 0x7632) : bits;
  }
};

// The widest memory access that every supported GPU has.
constexpr unsigned VECTOR_BYTES = 16;

// The operand of one vectorized access to an array of WORDS words.
template <unsigned WORDS>
struct alignas(WORDS < 4 ? 4 * WORDS : VECTOR_BYTES) Vector {
  static constexpr unsigned SIZE = WORDS < 4 ? WORDS : 4;
  uint32_t word[SIZE];
};

template <unsigned WORDS>
__device__ __forceinline__ void load_words(uint32_t* word, uint64_t address) {
  using V = Vector<WORDS>;
  UNROLLED(v, WORDS / V::SIZE) {
    const V vector = *as_global<const V>(address + v * sizeof(V));
    UNROLLED(i, V::SIZE) word[v * V::SIZE + i] = vector.word[i];
  }
}

template <unsigned WORDS>
__device__ __forceinline__ void store_words(const uint32_t* word, uint64_t address) {
  if constexpr (WORDS >= 4) {
    UNROLLED(v, WORDS / 4) store_uint4(address + v * VECTOR_BYTES, word + 4 * v);
  } else {
    Vector<WORDS> vector;
    UNROLLED(i, WORDS) vector.word[i] = word[i];
    *as_global<Vector<WORDS>>(address) = vector;
  }
}

// Quantization blocks and random bits are indexed from element 0, so loop peeling cannot align an
// array. A misaligned array takes scalar accesses, and the tensor's other arrays stay vectorized.
template <unsigned N>
__device__ __forceinline__ bool can_vectorize(uint64_t address, bool is_32_bit, TailMask tail) {
  const unsigned alignment = is_32_bit ? alignof(Vector<N>) : alignof(Vector<N / 2>);
  return tail.is_full_aligned || (tail.count == N && (address & (alignment - 1)) == 0);
}

template <unsigned N>
__device__ __forceinline__ Pack<N> load_pack(uint64_t ptr, bool is_32_bit, TailMask tail) {
  Pack<N> pack = {};
  if (can_vectorize<N>(ptr, is_32_bit, tail)) {
    is_32_bit ? load_words<N>(pack.word, ptr) : load_words<N / 2>(pack.word, ptr);
  } else if (is_32_bit) {
    UNROLLED(i, N) pack.word[i] = i < tail.count ? *as_global<const uint32_t>(ptr + 4 * i) : 0;
  } else {
    UNROLLED(i, N) pack.set_u16(i, i < tail.count ? *as_global<const uint16_t>(ptr + 2 * i) : 0);
  }
  return pack;
}

template <unsigned N>
__device__ __forceinline__ void store_pack(const Pack<N>& pack, uint64_t ptr, bool is_32_bit,
                                           TailMask tail) {
  if (can_vectorize<N>(ptr, is_32_bit, tail)) {
    is_32_bit ? store_words<N>(pack.word, ptr) : store_words<N / 2>(pack.word, ptr);
  } else if (is_32_bit) {
    UNROLLED(i, N) if (i < tail.count) * as_global<uint32_t>(ptr + 4 * i) = pack.word[i];
  } else {
    UNROLLED(i, N) if (i < tail.count) * as_global<uint16_t>(ptr + 2 * i) = pack.get_u16(i);
  }
}
