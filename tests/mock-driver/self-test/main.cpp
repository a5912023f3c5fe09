// Checks that the mock driver detects the bugs that README.md lists. Each case runs in a child
// process. A mock driver that missed these bugs would let incorrect code pass the other GPU tests.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include "capture.h"
#include "device.h"
#include "event.h"
#include "memory.h"
#include "module.h"
#include "transfer.h"

using namespace mock_driver;

#define EXPECT(condition) \
  if (!(condition)) raise_fault("line %d: expected %s", __LINE__, #condition)
#define EXPECT_STATUS(status, ...) \
  EXPECT(dispatch_call("test", CallKind::kDefault, [&] { __VA_ARGS__; }) == Status::status)

namespace {

constexpr uint32_t kPoisoned = 0xffffffff;
const Handle kLegacyStream = nullptr;
const Handle kPerThreadStream = reinterpret_cast<Handle>(2);

// The fixture of every case.
uint64_t device_word;
Handle stream, other_stream, event;

void queue_kernel(const char* kernel, uint64_t out) {
  void* parameters[] = {&out};
  const Handle function = find_function(load_module("image", {"image"}), kernel);
  launch_kernel({function, {1}, {128}, 0, stream, parameters, nullptr, nullptr});
}

uint32_t read_word(Handle read_stream) {
  uint32_t value;
  copy_device_to_host(&value, device_word, sizeof value, read_stream);
  return value;
}

uint32_t run_kernel(const char* kernel, uint64_t out = device_word) {
  queue_kernel(kernel, out);
  return read_word(stream);
}

uint32_t* allocate_pinned_word() { return static_cast<uint32_t*>(allocate_pinned(4)); }

struct TestCase {
  const char* name;
  const char* expected_fault;  // a substring of the message, or null if the case must exit normally
  void (*run)();
};

// clang-format off
const TestCase kTestCases[] = {
    {"new memory is poisoned", nullptr, [] {
       EXPECT(read_word(stream) == kPoisoned && *allocate_pinned_word() == kPoisoned);
     }},
    {"a shuffle spans the warp", nullptr, [] {
       EXPECT(run_kernel("warp_sum") == get_warp_size() * (get_warp_size() - 1) / 2);
     }},
    {"a missing barrier gives a wrong result", nullptr, [] {
       EXPECT(run_kernel("broadcast_value<true>") == 7);
       EXPECT(run_kernel("broadcast_value<false>") == kPoisoned);
     }},
    {"a divergent shuffle", "is at a shuffle", [] { run_kernel("divergent_shuffle"); }},
    {"a divergent barrier", "is at a barrier", [] { run_kernel("divergent_barrier"); }},
    {"an out-of-bounds access", "overruns", [] { run_kernel("store_word", device_word + 4); }},
    {"a misaligned access", "not aligned", [] {
       run_kernel("store_word", allocate_device_memory(8) + 2);
     }},
    {"a kernel given pageable memory", "neither device nor pinned", [] {
       run_kernel("store_word", reinterpret_cast<uint64_t>(&device_word));
     }},
    {"the host writes past pinned memory", "out-of-bounds write", [] {
       uint32_t* host = allocate_pinned_word();
       host[1] = 0;
       free_pinned(host);
     }},
    {"device memory freed while a kernel is queued", "has been freed", [] {
       queue_kernel("store_word", device_word);
       free_device_memory(device_word);
     }},
    {"a module unloaded while its kernel is queued", "not a live module", [] {
       void* parameters[] = {&device_word};
       const Handle module = load_module("image", {"image"});
       const Handle function = find_function(module, "store_word");
       launch_kernel({function, {1}, {128}, 0, stream, parameters, nullptr, nullptr});
       unload_module(module);
     }},
    {"pinned memory freed while a copy is queued", "has been freed", [] {
       uint32_t* host = allocate_pinned_word();
       copy_host_to_device(device_word, host, 4, stream);
       free_pinned(host);
     }},
    {"memory used before its stream allocates it", "before its stream", [] {
       run_kernel("store_word", allocate_in_stream(4, other_stream));
     }},
    {"memory of another device", "uses memory of device 0", [] {
       retain_context(get_bound_device() = 1);
       read_word(kLegacyStream);
     }},
    {"a stream of another device", "while device 1 is current", [] {
       retain_context(get_bound_device() = 1);
       read_word(stream);
     }},
    {"a thread with no context", "no current context", [] {
       std::thread(allocate_pinned_word).join();
     }},
    {"a destroyed event", "not a live event", [] {
       destroy_event(event);
       record_event(event, stream);
     }},
    {"work runs only when something waits for it", nullptr, [] {
       fill_memory(device_word, 0, 4, stream);
       record_event(event, stream);
       EXPECT_STATUS(kNotReady, query_event(event));
       EXPECT(read_word(other_stream) == kPoisoned && read_word(kLegacyStream) == kPoisoned);
       make_stream_wait(other_stream, event);
       EXPECT(read_word(other_stream) == 0);
     }},
    {"a query reports completion after any host wait", nullptr, [] {
       fill_memory(device_word, 0, 4, stream);
       EXPECT_STATUS(kNotReady, query_stream(stream));
       synchronize_stream(other_stream);
       EXPECT(read_word(other_stream) == kPoisoned);
       EXPECT_STATUS(kSuccess, query_stream(stream));
       EXPECT(read_word(other_stream) == 0);
     }},
    {"a stall stays pending across waits for other work", nullptr, [] {
       enqueue_work(find_stream(stream), make_stall());
       synchronize_stream(other_stream);
       EXPECT_STATUS(kNotReady, query_stream(stream));
     }},
    {"the legacy and per-thread streams wait for each other", nullptr, [] {
       fill_memory(device_word, 0, 4, kPerThreadStream);
       EXPECT(read_word(kLegacyStream) == 0);
       fill_memory(device_word, 1, 4, kLegacyStream);
       EXPECT(read_word(kPerThreadStream) == 0x01010101);
     }},
    {"pinned memory is read asynchronously, pageable memory synchronously", nullptr, [] {
       uint32_t pageable;
       for (uint32_t* host : {allocate_pinned_word(), &pageable}) {
         copy_host_to_device(device_word, &(*host = 1), 4, stream);
         *host = 2;
         EXPECT(read_word(stream) == (host == &pageable ? 1 : 2));
       }
     }},
    {"captured work runs only in a replay", nullptr, [] {
       begin_capture(stream, CaptureMode::kGlobal);
       fill_memory(device_word, 0, 4, stream);
       const Handle graph = end_capture(stream);
       EXPECT(read_word(stream) == kPoisoned);
       launch_graph(graph, stream);
       EXPECT(read_word(stream) == 0);
     }},
    {"allocation during a capture requires the relaxed mode", nullptr, [] {
       begin_capture(stream, CaptureMode::kGlobal);
       exchange_capture_mode(CaptureMode::kRelaxed);
       EXPECT_STATUS(kSuccess, allocate_device_memory(4));
       exchange_capture_mode(CaptureMode::kGlobal);
       EXPECT_STATUS(kCaptureUnsupported, allocate_device_memory(4));
       EXPECT_STATUS(kCaptureInvalidated, end_capture(stream));
     }},
    {"a wait across the capture boundary is rejected", nullptr, [] {
       record_event(event, other_stream);
       begin_capture(stream, CaptureMode::kRelaxed);
       const Handle captured_event = create_event(false);
       record_event(captured_event, stream);
       EXPECT_STATUS(kCaptureIsolation, make_stream_wait(stream, event));
       EXPECT_STATUS(kCapturedEvent, query_event(captured_event));
       EXPECT_STATUS(kCaptureUnsupported, synchronize_stream(stream));
       EXPECT_STATUS(kCaptureUnsupported, synchronize_device());
     }},
    {"HIP rejects a wait for an event whose stream is capturing", nullptr, [] {
       record_event(event, stream);
       begin_capture(stream, CaptureMode::kRelaxed);
       EXPECT_STATUS(kCaptureIsolation, check_hip_stream_wait(event));
       EXPECT_STATUS(kCapturedEvent, check_hip_host_wait(event));
       EXPECT_STATUS(kCaptureInvalidated, end_capture(stream));
     }},
    {"a capture must join its forked streams", nullptr, [] {
       begin_capture(stream, CaptureMode::kGlobal);
       record_event(event, stream);
       make_stream_wait(other_stream, event);
       fill_memory(device_word, 0, 4, other_stream);
       EXPECT_STATUS(kCaptureUnjoined, end_capture(stream));
     }},
};
// clang-format on

[[noreturn]] void run_case(const TestCase& test) {
  dispatch_call("setup", CallKind::kDefault, initialize_driver);
  retain_context(get_bound_device() = 0);
  device_word = allocate_device_memory(4);
  stream = create_stream(true);
  other_stream = create_stream(true);
  event = create_event(false);
  test.run();
  std::exit(0);
}

bool run_in_child_process(const TestCase& test) {
  int pipe_fds[2];
  if (pipe(pipe_fds) != 0) return false;
  const pid_t child = fork();
  if (child == 0) {
    dup2(pipe_fds[1], STDERR_FILENO);
    run_case(test);
  }
  close(pipe_fds[1]);
  std::string output;
  for (char byte; read(pipe_fds[0], &byte, 1) == 1;) output += byte;
  close(pipe_fds[0]);
  int status = -1;
  waitpid(child, &status, 0);

  const char* fault = test.expected_fault;
  if (fault ? status != 0 && output.find(fault) != output.npos : status == 0) return true;
  std::fprintf(stderr, "FAILED: %s (status %d)\n%s", test.name, status, output.c_str());
  return false;
}

}  // namespace

int main() {
  const rlimit no_core_files = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  size_t pass_count = 0;
  for (const TestCase& test : kTestCases) pass_count += run_in_child_process(test);
  std::printf("mock driver self-test: %zu of %zu passed\n", pass_count, std::size(kTestCases));
  return pass_count != std::size(kTestCases);
}
