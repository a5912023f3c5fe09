#include "call.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "queue.h"

namespace mock_driver {
namespace {

struct InjectionConfig {
  uint64_t first_failing_call = 1;
  uint64_t last_failing_call = 0;
  std::optional<uint64_t> allocations_until_failure;
  uint64_t max_device_bytes = UINT64_MAX;
  std::optional<uint64_t> ignored_wait_index;
  bool eager = false;
  const char* last_injected_call = nullptr;
};

std::mutex mutex;
InjectionConfig injection;
const char* current_call = "";

bool should_fail_call(uint64_t index, CallKind kind) {
  auto& remaining = injection.allocations_until_failure;
  if (kind == CallKind::kAllocation && remaining && (*remaining)-- == 0) return true;
  return injection.first_failing_call <= index && index <= injection.last_failing_call;
}

void record_injected_call() {
  if (!injection.last_injected_call) injection.last_injected_call = current_call;
}

// Work that was never waited for can use freed memory, which is detected only when it runs.
void drain_at_exit() {
  std::lock_guard lock(mutex);
  current_call = "exit";
  drain_all_devices();
}

}  // namespace

MockDriverCounts counts;

Status dispatch_call(const char* name, CallKind kind, const std::function<void()>& body) {
  std::lock_guard lock(mutex);
  [[maybe_unused]] static const int registered = std::atexit(drain_at_exit);
  current_call = name;
  const bool inject_failure =
      kind != CallKind::kThreadState && should_fail_call(counts.calls++, kind);
  try {
    if (!inject_failure || kind == CallKind::kCleanup) body();
  } catch (Status status) {
    if (!inject_failure) return status;
  }
  if (!inject_failure) return Status::kSuccess;
  record_injected_call();
  return kind == CallKind::kAllocation ? Status::kOutOfMemory : Status::kUnknown;
}

void reject_call(Status status) { throw status; }

void raise_fault(const char* format, ...) {
  std::fprintf(stderr, "mock driver: fault during %s: ", current_call);
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::fputc('\n', stderr);
  std::abort();
}

bool should_execute_wait() {
  if (injection.ignored_wait_index != counts.waits++) return true;
  record_injected_call();
  return false;
}

bool is_eager_mode() { return injection.eager; }

uint64_t get_max_device_bytes() { return injection.max_device_bytes; }

StatusText describe_status(Status status) {
#define DESCRIBE(enumerator, value, name, description) \
  if (status == Status::enumerator) return {"CUDA_" name, description};
  FOR_EACH_STATUS(DESCRIBE)
  return describe_status(Status::kUnknown);
}

}  // namespace mock_driver

using namespace mock_driver;

void mock_driver_counts(MockDriverCounts* out) {
  std::lock_guard lock(mutex);
  *out = counts;
}

void mock_driver_reset() {
  std::lock_guard lock(mutex);
  injection = {};
  counts.calls = counts.launches = counts.syncs = counts.waits = counts.allocations = 0;
  counts.uploads = counts.uploaded_bytes = counts.downloads = counts.downloaded_bytes = 0;
  counts.pageable_copies = 0;
  counts.peak_device_bytes = counts.device_bytes;
  counts.peak_pinned_bytes = counts.pinned_bytes;
}

void mock_driver_fail_calls(uint64_t first, uint64_t last) {
  std::lock_guard lock(mutex);
  injection.first_failing_call = first;
  injection.last_failing_call = last;
}

void mock_driver_fail_allocation(uint64_t index) {
  std::lock_guard lock(mutex);
  injection.allocations_until_failure = index;
}

void mock_driver_fill_devices() {
  std::lock_guard lock(mutex);
  injection.max_device_bytes = counts.device_bytes;
}

void mock_driver_ignore_wait(uint64_t index) {
  std::lock_guard lock(mutex);
  injection.ignored_wait_index = index;
}

void mock_driver_run_eagerly() {
  std::lock_guard lock(mutex);
  injection.eager = true;
}

const char* mock_driver_last_injected_call() {
  std::lock_guard lock(mutex);
  return injection.last_injected_call;
}

void mock_driver_drain() {
  std::lock_guard lock(mutex);
  current_call = "mock_driver_drain";
  drain_all_devices();
}
