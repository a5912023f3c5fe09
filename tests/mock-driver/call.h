// The entry point of the mock driver. Exported functions go through `dispatch_call`, which takes
// the global lock, counts calls, injects failures and converts a rejection to a status code.
#pragma once

#include <functional>

#include "control.h"

namespace mock_driver {

// X(enumerator, value, name, description). The values are the same in CUDA and HIP.
#define FOR_EACH_STATUS(X)                                                                       \
  X(kSuccess, 0, "SUCCESS", "no error")                                                          \
  X(kInvalidValue, 1, "ERROR_INVALID_VALUE", "invalid argument")                                 \
  X(kOutOfMemory, 2, "ERROR_OUT_OF_MEMORY", "out of memory")                                     \
  X(kNotInitialized, 3, "ERROR_NOT_INITIALIZED", "the driver is not initialized")                \
  X(kNoDevice, 100, "ERROR_NO_DEVICE", "no device is detected")                                  \
  X(kInvalidDevice, 101, "ERROR_INVALID_DEVICE", "invalid device ordinal")                       \
  X(kInvalidImage, 200, "ERROR_INVALID_IMAGE", "the kernel image is invalid")                    \
  X(kNoBinaryForGpu, 209, "ERROR_NO_BINARY_FOR_GPU", "no kernel image for the device")           \
  X(kInvalidHandle, 400, "ERROR_INVALID_HANDLE", "invalid resource handle")                      \
  X(kIllegalState, 401, "ERROR_ILLEGAL_STATE", "not permitted in the current state")             \
  X(kNotFound, 500, "ERROR_NOT_FOUND", "named symbol not found")                                 \
  X(kNotReady, 600, "ERROR_NOT_READY", "the device is not ready")                                \
  X(kCaptureUnsupported, 900, "ERROR_STREAM_CAPTURE_UNSUPPORTED", "not permitted in a capture")  \
  X(kCaptureInvalidated, 901, "ERROR_STREAM_CAPTURE_INVALIDATED", "the capture was invalidated") \
  X(kCaptureMerge, 902, "ERROR_STREAM_CAPTURE_MERGE", "two captures would merge")                \
  X(kCaptureUnmatched, 903, "ERROR_STREAM_CAPTURE_UNMATCHED", "capture of another stream")       \
  X(kCaptureUnjoined, 904, "ERROR_STREAM_CAPTURE_UNJOINED", "the capture has unjoined work")     \
  X(kCaptureIsolation, 905, "ERROR_STREAM_CAPTURE_ISOLATION", "dependency on uncaptured work")   \
  X(kCaptureImplicit, 906, "ERROR_STREAM_CAPTURE_IMPLICIT", "implicit dependency on a capture")  \
  X(kCapturedEvent, 907, "ERROR_CAPTURED_EVENT", "the event was last recorded in a capture")     \
  X(kCaptureWrongThread, 908, "ERROR_STREAM_CAPTURE_WRONG_THREAD", "capture of another thread")  \
  X(kUnknown, 999, "ERROR_UNKNOWN", "unknown error")

#define DEFINE_ENUMERATOR(enumerator, value, ...) enumerator = value,
enum class Status { FOR_EACH_STATUS(DEFINE_ENUMERATOR) };

struct StatusText {
  const char* name;
  const char* description;
};
StatusText describe_status(Status status);

// Determines the effect of an injected failure on a call.
enum class CallKind {
  kDefault,     // The call has no effect, and returns kUnknown.
  kAllocation,  // The call has no effect, and returns kOutOfMemory.
  // The call still takes effect. A real wait or release fails only after the device has stopped, so
  // no work is left running and no resource is left to release.
  kCleanup,
  kThreadState,  // The call only reads thread-local state, and never gets an injected failure.
};

Status dispatch_call(const char* name, CallKind kind, const std::function<void()>& body);

// Returns `status` from the current call. Use it for errors that a correct program must handle.
[[noreturn]] void reject_call(Status status);

// Prints a message and aborts. Use it for bugs in the program under test: the program could ignore
// an error code, and a real GPU reports no error for many such bugs.
[[noreturn, gnu::format(printf, 1, 2)]] void raise_fault(const char* format, ...);

// Counts a wait. Returns false if `mock_driver_ignore_wait` selected it.
bool should_execute_wait();

bool is_eager_mode();

// Returns the limit on allocated bytes, summed over all devices.
uint64_t get_max_device_bytes();

extern MockDriverCounts counts;

}  // namespace mock_driver
