// Device and pinned memory.
//
// Dereferencing a device address on the host crashes. Its upper bits are the allocation's index,
// which makes each access cheap to check. Indices are never reused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace mock_driver {

constexpr int kOffsetBits = 36;
constexpr uint64_t kDeviceAddressBase = uint64_t{1} << 62;

// NaN in every float format, and out of range as an index or a count.
constexpr int kPoison = 0xff;

struct Allocation {
  std::byte* bytes;
  uint64_t size;
  int owner;
  int accessible_device;  // `owner` while the memory is valid, otherwise kNoDevice
};
extern std::vector<Allocation>& allocations;

uint64_t allocate_device_memory(uint64_t size);
void* allocate_pinned(uint64_t size);

// Neither function waits for the device, because CUDA does not guarantee that. Queued work that
// uses the freed memory faults when it runs. As an exception, `free_device_memory` waits for graph
// launches: a library cannot observe them, so it must rely on the driver.
void free_device_memory(uint64_t address);
void free_pinned(void* pointer);

// The stages of a stream-ordered allocation, which is valid from activation until release.
uint64_t reserve_device_memory(uint64_t size);
void activate_allocation(uint64_t address);
void release_allocation(uint64_t address);

uint64_t get_free_bytes(int device);

// Makes the memory of `device` inaccessible, as destroying its context does. The memory still
// counts as leaked.
void invalidate_device_memory(int device);

inline bool is_device_address(uint64_t address) { return address >= kDeviceAddressBase; }

int get_owner_device(uint64_t address);

// Returns whether `address` is in a pinned allocation, live or freed.
bool is_pinned(uint64_t address);

std::byte* resolve_pinned_or_fault(uint64_t address, uint64_t size, int device);

// Returns a host pointer to the `size` bytes at `address`. Faults unless they lie in one live
// allocation that is pinned or belongs to `device`.
inline std::byte* resolve_address(uint64_t address, uint64_t size, int device) {
  const uint64_t index = (address - kDeviceAddressBase) >> kOffsetBits;
  const uint64_t offset = address & ((uint64_t{1} << kOffsetBits) - 1);
  if (index < allocations.size()) {
    const Allocation& allocation = allocations[index];
    if (allocation.accessible_device == device && size <= allocation.size &&
        offset <= allocation.size - size) {
      return allocation.bytes + offset;
    }
  }
  return resolve_pinned_or_fault(address, size, device);
}

}  // namespace mock_driver
