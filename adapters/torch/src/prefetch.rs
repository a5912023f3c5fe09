//! Prefetches the Python and C++ objects of the next tensors while a scan reads the current one.
//!
//! A scan reads about forty cache lines per parameter, mostly by pointer chasing. A backward pass evicts
//! them all, so cache misses dominate the host time. The lines are nearly always those of the previous
//! step, in the same order. So a scan records each line that it reads, and prefetches the line that the
//! previous scan read `DISTANCE` entries later. docs/architecture.md gives the gain.
//!
//! Recorded addresses are never dereferenced, so a stale one only costs a useless prefetch.

use std::mem;

use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Far enough to hide the latency of main memory, and near enough for the lines to stay in L1.
const DISTANCE: usize = 64;
const CACHE_LINE_BYTES: usize = 64;

/// The cache lines of the previous scan, which the current scan overwrites in order.
#[derive(Default)]
pub struct Prefetcher {
    lines: Vec<usize>,
    cursor: usize,
}

impl Prefetcher {
    /// Starts a scan, with capacity for as many lines as the previous one read.
    pub fn rewind(&mut self) {
        self.lines.resize(mem::take(&mut self.cursor) + DISTANCE, 0);
        self.lines[..DISTANCE].iter().copied().for_each(prefetch);
    }

    /// Records `LINE_COUNT` consecutive cache lines, starting at `address`.
    #[inline(always)]
    pub fn record<const LINE_COUNT: usize>(&mut self, address: usize) {
        if let Some(window) = self.lines.get_mut(self.cursor..self.cursor + DISTANCE + LINE_COUNT) {
            for line in 0..LINE_COUNT {
                window[line] = address.wrapping_add(line * CACHE_LINE_BYTES);
                prefetch(window[DISTANCE + line]);
            }
        }
        self.cursor += LINE_COUNT;
    }

    /// Records an instance of a Python class, whose attribute pointers precede the object.
    #[inline(always)]
    pub fn record_instance(&mut self, object: &Bound<'_, PyAny>) {
        self.record::<2>(object.as_ptr().addr().wrapping_sub(CACHE_LINE_BYTES / 2));
    }

    /// Records a dictionary and its hash table.
    #[inline(always)]
    pub fn record_dict(&mut self, dict: &Bound<'_, PyDict>) {
        /// The word offset of `PyDictObject::ma_keys`.
        const KEYS_OFFSET: usize = 4;
        self.record::<1>(dict.as_ptr().addr());
        // SAFETY: a dictionary is at least six words long in every version of CPython.
        self.record::<3>(unsafe { dict.as_ptr().cast::<usize>().add(KEYS_OFFSET).read() });
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: usize) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: every x86-64 CPU has this instruction, and it ignores an invalid address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address as *const i8) }
        }
        target_arch = "aarch64" => {
            // SAFETY: every AArch64 CPU has this instruction, and it ignores an invalid address.
            unsafe {
                std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
            }
        }
        _ => { let _ = address; }
    }
}
