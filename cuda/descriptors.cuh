// Maps chunks to tiles, and tiles to tensor descriptors.
#pragma once

#include "kernel_abi.h"

template <class T>
__device__ __forceinline__ T& get_element(uint64_t array, uint64_t index) {
  return *as_global<T>(array + index * sizeof(T));
}

__device__ __forceinline__ const TensorDescriptor& get_descriptor(const LaunchRange& range,
                                                                  uint32_t index) {
  return get_element<const TensorDescriptor>(range.descriptors, index);
}

struct TileRange {
  uint64_t first, end;
};

// A chunk's tiles are consecutive, so they usually belong to one tensor.
__device__ __forceinline__ TileRange get_chunk(const LaunchRange& range, unsigned index) {
  const uint64_t first = range.first_tile + index * range.chunk_tiles;
  const uint64_t end = first + range.chunk_tiles;
  return {first, end < range.end_tile ? end : range.end_tile};
}

// Returns the index of the last descriptor with first_tile <= tile, which skips empty tensors.
__device__ __forceinline__ uint32_t find_descriptor(const LaunchRange& range, uint64_t tile) {
  uint32_t low = range.first_descriptor, high = range.end_descriptor;
  while (high - low > 1) {
    const uint32_t middle = low + (high - low) / 2;
    if (get_descriptor(range, middle).first_tile <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Returns how many indices in [first, first + count) are below `len`.
__device__ __forceinline__ unsigned count_in_bounds(uint64_t len, uint64_t first, unsigned count) {
  return first >= len ? 0 : len - first < count ? static_cast<unsigned>(len - first) : count;
}
