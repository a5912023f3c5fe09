//! The timing options and the timer of all Rust benchmarks. Times are in seconds.

use std::array;
use std::num::NonZero;
use std::time::Instant;

use anyhow::Result;

#[derive(Clone, Copy, clap::Args)]
pub struct TimingArgs {
    /// Samples per median [default: 9, or 1 in a dry run]
    #[arg(long)]
    rounds: Option<NonZero<usize>>,
    /// Use tiny sizes to test the benchmark itself; always on in a debug build
    #[arg(long)]
    dry_run: bool,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

/// A sample repeats a short call for `min_seconds`, up to `max_calls` times, so that timer resolution
/// and GPU synchronization overhead are negligible.
pub struct SampleSize {
    pub min_seconds: f64,
    pub max_calls: u32,
}

pub struct Timer {
    pub dry_run: bool,
    pub rounds: usize,
    sample_size: SampleSize,
    synchronize: Box<dyn Fn() -> Result<()>>,
}

impl Timer {
    /// `synchronize` waits for all work that is enqueued on the device.
    pub fn new(
        args: TimingArgs,
        sample_size: SampleSize,
        synchronize: impl Fn() -> Result<()> + 'static,
    ) -> Self {
        let dry_run = args.dry_run || cfg!(debug_assertions);
        if dry_run {
            println!("dry run: the sizes are too small for meaningful timings");
        }
        let rounds = args.rounds.map_or(if dry_run { 1 } else { 9 }, NonZero::get);
        Self { dry_run, rounds, sample_size, synchronize: Box::new(synchronize) }
    }

    /// Returns the output of `work`, and its time including all device work that it enqueues.
    pub fn time_call<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        (self.synchronize)()?;
        let start = Instant::now();
        let output = work()?;
        (self.synchronize)()?;
        Ok((output, start.elapsed().as_secs_f64()))
    }

    /// The median time of `call(index)` after warm-up, for each `index` below `N`. Samples are
    /// interleaved, so that drift in the machine's speed affects all indices equally.
    pub fn time_interleaved<const N: usize>(
        &self,
        mut call: impl FnMut(usize) -> Result<()>,
    ) -> Result<[f64; N]> {
        let mut sample = |index: usize, calls: u32| {
            let ((), total) = self.time_call(|| (0..calls).try_for_each(|_| call(index)))?;
            anyhow::Ok(total / f64::from(calls))
        };
        let SampleSize { min_seconds, max_calls } = self.sample_size;
        let mut call_counts = [1; N];
        for (index, calls) in call_counts.iter_mut().enumerate() {
            // The first call allocates and touches memory.
            sample(index, 1)?;
            if !self.dry_run {
                *calls = max_calls.min((min_seconds / sample(index, 1)?).ceil() as u32);
            }
        }
        measure_medians(self.rounds, || {
            let mut times = [0.0; N];
            for (index, time) in times.iter_mut().enumerate() {
                *time = sample(index, call_counts[index])?;
            }
            Ok(times)
        })
    }
}

/// Calls `run_round` `round_count` times, and returns the median of each of its `N` times.
pub fn measure_medians<const N: usize>(
    round_count: usize,
    mut run_round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let mut rounds = (0..round_count).map(|_| run_round()).collect::<Result<Vec<_>>>()?;
    Ok(array::from_fn(|index| {
        rounds.sort_by(|a, b| a[index].total_cmp(&b[index]));
        rounds[round_count / 2][index]
    }))
}
