#include "event.h"

#include "capture.h"
#include "device.h"
#include "stream.h"

namespace mock_driver {
namespace {

struct Event {
  int device;
  bool timing_enabled;
  TaskRef recorded_task = nullptr;
  std::shared_ptr<Capture> capture = nullptr;  // the capture that contains the last record, if any
  Handle last_stream = nullptr;
};

HandleTable<Event> events("event");

Event& find_event_for_host_wait(Handle handle) {
  Event& event = events[handle];
  if (event.capture) fail_capture(*event.capture, Status::kCapturedEvent);
  check_capture_mode();
  return event;
}

}  // namespace

Handle create_event(bool timing_enabled) {
  const int device = require_current_device();
  ++counts.allocations;
  ++counts.events;
  return events.add({device, timing_enabled});
}

void destroy_event(Handle event) {
  events.remove(event);
  --counts.events;
}

void record_event(Handle event_handle, Handle stream_handle) {
  Event& event = events[event_handle];
  Stream& stream = find_stream(stream_handle);
  if (event.device != stream.device) {
    raise_fault("an event of device %d is recorded on a stream of device %d", event.device,
                stream.device);
  }
  event.recorded_task = enqueue_work(stream, nullptr);
  event.capture = stream.capture;
  event.last_stream = stream_handle;
}

void make_stream_wait(Handle stream_handle, Handle event_handle) {
  const Event& event = events[event_handle];
  Stream& stream = find_stream(stream_handle);
  if (!should_execute_wait() || !event.recorded_task) return;
  if (event.capture) {
    join_capture(stream, event.capture);
  } else if (stream.capture) {
    fail_capture(*stream.capture, Status::kCaptureIsolation);
  }
  enqueue_work(stream, nullptr, event.recorded_task);
}

void query_event(Handle handle) { query_task(find_event_for_host_wait(handle).recorded_task); }

void synchronize_event(Handle handle) {
  const Event& event = find_event_for_host_wait(handle);
  // Waiting for a completed event does not block.
  const bool blocks = event.recorded_task && !event.recorded_task->done;
  counts.syncs += blocks;
  if (should_execute_wait() && blocks) wait_for_task(event.recorded_task);
}

void check_hip_host_wait(Handle event) {
  Capture* capture = find_capture(events[event].last_stream);
  if (capture) fail_capture(*capture, Status::kCapturedEvent);
}

void check_hip_stream_wait(Handle handle) {
  const Event& event = events[handle];
  if (!event.capture && find_capture(event.last_stream)) reject_call(Status::kCaptureIsolation);
}

float get_elapsed_ms(Handle start, Handle end) {
  const auto get_timestamp_ms = [](Handle handle) {
    const Event& event = find_event_for_host_wait(handle);
    if (!event.timing_enabled || !event.recorded_task) reject_call(Status::kInvalidHandle);
    if (!event.recorded_task->done) reject_call(Status::kNotReady);
    return event.recorded_task->finished_ms;
  };
  return static_cast<float>(get_timestamp_ms(end) - get_timestamp_ms(start));
}

}  // namespace mock_driver
