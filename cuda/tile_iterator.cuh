// The main loop of the update kernels.
//
// Each TILE_THREADS consecutive threads of the grid process one chunk, for any thread block size.
// Each of their warps updates the same warp tile of every tile, and never waits for another warp.
#pragma once

#include "non_finite.cuh"
#include "warp_tile.cuh"

// A warp's position in its chunk. It is in shared memory, so that it takes no registers.
struct TileIterator {
  WorkItem item;
  // The tiles of the chunk that follow `item`.
  TileRange remaining;
  // The element offset of the warp tile within each tile.
  uint32_t warp_offset;
  // The `index` of the tensor of `item`, and its number of rejected elements.
  uint32_t tensor_index, rejected_count;
};

// Sets `iter.item` to the next remaining tile and the later ones of the same tensor.
template <class Moment>
__device__ __forceinline__ void load_next_item(const UpdateArgs& args, TileIterator& iter) {
  const TileRange tiles = iter.remaining;
  const uint32_t descriptor = find_descriptor(args.range, tiles.first);
  const TensorDescriptor tensor = get_descriptor(args.range, descriptor);
  const uint64_t first = (tiles.first - tensor.first_tile) * TILE;
  const uint32_t count = count_in_bounds(tensor.len, first, (tiles.end - tiles.first) * TILE);
  const uint64_t addresses = tensor.weight | tensor.grad | tensor.state[REMAINDER] |
                             tensor.state[EXP_AVG] | tensor.state[EXP_AVG_SQ] | tensor.state[EMA];
  const TensorTypes types = TensorTypes::from_descriptor(tensor);
  WorkItem& item = iter.item;
  item.cursor = Cursor::from_descriptor(tensor).offset_by<Moment>(types, first + iter.warp_offset);
  item.coefficients = get_element<const Coefficients>(args.coefficients, descriptor);
  const bool skip = item.coefficients.skip;
  item.end = count > iter.warp_offset && !skip ? count - iter.warp_offset : 0;
  iter.tensor_index = tensor.index;
  // The chunk's first warp counts all elements of a skipped tensor as rejected.
  iter.rejected_count = skip && iter.warp_offset == 0 ? count : 0;
  const bool fast_path_ok = item.coefficients.grad_prescale == 1 && !item.coefficients.init_ema;
  item.fast_path_key = addresses % VECTOR_BYTES == 0 && fast_path_ok ? types.to_key() : 0;
  item.types = types;
  iter.remaining.first += (count + TILE - 1) / TILE;
}

// Adds the rejected elements of `iter.item` to the status.
__device__ __forceinline__ void report_rejected(const UpdateArgs& args, const TileIterator& iter) {
  if (!iter.rejected_count) return;
  Status& status = *as_global<Status>(args.status);
  atomicAdd(reinterpret_cast<unsigned long long*>(&status.rejected), 0ull + iter.rejected_count);
  log_non_finite(status, status.steps, iter.tensor_index);
}

template <template <unsigned> class Moment>
__device__ __forceinline__ void update_chunk(const UpdateArgs& args) {
  constexpr unsigned MIN_WARP_SIZE = 32;
  __shared__ TileIterator iterators[MAX_THREADS / MIN_WARP_SIZE];
  if (as_global<const Status>(args.status)->skipped) return;

  // Reverse order: the norm kernel read the last chunks last, so their gradients are still cached.
  const uint32_t first_thread = (gridDim.x - 1 - blockIdx.x) * blockDim.x, warp = get_warp_index();
  TileIterator& iter = iterators[warp];
  if (get_lane_index() == 0) {
    iter.remaining = get_chunk(args.range, first_thread / TILE_THREADS);
    iter.warp_offset = first_thread % TILE_THREADS * PACK + warp * get_warp_tile_len();
    iter.rejected_count = 0;
  }
  do {
    sync_warp();
    // Selects lane 0. On sm_100, `get_lane_index()` here would keep a register live in the loop.
    if (threadIdx.x == warp * get_warp_size()) {
      report_rejected(args, iter);
      load_next_item<Moment<PACK>>(args, iter);
    }
    sync_warp();
    for (uint32_t offset = 0; offset < iter.item.end; offset += TILE) {
      if (try_fast_path<Moment>(iter.item, offset)) continue;
      run_slow_path<Moment>(iter.item, offset, iter.rejected_count);
    }
  } while (iter.remaining.first < iter.remaining.end);

  sync_warp();
  if (get_lane_index() == 0) report_rejected(args, iter);
}
