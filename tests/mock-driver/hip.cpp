// libamdhip64: the functions that the crate and its tests call. AMD's header checks the signatures.
#define __HIP_PLATFORM_AMD__
#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include <utility>

#include "capture.h"
#include "device.h"
#include "event.h"
#include "memory.h"
#include "module.h"
#include "transfer.h"

using namespace mock_driver;

// Defines the body of an exported function.
#define CALL(kind, ...)                                              \
  return record_status(dispatch_call(__func__, CallKind::kind, [&] { \
    initialize_runtime();                                            \
    __VA_ARGS__;                                                     \
  }))

namespace {

thread_local hipError_t last_error = hipSuccess;

// As in ROCm 7, later successful calls do not clear the thread's last error.
hipError_t record_status(Status status) {
  const auto result = static_cast<hipError_t>(status);
  if (result != hipSuccess && result != hipErrorNotReady) last_error = result;
  return result;
}

// Any call initializes the runtime, which never releases its contexts. A new thread uses device 0.
void initialize_runtime() {
  initialize_driver();
  [[maybe_unused]] static const bool retained = [] {
    for (int device = 0; device < kDeviceCount; ++device) retain_context(device);
    return true;
  }();
  if (get_bound_device() == kNoDevice) get_bound_device() = 0;
}

int get_device_attribute(hipDeviceAttribute_t attribute, int device) {
  require_valid_device(device);
  switch (attribute) {
    case hipDeviceAttributeComputeCapabilityMajor:
      return get_machine_config() == MachineConfig::kUnsupportedGpu ? 8 : 9;
    case hipDeviceAttributeComputeCapabilityMinor:
      return 0;
    case hipDeviceAttributeMaxThreadsPerBlock:
      return kMaxBlockThreads;
    case hipDeviceAttributeMaxThreadsPerMultiProcessor:
      return kMaxMultiprocessorThreads;
    case hipDeviceAttributeMultiprocessorCount:
      return kMultiprocessorCount;
    case hipDeviceAttributeWarpSize:
      return get_warp_size();
    default:
      raise_fault("attribute %d is not implemented", attribute);
  }
}

uint64_t to_address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

void copy_memory(void* dst, const void* src, size_t size, hipMemcpyKind kind, hipStream_t stream) {
  switch (kind) {
    case hipMemcpyHostToDevice:
      return copy_host_to_device(to_address(dst), src, size, stream);
    case hipMemcpyDeviceToHost:
      return copy_device_to_host(dst, to_address(src), size, stream);
    case hipMemcpyDeviceToDevice:
      return copy_within_device(to_address(dst), to_address(src), size, stream);
    default:
      raise_fault("copies of kind %d are not implemented", kind);
  }
}

}  // namespace

// The runtime and its devices.

hipError_t hipInit(unsigned) { CALL(kDefault); }

