//! The GPU backend: one [`Launcher`] over the [`Driver`](driver::Driver) trait, which CUDA and HIP
//! implement.

mod context;
#[cfg_attr(not(feature = "cuda"), path = "cuda/disabled.rs")]
pub mod cuda;
pub mod driver;
mod events;
mod guard;
#[cfg(feature = "hip")]
mod hip;
mod launcher;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod symbols;
mod tables;

pub use self::context::{Gpu, Queue};
pub use self::guard::DriverResource;
#[cfg(feature = "hip")]
pub use self::hip::open_device as open_hip;
pub use self::launcher::{HostSums, Launcher};

#[cfg(not(feature = "hip"))]
pub fn open_hip(_: usize, _: Option<&std::path::Path>) -> crate::error::Result<Queue> {
    let reason = "it was built without the `hip` feature; rebuild with it".into();
    Err(crate::error::Error::Unavailable { backend: "HIP", reason })
}

/// Returns the name and the compiled architectures of each GPU backend in this build.
pub fn list_backends() -> Vec<(&'static str, &'static str)> {
    let backends = [
        ("CUDA", cuda::TARGETS),
        #[cfg(feature = "hip")]
        ("HIP", hip::TARGETS),
    ];
    backends.into_iter().filter(|(_, targets)| !targets.is_empty()).collect()
}
