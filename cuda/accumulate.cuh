// Gradient accumulation: sum += factor * grad, in f32. Each thread block processes one chunk.
#pragma once

#include "descriptors.cuh"
#include "weights.cuh"

// With 4 elements per thread, accesses to the f32 sum cover whole memory sectors.
constexpr unsigned SUM_PACK = PACK / 2;

__device__ __forceinline__ void accumulate_pack(const TensorDescriptor& tensor, uint64_t first,
                                                float factor) {
  const TailMask tail = {count_in_bounds(tensor.len, first, SUM_PACK), false};
  const uint64_t sum_ptr = tensor.weight + first * 4;
  const uint64_t grad_ptr = tensor.grad + first * size_of(tensor.grad_type);
  const Pack<SUM_PACK> grads = load_pack<SUM_PACK>(grad_ptr, tensor.grad_type == F32, tail);
  // -0 is the additive identity: unlike +0, it preserves the sign of a zero.
  Pack<SUM_PACK> sums = {{SIGN, SIGN, SIGN, SIGN}};
  if (!tensor.init_sum) sums = load_pack<SUM_PACK>(sum_ptr, true, tail);
  UNROLLED(i, SUM_PACK) {
    const float g = to_float(grads, tensor.grad_type, i);
    sums.word[i] = __float_as_uint(fmaf(g, factor, __uint_as_float(sums.word[i])));
  }
  store_pack(sums, sum_ptr, true, tail);
}

__device__ __forceinline__ void accumulate_gradients(const AccumulateArgs& args) {
  for (TileRange tiles = get_chunk(args.range, blockIdx.x); tiles.first < tiles.end;) {
    const auto tensor = get_descriptor(args.range, find_descriptor(args.range, tiles.first));
    const uint64_t first = (tiles.first - tensor.first_tile) * TILE;
    const uint32_t count = count_in_bounds(tensor.len, first, (tiles.end - tiles.first) * TILE);
    for (uint32_t i = threadIdx.x * SUM_PACK; i < count; i += blockDim.x * SUM_PACK) {
      accumulate_pack(tensor, first + i, args.factor);
    }
    tiles.first += (count + TILE - 1) / TILE;
  }
}
