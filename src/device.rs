//! The device that a step runs on.

use std::{fmt, path::Path, sync::Arc};

use crate::cpu::{Cpu, DefaultPool, Simd, ThreadPool};
use crate::gpu::{self, Gpu, Queue, cuda};
use crate::{error::Result, tuning::Tuning};

/// A GPU with one of its streams, or the CPU. Cloning is cheap.
///
/// `Display` names the hardware and its instruction set.
#[derive(Clone)]
pub struct Device {
    /// The cudarc object of `queue`'s stream. It is declared first to drop before the `Gpu`, as
    /// `queue`'s reference to the stream does.
    cuda_stream: Option<cuda::Stream>,
    queue: Option<Queue>,
    /// `None` selects [`Simd::detect`].
    simd: Option<Simd>,
    pool: Arc<dyn ThreadPool>,
    pub(crate) tuning: Tuning,
    fallback_reason: Option<Arc<str>>,
}

impl Device {
    /// The first CUDA device, else the first HIP device, else the CPU.
    /// [`fallback_reason`](Self::fallback_reason) explains a fallback to the CPU.
    pub fn auto() -> Self {
        let reason = match Self::cuda(0) {
            Ok(device) => return device,
            Err(cuda) if cfg!(feature = "hip") => match Self::hip(0) {
                Ok(device) => return device,
                Err(hip) => format!("{cuda}; {hip}"),
            },
            Err(cuda) => cuda.to_string(),
        };
        Self { fallback_reason: Some(reason.into()), ..Self::cpu() }
    }

    /// The CPU, with the instruction set of [`Simd::detect`] and the current rayon pool. Without the
    /// `rayon` feature it uses only the calling thread.
    pub fn cpu() -> Self {
        let (pool, tuning) = (Arc::new(DefaultPool), Tuning::default());
        Self { cuda_stream: None, queue: None, simd: None, pool, tuning, fallback_reason: None }
    }

    /// An NVIDIA GPU, with its primary context and default stream. It needs the `cuda` feature.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let (stream, queue) = cuda::open_device(ordinal)?;
        Ok(Self { cuda_stream: Some(stream), queue: Some(queue), ..Self::cpu() })
    }

    /// An AMD GPU, with its default stream. It needs the `hip` feature.
    pub fn hip(ordinal: usize) -> Result<Self> {
        Ok(Self { queue: Some(gpu::open_hip(ordinal, None)?), ..Self::cpu() })
    }

    /// As [`hip`](Self::hip), for steps on the memory and streams of a framework. `library` is a
    /// shared library of that framework, which this process has loaded.
    ///
    /// A process can load two versions of the HIP runtime, and their work is mutually unordered. On
    /// Linux it is an error if `library` uses a different runtime from this crate.
    pub fn hip_shared_with(ordinal: usize, library: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { queue: Some(gpu::open_hip(ordinal, Some(library.as_ref()))?), ..Self::cpu() })
    }

    /// Uses `simd` for all CPU work, including offload. It is an error if the CPU does not support it.
    pub fn with_simd(self, simd: Simd) -> Result<Self> {
        let device = Self { simd: Some(simd), ..self };
        device.cpu_executor()?;
        Ok(device)
    }

    /// Runs all CPU work on `pool` instead of rayon.
    #[must_use]
    pub fn with_thread_pool(self, pool: impl ThreadPool + 'static) -> Self {
        Self { pool: Arc::new(pool), ..self }
    }

    /// Sets the GPU's launch and batch sizes.
    pub fn with_tuning(self, tuning: Tuning) -> Result<Self> {
        tuning.validate()?;
        Ok(Self { tuning, ..self })
    }

    /// Why [`auto`](Self::auto) fell back to the CPU, if it did.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    /// Whether this is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.queue.is_some()
    }

    /// Waits for all work on all streams of the GPU. On the CPU it does nothing.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.as_ref().map_or(Ok(()), |queue| queue.gpu.synchronize())
    }

    /// The GPU backends in this build, each with its compiled architectures, such as `("CUDA",
    /// "sm_80 sm_90 compute_90")`.
    pub fn built_in() -> Vec<(&'static str, &'static str)> {
        gpu::list_backends()
    }

    /// The stream that steps run on, if this is an NVIDIA GPU.
    #[cfg(feature = "cuda")]
    pub fn cuda_stream(&self) -> Option<&Arc<cudarc::driver::CudaStream>> {
        self.stream()
    }

    pub(crate) fn stream(&self) -> Option<&cuda::Stream> {
        self.cuda_stream.as_ref()
    }

    /// A CPU device with this device's instruction set and thread pool.
    pub(crate) fn without_gpu(&self) -> Self {
        Self { simd: self.simd, pool: self.pool.clone(), ..Self::cpu() }
    }

    pub(crate) fn queue(&self) -> Option<&Queue> {
        self.queue.as_ref()
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.queue.as_ref().map(|queue| &queue.gpu)
    }

    pub(crate) fn cpu_executor(&self) -> Result<Cpu> {
        Cpu::new(self.simd.map_or_else(Simd::detect, Ok)?, self.pool.clone())
    }
}

/// The GPU of a cudarc stream, with steps on that stream. The kernels load on first use.
#[cfg(feature = "cuda")]
impl From<Arc<cudarc::driver::CudaStream>> for Device {
    fn from(stream: Arc<cudarc::driver::CudaStream>) -> Self {
        let queue = Some(cuda::create_queue(stream.clone()));
        Self { cuda_stream: Some(stream), queue, ..Self::cpu() }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.queue, self.cpu_executor()) {
            (Some(queue), _) => queue.gpu.fmt(f),
            (None, Ok(cpu)) => cpu.fmt(f),
            (None, Err(error)) => write!(f, "CPU ({error})"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
