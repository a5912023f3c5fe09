// Stream capture and graphs, with the restrictions of the CUDA programming guide.
#pragma once

#include <thread>

#include "stream.h"

namespace mock_driver {

// The values are the same in CUDA and HIP.
enum class CaptureMode { kGlobal, kThreadLocal, kRelaxed };
enum class CaptureStatus { kNone, kActive, kInvalidated };

struct Capture {
  CaptureMode mode;
  std::thread::id thread;
  std::vector<Stream*> streams;  // the origin stream is first; empty after the capture ends
  Handle id = allocate_handle();
  std::vector<TaskRef> tasks = {};
  bool invalidated = false;
};

void begin_capture(Handle stream, CaptureMode mode);
Handle end_capture(Handle stream);
CaptureStatus get_capture_status(Handle stream);
uint64_t get_capture_id(Handle stream);  // 0 outside a capture
CaptureMode exchange_capture_mode(CaptureMode mode);

TaskRef add_to_capture(Stream& stream, Work work, TaskRef extra_dependency);

// Adds `stream` to `capture`, because it waits for an event that was recorded in `capture`.
void join_capture(Stream& stream, const std::shared_ptr<Capture>& capture);

// Invalidates `capture`, and rejects the current call with `status`.
[[noreturn]] void fail_capture(Capture& capture, Status status);

// Rejects the current call if an active capture's mode prohibits it on this thread. Required in
// each call that CUDA classifies as "potentially unsafe": allocations, frees and host waits.
void check_capture_mode();

// A graph and an executable graph have the same type here, but separate handles.
Handle instantiate_graph(Handle graph);
size_t count_graph_nodes(Handle graph);
void launch_graph(Handle graph, Handle stream);
void destroy_graph(Handle graph);

// Runs the graph launches that are queued on `device`.
void run_graph_launches(int device);

}  // namespace mock_driver
