//! NVIDIA's driver API, through cudarc.

mod borrowed;
mod build_info;
mod library;

use std::ffi::{CStr, c_void};
use std::mem::{self, ManuallyDrop};
use std::{ptr, sync::Arc};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, DriverError, result};

pub use self::borrowed::*;
use self::{build_info::BuildInfo, library::unavailable};
use super::context::{Gpu, Queue};
use super::driver::{CaptureMode, Driver, Handle, Image, Launch, ResourceKind};
use super::driver::{call, forward_calls};
use crate::error::{Error, Result};

static KERNELS: &Image<[u8]> = &Image(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));
/// Empty if the build has no CUDA kernels.
pub const TARGETS: &str = env!("FUSED_ADAM_CUDA_TARGETS");
const BUILD: BuildInfo = BuildInfo {
    release: env!("FUSED_ADAM_NVCC_RELEASE"),
    targets: TARGETS,
    supported_targets: env!("FUSED_ADAM_NVCC_TARGETS"),
};

fn check_result(call: &'static str, code: CUresult) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::GpuOutOfMemory { call }),
        _ => Err(Error::Driver { call, code: format!("{code:?}") }),
    }
}

/// Opens a device. It loads the kernels eagerly, so that an unusable device is an error here.
pub fn open_device(ordinal: usize) -> Result<(Stream, Queue)> {
    check_kernels_are_built()?;
    let shadowing = library::load_driver()?;
    let count = CudaContext::device_count().map_err(|error| {
        let diagnosis = shadowing.as_ref().and_then(library::Shadowing::diagnose_init_failure);
        diagnosis.unwrap_or_else(|| convert_init_error(error))
    })?;
    if ordinal >= count as usize {
        return Err(unavailable(format!("there is no device {ordinal}; the driver has {count}")));
    }
    let saved = SavedContext::new();
    let context = CudaContext::new(ordinal).map_err(convert_init_error)?;
    shadowing.map_or(Ok(()), |shadowing| shadowing.check_context_is_shared(&context))?;
    let stream = context.default_stream();
    let queue = create_queue(stream.clone());
    queue.gpu.get_resources()?;
    // A thread that had no context keeps the new one.
    if saved.0.is_null() {
        mem::forget(saved);
    }
    Ok((stream, queue))
}

pub fn create_queue(stream: Stream) -> Queue {
    let create_driver = || CudaDriver(ManuallyDrop::new(stream.context().clone()));
    let gpu = Gpu::get_or_create(get_context_id(&stream), create_driver);
    register_stream(&gpu, &stream);
    Queue { gpu, stream: get_handle(&stream), _external: Some(stream) }
}

fn check_kernels_are_built() -> Result<()> {
    let reason = env!("FUSED_ADAM_CUDA_SKIP_REASON");
    reason.is_empty().ok_or_else(|| unavailable(reason))
}

fn convert_init_error(DriverError(code): DriverError) -> Error {
    let cause = match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            return Error::GpuOutOfMemory { call: "cuInit or cuDevicePrimaryCtxRetain" };
        }
        CUresult::CUDA_ERROR_NO_DEVICE => "the driver sees no device",
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "the loaded libcuda is the toolkit's stub; install NVIDIA's driver, and remove the \
             stubs directory from the library search path"
        }
        _ => "the driver failed to initialize",
    };
    unavailable(format!("{cause} ({code:?})"))
}

/// On drop, restores the thread's context, which may be null. cudarc makes a context current when it
/// creates or drops it. That would change PyTorch's current device, possibly to a released context.
struct SavedContext(sys::CUcontext);

impl SavedContext {
    fn new() -> Self {
        Self(result::ctx::get_current().ok().flatten().unwrap_or(ptr::null_mut()))
    }
}

impl Drop for SavedContext {
    fn drop(&mut self) {
        // SAFETY: the context was current in `new`, and the driver accepts a released primary context.
        let _ = unsafe { result::ctx::set_current(self.0) };
    }
}

struct CudaDriver(ManuallyDrop<Arc<CudaContext>>);

