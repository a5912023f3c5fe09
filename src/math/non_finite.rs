//! The log of tensors that had a non-finite value.
//!
//! Tensor `index` uses entry `index % NON_FINITE_LOG_LEN`, which holds the maximum of
//! `step << 32 | !index`: the latest step, and within it the lowest index. So the order of the writes
//! does not matter, and the log never needs to be cleared.

use crate::kernel_abi::{NON_FINITE_LOG_LEN, Status};

/// Logs the tensors with these `indices` for step `status.steps`.
pub fn log_non_finite(status: &mut Status, indices: &[u32]) {
    for &index in indices {
        let entry = &mut status.non_finite_log[(index % NON_FINITE_LOG_LEN) as usize];
        *entry = (*entry).max(u64::from(status.steps) << 32 | u64::from(!index));
    }
}

/// Returns the latest step in `log`, and its tensor indices in ascending order.
pub fn decode_latest(log: &[u64]) -> (u32, Vec<usize>) {
    let step = log.iter().max().map_or(0, |entry| entry >> 32);
    let entries = log.iter().filter(|&&entry| entry != 0 && entry >> 32 == step);
    let mut indices: Vec<_> = entries.map(|&entry| !(entry as u32) as usize).collect();
    indices.sort_unstable();
    (step as u32, indices)
}
