// The simulated devices, their contexts, and each thread's current device.
#pragma once

#include <cstdint>

namespace mock_driver {

constexpr int kDeviceCount = 2;
constexpr int kNoDevice = -1;
constexpr uint64_t kDeviceBytes = uint64_t{8} << 30;
// Small, so that a grid sized by the multiprocessor count loops even over a test's small tensors.
constexpr int kMultiprocessorCount = 2;
constexpr int kMaxBlockThreads = 1024;
constexpr int kMaxMultiprocessorThreads = 2048;

// Selected by MOCK_DRIVER_MACHINE.
enum class MachineConfig { kWorking, kNoDevice, kOldDriver, kUnsupportedGpu };
MachineConfig get_machine_config();

// Selected by MOCK_DRIVER_WARP.
unsigned get_warp_size();

// Returns the number of devices in CUDA_VISIBLE_DEVICES. The devices are identical, so the ordinals
// in the list are ignored.
int get_visible_device_count();

void initialize_driver();
void require_initialized();
void require_valid_device(int device);
void copy_device_name(char* out, int capacity, int device);

// Each device has only a primary context, which is reference counted.
void retain_context(int device);
void release_context(int device);
bool has_context(int device);

// Returns the calling thread's device, or kNoDevice.
int& get_bound_device();

// Returns the calling thread's device. Faults unless that device has a live context.
int require_current_device();

}  // namespace mock_driver
