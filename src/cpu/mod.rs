//! The CPU backend: runs [`math`](crate::math) over a plan's tensors, with SIMD and multiple threads.

mod accumulate;
mod executor;
mod norm;
mod pointers;
#[cfg(feature = "rayon")]
mod rayon_pool;
mod runner;
mod simd;
mod thread_pool;
mod update;

pub(crate) use self::runner::{StepRunner, prepare_tensors};
pub(crate) use self::{
    executor::Cpu, norm::SumsOfSquares, thread_pool::DefaultPool, update::Rejected,
};
pub use self::{simd::Simd, thread_pool::ThreadPool};
