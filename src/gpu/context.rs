//! A GPU context, its shared resources, and synchronous allocation and copies.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::{fmt, ptr};

use super::driver::{ContextId, Driver, ExternalStream, Handle, ResourceKind};
use super::events::BufferOrder;
use super::guard::{ContextGuard, DriverResource};
use crate::dtype::Moments;
use crate::error::{Error, Result};

/// A GPU and one of its streams.
#[derive(Clone)]
pub struct Queue {
    /// Keeps `stream` live. It drops first, so that the last reference to its context is the driver's.
    pub(super) _external: Option<Arc<dyn ExternalStream>>,
    pub gpu: Arc<Gpu>,
    pub stream: Handle,
}

/// One GPU context, shared by all its `Device`s, buffers and steppers.
pub struct Gpu {
    driver: Arc<dyn Driver>,
    pub id: ContextId,
    resources: OnceLock<ContextResources>,
    /// The streams that may be capturing a graph.
    external_streams: Mutex<Vec<Weak<dyn ExternalStream>>>,
    /// For each launcher, the event after its last eager step.
    step_events: Mutex<Vec<Weak<DriverResource>>>,
}

/// The resources that a context creates on first use. cuda/kernels.cuh defines the kernels.
pub struct ContextResources {
    pub accumulate_kernel: Handle,
    pub norm_kernel: Handle,
    pub prepare_kernel: Handle,
    /// In the order of `Moments::ALL`.
    pub update_kernels: [Handle; Moments::ALL.len()],
    _module: DriverResource,
    pub sm_count: u32,
    pub buffer_order: BufferOrder,
    /// The stream of synchronous copies. It is never part of a caller's capture.
    copy_stream: DriverResource,
}

