// Stream-ordered memory operations.
#pragma once

#include <cstdint>

#include "handles.h"

namespace mock_driver {

// Pinned memory is accessed when the copy runs, which may be long after the call. A pageable `src`
// is read before the call returns, and a pageable `dst` makes the call wait for the stream.
void copy_host_to_device(uint64_t dst, const void* src, uint64_t size, Handle stream);
void copy_device_to_host(void* dst, uint64_t src, uint64_t size, Handle stream);

void copy_within_device(uint64_t dst, uint64_t src, uint64_t size, Handle stream);
void copy_between_devices(uint64_t dst, int dst_device, uint64_t src, int src_device, uint64_t size,
                          Handle stream);
void fill_memory(uint64_t dst, uint8_t value, uint64_t size, Handle stream);

uint64_t allocate_in_stream(uint64_t size, Handle stream);
void free_in_stream(uint64_t address, Handle stream);

}  // namespace mock_driver
