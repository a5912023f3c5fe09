#include "stream.h"

#include "capture.h"
#include "device.h"

namespace mock_driver {
namespace {

// The values are the same in CUDA and HIP. The null handle also refers to the legacy stream.
constexpr uintptr_t kLegacyHandle = 1;
constexpr uintptr_t kPerThreadHandle = 2;

HandleTable<Stream> streams("stream");

Stream& get_or_create_stream(Handle& handle, int device, Stream::Type type) {
  if (!handle) handle = streams.add({device, type});
  return streams[handle];
}

Stream& get_legacy_stream(int device) {
  static Handle handles[kDeviceCount];
  return get_or_create_stream(handles[device], device, Stream::Type::kLegacy);
}

Stream& get_per_thread_stream(int device) {
  thread_local Handle handles[kDeviceCount];
  return get_or_create_stream(handles[device], device, Stream::Type::kBlocking);
}

// The legacy stream and the blocking streams of its device synchronize with each other.
std::vector<Stream*> get_implicit_dependencies(const Stream& stream) {
  if (stream.type == Stream::Type::kNonBlocking) return {};
  if (stream.type == Stream::Type::kBlocking) return {&get_legacy_stream(stream.device)};
  std::vector<Stream*> dependencies;
  for (auto& [handle, candidate] : streams) {
    if (candidate.device == stream.device && candidate.type == Stream::Type::kBlocking) {
      dependencies.push_back(&candidate);
    }
  }
  return dependencies;
}

Stream& find_stream_for_host_wait(Handle handle) {
  Stream& stream = find_non_capturing_stream(handle);
  check_capture_mode();
  return stream;
}

}  // namespace

Handle create_stream(bool non_blocking) {
  const int device = require_current_device();
  ++counts.allocations;
  ++counts.streams;
  return streams.add({device, non_blocking ? Stream::Type::kNonBlocking : Stream::Type::kBlocking});
}

void destroy_stream(Handle handle) {
  const Stream& stream = streams[handle];
  if (stream.capture) raise_fault("a stream is destroyed during its capture");
  // Its queued work still runs, and the legacy stream must still wait for that work.
  if (stream.type == Stream::Type::kBlocking) {
    Stream& legacy = get_legacy_stream(stream.device);
    legacy.last_task = make_task(nullptr, {legacy.last_task, stream.last_task});
  }
  streams.remove(handle);
  --counts.streams;
}

Stream& find_stream(Handle handle) {
  const int device = require_current_device();
  const auto value = reinterpret_cast<uintptr_t>(handle);
  if (value <= kLegacyHandle) return get_legacy_stream(device);
  if (value == kPerThreadHandle) return get_per_thread_stream(device);
  Stream& stream = streams[handle];
  if (stream.device != device) {
    raise_fault("a stream of device %d is used while device %d is current", stream.device, device);
  }
  return stream;
}

Stream& find_non_capturing_stream(Handle handle) {
  Stream& stream = find_stream(handle);
  if (stream.capture) fail_capture(*stream.capture, Status::kCaptureUnsupported);
  return stream;
}

Capture* find_capture(Handle handle) {
  for (auto& [candidate_handle, stream] : streams) {
    if (candidate_handle == handle) return stream.capture.get();
  }
  return nullptr;
}

bool is_blocked_by_capture(const Stream& stream) {
  for (const Stream* dependency : get_implicit_dependencies(stream)) {
    if (dependency->capture) return true;
  }
  return false;
}

TaskRef enqueue_work(Stream& stream, Work work, TaskRef extra_dependency) {
  if (stream.capture) return add_to_capture(stream, std::move(work), std::move(extra_dependency));
  std::vector<TaskRef> dependencies{std::move(extra_dependency), stream.last_task};
  for (const Stream* dependency : get_implicit_dependencies(stream)) {
    if (dependency->capture) fail_capture(*dependency->capture, Status::kCaptureImplicit);
    dependencies.push_back(dependency->last_task);
  }
  stream.last_task = make_task(std::move(work), std::move(dependencies));
  submit_task(stream.device, stream.last_task);
  return stream.last_task;
}

void query_stream(Handle handle) { query_task(find_stream_for_host_wait(handle).last_task); }

void synchronize_stream(Handle handle) {
  Stream& stream = find_stream_for_host_wait(handle);
  ++counts.syncs;
  if (should_execute_wait()) wait_for_task(enqueue_work(stream, nullptr));
}

void synchronize_device() {
  const int device = require_current_device();
  // Unlike other waits, this one includes capturing streams, so no capture mode allows it.
  for (auto& [handle, stream] : streams) {
    if (stream.device == device && stream.capture) {
      fail_capture(*stream.capture, Status::kCaptureUnsupported);
    }
  }
  ++counts.syncs;
  if (should_execute_wait()) drain_device(device);
}

}  // namespace mock_driver
