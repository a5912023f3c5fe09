//! Detects overlapping arrays in a step. Only gradients may overlap, since they are read-only.

use std::ops::Range;

use super::validate::{ByteRange, get_byte_ranges};
use crate::error::{Error, Problem, Result};
use crate::{address::Address, multi_tensor::step::Step};

/// Caches the sorted address ranges that a step writes. Frameworks reallocate gradients every step
/// and little else, so the cache stays valid until another array moves.
#[derive(Default)]
pub struct OverlapChecker {
    written_ranges: Vec<Range<Address>>,
    ranges_are_current: bool,
    gradients_are_checked: bool,
}

impl OverlapChecker {
    pub fn invalidate(&mut self, only_gradient_moved: bool) {
        self.ranges_are_current &= only_gradient_moved;
        self.gradients_are_checked = false;
    }

    /// Precondition: each tensor of `step` has passed validation.
    pub fn check(&mut self, step: &Step<'_>) -> Result<()> {
        let tensor_ranges = || {
            step.tensors.iter().map(|tensor| get_byte_ranges(tensor, &step.groups[tensor.group]))
        };
        if !self.ranges_are_current {
            self.written_ranges.clear();
            self.written_ranges.extend(
                tensor_ranges().flat_map(|[_, written @ ..]| written).filter_map(to_addresses),
            );
            self.written_ranges.sort_unstable_by_key(|range| range.start);
            if let Some([_, later]) =
                self.written_ranges.array_windows().find(|[a, b]| b.start < a.end)
            {
                return Err(describe_overlap(step, later.start));
            }
            self.ranges_are_current = true;
        }
        if !self.gradients_are_checked {
            for grad in tensor_ranges().filter_map(|[grad, ..]| to_addresses(grad)) {
                let next = self.written_ranges.partition_point(|written| written.end <= grad.start);
                if let Some(written) =
                    self.written_ranges.get(next).filter(|range| range.start < grad.end)
                {
                    return Err(describe_overlap(step, written.start.max(grad.start)));
                }
            }
            self.gradients_are_checked = true;
        }
        Ok(())
    }
}

fn to_addresses(array: ByteRange) -> Option<Range<Address>> {
    (array.bytes != 0).then(|| array.address..array.address + array.bytes)
}

/// Builds the error for two arrays that contain `address`, at least one of which is written.
#[cold]
fn describe_overlap(step: &Step<'_>, address: Address) -> Error {
    let (mut read, mut written) = (Vec::new(), Vec::new());
    for (index, tensor) in step.tensors.iter().enumerate() {
        for (position, array) in
            get_byte_ranges(tensor, &step.groups[tensor.group]).into_iter().enumerate()
        {
            if to_addresses(array).is_some_and(|range| range.contains(&address)) {
                if position == 0 { &mut read } else { &mut written }.push((index, array.operand));
            }
        }
    }
    written.append(&mut read);
    let ((other, other_operand), (index, operand)) = (written[0], written[1]);
    Error::tensor(index, Problem::Overlap { operand, other, other_operand })
}
