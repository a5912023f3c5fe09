// Updates a warp tile: one warp's part of a tile, with PACK elements per lane.
//
// A full, aligned warp tile with common `TensorTypes` takes a branch-free fast path that is
// specialized for those types. All others take the slow path, as does a warp tile whose fast path
// produced an inexact quotient or a non-finite value.
//
// Every path fits in 64 registers, for an occupancy of four 256-thread blocks per SM. To that end
// the addresses and coefficients stay in shared memory, and each stage reads those that it needs.
#pragma once

#include "descriptors.cuh"
#include "update.cuh"

__device__ __forceinline__ unsigned get_warp_tile_len() { return get_warp_size() * PACK; }

// One warp's work within one tensor. Offsets are in elements, relative to `cursor`.
struct WorkItem {
  Cursor cursor;
  Coefficients coefficients;
  // The offset at which the tensor or the chunk ends.
  uint32_t end;
  // `types.to_key()`, or 0 if an array is misaligned or the coefficients need the slow path.
  uint32_t fast_path_key;
  TensorTypes types;
};

// Returns the cursor of this lane's pack of N, if lane 0's starts at `offset`.
template <template <unsigned> class Moment, unsigned N>
__device__ __forceinline__ Cursor locate_pack(const WorkItem& item, TensorTypes types,
                                              uint32_t offset) {
  return item.cursor.offset_by<Moment<N>>(types, offset + get_lane_index() * N);
}

// Updates the warp tile, or stores nothing and returns false. Each lane holds PACK / N packs, at a
// stride of N times the warp size.
template <template <unsigned> class Moment, unsigned N>
__device__ __forceinline__ bool try_packs(const WorkItem& item, TensorTypes types,
                                          uint32_t offset) {
  constexpr TailMask FULL = {N, true};
  const auto get_cursor = [&](const Cursor& first, unsigned k) {
    return first.offset_by<Moment<N>>(types, k * get_warp_size() * N);
  };
  Operands<Moment, N> packs[PACK / N] = {};
  const Cursor source = locate_pack<Moment, N>(item, types, offset);
  UNROLLED(k, PACK / N) packs[k].load(types, get_cursor(source, k), FULL);
  UNROLLED(k, PACK / N) if (types.has_ema) packs[k].load_ema(get_cursor(source, k), FULL);
  // The compiler cannot sink a load below this barrier, so all loads are in flight together. It
  // also ends the live ranges of the address registers.
  sync_warp();

  bool fast_path_ok = true;
  UNROLLED(k, PACK / N) fast_path_ok &= packs[k].try_compute(types, item.coefficients);
  if (vote_any(!fast_path_ok)) return false;

  const Cursor target = locate_pack<Moment, N>(item, types, offset);
  const Coefficients c = item.coefficients;
  UNROLLED(k, PACK / N) if (types.has_ema) packs[k].store_ema(get_cursor(target, k), c, 0, FULL);
  UNROLLED(k, PACK / N) packs[k].store(types, get_cursor(target, k), c, FULL);
  return true;
}

// A pack of 8 gives 16-byte accesses to a 16-bit array. A 32-bit array would need two accesses that
// each use half of every memory sector, so a tensor with such an array takes packs of 4.
template <template <unsigned> class Moment>
__device__ __forceinline__ bool try_specialized(TensorTypes types, const WorkItem& item,
                                                uint32_t offset) {
  if (Moment<PACK>::CODE_BYTES == 4 || types.grad_type == F32 || types.has_ema) {
    return try_packs<Moment, PACK / 2>(item, types, offset);
  }
  return try_packs<Moment, PACK>(item, types, offset);
}

// scripts/kernels/fast_paths.py identifies each fast path by the constant in its call.
template <template <unsigned> class Moment>
__device__ __forceinline__ bool try_fast_path(const WorkItem& item, uint32_t offset) {
  constexpr TensorTypes F32_WEIGHTS = {F32, F32, false, false, F32, false};
  constexpr TensorTypes BF16_MASTER = {BF16, BF16, true, false, F32, false};
  constexpr TensorTypes BF16_STOCHASTIC = {BF16, BF16, false, false, F32, false};
  constexpr TensorTypes BF16_F32_GRADS = {BF16, F32, true, false, F32, false};
  constexpr TensorTypes F16_MASTER = {F16, F16, true, false, F32, false};
  constexpr TensorTypes F32_EMA = {F32, F32, false, false, F32, true};
  constexpr TensorTypes BF16_EMA = {BF16, BF16, true, false, F32, true};
  switch (offset + get_warp_tile_len() <= item.end ? item.fast_path_key : 0) {
    case F32_WEIGHTS.to_key():
      return try_specialized<Moment>(F32_WEIGHTS, item, offset);
    case BF16_MASTER.to_key():
      return try_specialized<Moment>(BF16_MASTER, item, offset);
    case BF16_STOCHASTIC.to_key():
      return try_specialized<Moment>(BF16_STOCHASTIC, item, offset);
    case BF16_F32_GRADS.to_key():
      return try_specialized<Moment>(BF16_F32_GRADS, item, offset);
    case F16_MASTER.to_key():
      return try_specialized<Moment>(F16_MASTER, item, offset);
    case F32_EMA.to_key():
      return try_specialized<Moment>(F32_EMA, item, offset);
    case BF16_EMA.to_key():
      return try_specialized<Moment>(BF16_EMA, item, offset);
    default:
      return false;
  }
}

// Updates half of the warp tile per iteration, and counts its rejected elements.
template <template <unsigned> class Moment>
__device__ __forceinline__ void run_slow_path(const WorkItem& item, uint32_t offset,
                                              uint32_t& rejected_count) {
  constexpr unsigned N = PACK / 2;
#pragma unroll 1
  do {
    const auto get_cursor = [&] { return locate_pack<Moment, N>(item, item.types, offset); };
    const auto get_tail = [&] {
      return TailMask{count_in_bounds(item.end, offset + get_lane_index() * N, N), false};
    };
    Operands<Moment, N> pack = {};
    pack.load(item.types, get_cursor(), get_tail());
    if (item.coefficients.init_ema) pack.init_ema(item.types, get_cursor(), get_tail());
    sync_warp();
    const unsigned rejected_mask = pack.compute(item.types, item.coefficients);
    sync_warp();
    if (item.types.has_ema) {
      pack.load_ema(get_cursor(), get_tail());
      pack.store_ema(get_cursor(), item.coefficients, rejected_mask, get_tail());
    }
    if (rejected_mask) {
      // Reload, because the old and the new values do not both fit in registers.
      pack.load(item.types, get_cursor(), get_tail());
      pack.restore(item.types, rejected_mask);
      atomicAdd(&rejected_count, __popc(rejected_mask & ((1u << get_tail().count) - 1)));
    }
    pack.store(item.types, get_cursor(), item.coefficients, get_tail());
    offset += get_warp_size() * N;
  } while (offset % get_warp_tile_len() != 0 && offset < item.end);
}
