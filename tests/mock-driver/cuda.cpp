// libcuda: the functions that the crate, cudarc's safe API and pytorch/runtime.cpp call. NVIDIA's
// header checks the signatures and adds the version suffixes.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "capture.h"
#include "device.h"
#include "event.h"
#include "host_kernel.h"
#include "memory.h"
#include "module.h"
#include "transfer.h"

using namespace mock_driver;

// Defines the body of an exported function.
#define CALL(kind, ...) \
  return static_cast<CUresult>(dispatch_call(__func__, CallKind::kind, [&] { __VA_ARGS__; }))

namespace {

char contexts[kDeviceCount];  // only their addresses matter

CUcontext get_context(int device) {
  return device == kNoDevice ? nullptr : reinterpret_cast<CUcontext>(&contexts[device]);
}

int get_context_device(CUcontext context) {
  for (int device = kNoDevice; device < kDeviceCount; ++device) {
    if (context == get_context(device)) return device;
  }
  raise_fault("%p is not a context", static_cast<void*>(context));
}

int get_device_attribute(CUdevice_attribute attribute, int device) {
  require_valid_device(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return get_machine_config() == MachineConfig::kUnsupportedGpu ? 5 : 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kMaxBlockThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return kMaxMultiprocessorThreads;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return kMultiprocessorCount;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return get_warp_size();
    default:
      raise_fault("attribute %d is not implemented", attribute);
  }
}

int get_pointer_attribute(CUpointer_attribute attribute, CUdeviceptr address) {
  const bool on_device = is_device_address(address);
  if (!on_device && !is_pinned(address)) reject_call(Status::kInvalidValue);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return on_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return on_device ? get_owner_device(address) : 0;
    default:
      raise_fault("pointer attribute %d is not implemented", attribute);
  }
}

}  // namespace

// The driver and its devices.

CUresult cuInit(unsigned) { CALL(kDefault, initialize_driver()); }

CUresult cuDriverGetVersion(int* out) {
  CALL(kDefault, *out = get_machine_config() == MachineConfig::kOldDriver ? 11040 : CUDA_VERSION);
}

CUresult cuGetErrorName(CUresult error, const char** out) {
  *out = describe_status(static_cast<Status>(error)).name;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** out) {
  *out = describe_status(static_cast<Status>(error)).description;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* out) {
  CALL(kDefault, require_initialized(); *out = get_visible_device_count());
}

CUresult cuDeviceGet(CUdevice* out, int ordinal) {
  CALL(kDefault, require_valid_device(ordinal); *out = ordinal);
}

CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice device) {
  CALL(kDefault, *out = get_device_attribute(attribute, device));
}

CUresult cuDeviceGetName(char* out, int capacity, CUdevice device) {
  CALL(kDefault, copy_device_name(out, capacity, device));
}

CUresult cuDeviceTotalMem(size_t* out, CUdevice device) {
  CALL(kDefault, require_valid_device(device); *out = kDeviceBytes);
}

// Contexts.

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  CALL(kAllocation, retain_context(device); *out = get_context(device));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { CALL(kCleanup, release_context(device)); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  CALL(kDefault, *flags = 0; *active = has_context(device));
}

// A program that links cudarc needs this symbol, although only primary contexts exist here.
CUresult cuCtxDestroy(CUcontext) {
  CALL(kCleanup, raise_fault("a primary context must be released, not destroyed"));
}

CUresult cuCtxGetCurrent(CUcontext* out) {
  CALL(kThreadState, require_initialized(); *out = get_context(get_bound_device()));
}

CUresult cuCtxGetDevice(CUdevice* out) { CALL(kThreadState, *out = require_current_device()); }

CUresult cuCtxSetCurrent(CUcontext context) {
  CALL(kCleanup, require_initialized(); get_bound_device() = get_context_device(context));
}

CUresult cuCtxSynchronize() { CALL(kCleanup, synchronize_device()); }

// Memory.

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  CALL(kDefault, *free = get_free_bytes(require_current_device()); *total = kDeviceBytes);
}

CUresult cuMemAlloc(CUdeviceptr* out, size_t size) {
  CALL(kAllocation, *out = allocate_device_memory(size));
}

CUresult cuMemFree(CUdeviceptr address) { CALL(kCleanup, free_device_memory(address)); }

CUresult cuMemAllocAsync(CUdeviceptr* out, size_t size, CUstream stream) {
  CALL(kAllocation, *out = allocate_in_stream(size, stream));
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  CALL(kCleanup, free_in_stream(address, stream));
}

CUresult cuMemHostAlloc(void** out, size_t size, unsigned) {
  CALL(kAllocation, *out = allocate_pinned(size));
}

