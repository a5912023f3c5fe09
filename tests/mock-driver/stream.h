// Streams: the ordering of queued work, including the legacy stream's implicit synchronization.
#pragma once

#include <memory>

#include "handles.h"
#include "queue.h"

namespace mock_driver {

struct Capture;

struct Stream {
  enum class Type { kLegacy, kBlocking, kNonBlocking };

  int device;
  Type type;
  TaskRef last_task = nullptr;
  std::shared_ptr<Capture> capture = nullptr;
  TaskRef last_captured_task = nullptr;
};

Handle create_stream(bool non_blocking);
void destroy_stream(Handle handle);

// Also accepts the null, legacy and per-thread handles, which refer to streams of the current
// device. Faults if the stream belongs to another device.
Stream& find_stream(Handle handle);

// Like `find_stream`, but fails the capture if the stream is capturing.
Stream& find_non_capturing_stream(Handle handle);

// Returns the active capture of a created stream, or null if it is not capturing or was destroyed.
Capture* find_capture(Handle handle);

// Returns whether `stream` is the legacy stream and a blocking stream of its device is capturing.
bool is_blocked_by_capture(const Stream& stream);

// Adds `work` to `stream`, or to its active capture.
TaskRef enqueue_work(Stream& stream, Work work, TaskRef extra_dependency = nullptr);

void query_stream(Handle handle);
void synchronize_stream(Handle handle);
void synchronize_device();

}  // namespace mock_driver
