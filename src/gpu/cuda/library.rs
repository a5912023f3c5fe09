//! Loads NVIDIA's driver library, and detects when cudarc would load a different one from PyTorch.
//!
//! On Linux the driver is `libcuda.so.1`, which PyTorch and the CUDA runtime load. cudarc tries
//! `libcuda.so` first. That is usually a symbolic link to the same file, but it can be the toolkit's
//! stub or, under WSL2, a native Linux driver that a package has installed. It can also be a harmless
//! copy, so two different files are an error only once they behave differently.

use std::{ffi::c_uint, mem, ptr};

use cudarc::driver::{CudaContext, sys::CUcontext};
use libloading::Library;

use crate::error::{Error, Result};
use crate::gpu::symbols::get_library_path;

const SUCCESS: c_uint = 0;

/// Two functions of a library that stays loaded. They return integers, since an unknown library may
/// return a code that is not in cudarc's enum.
#[derive(Clone, Copy)]
struct EntryPoints {
    init: unsafe extern "C" fn(c_uint) -> c_uint,
    get_context: unsafe extern "C" fn(*mut CUcontext) -> c_uint,
}

impl EntryPoints {
    fn load(name: &str) -> Option<Self> {
        // SAFETY: `name` is a name of NVIDIA's driver, and the types are those of cuda.h.
        unsafe {
            let library = Library::new(name).ok()?;
            let init = *library.get("cuInit").ok()?;
            let get_context = *library.get("cuCtxGetCurrent").ok()?;
            mem::forget(library);
            Some(Self { init, get_context })
        }
    }
}

/// The driver, and a different file named `libcuda.so` that cudarc loads instead.
pub struct Shadowing {
    driver: EntryPoints,
    other: EntryPoints,
}

/// Checks that cudarc will find a library. Otherwise cudarc panics, which may abort the process.
pub fn load_driver() -> Result<Option<Shadowing>> {
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // Load the driver first: an already loaded `libcuda.so` would also match its soname.
    match (EntryPoints::load(name), EntryPoints::load("libcuda.so")) {
        (None, None) => Err(unavailable(format!("cannot load {name}; install NVIDIA's driver"))),
        (Some(driver), Some(other)) if !ptr::fn_addr_eq(driver.init, other.init) => {
            Ok(Some(Shadowing { driver, other }))
        }
        _ => Ok(None),
    }
}

impl Shadowing {
    /// After cudarc's library has failed to initialize, returns an error if the driver succeeds.
    pub fn diagnose_init_failure(&self) -> Option<Error> {
        // SAFETY: `cuInit` requires flags of 0.
        (unsafe { (self.driver.init)(0) } == SUCCESS).then(|| self.to_error())
    }

    /// Fails if the driver is also initialized, but does not report `context` as current. The driver's
    /// streams and addresses would then be invalid in cudarc's library.
    pub fn check_context_is_shared(&self, context: &CudaContext) -> Result<()> {
        let mut current = ptr::null_mut();
        // SAFETY: the output pointer is that of a local.
        let is_initialized = unsafe { (self.driver.get_context)(&mut current) } == SUCCESS;
        if is_initialized && current != context.cu_ctx() { Err(self.to_error()) } else { Ok(()) }
    }

    fn to_error(&self) -> Error {
        let [driver, other] =
            [self.driver, self.other].map(|library| get_library_path(library.init as *const ()));
        unavailable(format!(
            "{other} is loaded instead of the driver, {driver}; in an empty directory, run \
             `ln -s {driver} libcuda.so`, and put that directory first in LD_LIBRARY_PATH"
        ))
    }
}

pub fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: "CUDA", reason: reason.into() }
}