CUresult cuMemFreeHost(void* pointer) { CALL(kCleanup, free_pinned(pointer)); }

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  CALL(kDefault, *static_cast<int*>(out) = get_pointer_attribute(attribute, address));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, size_t size, CUstream stream) {
  CALL(kDefault, copy_host_to_device(dst, src, size, stream));
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, size_t size, CUstream stream) {
  CALL(kDefault, copy_device_to_host(dst, src, size, stream));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
  CALL(kDefault, copy_within_device(dst, src, size, stream));
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_context, CUdeviceptr src,
                           CUcontext src_context, size_t size, CUstream stream) {
  CALL(kDefault, copy_between_devices(dst, get_context_device(dst_context), src,
                                      get_context_device(src_context), size, stream));
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size, CUstream stream) {
  CALL(kDefault, fill_memory(dst, value, size, stream));
}

// Streams and events.

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  CALL(kAllocation, store_handle(out, create_stream(flags & CU_STREAM_NON_BLOCKING)));
}

CUresult cuStreamDestroy(CUstream stream) { CALL(kCleanup, destroy_stream(stream)); }

CUresult cuStreamQuery(CUstream stream) { CALL(kDefault, query_stream(stream)); }

CUresult cuStreamSynchronize(CUstream stream) { CALL(kCleanup, synchronize_stream(stream)); }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  CALL(kDefault, make_stream_wait(stream, event));
}

CUresult cuEventCreate(CUevent* out, unsigned flags) {
  CALL(kAllocation, store_handle(out, create_event(!(flags & CU_EVENT_DISABLE_TIMING))));
}

CUresult cuEventDestroy(CUevent event) { CALL(kCleanup, destroy_event(event)); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  CALL(kDefault, record_event(event, stream));
}

CUresult cuEventQuery(CUevent event) { CALL(kDefault, query_event(event)); }

CUresult cuEventSynchronize(CUevent event) { CALL(kCleanup, synchronize_event(event)); }

// cudarc loads either name, depending on the toolkit version that it was built with.
#undef cuEventElapsedTime
#pragma GCC visibility push(default)
extern "C" CUresult cuEventElapsedTime_v2(float* out, CUevent start, CUevent end) {
  CALL(kDefault, *out = get_elapsed_ms(start, end));
}

extern "C" CUresult cuEventElapsedTime(float* out, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(out, start, end);
}
#pragma GCC visibility pop

// Kernels.

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  CALL(kAllocation, store_handle(out, load_module(image, {"\x50\xed\x55\xba" /* a fatbin */})));
}

CUresult cuModuleUnload(CUmodule module) { CALL(kCleanup, unload_module(module)); }

CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  CALL(kDefault, store_handle(out, find_function(module, name)));
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  const Dim3 grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
  CALL(kDefault, launch_kernel({function, grid, block, shared_bytes, stream, parameters, extra,
                                CU_LAUNCH_PARAM_END}));
}

// Graphs.

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  CALL(kDefault, begin_capture(stream, static_cast<CaptureMode>(mode)));
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* out) {
  *out = nullptr;
  CALL(kCleanup, store_handle(out, end_capture(stream)));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* out) {
  CALL(kDefault, *out = static_cast<CUstreamCaptureStatus>(get_capture_status(stream)));
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph*, const CUgraphNode**, const CUgraphEdgeData**, size_t*) {
  CALL(kDefault, *status = static_cast<CUstreamCaptureStatus>(get_capture_status(stream));
       if (id)* id = get_capture_id(stream));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  *mode = static_cast<CUstreamCaptureMode>(exchange_capture_mode(static_cast<CaptureMode>(*mode)));
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  CALL(kDefault, if (nodes) raise_fault("`nodes` must be null: only `count` is implemented");
       *count = count_graph_nodes(graph));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
  CALL(kAllocation, store_handle(out, instantiate_graph(graph)));
}

CUresult cuGraphUpload(CUgraphExec, CUstream stream) { CALL(kDefault, find_stream(stream)); }

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  CALL(kDefault, launch_graph(graph, stream));
}

CUresult cuGraphExecDestroy(CUgraphExec graph) { CALL(kCleanup, destroy_graph(graph)); }

CUresult cuGraphDestroy(CUgraph graph) { CALL(kCleanup, destroy_graph(graph)); }

// Kernels of other libraries.

int mock_driver_launch_on_host(void* handle, const char* name, HostKernel kernel) {
  CALL(kDefault, Stream& stream = find_stream(handle);
       enqueue_work(stream, [name, kernel, device = stream.device] {
         try {
           kernel([device](uint64_t address, uint64_t size) {
             return resolve_address(address, size, device);
           });
         } catch (const std::exception& error) {
           raise_fault("%s failed on the device: %s", name, error.what());
         }
       }));
}

int mock_driver_stall(void* stream) {
  CALL(kDefault, enqueue_work(find_stream(stream), make_stall()));
}
