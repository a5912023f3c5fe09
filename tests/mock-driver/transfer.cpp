#include "transfer.h"

#include <cinttypes>
#include <cstring>

#include "capture.h"
#include "memory.h"

namespace mock_driver {
namespace {

// With unified addressing, a pinned host address is also valid on every device.
void require_device_accessible(uint64_t address) {
  if (!is_device_address(address) && !is_pinned(address)) {
    raise_fault("expected a device or pinned address, but %#" PRIx64 " is pageable", address);
  }
}

// Returns whether `pointer` is pageable. If so, counts the copy, or rejects it during a capture
// because a graph could not safely replay it.
bool check_pageable_copy(const void* pointer, Stream& stream) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  if (is_device_address(address)) {
    raise_fault("expected a host address, but %p is a device address", pointer);
  }
  if (is_pinned(address)) return false;
  if (stream.capture) fail_capture(*stream.capture, Status::kCaptureUnsupported);
  ++counts.pageable_copies;
  return true;
}

void enqueue_copy(Stream& stream, uint64_t dst, uint64_t src, uint64_t size) {
  enqueue_work(stream, [=, device = stream.device] {
    std::memmove(resolve_address(dst, size, device), resolve_address(src, size, device), size);
  });
}

}  // namespace

void copy_host_to_device(uint64_t dst, const void* src, uint64_t size, Handle handle) {
  Stream& stream = find_stream(handle);
  if (size == 0) return;
  require_device_accessible(dst);
  ++counts.uploads;
  counts.uploaded_bytes += size;
  if (!check_pageable_copy(src, stream)) {
    return enqueue_copy(stream, dst, reinterpret_cast<uint64_t>(src), size);
  }
  const auto* bytes = static_cast<const std::byte*>(src);
  enqueue_work(stream, [dst, staged = std::vector(bytes, bytes + size), device = stream.device] {
    std::memcpy(resolve_address(dst, staged.size(), device), staged.data(), staged.size());
  });
}

void copy_device_to_host(void* dst, uint64_t src, uint64_t size, Handle handle) {
  Stream& stream = find_stream(handle);
  if (size == 0) return;
  require_device_accessible(src);
  ++counts.downloads;
  counts.downloaded_bytes += size;
  if (!check_pageable_copy(dst, stream)) {
    return enqueue_copy(stream, reinterpret_cast<uint64_t>(dst), src, size);
  }
  ++counts.syncs;
  wait_for_task(enqueue_work(
      stream, [&] { std::memcpy(dst, resolve_address(src, size, stream.device), size); }));
}

void copy_within_device(uint64_t dst, uint64_t src, uint64_t size, Handle handle) {
  Stream& stream = find_stream(handle);
  if (size == 0) return;
  require_device_accessible(dst);
  require_device_accessible(src);
  enqueue_copy(stream, dst, src, size);
}

void copy_between_devices(uint64_t dst, int dst_device, uint64_t src, int src_device, uint64_t size,
                          Handle handle) {
  enqueue_work(find_stream(handle), [=] {
    std::memcpy(resolve_address(dst, size, dst_device), resolve_address(src, size, src_device),
                size);
  });
}

void fill_memory(uint64_t dst, uint8_t value, uint64_t size, Handle handle) {
  Stream& stream = find_stream(handle);
  if (size == 0) return;
  require_device_accessible(dst);
  enqueue_work(stream, [=, device = stream.device] {
    std::memset(resolve_address(dst, size, device), value, size);
  });
}

// Graph memory nodes are not implemented, so a capture rejects both functions.
uint64_t allocate_in_stream(uint64_t size, Handle handle) {
  Stream& stream = find_non_capturing_stream(handle);
  if (size == 0) return 0;
  const uint64_t address = reserve_device_memory(size);
  enqueue_work(stream, [address] { activate_allocation(address); });
  return address;
}

void free_in_stream(uint64_t address, Handle handle) {
  Stream& stream = find_non_capturing_stream(handle);
  if (address != 0) enqueue_work(stream, [address] { release_allocation(address); });
}

}  // namespace mock_driver