impl Drop for CudaDriver {
    fn drop(&mut self) {
        let _saved = SavedContext::new();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

impl CudaDriver {
    fn get_attribute(&self, attribute: sys::CUdevice_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the output pointer is that of a local.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.0.cu_device())) }?;
        Ok(value as u32)
    }

    fn get_compute_capability(&self) -> Result<u32> {
        let major = self.get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(major * 10 + self.get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    fn load_module(&self) -> Result<Handle> {
        check_kernels_are_built()?;
        let mut version = 0;
        // SAFETY: the output pointer is that of a local.
        unsafe { call!(cuDriverGetVersion(&mut version)) }?;
        let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
        let old_driver_error = || unavailable(BUILD.describe_old_driver(major, minor));
        // SASS runs on any driver of the toolkit's major version. PTX also needs its minor version.
        if BUILD.release.split('.').next().and_then(|built| built.parse().ok()) > Some(major) {
            return Err(old_driver_error());
        }

        let mut module = ptr::null_mut();
        // SAFETY: the image is nvcc's fatbin, and is aligned and static.
        match unsafe { sys::cuModuleLoadData(&mut module, KERNELS.0.as_ptr().cast()) } {
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Err(old_driver_error()),
            CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU => {
                Err(unavailable(BUILD.describe_unsupported_gpu(self.get_compute_capability()?)))
            }
            code => check_result("cuModuleLoadData", code).map(|()| module as Handle),
        }
    }
}

impl Driver for CudaDriver {
    forward_calls! {
        fill_zeros(dst, len, stream) = cuMemsetD8Async(dst as _, 0, len, stream as _);
        copy_h2d(dst, src, len, stream) = cuMemcpyHtoDAsync_v2(dst as _, src as _, len, stream as _);
        copy_d2h(dst, src, len, stream) = cuMemcpyDtoHAsync_v2(dst as _, src as _, len, stream as _);
        record_event(event, stream) = cuEventRecord(event as _, stream as _);
        stream_wait_event(stream, event) = cuStreamWaitEvent(stream as _, event as _, 0);
        synchronize_event(event) = cuEventSynchronize(event as _);
        synchronize_stream(stream) = cuStreamSynchronize(stream as _);
    }

    fn make_current(&self) -> Result<Option<Handle>> {
        let mut previous = ptr::null_mut();
        // SAFETY: the output pointer is that of a local.
        unsafe { call!(cuCtxGetCurrent(&mut previous)) }?;
        if previous == self.0.cu_ctx() {
            return Ok(None);
        }
        self.set_current(self.0.cu_ctx() as Handle).map(|()| Some(previous as Handle))
    }

    fn set_current(&self, context: Handle) -> Result<()> {
        // SAFETY: `context` is null, is this driver's, or was current before `make_current`.
        unsafe { call!(cuCtxSetCurrent(context as _)) }
    }

    fn get_device_name(&self) -> Result<String> {
        let name = self.0.name().map_err(convert_init_error)?;
        Ok(format!("{name}, sm_{}", self.get_compute_capability()?))
    }

    fn get_sm_count(&self) -> Result<u32> {
        self.get_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    fn create(&self, kind: ResourceKind) -> Result<Handle> {
        let (mut handle, mut address) = (ptr::null_mut::<c_void>(), 0);
        let out = &raw mut handle;
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let disable_timing = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: each output pointer is that of a local of the output's size.
        unsafe {
            match kind {
                ResourceKind::Memory(bytes) => {
                    return call!(cuMemAlloc_v2(&mut address, bytes)).map(|()| address as Handle);
                }
                ResourceKind::Pinned(bytes) => call!(cuMemHostAlloc(out, bytes, 0))?,
                ResourceKind::Stream => call!(cuStreamCreate(out.cast(), non_blocking))?,
                ResourceKind::Event => call!(cuEventCreate(out.cast(), disable_timing))?,
                ResourceKind::Module => return self.load_module(),
            }
        }
        Ok(handle as Handle)
    }

    unsafe fn destroy(&self, kind: ResourceKind, handle: Handle) -> Result<()> {
        // SAFETY: the trait's preconditions make `handle` valid.
        unsafe {
            match kind {
                ResourceKind::Memory(_) => call!(cuMemFree_v2(handle as _)),
                ResourceKind::Pinned(_) => call!(cuMemFreeHost(handle as _)),
                ResourceKind::Stream => call!(cuStreamDestroy_v2(handle as _)),
                ResourceKind::Event => call!(cuEventDestroy_v2(handle as _)),
                ResourceKind::Module => call!(cuModuleUnload(handle as _)),
            }
        }
    }

    unsafe fn get_function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut function = ptr::null_mut();
        // SAFETY: the trait's preconditions make `module` valid.
        unsafe { call!(cuModuleGetFunction(&mut function, module as _, name.as_ptr())) }?;
        Ok(function as Handle)
    }

    unsafe fn launch(&self, launch: &Launch, stream: Handle) -> Result<()> {
        let (kernel, grid, block) = (launch.function as _, launch.blocks, launch.threads);
        let mut params = [launch.argument as *mut c_void];
        let (params, extra, stream) = (params.as_mut_ptr(), ptr::null_mut(), stream as _);
        // SAFETY: the trait's preconditions. The driver copies the parameter before it returns.
        unsafe { call!(cuLaunchKernel(kernel, grid, 1, 1, block, 1, 1, 0, stream, params, extra)) }
    }

    unsafe fn query_event(&self, event: Handle) -> Result<bool> {
        // SAFETY: the trait's preconditions make `event` valid.
        match unsafe { sys::cuEventQuery(event as _) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check_result("cuEventQuery", code).map(|()| true),
        }
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: it has no preconditions.
        unsafe { call!(cuCtxSynchronize()) }
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the trait's preconditions make `stream` valid.
        unsafe { call!(cuStreamIsCapturing(stream as _, &mut status)) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn exchange_capture_mode(&self, mut mode: CaptureMode) -> Result<CaptureMode> {
        // SAFETY: `mode` is a local with the layout of the driver's enum.
        unsafe { call!(cuThreadExchangeStreamCaptureMode((&raw mut mode).cast())) }?;
        Ok(mode)
    }
}
