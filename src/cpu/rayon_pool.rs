//! [`DefaultPool`] on the current rayon pool.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};
use std::{hint, mem};

use super::thread_pool::{DefaultPool, ThreadPool};

impl ThreadPool for DefaultPool {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    /// Waits only for the threads that have started `work`. A rayon scope would wait for every job to
    /// start, which takes milliseconds if a core is busy, and deadlocks after a fork.
    fn broadcast(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        // SAFETY: a job calls `work` only while it holds the read lock. Before this function returns
        // or unwinds, `JoinGuard::drop` takes the write lock and removes the reference.
        let work = unsafe { mem::transmute::<&(dyn Fn() + Sync), Work>(work) };
        // `SHARED_WORK` may already be destroyed if a thread-local's destructor takes a step.
        let guard = JoinGuard(SHARED_WORK.try_with(Arc::clone).unwrap_or_default());
        *guard.0.work.write().unwrap_or_else(PoisonError::into_inner) = Some(work);
        // Jobs that are still queued from an earlier call count toward `threads`. Otherwise the queue
        // would grow without bound while all of the pool's threads are busy.
        for _ in guard.0.queued_jobs.load(Ordering::SeqCst) + 1..threads {
            let shared = guard.0.clone();
            shared.queued_jobs.fetch_add(1, Ordering::SeqCst);
            rayon::spawn(move || {
                shared.queued_jobs.fetch_sub(1, Ordering::SeqCst);
                if let Ok(Some(work)) = shared.work.try_read().as_deref() {
                    work();
                }
            });
        }
        work();
    }
}

type Work = &'static (dyn Fn() + Sync);

/// The state that a thread shares with the jobs that it has spawned.
#[derive(Default)]
struct SharedWork {
    work: RwLock<Option<Work>>,
    /// The number of jobs that have not started.
    queued_jobs: AtomicUsize,
}

thread_local! {
    /// A thread always spawns into the same pool: the one that it belongs to, or else the global one.
    static SHARED_WORK: Arc<SharedWork> = Arc::default();
}

/// On drop, waits for the jobs that are running the work, and prevents others from starting it.
struct JoinGuard(Arc<SharedWork>);

impl Drop for JoinGuard {
    fn drop(&mut self) {
        // Spin first: the other threads' last tasks usually take less time than a sleep and wake-up.
        let (work, start) = (&self.0.work, Instant::now());
        while work.try_write().is_err() && start.elapsed() < Duration::from_micros(100) {
            hint::spin_loop();
        }
        *work.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, atomic::AtomicU64, mpsc};

    use super::*;

    fn build_pool() -> rayon::ThreadPool {
        rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap()
    }

    #[test]
    fn broadcast_waits_for_started_jobs() {
        let (barrier, finished) = (Barrier::new(2), AtomicU64::new(0));
        build_pool().install(|| {
            let caller = rayon::current_thread_index();
            DefaultPool.broadcast(2, &|| {
                barrier.wait();
                if rayon::current_thread_index() != caller {
                    std::thread::sleep(Duration::from_millis(20));
                }
                finished.fetch_add(1, Ordering::Relaxed);
            });
            assert_eq!(finished.load(Ordering::Relaxed), 2);
        });
    }

    #[test]
    fn busy_thread_is_not_awaited_and_queues_one_job() {
        let (pool, calls) = (build_pool(), AtomicU64::new(0));
        let ((started, has_started), (release, released)) = (mpsc::channel(), mpsc::channel());
        pool.spawn(move || {
            started.send(()).unwrap();
            released.recv().unwrap()
        });
        has_started.recv().unwrap();
        pool.install(|| {
            (0..100).for_each(|_| {
                DefaultPool.broadcast(2, &|| _ = calls.fetch_add(1, Ordering::Relaxed))
            });
            // Each queued job holds one reference.
            assert_eq!(SHARED_WORK.with(Arc::strong_count), 2);
        });
        release.send(()).unwrap();
        // A thread runs a broadcast only after its local queue is empty.
        pool.broadcast(|_| ());
        assert_eq!(calls.into_inner(), 100);
    }
}
