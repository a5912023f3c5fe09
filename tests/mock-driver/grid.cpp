#include "grid.h"

#include <xmmintrin.h>

#include <algorithm>
#include <cstring>

#include "call.h"
#include "device.h"
#include "fiber.h"
#include "memory.h"

// The bounds of the kernels' `__shared__` variables: see shared.ld.
extern "C" std::byte shared_memory_start[], shared_memory_end[];

namespace mock_driver {
namespace {

constexpr unsigned kMaxWarpSize = 64;

struct SuspendPoint {
  enum { kExit, kBarrier, kShuffle } reason;
  int line;
  unsigned lane_mask;

  bool operator!=(const SuspendPoint& other) const {
    return reason != other.reason || line != other.line || lane_mask != other.lane_mask;
  }
};

Fiber scheduler;
Fiber fibers[kMaxBlockThreads];

// The running warp. Shuffle values are double-buffered, because a lane writes its value for one
// shuffle before higher lanes have read the values of the previous one.
struct {
  unsigned first_thread, end_thread;
  SuspendPoint point;
  unsigned buffer_index;
  uint32_t values[2][kMaxWarpSize];
} warp;

[[noreturn]] void report_divergence(unsigned thread, const SuspendPoint& point,
                                    unsigned other_thread, const SuspendPoint& other_point) {
  const char* const reasons[] = {"has returned", "is at a barrier", "is at a shuffle"};
  raise_fault("in block %u of %s, thread %u %s (line %d) but thread %u %s (line %d)",
              kernel_context.block.x, kernel_context.kernel->name, thread, reasons[point.reason],
              point.line, other_thread, reasons[other_point.reason], other_point.line);
}

// Yields to the next lane, or from the last lane to the scheduler.
void suspend_thread(const SuspendPoint& point) {
  const unsigned thread = kernel_context.thread.x++;
  if (thread == warp.first_thread) warp.point = point;
  if (point != warp.point) report_divergence(warp.first_thread, warp.point, thread, point);
  switch_fiber(&fibers[thread], thread + 1 < warp.end_thread ? &fibers[thread + 1] : &scheduler);
}

[[noreturn]] void run_gpu_thread() {
  for (;;) {
    kernel_context.kernel->run(kernel_context.argument);
    suspend_thread({SuspendPoint::kExit, 0, 0});
  }
}

// Runs warp `index` until it reaches a barrier or exits.
SuspendPoint run_warp(unsigned index) {
  const unsigned warp_size = kernel_context.warp_size;
  warp.first_thread = index * warp_size;
  warp.end_thread = std::min(warp.first_thread + warp_size, kernel_context.block_size.x);
  for (;;) {
    warp.buffer_index ^= 1;
    kernel_context.thread.x = warp.first_thread;
    switch_fiber(&scheduler, &fibers[warp.first_thread]);
    if (warp.point.reason != SuspendPoint::kShuffle) return warp.point;
    if (warp.end_thread - warp.first_thread != warp_size || warp.point.lane_mask >= warp_size) {
      raise_fault("the shuffle on line %d reads a lane that does not exist", warp.point.line);
    }
  }
}

unsigned get_ordered_index(unsigned index, unsigned count, bool descending) {
  return descending ? count - 1 - index : index;
}

void run_block(bool descending) {
  std::memset(shared_memory_start, kPoison, shared_memory_end - shared_memory_start);
  const unsigned warp_count =
      (kernel_context.block_size.x + kernel_context.warp_size - 1) / kernel_context.warp_size;
  for (;;) {
    const SuspendPoint point = run_warp(get_ordered_index(0, warp_count, descending));
    const unsigned first_thread = warp.first_thread;
    for (unsigned index = 1; index < warp_count; ++index) {
      const SuspendPoint other = run_warp(get_ordered_index(index, warp_count, descending));
      if (other != point) report_divergence(first_thread, point, warp.first_thread, other);
    }
    if (point.reason == SuspendPoint::kExit) return;
  }
}

}  // namespace

KernelContext kernel_context;

void run_grid(const Kernel& kernel, const void* argument, unsigned block_count,
              unsigned thread_count, int device) {
  for (unsigned thread = 0; thread < thread_count; ++thread) {
    if (!fibers[thread].stack_pointer) fibers[thread] = make_fiber(run_gpu_thread);
  }
  kernel_context = {{0},    {0},     {thread_count}, {block_count}, get_warp_size(),
                    device, &kernel, argument};

  // A GPU neither reads nor changes the host thread's floating-point mode and flags.
  const unsigned host_csr = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
  const bool descending = kernel.launch_count++ % 2;
  for (unsigned index = 0; index < block_count; ++index) {
    kernel_context.block.x = get_ordered_index(index, block_count, descending);
    run_block(descending);
  }
  _mm_setcsr(host_csr);
}

void wait_at_barrier(int line) { suspend_thread({SuspendPoint::kBarrier, line, 0}); }

uint32_t shuffle_warp(uint32_t value, unsigned lane_mask, int line) {
  const unsigned lane = kernel_context.thread.x - warp.first_thread;
  uint32_t* values = warp.values[warp.buffer_index];
  values[lane] = value;
  suspend_thread({SuspendPoint::kShuffle, line, lane_mask});
  return values[lane ^ lane_mask];
}

bool vote_any(bool condition, int line) {
  const uint32_t* values = warp.values[warp.buffer_index];
  shuffle_warp(condition, 0, line);
  return std::count(values, values + kernel_context.warp_size, 1) > 0;
}

}  // namespace mock_driver
