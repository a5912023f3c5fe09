#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <map>
#include <new>

#include "capture.h"
#include "device.h"

namespace mock_driver {
namespace {

constexpr size_t kGuardBytes = 256;  // also the alignment that the real allocators guarantee
constexpr std::byte kGuardValue{0xa5};

struct PinnedAllocation {
  uint64_t size;
  bool live;
};
auto& pinned_allocations = *new std::map<uint64_t, PinnedAllocation>;
uint64_t used_bytes[kDeviceCount];

uint64_t get_padded_size(uint64_t size) { return size + 2 * kGuardBytes; }

// Fills `block` with `size` poison bytes between two guard regions. Returns the poisoned region.
std::byte* poison_and_guard(void* block, uint64_t size) {
  std::byte* bytes = std::fill_n(static_cast<std::byte*>(block), kGuardBytes, kGuardValue);
  std::memset(bytes, kPoison, size);
  std::fill_n(bytes + size, kGuardBytes, kGuardValue);
  return bytes;
}

void check_guards(const std::byte* bytes, uint64_t size) {
  for (const std::byte* guard : {bytes - kGuardBytes, bytes + size}) {
    if (std::count(guard, guard + kGuardBytes, kGuardValue) != kGuardBytes) {
      raise_fault(
          "an out-of-bounds write corrupted the guard of an allocation of %" PRIu64 " bytes", size);
    }
  }
}

void count_allocation(uint64_t& live_bytes, uint64_t& peak_bytes, uint64_t size) {
  ++counts.allocations;
  live_bytes += size;
  peak_bytes = std::max(peak_bytes, live_bytes);
}

uint64_t get_base_address(uint64_t index) { return kDeviceAddressBase + (index << kOffsetBits); }

Allocation& find_allocation(uint64_t address) {
  const uint64_t index = (address - kDeviceAddressBase) >> kOffsetBits;
  if (index >= allocations.size()) {
    raise_fault("%#" PRIx64 " is neither device nor pinned memory", address);
  }
  return allocations[index];
}

auto find_pinned(uint64_t address) {
  auto next_entry = pinned_allocations.upper_bound(address);
  if (next_entry == pinned_allocations.begin()) return pinned_allocations.end();
  const auto entry = std::prev(next_entry);
  return address - entry->first <= entry->second.size ? entry : pinned_allocations.end();
}

}  // namespace

std::vector<Allocation>& allocations = *new std::vector<Allocation>;

uint64_t reserve_device_memory(uint64_t size) {
  const int device = require_current_device();
  if (size == 0) reject_call(Status::kInvalidValue);
  if (size > get_free_bytes(device)) reject_call(Status::kOutOfMemory);
  void* block = operator new(get_padded_size(size), std::align_val_t{kGuardBytes}, std::nothrow);
  if (!block) reject_call(Status::kOutOfMemory);
  used_bytes[device] += size;
  count_allocation(counts.device_bytes, counts.peak_device_bytes, size);
  allocations.push_back({poison_and_guard(block, size), size, device, kNoDevice});
  return get_base_address(allocations.size() - 1);
}

uint64_t get_free_bytes(int device) {
  return std::min(kDeviceBytes - used_bytes[device], get_max_device_bytes() - counts.device_bytes);
}

void activate_allocation(uint64_t address) {
  Allocation& allocation = find_allocation(address);
  allocation.accessible_device = allocation.owner;
}

uint64_t allocate_device_memory(uint64_t size) {
  check_capture_mode();
  const uint64_t address = reserve_device_memory(size);
  activate_allocation(address);
  return address;
}

void release_allocation(uint64_t address) {
  Allocation& allocation = find_allocation(address);
  if (allocation.accessible_device == kNoDevice ||
      address != get_base_address(&allocation - allocations.data())) {
    raise_fault("%#" PRIx64 " is freed, but is not the start of a live allocation", address);
  }
  check_guards(allocation.bytes, allocation.size);
  operator delete(allocation.bytes - kGuardBytes, std::align_val_t{kGuardBytes});
  allocation.bytes = nullptr;
  allocation.accessible_device = kNoDevice;
  used_bytes[allocation.owner] -= allocation.size;
  counts.device_bytes -= allocation.size;
}

void free_device_memory(uint64_t address) {
  require_current_device();
  check_capture_mode();
  if (address == 0) return;
  ++counts.syncs;
  run_graph_launches(get_owner_device(address));
  release_allocation(address);
}

void invalidate_device_memory(int device) {
  for (Allocation& allocation : allocations) {
    if (allocation.owner == device) allocation.accessible_device = kNoDevice;
  }
}

void* allocate_pinned(uint64_t size) {
  require_current_device();
  check_capture_mode();
  if (size == 0) return nullptr;
  if (size > kDeviceBytes) reject_call(Status::kOutOfMemory);
  void* block = mmap(nullptr, get_padded_size(size), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) reject_call(Status::kOutOfMemory);
  count_allocation(counts.pinned_bytes, counts.peak_pinned_bytes, size);
  std::byte* bytes = poison_and_guard(block, size);
  pinned_allocations[reinterpret_cast<uint64_t>(bytes)] = {size, true};
  return bytes;
}

void free_pinned(void* pointer) {
  require_current_device();
  check_capture_mode();
  if (!pointer) return;
  const auto entry = pinned_allocations.find(reinterpret_cast<uint64_t>(pointer));
  const bool live = entry != pinned_allocations.end() && entry->second.live;
  if (!live) raise_fault("%p is not live pinned memory", pointer);
  auto* bytes = static_cast<std::byte*>(pointer);
  const uint64_t size = entry->second.size;
  check_guards(bytes, size);
  // Discard the pages but keep the range reserved, so a use after free cannot hit a new allocation.
  mmap(bytes - kGuardBytes, get_padded_size(size), PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
  entry->second.live = false;
  counts.pinned_bytes -= size;
}

int get_owner_device(uint64_t address) { return find_allocation(address).owner; }

bool is_pinned(uint64_t address) { return find_pinned(address) != pinned_allocations.end(); }

std::byte* resolve_pinned_or_fault(uint64_t address, uint64_t size, int device) {
  uint64_t start, capacity;
  if (const auto entry = find_pinned(address); entry != pinned_allocations.end()) {
    if (!entry->second.live) raise_fault("queued work uses pinned memory that has been freed");
    start = entry->first;
    capacity = entry->second.size;
    if (size <= start + capacity - address) return reinterpret_cast<std::byte*>(address);
  } else {
    const Allocation& allocation = find_allocation(address);
    if (allocation.owner != device) {
      raise_fault("device %d uses memory of device %d", device, allocation.owner);
    }
    if (!allocation.bytes) raise_fault("queued work uses device memory that has been freed");
    if (allocation.accessible_device == kNoDevice) {
      raise_fault(
          "memory is used before its stream has allocated it, or after its context was destroyed");
    }
    start = get_base_address(&allocation - allocations.data());
    capacity = allocation.size;
  }
  raise_fault("an access of %" PRIu64 " bytes at offset %" PRIu64
              " overruns an allocation of %" PRIu64,
              size, address - start, capacity);
}

}  // namespace mock_driver
