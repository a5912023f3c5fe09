//! AMD's HIP runtime, through hip-sys.

use std::ffi::{CStr, c_void};
use std::{path::Path, ptr};

use hip_sys::hiprt::hipMemcpyKind::{hipMemcpyDeviceToHost, hipMemcpyHostToDevice};
use hip_sys::hiprt::{self as sys, hipError_t, hipStreamCaptureStatus};

use super::context::{Gpu, Queue};
use super::driver::{CaptureMode, ContextId, Driver, Handle, Image, Launch, ResourceKind};
use super::driver::{call, forward_calls};
use crate::error::{Error, Result};

static KERNELS: &Image<[u8]> = &Image(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.hipfb")));
pub const TARGETS: &str = env!("FUSED_ADAM_HIP_TARGETS");

// Macros of hip_runtime_api.h that hip-sys does not bind.
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const LAUNCH_PARAM_BUFFER: usize = 1;
const LAUNCH_PARAM_SIZE: usize = 2;
const LAUNCH_PARAM_END: usize = 3;

fn check_result(call: &'static str, code: hipError_t) -> Result<()> {
    if code == hipError_t::hipSuccess {
        return Ok(());
    }
    clear_last_error();
    if code == hipError_t::hipErrorOutOfMemory {
        return Err(Error::GpuOutOfMemory { call });
    }
    // SAFETY: the runtime returns a static string for any code.
    let message = unsafe { CStr::from_ptr(sys::hipGetErrorString(code)) };
    Err(Error::Driver { call, code: message.to_string_lossy().into_owned() })
}

/// Since ROCm 7, a thread's last error persists until it is read. PyTorch reads it after each launch,
/// and would attribute this crate's error to that launch.
fn clear_last_error() {
    // SAFETY: it has no preconditions.
    unsafe { sys::hipGetLastError() };
}

fn unavailable(reason: String) -> Error {
    Error::Unavailable { backend: "HIP", reason }
}

/// Opens a device. It loads the kernels eagerly, so that an unusable device is an error here.
pub fn open_device(ordinal: usize, shared_with: Option<&Path>) -> Result<Queue> {
    // Windows cannot search a library's dependencies for a symbol.
    #[cfg(not(unix))]
    let _ = shared_with;
    #[cfg(unix)]
    shared_with.map_or(Ok(()), check_same_runtime)?;
    let mut count = 0;
    // SAFETY: the output pointer is that of a local.
    unsafe { call!(hipInit(0)).and_then(|()| call!(hipGetDeviceCount(&mut count))) }
        .map_err(|error| unavailable(format!("the runtime sees no device ({error})")))?;
    if ordinal >= count as usize {
        return Err(unavailable(format!("there is no device {ordinal}; the runtime has {count}")));
    }
    let id = ContextId { is_cuda: false, ordinal, handle: 0 };
    let gpu = Gpu::get_or_create(id, || HipDriver(ordinal as i32));
    gpu.get_resources()?;
    Ok(Queue { gpu, stream: 0, _external: None })
}

/// Fails if `library` uses a different copy of the HIP runtime from this crate.
#[cfg(unix)]
fn check_same_runtime(library: &Path) -> Result<()> {
    use libloading::os::unix::{Library, RTLD_LAZY};

    type GetVersion = unsafe extern "C" fn(*mut i32) -> hipError_t;
    let name = library.display();
    // SAFETY: `RTLD_NOLOAD` loads nothing, so no initializer runs.
    let Ok(library) = (unsafe { Library::open(Some(library), RTLD_LAZY | libc::RTLD_NOLOAD) })
    else {
        return Err(unavailable(format!("{name} is not a library that this process has loaded")));
    };
    // SAFETY: the type is that of hip_runtime_api.h. The lookup includes the library's dependencies.
    let Ok(actual) = (unsafe { library.get::<GetVersion>("hipRuntimeGetVersion") }) else {
        return Ok(());
    };
    let expected: GetVersion = sys::hipRuntimeGetVersion;
    if ptr::fn_addr_eq(expected, *actual) {
        return Ok(());
    }
    let [expected, actual] = [expected, *actual].map(|get_version| {
        let (mut version, path) = (0, super::symbols::get_library_path(get_version as *const ()));
        // SAFETY: the output pointer is that of a local.
        if unsafe { get_version(&mut version) } != hipError_t::hipSuccess {
            return path;
        }
        format!("HIP {}.{} ({path})", version / 10_000_000, version / 100_000 % 100)
    });
    Err(unavailable(format!(
        "fused-adam uses {expected}, but {name} uses {actual}, so their work would be unordered; \
         rebuild with HIP_PATH set to a ROCm of the second version, and load the framework first"
    )))
}

/// Holds the device's ordinal.
struct HipDriver(i32);

impl HipDriver {
    fn load_module(&self) -> Result<Handle> {
        let mut module = ptr::null_mut();
        // SAFETY: the image is hipcc's code object bundle, and is aligned and static.
        match unsafe { sys::hipModuleLoadData(&mut module, KERNELS.0.as_ptr().cast()) } {
            // The runtime requires code for every visible device, not only for this one.
            hipError_t::hipErrorNoBinaryForGpu
            | hipError_t::hipErrorInvalidImage
            | hipError_t::hipErrorSharedObjectInitFailed => {
                clear_last_error();
                Err(unavailable(format!(
                    "the kernels were built for {TARGETS}, which excludes the {} or another \
                     visible device; rebuild with its architecture in FUSED_ADAM_HIP_ARCH, or hide \
                     it with HIP_VISIBLE_DEVICES",
                    self.get_device_name()?
                )))
            }
            code => check_result("hipModuleLoadData", code).map(|()| module as Handle),
        }
    }
}

impl Driver for HipDriver {
    forward_calls! {
        fill_zeros(dst, len, stream) = hipMemsetAsync(dst as _, 0, len, stream as _);
        copy_h2d(dst, src, len, stream) =
            hipMemcpyAsync(dst as _, src as _, len, hipMemcpyHostToDevice, stream as _);
        copy_d2h(dst, src, len, stream) =
            hipMemcpyAsync(dst as _, src as _, len, hipMemcpyDeviceToHost, stream as _);
        record_event(event, stream) = hipEventRecord(event as _, stream as _);
        stream_wait_event(stream, event) = hipStreamWaitEvent(stream as _, event as _, 0);
        synchronize_event(event) = hipEventSynchronize(event as _);
        synchronize_stream(stream) = hipStreamSynchronize(stream as _);
    }

    fn make_current(&self) -> Result<Option<Handle>> {
        let mut previous = 0;
        // SAFETY: the output pointer is that of a local.
        unsafe { call!(hipGetDevice(&mut previous)) }?;
        if previous == self.0 {
            return Ok(None);
        }
        self.set_current(self.0 as Handle).map(|()| Some(previous as Handle))
    }

    fn set_current(&self, ordinal: Handle) -> Result<()> {
        // SAFETY: the runtime validates the ordinal.
        unsafe { call!(hipSetDevice(ordinal as i32)) }
    }

    fn get_device_name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the runtime writes at most 255 bytes, so the last stays 0.
        unsafe { call!(hipDeviceGetName(name.as_mut_ptr().cast(), 255, self.0)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    fn get_sm_count(&self) -> Result<u32> {
        let attribute = sys::hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount;
        let mut count = 0;
        // SAFETY: the output pointer is that of a local.
        unsafe { call!(hipDeviceGetAttribute(&mut count, attribute, self.0)) }?;
        Ok(count as u32)
    }

    fn create(&self, kind: ResourceKind) -> Result<Handle> {
        let mut handle = ptr::null_mut::<c_void>();
        let out = &raw mut handle;
        // SAFETY: each call outputs a pointer, and `out` points to a local one.
        unsafe {
            match kind {
                ResourceKind::Memory(bytes) => call!(hipMalloc(out, bytes))?,
                ResourceKind::Pinned(bytes) => call!(hipHostMalloc(out, bytes, 0))?,
                ResourceKind::Stream => call!(hipStreamCreateWithFlags(out.cast(), NON_BLOCKING))?,
                ResourceKind::Event => call!(hipEventCreateWithFlags(out.cast(), DISABLE_TIMING))?,
                ResourceKind::Module => return self.load_module(),
            }
        }
        Ok(handle as Handle)
    }

    unsafe fn destroy(&self, kind: ResourceKind, handle: Handle) -> Result<()> {
        // SAFETY: the trait's preconditions make `handle` valid.
        unsafe {
            match kind {
                ResourceKind::Memory(_) => call!(hipFree(handle as _)),
                ResourceKind::Pinned(_) => call!(hipHostFree(handle as _)),
                ResourceKind::Stream => call!(hipStreamDestroy(handle as _)),
                ResourceKind::Event => call!(hipEventDestroy(handle as _)),
                ResourceKind::Module => call!(hipModuleUnload(handle as _)),
            }
        }
    }

    unsafe fn get_function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut function = ptr::null_mut();
        // SAFETY: the trait's preconditions make `module` valid.
        unsafe { call!(hipModuleGetFunction(&mut function, module as _, name.as_ptr())) }?;
        Ok(function as Handle)
    }

    unsafe fn launch(&self, launch: &Launch, stream: Handle) -> Result<()> {
        let (kernel, grid, block) = (launch.function as _, launch.blocks, launch.threads);
        let (argument, size) = (launch.argument as usize, &raw const launch.argument_size as usize);
        // HIP documents only the `extra` buffer for passing parameters, not `kernelParams`.
        let mut extra = [LAUNCH_PARAM_BUFFER, argument, LAUNCH_PARAM_SIZE, size, LAUNCH_PARAM_END];
        let (null, extra, stream) = (ptr::null_mut(), extra.as_mut_ptr().cast(), stream as _);
        // SAFETY: the trait's preconditions. The runtime copies the parameter before it returns.
        unsafe {
            call!(hipModuleLaunchKernel(kernel, grid, 1, 1, block, 1, 1, 0, stream, null, extra))
        }
    }

    unsafe fn query_event(&self, event: Handle) -> Result<bool> {
        // SAFETY: the trait's preconditions make `event` valid.
        match unsafe { sys::hipEventQuery(event as _) } {
            hipError_t::hipErrorNotReady => Ok(false),
            code => check_result("hipEventQuery", code).map(|()| true),
        }
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: it has no preconditions.
        unsafe { call!(hipDeviceSynchronize()) }
    }

    unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let mut status = hipStreamCaptureStatus::hipStreamCaptureStatusNone;
        // The default stream cannot capture.
        if stream != 0 {
            // SAFETY: the trait's preconditions make `stream` valid.
            unsafe { call!(hipStreamIsCapturing(stream as _, &mut status)) }?;
        }
        Ok(status != hipStreamCaptureStatus::hipStreamCaptureStatusNone)
    }

    fn exchange_capture_mode(&self, mut mode: CaptureMode) -> Result<CaptureMode> {
        // SAFETY: `mode` is a local with the layout of the runtime's enum.
        unsafe { call!(hipThreadExchangeStreamCaptureMode((&raw mut mode).cast())) }?;
        Ok(mode)
    }
}
