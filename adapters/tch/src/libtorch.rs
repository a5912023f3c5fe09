//! Accesses libtorch's current CUDA stream and thread pool through its stable C ABI, because tch exposes
//! neither.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use fused_adam::ThreadPool;
use fused_adam::cudarc::driver::CudaStream;
use libloading::Library;

use crate::error::{Error, Result};

/// The status code that libtorch's C functions return on success.
const SUCCESS: i32 = 0;

type GetStream = unsafe extern "C" fn(device: i32, stream: *mut *mut c_void) -> i32;
type Task = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

unsafe extern "C" {
    fn torch_parallel_for(
        begin: i64,
        end: i64,
        grain: i64,
        task: Task,
        context: *mut c_void,
    ) -> i32;
}

/// Returns the core crate's device for `device`, configured to use libtorch's thread pool.
pub fn open_device(device: tch::Device) -> Result<fused_adam::Device> {
    let adam_device = match device {
        tch::Device::Cpu => fused_adam::Device::cpu(),
        tch::Device::Cuda(ordinal) => fused_adam::Device::cuda(ordinal)?,
        other => return Err(Error::Backend(format!("{other:?}"))),
    };
    Ok(adam_device.with_thread_pool(LibtorchThreadPool))
}

/// An optimizer's device, as a handle of each library.
#[derive(Debug)]
pub struct Device {
    pub tch: tch::Device,
    pub adam: fused_adam::Device,
    pub host: fused_adam::Device,
    /// Resolved at run time, because a CPU build of libtorch lacks the symbol.
    get_stream: Option<(GetStream, Library)>,
}

impl Device {
    pub fn new(adam_device: &fused_adam::Device) -> Result<Self> {
        let (tch, get_stream) = match adam_device.cuda_stream().map(|stream| stream.context()) {
            None if !adam_device.is_gpu() => (tch::Device::Cpu, None),
            Some(context) if context.is_primary() => {
                let get_stream = load_get_stream().map_err(|cause| Error::NoCuda(cause.into()))?;
                (tch::Device::Cuda(context.ordinal()), Some(get_stream))
            }
            _ => return Err(Error::Backend(adam_device.to_string())),
        };
        Ok(Self { tch, adam: adam_device.clone(), host: fused_adam::Device::cpu(), get_stream })
    }

    /// Returns the calling thread's current CUDA stream, or `None` on the CPU.
    pub fn current_stream(&self) -> Result<Option<Arc<CudaStream>>> {
        let Some((get_stream, _)) = &self.get_stream else { return Ok(None) };
        let Some(adam_stream) = self.adam.cuda_stream() else { return Ok(None) };
        let (context, mut stream) = (adam_stream.context(), ptr::null_mut());
        // SAFETY: `stream` is a valid output pointer, and `self` keeps the function's library loaded.
        if unsafe { get_stream(context.ordinal() as i32, &mut stream) } != SUCCESS {
            return Err(tch::TchError::Torch("libtorch has no current CUDA stream".into()).into());
        }
        // SAFETY: both libtorch and `context` use the device's primary context, and the stream stays
        // alive while it is current.
        Ok(Some(unsafe { context.wrap_borrowed_stream(stream.cast()) }))
    }
}

fn load_get_stream() -> Result<(GetStream, Library), libloading::Error> {
    // SAFETY: the library is part of libtorch, so it is safe to load. `GetStream` matches the
    // declaration in aoti_torch/c/shim.h, and the caller stores the library with the function pointer.
    unsafe {
        let library = Library::new(libloading::library_filename("torch_cuda"))?;
        Ok((*library.get("aoti_torch_get_current_cuda_stream")?, library))
    }
}

/// libtorch's threads spin-wait after each operator, so a second pool would compete for their cores.
struct LibtorchThreadPool;

impl ThreadPool for LibtorchThreadPool {
    fn threads(&self) -> usize {
        tch::get_num_threads() as usize
    }

    fn broadcast(&self, thread_count: usize, mut work: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn run_task(_begin: i64, _end: i64, work: *mut c_void) {
            // SAFETY: `work` points to the argument of `broadcast`, which outlives every task because
            // `torch_parallel_for` joins them.
            unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: the context pointer has the type that `run_task` casts it to. The status is ignored,
        // because the caller of `broadcast` runs any remaining work.
        unsafe { torch_parallel_for(0, thread_count as i64, 1, run_task, (&raw mut work).cast()) };
    }
}
