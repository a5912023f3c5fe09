// The sum of the squared gradients, bitwise identical for any launch shape and order of tensors.
//
// A subwarp of SUBWARP threads sums one tile, with PACK accumulators per thread. The tile's sum is
// added to integer bins, where addition is exact and therefore associative.
#pragma once

#include "descriptors.cuh"
#include "non_finite.cuh"
#include "weights.cuh"

constexpr unsigned SUBWARP = ACCUMULATORS / PACK;

__device__ __forceinline__ double get_loss_scale(const ScalingArgs& args, const Status& status) {
  if (args.growth_interval && status.loss_scale != 0) return status.loss_scale;
  return args.loss_scale_ptr ? *as_global<const float>(args.loss_scale_ptr) : args.loss_scale;
}

__device__ __forceinline__ bool is_skip_requested(const ScalingArgs& args) {
  return args.skip_flag_ptr && *as_global<const float>(args.skip_flag_ptr) != 0;
}

// Returns 2^-floor(log2(loss_scale)). Multiplying the gradients by it before squaring is exact, and
// keeps a large loss scale from overflowing their squares.
__device__ __forceinline__ float unscaler(double loss_scale) {
  const int32_t exponent = (__float_as_uint(loss_scale) & EXPONENT) >> 23;
  return __uint_as_float((254 - min(max(exponent, 1), 253)) << 23);
}

__device__ __forceinline__ void add_squares(const Pack<PACK>& pack, uint8_t type, float unscale,
                                            float (&sum)[PACK]) {
  UNROLLED(i, PACK) {
    const float g = to_float(pack, type, i) * unscale;
    sum[i] = fmaf(g, g, sum[i]);
  }
}

// Sums a prefix of `count` aligned elements, with 128 bytes of loads in flight per thread. `start`
// is the index of this thread's first element. Returns the length of the prefix.
template <uint8_t TYPE>
__device__ __forceinline__ unsigned sum_aligned(uint64_t grad, uint64_t start, unsigned count,
                                                float unscale, float (&sum)[PACK]) {
  constexpr unsigned UNROLL = TYPE == F32 ? 4 : 8;
  unsigned offset = 0;
#pragma unroll 1
  for (; offset + UNROLL * ACCUMULATORS <= count; offset += UNROLL * ACCUMULATORS) {
    Pack<PACK> packs[UNROLL];
    UNROLLED(k, UNROLL) {
      const uint64_t first = start + offset + k * ACCUMULATORS;
      packs[k] = load_pack<PACK>(grad + first * size_of(TYPE), TYPE == F32, {PACK, true});
    }
    UNROLLED(k, UNROLL) add_squares(packs[k], TYPE, unscale, sum);
  }
  return offset;
}

__device__ __forceinline__ void sum_tile(const TensorDescriptor& tensor, uint64_t tile,
                                         float unscale, float (&sum)[PACK]) {
  const uint64_t first = (tile - tensor.first_tile) * TILE;
  const uint64_t start = first + threadIdx.x % SUBWARP * PACK;
  const unsigned count = count_in_bounds(tensor.len, first, TILE);
  unsigned offset = 0;
  if (tensor.grad % VECTOR_BYTES == 0) {
    offset = tensor.grad_type == F32    ? sum_aligned<F32>(tensor.grad, start, count, unscale, sum)
             : tensor.grad_type == BF16 ? sum_aligned<BF16>(tensor.grad, start, count, unscale, sum)
                                        : sum_aligned<F16>(tensor.grad, start, count, unscale, sum);
  }
  for (; offset < count; offset += ACCUMULATORS) {
    const uint64_t address = tensor.grad + (start + offset) * size_of(tensor.grad_type);
    const TailMask tail = {count_in_bounds(tensor.len, start + offset, PACK), false};
    add_squares(load_pack<PACK>(address, tensor.grad_type == F32, tail), tensor.grad_type, unscale,
                sum);
  }
}

// The tree reduction a[j] += a[j + h] for h = 32, 16, ..., 1: across lanes, then within a pack.
__device__ __forceinline__ float reduce_accumulators(float (&sum)[PACK]) {
#pragma unroll
  for (unsigned lane_mask = SUBWARP / 2; lane_mask > 0; lane_mask /= 2) {
    UNROLLED(i, PACK) sum[i] += __uint_as_float(shuffle_xor(__float_as_uint(sum[i]), lane_mask));
  }
#pragma unroll
  for (unsigned h = PACK / 2; h > 0; h /= 2) {
    UNROLLED(i, PACK) if (i < h) sum[i] += sum[i + h];
  }
  return sum[0];
}

