// The task queue, which runs work as late as possible.
//
// No task runs until the host waits, and then only the dependencies of that wait run. So a missing
// dependency gives a wrong result deterministically, whereas on a real GPU it is a race condition.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace mock_driver {

using Work = std::function<void()>;

struct Task;
using TaskRef = std::shared_ptr<Task>;

struct Task {
  Work work;  // empty if the task only joins dependencies or records an event
  std::vector<TaskRef> dependencies;
  uint64_t host_waits_at_creation = 0;
  int poll_count = 0;
  bool done = false;
  double finished_ms = 0;  // on a clock that advances only while work runs
};

// Null and completed entries of `dependencies` are dropped.
TaskRef make_task(Work work, std::vector<TaskRef> dependencies);

void submit_task(int device, const TaskRef& task);

// Runs `task` after its transitive dependencies. Does nothing if `task` is null.
void run_task(const TaskRef& task);

// Like `run_task`, but also counts as a host wait, which advances time for `query_task`.
void wait_for_task(const TaskRef& task);

// Rejects the current call with kNotReady unless `task` has had time to finish. Simulated time
// advances only when the host waits for any task, or polls this one repeatedly.
void query_task(const TaskRef& task);

// Simulates a long-running kernel: until it has run, host waits do not advance simulated time.
Work make_stall();

// These run the newest task first, which is the order that differs most from submission order.
void drain_device(int device);
void drain_all_devices();

}  // namespace mock_driver
