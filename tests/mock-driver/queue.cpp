#include "queue.h"

#include <algorithm>
#include <chrono>
#include <deque>

#include "call.h"
#include "device.h"

namespace mock_driver {
namespace {

// A real queue is bounded too. The bound limits the memory use of a program that never waits.
constexpr size_t kMaxPendingTasks = 1 << 14;

// Guarantees that a polling loop terminates.
constexpr int kPollsUntilDone = 1000;

auto* const pending_tasks = new std::deque<TaskRef>[kDeviceCount];
double clock_ms = 0;
uint64_t host_wait_count = 0;
// Each pending stall holds a reference, so the use count is 1 if there is none.
const auto& stall_token = *new std::shared_ptr<int>(new int);

void execute_task(Task& task) {
  if (task.work) {
    using Clock = std::chrono::steady_clock;
    const auto start = Clock::now();
    task.work();
    task.work = nullptr;
    clock_ms += std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  }
  task.done = true;
  task.finished_ms = clock_ms;
}

}  // namespace

TaskRef make_task(Work work, std::vector<TaskRef> dependencies) {
  const auto is_complete = [](const TaskRef& task) { return !task || task->done; };
  dependencies.erase(std::remove_if(dependencies.begin(), dependencies.end(), is_complete),
                     dependencies.end());
  return std::make_shared<Task>(Task{std::move(work), std::move(dependencies), host_wait_count});
}

void submit_task(int device, const TaskRef& task) {
  auto& queue = pending_tasks[device];
  queue.push_back(task);
  if (is_eager_mode()) run_task(task);
  if (queue.size() > kMaxPendingTasks) run_task(queue.front());
  while (!queue.empty() && queue.front()->done) queue.pop_front();
}

void run_task(const TaskRef& task) {
  if (!task) return;
  std::vector<TaskRef> stack{task};  // iterative, because chains have thousands of tasks
  while (!stack.empty()) {
    Task& current = *stack.back();
    if (current.dependencies.empty()) {
      if (!current.done) execute_task(current);
      stack.pop_back();
    } else {
      stack.push_back(std::move(current.dependencies.back()));
      current.dependencies.pop_back();
    }
  }
}

void wait_for_task(const TaskRef& task) {
  ++host_wait_count;
  run_task(task);
}

void query_task(const TaskRef& task) {
  if (!task || task->done) return;
  if (task->host_waits_at_creation == host_wait_count || stall_token.use_count() > 1) {
    if (++task->poll_count < kPollsUntilDone) reject_call(Status::kNotReady);
    ++counts.syncs;
  }
  run_task(task);
}

Work make_stall() {
  return [token = stall_token] {};
}

void drain_device(int device) {
  auto& queue = pending_tasks[device];
  for (; !queue.empty(); queue.pop_back()) run_task(queue.back());
}

void drain_all_devices() {
  for (int device = 0; device < kDeviceCount; ++device) drain_device(device);
}

}  // namespace mock_driver