__device__ __forceinline__ void add_to_bins(float sum, unsigned long long* bins) {
  const uint32_t bits = __float_as_uint(sum), exponent_field = (bits & EXPONENT) >> 23;
  const uint32_t significand = (bits & 0x7fffff) | (exponent_field ? 0x800000 : 0);
  const uint32_t exponent = exponent_field ? exponent_field : 1;
  if (exponent_field == 255) {
    atomicAdd(&bins[BINS], 1ull);
  } else if (significand) {
    atomicAdd(&bins[exponent >> 3], static_cast<unsigned long long>(significand) << (exponent & 7));
  }
}

// Returns the address of the sum of squares of tensor `index`.
__device__ __forceinline__ uint64_t get_tensor_bins(const ScalingArgs& args, uint32_t index) {
  return args.tensor_sums_ptr + uint64_t{index} * (BINS + 1) * sizeof(uint64_t);
}

__device__ __forceinline__ void sum_squares(const NormArgs& args) {
  __shared__ unsigned long long bins[BINS + 1];
  if (threadIdx.x <= BINS) bins[threadIdx.x] = 0;
  __syncthreads();

  const ScalingArgs& scaling = args.scaling;
  Status& status = *as_global<Status>(args.status);
  const float unscale = unscaler(get_loss_scale(scaling, status));
  const LaunchRange& range = args.range;
  const TileRange chunk = get_chunk(range, blockIdx.x);
  const auto find_tensor = [&](uint64_t tile) {
    return &get_element<const TensorDescriptor>(range.descriptors, find_descriptor(range, tile));
  };
  // If the chunk lies in one tensor, the shared bins also give that tensor's sum. This avoids
  // contention among a large tensor's tiles for the same global words.
  const bool adds_per_tile =
      scaling.tensor_sums_ptr && find_tensor(chunk.first) != find_tensor(chunk.end - 1);
  // The loop bound is block-uniform, so that subwarps without a tile still execute the shuffles.
  for (uint64_t base = chunk.first; base < chunk.end; base += blockDim.x / SUBWARP) {
    const uint64_t tile = base + threadIdx.x / SUBWARP;
    float sum[PACK] = {};
    uint32_t index = 0;
    if (tile < chunk.end) {
      const TensorDescriptor& tensor = *find_tensor(tile);
      sum_tile(tensor, tile, unscale, sum);
      index = tensor.index;
    }
    const float total = reduce_accumulators(sum);
    if (threadIdx.x % SUBWARP != 0) continue;
    add_to_bins(total, bins);
    if (adds_per_tile) {
      add_to_bins(total, as_global<unsigned long long>(get_tensor_bins(scaling, index)));
    }
    if (!(total <= MAX_F32) && !is_skip_requested(scaling)) {
      log_non_finite(status, status.steps + 1, index);
    }
  }

  __syncthreads();
  if (threadIdx.x > BINS || !bins[threadIdx.x]) return;
  const auto flush_bin = [&](uint64_t global_bins) {
    atomicAdd(&get_element<unsigned long long>(global_bins, threadIdx.x), bins[threadIdx.x]);
  };
  if (scaling.global_sum_ptr) flush_bin(scaling.global_sum_ptr);
  if (scaling.tensor_sums_ptr && !adds_per_tile) {
    flush_bin(get_tensor_bins(scaling, find_tensor(chunk.first)->index));
  }
}

// Returns the norm of the unscaled gradients, or infinity if any tile's sum was not finite.
__device__ __forceinline__ double finish_norm(uint64_t bins, double loss_scale) {
  double total = 0, unit = 0x1p-150;
#pragma unroll
  for (unsigned bin = 0; bin < BINS; ++bin, unit *= 256) {
    total += static_cast<double>(get_element<const uint64_t>(bins, bin)) * unit;
  }
  const double norm = get_element<uint64_t>(bins, BINS) ? __uint_as_float(EXPONENT) : sqrt(total);
  return norm / (loss_scale * unscaler(loss_scale));
}
