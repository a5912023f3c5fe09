// The test control interface of the mock driver. tests/driver/fixture/mock_driver.rs and
// adapters/torch/tests/mock_driver.py mirror these declarations.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

struct MockDriverCounts {
  // Since the last mock_driver_reset.
  uint64_t calls;        // calls to driver functions that can fail
  uint64_t launches;     // kernel launches, captured or queued
  uint64_t syncs;        // calls that block the host on device progress
  uint64_t waits;        // synchronize calls and stream-wait-event calls
  uint64_t allocations;  // memory allocations, and stream and event creations
  uint64_t uploads;      // host-to-device copies
  uint64_t uploaded_bytes;
  uint64_t downloads;  // device-to-host copies
  uint64_t downloaded_bytes;
  uint64_t pageable_copies;  // copies of pageable memory, which can block in a real driver
  uint64_t peak_device_bytes;
  uint64_t peak_pinned_bytes;

  // Live resources.
  uint64_t device_bytes;
  uint64_t pinned_bytes;
  uint64_t streams;
  uint64_t events;
  uint64_t modules;
  uint64_t contexts;  // references to primary contexts
};

void mock_driver_counts(MockDriverCounts* out);

// Zeroes the counters, sets the peaks to the current usage, and undoes the functions below.
void mock_driver_reset();

// Fails the calls with indices `first` to `last` inclusive, counted from the last reset.
void mock_driver_fail_calls(uint64_t first, uint64_t last);

// Fails the allocating call with this `index`. Index 0 is the next allocating call.
void mock_driver_fail_allocation(uint64_t index);

// Limits total device memory to the current usage, so only memory freed later can be allocated.
void mock_driver_fill_devices();

// Turns the wait with this `index` into a no-op, as if the program had omitted it.
void mock_driver_ignore_wait(uint64_t index);

// Runs work as soon as it is queued. The default is to run it as late as possible.
void mock_driver_run_eagerly();

// Returns the name of the first call that was failed or ignored since the last reset, or null.
const char* mock_driver_last_injected_call();

// Runs all queued work, without counting as a call.
void mock_driver_drain();
}
#pragma GCC visibility pop
