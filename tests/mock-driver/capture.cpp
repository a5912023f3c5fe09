#include "capture.h"

#include <deque>
#include <set>

#include "device.h"

namespace mock_driver {
namespace {

struct Graph {
  int device;
  std::shared_ptr<const std::vector<Work>> nodes;  // in capture order
};

HandleTable<Graph> graphs("graph");
auto& active_captures = *new std::set<std::shared_ptr<Capture>>;
auto* const graph_launches = new std::deque<TaskRef>[kDeviceCount];
thread_local CaptureMode thread_mode = CaptureMode::kGlobal;

bool restricts_current_thread(const Capture& capture) {
  if (thread_mode == CaptureMode::kRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) return capture.mode != CaptureMode::kRelaxed;
  return thread_mode == CaptureMode::kGlobal && capture.mode == CaptureMode::kGlobal;
}

// Returns whether `last_task` depends, directly or transitively, on all captured work.
bool is_all_work_joined(const Capture& capture, const TaskRef& last_task) {
  std::set<TaskRef> joined{last_task};
  for (auto task = capture.tasks.rbegin(); task != capture.tasks.rend(); ++task) {
    if (joined.count(*task)) {
      joined.insert((*task)->dependencies.begin(), (*task)->dependencies.end());
    } else if ((*task)->work) {
      return false;
    }
  }
  return true;
}

}  // namespace

void begin_capture(Handle handle, CaptureMode mode) {
  Stream& stream = find_stream(handle);
  if (stream.type == Stream::Type::kLegacy) reject_call(Status::kCaptureUnsupported);
  if (stream.capture) reject_call(Status::kIllegalState);
  stream.capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id(), {&stream}});
  active_captures.insert(stream.capture);
}

Handle end_capture(Handle handle) {
  Stream& origin = find_stream(handle);
  const std::shared_ptr<Capture> capture = origin.capture;
  if (!capture) reject_call(Status::kIllegalState);
  if (capture->streams.front() != &origin) fail_capture(*capture, Status::kCaptureUnmatched);
  if (capture->mode != CaptureMode::kRelaxed && capture->thread != std::this_thread::get_id()) {
    fail_capture(*capture, Status::kCaptureWrongThread);
  }

  const bool joined = is_all_work_joined(*capture, origin.last_captured_task);
  for (Stream* stream : std::exchange(capture->streams, {})) {
    stream->capture = nullptr;
    stream->last_captured_task = nullptr;
  }
  active_captures.erase(capture);
  if (capture->invalidated) reject_call(Status::kCaptureInvalidated);
  if (!joined) reject_call(Status::kCaptureUnjoined);

  auto nodes = std::make_shared<std::vector<Work>>();
  for (const TaskRef& task : capture->tasks) {
    if (task->work) nodes->push_back(std::move(task->work));
  }
  return graphs.add({origin.device, nodes});
}

CaptureStatus get_capture_status(Handle handle) {
  const Stream& stream = find_stream(handle);
  if (is_blocked_by_capture(stream)) reject_call(Status::kCaptureImplicit);
  if (!stream.capture) return CaptureStatus::kNone;
  return stream.capture->invalidated ? CaptureStatus::kInvalidated : CaptureStatus::kActive;
}

uint64_t get_capture_id(Handle handle) {
  const Stream& stream = find_stream(handle);
  return stream.capture ? reinterpret_cast<uint64_t>(stream.capture->id) : 0;
}

CaptureMode exchange_capture_mode(CaptureMode mode) { return std::exchange(thread_mode, mode); }

TaskRef add_to_capture(Stream& stream, Work work, TaskRef extra_dependency) {
  if (stream.capture->invalidated) reject_call(Status::kCaptureInvalidated);
  stream.last_captured_task =
      make_task(std::move(work), {stream.last_captured_task, std::move(extra_dependency)});
  return stream.capture->tasks.emplace_back(stream.last_captured_task);
}

void join_capture(Stream& stream, const std::shared_ptr<Capture>& capture) {
  if (stream.capture == capture) return;
  if (capture->streams.empty()) reject_call(Status::kCapturedEvent);
  if (stream.capture) fail_capture(*stream.capture, Status::kCaptureMerge);
  if (stream.type == Stream::Type::kLegacy) fail_capture(*capture, Status::kCaptureImplicit);
  stream.capture = capture;
  capture->streams.push_back(&stream);
}

void fail_capture(Capture& capture, Status status) {
  capture.invalidated = true;
  reject_call(status);
}

void check_capture_mode() {
  for (const auto& capture : active_captures) {
    if (restricts_current_thread(*capture)) fail_capture(*capture, Status::kCaptureUnsupported);
  }
}

Handle instantiate_graph(Handle graph) { return graphs.add(graphs[graph]); }

size_t count_graph_nodes(Handle graph) { return graphs[graph].nodes->size(); }

void launch_graph(Handle graph_handle, Handle stream_handle) {
  const Graph& graph = graphs[graph_handle];
  Stream& stream = find_stream(stream_handle);
  if (graph.device != stream.device) {
    raise_fault("a graph of device %d is launched on a stream of device %d", graph.device,
                stream.device);
  }
  if (stream.capture) fail_capture(*stream.capture, Status::kCaptureUnsupported);
  auto& queued = graph_launches[graph.device];
  while (!queued.empty() && queued.front()->done) queued.pop_front();
  queued.push_back(enqueue_work(stream, [nodes = graph.nodes] {
    for (const Work& node : *nodes) node();
  }));
}

void run_graph_launches(int device) {
  for (const TaskRef& task : std::exchange(graph_launches[device], {})) run_task(task);
}

void destroy_graph(Handle graph) { graphs.remove(graph); }

}  // namespace mock_driver
