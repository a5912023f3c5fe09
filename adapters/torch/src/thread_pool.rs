//! Runs CPU work on torch's intra-op threads. They spin for a while after each operator, so a second
//! pool would compete with them for the cores.

use std::cell::Cell;
use std::ffi::c_void;

use fused_adam::ThreadPool;
use libloading::Library;

type Task = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);
/// `torch_parallel_for` of torch's stable C interface.
type ParallelFor =
    unsafe extern "C" fn(begin: i64, end: i64, grain: i64, task: Task, context: *mut c_void) -> i32;

thread_local! {
    static THREAD_COUNT: Cell<usize> = const { Cell::new(1) };
}

/// Sets the maximum number of threads for the steps that the calling thread runs.
pub fn set_thread_count(thread_count: usize) {
    THREAD_COUNT.set(thread_count);
}

#[derive(Clone, Copy)]
pub struct TorchThreadPool(ParallelFor);

impl TorchThreadPool {
    /// `library` is torch's extension module, which CPython never unloads.
    pub fn load(library: &Library) -> Option<Self> {
        // SAFETY: the signature is that of torch/csrc/stable/c/shim.h, which torch keeps stable.
        unsafe { library.get("torch_parallel_for") }.ok().map(|symbol| Self(*symbol))
    }
}

impl ThreadPool for TorchThreadPool {
    fn threads(&self) -> usize {
        THREAD_COUNT.get()
    }

    fn broadcast(&self, thread_count: usize, mut work: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn run_work(_begin: i64, _end: i64, work: *mut c_void) {
            // SAFETY: the context points to `work`, and torch returns only after every task has.
            unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: `run_work` gets the context that it expects. If the call fails, the caller of
        // `broadcast` does the remaining work.
        unsafe { (self.0)(0, thread_count as i64, 1, run_work, (&raw mut work).cast()) };
    }
}
