// Lets another library queue host functions, since the mock driver cannot run its kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace mock_driver {

// Returns a host pointer to `size` bytes at device `address`, checked like a kernel's access.
using AddressResolver = std::function<std::byte*(uint64_t address, uint64_t size)>;

// Runs in stream order on the thread that waits for it, and again in each graph replay. That thread
// holds the driver's lock, so the function must not call the driver or Python. An exception from it
// is a fault.
using HostKernel = std::function<void(const AddressResolver&)>;

}  // namespace mock_driver

// Both return a CUresult.
#pragma GCC visibility push(default)
extern "C" {

// `name` appears in fault messages, and must outlive the work.
int mock_driver_launch_on_host(void* stream, const char* name, mock_driver::HostKernel kernel);

// Queues a no-op that simulates a long-running kernel: see `make_stall` in queue.h.
int mock_driver_stall(void* stream);
}
#pragma GCC visibility pop