/// Ignores poisoning, since no critical section in this module can panic partway through an update.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    /// Returns the shared `Gpu` of context `id`. Calls `create` only if there is none yet.
    pub fn get_or_create<D: Driver + 'static>(
        id: ContextId,
        create: impl FnOnce() -> D,
    ) -> Arc<Self> {
        static REGISTRY: Mutex<Vec<(ContextId, Weak<Gpu>)>> = Mutex::new(Vec::new());
        let mut registry = lock(&REGISTRY);
        registry.retain(|(_, gpu)| gpu.strong_count() > 0);
        // A live `Gpu` retains its context, so no other context can have the same handle.
        let mut matching = registry.iter().filter(|(other_id, _)| *other_id == id);
        if let Some(gpu) = matching.find_map(|(_, gpu)| gpu.upgrade()) {
            return gpu;
        }
        let (driver, (resources, external_streams, step_events)) =
            (Arc::new(create()), Default::default());
        let gpu = Arc::new(Self { driver, id, resources, external_streams, step_events });
        registry.push((id, Arc::downgrade(&gpu)));
        gpu
    }

    /// Makes this context current until the guard drops.
    pub fn enter(&self) -> Result<ContextGuard<'_>> {
        ContextGuard::new(&self.driver)
    }

    /// Registers a stream whose captures [`synchronize`](Self::synchronize) must not invalidate.
    pub fn register_stream(&self, stream: Weak<dyn ExternalStream>) {
        let mut streams = lock(&self.external_streams);
        streams.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&stream));
        streams.push(stream);
    }

    pub(super) fn register_step_event(&self, event: &Arc<DriverResource>) {
        let mut events = lock(&self.step_events);
        events.retain(|other| other.strong_count() > 0);
        events.push(Arc::downgrade(event));
    }

    /// Waits for the eager steps of every launcher, without invalidating any capture.
    pub fn wait_for_steps(&self) -> Result<()> {
        let events: Vec<_> = lock(&self.step_events).iter().filter_map(Weak::upgrade).collect();
        events.iter().try_for_each(|event| event.synchronize())
    }

    /// Waits for all work on the GPU. That would invalidate a capture, so it is an error while a
    /// registered stream is capturing.
    pub fn synchronize(&self) -> Result<()> {
        let driver = self.enter()?;
        for stream in lock(&self.external_streams).iter().filter_map(Weak::upgrade) {
            // SAFETY: `stream` is live, and was registered with this GPU.
            if unsafe { driver.is_capturing(stream.handle()) }? {
                return Err(Error::Capture(
                    "this call synchronizes the GPU; end the capture first",
                ));
            }
        }
        driver.synchronize_device()
    }

    pub fn get_resources(&self) -> Result<&ContextResources> {
        if let Some(resources) = self.resources.get() {
            return Ok(resources);
        }
        let driver = self.enter()?;
        let module = driver.create_resource(ResourceKind::Module)?;
        // SAFETY: `module` was just loaded on this device.
        let get_kernel = |name| unsafe { driver.get_function(*module, name) };
        let resources = ContextResources {
            accumulate_kernel: get_kernel(c"fused_adam_accumulate")?,
            norm_kernel: get_kernel(c"fused_adam_norm")?,
            prepare_kernel: get_kernel(c"fused_adam_prepare")?,
            update_kernels: [
                get_kernel(c"fused_adam_update_f32")?,
                get_kernel(c"fused_adam_update_bf16")?,
                get_kernel(c"fused_adam_update_int8")?,
            ],
            _module: module,
            sm_count: driver.get_sm_count()?,
            buffer_order: BufferOrder::new(&driver)?,
            copy_stream: driver.create_resource(ResourceKind::Stream)?,
        };
        Ok(self.resources.get_or_init(|| resources))
    }

    /// Calls `enqueue` with the copy stream, and waits for its work. This is allowed during a capture,
    /// and is not captured.
    fn run_blocking(&self, enqueue: impl FnOnce(&dyn Driver, Handle) -> Result<()>) -> Result<()> {
        let (stream, driver) = (&self.get_resources()?.copy_stream, self.enter()?);
        // A wait fails only after a fatal device error, so no copy outlives this call.
        enqueue(&*driver, **stream).and(stream.synchronize())
    }

    /// Allocates device memory, which is zeroed when this returns.
    pub fn allocate_zeroed(&self, bytes: usize) -> Result<DriverResource> {
        // Drivers reject an allocation of 0 bytes.
        let bytes = bytes.max(1);
        let memory = self.enter()?.create_resource(ResourceKind::Memory(bytes))?;
        // SAFETY: `memory` is new, and outlives the wait.
        self.run_blocking(|driver, stream| unsafe { driver.fill_zeros(*memory, bytes, stream) })?;
        Ok(memory)
    }

    /// Allocates zeroed pinned host memory. Kernels can access it at the same address, since every
    /// supported GPU has unified addressing.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<DriverResource> {
        let memory = self.enter()?.create_resource(ResourceKind::Pinned(bytes.max(1)))?;
        // SAFETY: `memory` is new, and has at least `bytes` bytes.
        unsafe { ptr::write_bytes(ptr::with_exposed_provenance_mut::<u8>(*memory), 0, bytes) };
        Ok(memory)
    }

    /// # Safety
    ///
    /// `dst` must point to `src.len()` bytes on this GPU, which no queued work uses.
    pub unsafe fn write(&self, dst: Handle, src: &[u8]) -> Result<()> {
        let (src, len @ 1..) = (src.as_ptr() as Handle, src.len()) else { return Ok(()) };
        // SAFETY: the caller guarantees `dst`, and `src` outlives the wait.
        self.run_blocking(|driver, stream| unsafe { driver.copy_h2d(dst, src, len, stream) })
    }

    /// # Safety
    ///
    /// `src` must point to `dst.len()` bytes on this GPU, which no queued work writes.
    pub unsafe fn read(&self, dst: &mut [u8], src: Handle) -> Result<()> {
        let (dst, len @ 1..) = (dst.as_mut_ptr() as Handle, dst.len()) else { return Ok(()) };
        // SAFETY: the caller guarantees `src`, and `dst` outlives the wait.
        self.run_blocking(|driver, stream| unsafe { driver.copy_d2h(dst, src, len, stream) })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.enter().and_then(|driver| driver.get_device_name());
        write!(f, "{} ({})", self.id, name.unwrap_or_else(|error| error.to_string()))
    }
}
