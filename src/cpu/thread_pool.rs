//! The interface to the threads that CPU passes run on.

/// The threads that CPU work runs on.
///
/// The default is the current rayon pool. A program whose threads busy-wait, as OpenMP's do, can
/// provide them through this trait, so that two pools do not compete for the cores.
pub trait ThreadPool: Send + Sync {
    /// The maximum number of threads for a pass, including the caller. It is queried before each pass.
    fn threads(&self) -> usize;

    /// Calls `work` concurrently, once on each of up to `threads` threads, preferably including this
    /// one. The calls take their tasks from a shared queue.
    fn broadcast(&self, threads: usize, work: &(dyn Fn() + Sync));
}

/// The current rayon pool or, without the `rayon` feature, only the calling thread.
pub(crate) struct DefaultPool;

#[cfg(not(feature = "rayon"))]
impl ThreadPool for DefaultPool {
    fn threads(&self) -> usize {
        1
    }

    fn broadcast(&self, _threads: usize, work: &(dyn Fn() + Sync)) {
        work();
    }
}