const char* hipGetErrorString(hipError_t error) {
  return describe_status(static_cast<Status>(error)).description;
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipRuntimeGetVersion(int* out) { CALL(kDefault, *out = HIP_VERSION); }

hipError_t hipGetDeviceCount(int* out) { CALL(kDefault, *out = kDeviceCount); }

hipError_t hipGetDevice(int* out) { CALL(kThreadState, *out = get_bound_device()); }

hipError_t hipSetDevice(int device) {
  CALL(kCleanup, require_valid_device(device); get_bound_device() = device);
}

hipError_t hipDeviceGetAttribute(int* out, hipDeviceAttribute_t attribute, int device) {
  CALL(kDefault, *out = get_device_attribute(attribute, device));
}

hipError_t hipDeviceGetName(char* out, int capacity, hipDevice_t device) {
  CALL(kDefault, copy_device_name(out, capacity, device));
}

hipError_t hipDeviceSynchronize() { CALL(kCleanup, synchronize_device()); }

// Memory.

hipError_t hipMalloc(void** out, size_t size) {
  CALL(kAllocation, *out = size ? reinterpret_cast<void*>(allocate_device_memory(size)) : nullptr);
}

hipError_t hipFree(void* pointer) { CALL(kCleanup, free_device_memory(to_address(pointer))); }

hipError_t hipHostMalloc(void** out, size_t size, unsigned) {
  CALL(kAllocation, *out = allocate_pinned(size));
}

hipError_t hipHostFree(void* pointer) { CALL(kCleanup, free_pinned(pointer)); }

hipError_t hipMemcpyAsync(void* dst, const void* src, size_t size, hipMemcpyKind kind,
                          hipStream_t stream) {
  CALL(kDefault, copy_memory(dst, src, size, kind, stream));
}

hipError_t hipMemsetAsync(void* dst, int value, size_t size, hipStream_t stream) {
  CALL(kDefault, fill_memory(to_address(dst), value, size, stream));
}

// Streams and events.

hipError_t hipStreamCreateWithFlags(hipStream_t* out, unsigned flags) {
  CALL(kAllocation, store_handle(out, create_stream(flags & hipStreamNonBlocking)));
}

hipError_t hipStreamDestroy(hipStream_t stream) { CALL(kCleanup, destroy_stream(stream)); }

hipError_t hipStreamSynchronize(hipStream_t stream) { CALL(kCleanup, synchronize_stream(stream)); }

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
  CALL(kDefault, check_hip_stream_wait(event); make_stream_wait(stream, event));
}

hipError_t hipEventCreateWithFlags(hipEvent_t* out, unsigned flags) {
  CALL(kAllocation, store_handle(out, create_event(!(flags & hipEventDisableTiming))));
}

hipError_t hipEventDestroy(hipEvent_t event) { CALL(kCleanup, destroy_event(event)); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  CALL(kDefault, record_event(event, stream));
}

hipError_t hipEventQuery(hipEvent_t event) {
  CALL(kDefault, check_hip_host_wait(event); query_event(event));
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  CALL(kCleanup, check_hip_host_wait(event); synchronize_event(event));
}

// Kernels.

hipError_t hipModuleLoadData(hipModule_t* out, const void* image) {
  // A bundle of code objects, a compressed bundle, or one code object.
  CALL(kAllocation,
       store_handle(out, load_module(image, {"__CLANG_OFFLOAD_BUNDLE__", "CCOB", "\177ELF"})));
}

hipError_t hipModuleUnload(hipModule_t module) { CALL(kCleanup, unload_module(module)); }

hipError_t hipModuleGetFunction(hipFunction_t* out, hipModule_t module, const char* name) {
  CALL(kDefault, store_handle(out, find_function(module, name)));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  const Dim3 grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
  CALL(kDefault, launch_kernel({function, grid, block, shared_bytes, stream, parameters, extra,
                                HIP_LAUNCH_PARAM_END}));
}

// Graphs.

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  CALL(kDefault, begin_capture(stream, static_cast<CaptureMode>(mode)));
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* out) {
  *out = nullptr;
  CALL(kCleanup, store_handle(out, end_capture(stream)));
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* out) {
  CALL(kDefault, *out = static_cast<hipStreamCaptureStatus>(get_capture_status(stream)));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  *mode = static_cast<hipStreamCaptureMode>(exchange_capture_mode(static_cast<CaptureMode>(*mode)));
  return hipSuccess;
}

hipError_t hipGraphInstantiate(hipGraphExec_t* out, hipGraph_t graph, hipGraphNode_t*, char*,
                               size_t) {
  CALL(kAllocation, store_handle(out, instantiate_graph(graph)));
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  CALL(kDefault, launch_graph(graph, stream));
}

hipError_t hipGraphExecDestroy(hipGraphExec_t graph) { CALL(kCleanup, destroy_graph(graph)); }

hipError_t hipGraphDestroy(hipGraph_t graph) { CALL(kCleanup, destroy_graph(graph)); }
