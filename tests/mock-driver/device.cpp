#include "device.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "call.h"
#include "memory.h"
#include "queue.h"

namespace mock_driver {
namespace {

bool initialized = false;
uint64_t context_ref_counts[kDeviceCount];

std::string_view read_env(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace

MachineConfig get_machine_config() {
  const auto value = read_env("MOCK_DRIVER_MACHINE");
  if (value.empty()) return MachineConfig::kWorking;
  if (value == "no-device") return MachineConfig::kNoDevice;
  if (value == "old-driver") return MachineConfig::kOldDriver;
  if (value == "uncovered-gpu") return MachineConfig::kUnsupportedGpu;
  raise_fault("MOCK_DRIVER_MACHINE must be no-device, old-driver or uncovered-gpu, but is %s",
              value.data());
}

unsigned get_warp_size() {
  // Cache the parsed value: a later `setenv` may invalidate the string that `getenv` returned.
  static const unsigned warp_size = [] {
    const auto value = read_env("MOCK_DRIVER_WARP");
    if (value.empty() || value == "32") return 32u;
    if (value == "64") return 64u;
    raise_fault("MOCK_DRIVER_WARP must be 32 or 64, but is %s", value.data());
  }();
  return warp_size;
}

int get_visible_device_count() {
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!value) return kDeviceCount;
  if (*value == '\0' || *value == '-') return 0;
  return std::strchr(value, ',') ? kDeviceCount : 1;
}

void initialize_driver() {
  if (initialized) return;
  if (get_machine_config() == MachineConfig::kNoDevice || get_visible_device_count() == 0)
    reject_call(Status::kNoDevice);
  initialized = true;
}

void require_initialized() {
  if (!initialized) reject_call(Status::kNotInitialized);
}

void require_valid_device(int device) {
  require_initialized();
  if (device < 0 || device >= get_visible_device_count()) reject_call(Status::kInvalidDevice);
}

void copy_device_name(char* out, int capacity, int device) {
  require_valid_device(device);
  std::snprintf(out, capacity, "mock device %d", device);
}

void retain_context(int device) {
  require_valid_device(device);
  ++context_ref_counts[device];
  ++counts.contexts;
}

void release_context(int device) {
  require_valid_device(device);
  if (context_ref_counts[device] == 0)
    raise_fault("device %d's context is released with a reference count of 0", device);
  --counts.contexts;
  if (--context_ref_counts[device] > 0) return;
  drain_device(device);
  invalidate_device_memory(device);
}

bool has_context(int device) {
  require_valid_device(device);
  return context_ref_counts[device] > 0;
}

int& get_bound_device() {
  thread_local int device = kNoDevice;
  return device;
}

int require_current_device() {
  const int device = get_bound_device();
  if (device == kNoDevice) raise_fault("this thread has no current context");
  if (context_ref_counts[device] == 0)
    raise_fault("the current context (device %d) was destroyed", device);
  return device;
}

}  // namespace mock_driver
