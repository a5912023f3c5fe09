// The CUDA runtime functions that torch calls, implemented on the mock driver.
//
// NVIDIA's runtime needs undocumented driver interfaces, so this library is preloaded to replace
// it. A function that is missing here resolves to NVIDIA's, which fails.
#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "control.h"
#include "device.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// Each status that the mock driver returns has the same value in the runtime and driver APIs.
cudaError_t record_status(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

#define TRY(call) \
  if (const cudaError_t error = record_status(static_cast<CUresult>(call))) return error

// Defines a function body that makes one driver call on the current device.
#define FORWARD(call)  \
  TRY(bind_context()); \
  return record_status(call)

CUresult initialize_driver() {
  static const CUresult result = cuInit(0);
  return result;
}

// The runtime retains a device's primary context on first use, and never releases it.
cudaError_t get_primary_context(int device, CUcontext* out) {
  static std::mutex mutex;
  static CUcontext contexts[mock_driver::kDeviceCount];
  TRY(initialize_driver());
  if (device < 0 || device >= mock_driver::kDeviceCount)
    return record_status(CUDA_ERROR_INVALID_DEVICE);
  std::lock_guard lock(mutex);
  if (!contexts[device]) TRY(cuDevicePrimaryCtxRetain(&contexts[device], device));
  *out = contexts[device];
  return cudaSuccess;
}

cudaError_t bind_context() {
  int device;
  CUcontext current, primary;
  TRY(cudaGetDevice(&device));
  TRY(get_primary_context(device, &primary));
  TRY(cuCtxGetCurrent(&current));
  return current ? cudaSuccess : record_status(cuCtxSetCurrent(primary));
}

CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

cudaError_t get_owner_device(const void* pointer, int* out) {
  return record_status(
      cuPointerGetAttribute(out, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, to_address(pointer)));
}

cudaError_t copy_device_to_device(void* dst, const void* src, size_t size, cudaStream_t stream) {
  int dst_device, src_device;
  CUcontext dst_context, src_context;
  TRY(get_owner_device(dst, &dst_device));
  TRY(get_owner_device(src, &src_device));
  TRY(get_primary_context(dst_device, &dst_context));
  TRY(get_primary_context(src_device, &src_context));
  return record_status(
      cuMemcpyPeerAsync(to_address(dst), dst_context, to_address(src), src_context, size, stream));
}

[[noreturn]] void abort_on_launch() {
  std::fputs("mock driver runtime: a CUDA kernel was launched, but only fused-adam's can run\n",
             stderr);
  std::abort();
}

}  // namespace

// Errors and versions.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* out) { return record_status(cuDriverGetVersion(out)); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* query_result) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (query_result)
    *query_result = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Devices.

cudaError_t cudaGetDeviceCount(int* out) {
  TRY(initialize_driver());
  return record_status(cuDeviceGetCount(out));
}

// The current device is that of the driver's current context, so the crate can change it too.
cudaError_t cudaGetDevice(int* out) {
  CUcontext current;
  TRY(initialize_driver());
  TRY(cuCtxGetCurrent(&current));
  *out = 0;
  return current ? record_status(cuCtxGetDevice(out)) : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  TRY(get_primary_context(device, &context));
  return record_status(cuCtxSetCurrent(context));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  *out = {};
  TRY(initialize_driver());
  TRY(cuDeviceGetName(out->name, sizeof out->name, device));
  TRY(cuDeviceTotalMem(&out->totalGlobalMem, device));
  for (const auto& [field, attribute] : {
           std::pair{&out->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
           {&out->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
           {&out->warpSize, CU_DEVICE_ATTRIBUTE_WARP_SIZE},
           {&out->multiProcessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
       }) {
    TRY(cuDeviceGetAttribute(field, attribute, device));
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* out, int, int) {
  *out = false;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { FORWARD(cuCtxSynchronize()); }

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { FORWARD(cuMemGetInfo(free, total)); }

cudaError_t cudaMalloc(void** out, size_t size) {
  FORWARD(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(out), size));
}

cudaError_t cudaFree(void* pointer) {
  // torch's allocator frees blocks that queued work still uses, and relies on this call to wait.
  if (pointer) mock_driver_drain();
  FORWARD(pointer ? cuMemFree(to_address(pointer)) : CUDA_SUCCESS);
}

cudaError_t cudaHostAlloc(void** out, size_t size, unsigned flags) {
  FORWARD(cuMemHostAlloc(out, size, flags));
}

cudaError_t cudaFreeHost(void* pointer) { FORWARD(cuMemFreeHost(pointer)); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  *out = {};
  // The runtime's and the driver's memory type enums have the same values; 0 is pageable memory.
  const CUresult result =
      cuPointerGetAttribute(&out->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, to_address(pointer));
  if (result == CUDA_ERROR_INVALID_VALUE) return cudaSuccess;
  TRY(result);
  return get_owner_device(pointer, &out->device);
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  TRY(bind_context());
  switch (kind) {
    case cudaMemcpyHostToDevice:
      return record_status(cuMemcpyHtoDAsync(to_address(dst), src, size, stream));
    case cudaMemcpyDeviceToHost:
      return record_status(cuMemcpyDtoHAsync(dst, to_address(src), size, stream));
    case cudaMemcpyDeviceToDevice:
      return copy_device_to_device(dst, src, size, stream);
    default:
      return record_status(CUDA_ERROR_NOT_SUPPORTED);
  }
}

cudaError_t cudaMemsetAsync(void* dst, int value, size_t size, cudaStream_t stream) {
  FORWARD(cuMemsetD8Async(to_address(dst), value, size, stream));
}

// Streams and events. Priorities are ignored, because all work runs as late as possible.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least_priority, int* greatest_priority) {
  *least_priority = 0;
  *greatest_priority = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned flags, int) {
  FORWARD(cuStreamCreate(out, flags));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { FORWARD(cuStreamQuery(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { FORWARD(cuStreamSynchronize(stream)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  FORWARD(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned flags) {
  FORWARD(cuEventCreate(out, flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { FORWARD(cuEventDestroy(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  FORWARD(cuEventRecord(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  FORWARD(flags == cudaEventRecordDefault ? cuEventRecord(event, stream)
                                          : CUDA_ERROR_NOT_SUPPORTED);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { FORWARD(cuEventQuery(event)); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { FORWARD(cuEventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float* out, cudaEvent_t start, cudaEvent_t end) {
  FORWARD(cuEventElapsedTime(out, start, end));
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return record_status(
      cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  FORWARD(cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  FORWARD(cuStreamEndCapture(stream, out));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  FORWARD(cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(out)));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  FORWARD(cuStreamGetCaptureInfo(stream, reinterpret_cast<CUstreamCaptureStatus*>(status),
                                 reinterpret_cast<cuuint64_t*>(id), nullptr, nullptr, nullptr,
                                 nullptr));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  FORWARD(cuGraphGetNodes(graph, nodes, count));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long flags) {
  FORWARD(cuGraphInstantiateWithFlags(out, graph, flags));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  FORWARD(cuGraphLaunch(graph, stream));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { FORWARD(cuGraphDestroy(graph)); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { FORWARD(cuGraphExecDestroy(graph)); }

// Kernels. A launch aborts the process, because some callers ignore errors.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  abort_on_launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  abort_on_launch();
}

// The code that nvcc generates for `kernel<<<...>>>()` starts with this call.
extern "C" [[gnu::visibility("default")]] unsigned __cudaPushCallConfiguration(dim3, dim3, size_t,
                                                                               cudaStream_t) {
  abort_on_launch();
}
