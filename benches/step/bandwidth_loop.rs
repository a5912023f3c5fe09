//! The CPU roofline: a step's loads and stores with almost no arithmetic.

use std::hint::black_box;
use std::sync::Mutex;
use std::{array, iter};

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::MmapMut;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use crate::case::{ArraySizes, StepSpec};

/// A cache line. All lines here are aligned, so they can be cast to SIMD vectors.
type Line = [u32; 16];

/// The number of elements processed in one array before moving to the next. A chunk of N-byte
/// elements fills N cache lines.
const CHUNK_LEN: usize = size_of::<Line>();

/// Replaces each array of a step with one flat array, using the same page sizes and threads.
pub struct BandwidthLoop {
    /// One per pair of dtypes.
    array_sets: Vec<ArraySet>,
    is_clipped: bool,
}

struct ArraySet {
    chunk_count: usize,
    grad: Array,
    outputs: Vec<Array>,
}

struct Array {
    map: MmapMut,
    start: usize,
    lines_per_chunk: usize,
}

/// A thread's work item: the same chunks of every array, each with its `lines_per_chunk`.
struct Task<'a> {
    grad: (&'a [Line], usize),
    outputs: Vec<(&'a mut [Line], usize)>,
}

impl BandwidthLoop {
    pub fn new(spec: &StepSpec, lengths: &[usize]) -> Result<Self> {
        let array_sets =
            spec.array_sizes(lengths).iter().map(ArraySet::new).collect::<Result<_>>()?;
        Ok(Self { array_sets, is_clipped: spec.is_clipped() })
    }

    /// The bytes that [`run`](Self::run) reads and writes.
    pub fn traffic_bytes(&self) -> usize {
        let count_bytes = |set: &ArraySet| {
            let read_lines = set.grad.lines_per_chunk * if self.is_clipped { 2 } else { 1 };
            let output_lines: usize = set.outputs.iter().map(|array| array.lines_per_chunk).sum();
            set.chunk_count * (read_lines + 2 * output_lines) * size_of::<Line>()
        };
        self.array_sets.iter().map(count_bytes).sum()
    }

    pub fn run(&mut self) {
        let arch = Arch::new();
        let mut tasks: Vec<_> =
            self.array_sets.iter_mut().flat_map(ArraySet::create_tasks).collect();
        if self.is_clipped {
            parallel_for(tasks.iter(), |task| arch.dispatch(ReadPass(task.grad.0)));
        }
        // Reverse order starts with the gradients that the first pass left in the cache.
        parallel_for(tasks.iter_mut().rev(), |task| arch.dispatch(task));
    }
}

/// Runs `tasks` on rayon's threads. Unlike with a parallel iterator, the calling thread also runs
/// tasks, which hides the workers' wake-up latency on small workloads.
fn parallel_for<T>(tasks: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let threads = rayon::current_num_threads().min(tasks.len() / 4);
    let tasks = Mutex::new(tasks);
    let next = || tasks.lock().expect("taking a task cannot panic").next();
    let drain = || iter::from_fn(next).for_each(&work);
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| drain()));
        drain();
    });
}

impl ArraySet {
    fn new(sizes: &ArraySizes) -> Result<Self> {
        let chunk_count = sizes.len.div_ceil(CHUNK_LEN);
        // Rounds down to whole bytes per element, which omits the block scales of int8 moments.
        let array = |index, bytes: usize| Array::new(index, chunk_count, bytes / sizes.len);
        let mut outputs = vec![array(1, sizes.weight_bytes)?];
        for &bytes in &sizes.state_bytes {
            let state = array(outputs.len() + 1, bytes)?;
            // The crate uses huge pages for its state, but not for weights and gradients.
            #[cfg(target_os = "linux")]
            let _ = state.map.advise(memmap2::Advice::HugePage);
            outputs.push(state);
        }
        let mut grad = array(0, sizes.grad_bytes)?;
        // Unwritten pages all map to the shared zero page, which would stay in the cache.
        let random_line: Line = array::from_fn(|_| fastrand::u32(..));
        outputs.par_iter_mut().chain([&mut grad]).for_each(|array| array.lines().fill(random_line));
        Ok(Self { chunk_count, grad, outputs })
    }

    fn create_tasks(&mut self) -> Vec<Task<'_>> {
        let task_chunks = (self.chunk_count / (16 * rayon::current_num_threads())).clamp(256, 8192);
        let grads = self.grad.partition(task_chunks).map(|(lines, count)| (&*lines, count));
        let mut tasks: Vec<_> = grads.map(|grad| Task { grad, outputs: Vec::new() }).collect();
        for array in &mut self.outputs {
            let slices = array.partition(task_chunks);
            tasks.iter_mut().zip(slices).for_each(|(task, slice)| task.outputs.push(slice));
        }
        tasks
    }
}

impl Array {
    fn new(index: usize, chunk_count: usize, lines_per_chunk: usize) -> Result<Self> {
        // Arrays with the same offset within a page would compete for the same cache sets.
        let start = index * 11 * size_of::<Line>();
        let map = MmapMut::map_anon(start + chunk_count * lines_per_chunk * size_of::<Line>())?;
        Ok(Self { map, start, lines_per_chunk })
    }

    fn lines(&mut self) -> &mut [Line] {
        cast_slice_mut(&mut self.map[self.start..])
    }

    fn partition(&mut self, chunk_count: usize) -> impl Iterator<Item = (&mut [Line], usize)> {
        let line_count = self.lines_per_chunk;
        self.lines().chunks_mut(chunk_count * line_count).map(move |lines| (lines, line_count))
    }
}

// SIMD is explicit below because the compiler auto-vectorizes across cache lines, using gathers and
// scatters that cannot saturate memory bandwidth.

/// Reads the gradients, like the norm pass.
struct ReadPass<'a>(&'a [Line]);

impl WithSimd for ReadPass<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        black_box(sum(simd, self.0));
    }
}

/// Reads the gradients, and reads and writes the other arrays.
impl WithSimd for &mut Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (grads, line_count) = self.grad;
        for chunk in 0..grads.len() / line_count {
            let grad = match line_count {
                2 => sum(simd, &grads.as_chunks::<2>().0[chunk]),
                _ => sum(simd, &grads.as_chunks::<4>().0[chunk]),
            };
            // Unrolled for each size: a short loop of unknown length can cost a third of the speed.
            for (lines, line_count) in &mut self.outputs {
                match line_count {
                    1 => add(simd, &mut lines.as_chunks_mut::<1>().0[chunk], grad),
                    2 => add(simd, &mut lines.as_chunks_mut::<2>().0[chunk], grad),
                    _ => add(simd, &mut lines.as_chunks_mut::<4>().0[chunk], grad),
                }
            }
        }
    }
}

#[inline(always)]
fn add<S: Simd>(simd: S, lines: &mut [Line], amount: S::u32s) {
    for vector in cast_slice_mut(lines) {
        *vector = simd.add_u32s(*vector, amount);
    }
}

#[inline(always)]
fn sum<S: Simd>(simd: S, lines: &[Line]) -> S::u32s {
    let mut sum = simd.splat_u32s(0);
    for &vector in cast_slice(lines) {
        sum = simd.add_u32s(sum, vector);
    }
    sum
}
