//! Validates a [`Step`] or an accumulation, and converts it to a [`Plan`]. It needs no device.

mod overlap;
mod validate;

use std::{array, mem};

use self::overlap::OverlapChecker;
pub use self::validate::Target;
use super::step::{Accumulation, Step};
use crate::error::{Error, Result, check_option};
use crate::kernel_abi::TensorDescriptor;
use crate::plan::{Placement, Plan, TILE};

/// What the caller knows about overlap between a step's arrays.
#[derive(Clone, Copy, PartialEq)]
pub enum Aliasing {
    Unknown,
    /// The borrow checker guarantees that only gradients can overlap.
    Disjoint,
}

/// Updates one [`Plan`] in place, so that unchanged descriptors need no upload or overlap check.
pub struct Planner {
    target: Target,
    plan: Plan,
    overlap: OverlapChecker,
}

impl Planner {
    pub fn new(target: Target) -> Self {
        Self { target, plan: Plan::default(), overlap: OverlapChecker::default() }
    }

    /// The latest plan. It must not be executed if planning failed.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn plan_step(&mut self, step: &Step<'_>, aliasing: Aliasing) -> Result<&Plan> {
        let plan = &mut self.plan;
        validate::fill_hyperparameters(step, &mut plan.groups)?;
        (plan.scaling, plan.needs_global_norm) = validate::build_scaling_args(step)?;
        (plan.seed, plan.is_norm_only) = (step.seed, step.norm_only);
        self.update_descriptors(step)?;
        if aliasing == Aliasing::Unknown && !step.norm_only {
            self.overlap.check(step)?;
        }
        Ok(&self.plan)
    }

    /// The descriptors keep the order of the addends.
    pub fn plan_accumulation(&mut self, accumulation: &Accumulation<'_>) -> Result<&Plan> {
        let (Accumulation { addends, factor, .. }, plan) = (*accumulation, &mut self.plan);
        check_option(factor.is_finite(), "factor", "finite", factor)?;
        plan.version += u64::from(plan.descriptors.len() != addends.len());
        plan.descriptors.resize(addends.len(), TensorDescriptor::default());
        let mut tile_count = 0u64;
        for (index, (addend, old)) in addends.iter().zip(&mut plan.descriptors).enumerate() {
            let new = validate::describe_addend(addend, tile_count, self.target)
                .map_err(|problem| Error::tensor(index, problem))?;
            plan.version += u64::from(!is_bitwise_equal(old, &new));
            (*old, tile_count) = (new, tile_count.wrapping_add(new.len.div_ceil(TILE)));
        }
        plan.starts[1..].fill((addends.len(), tile_count));
        Ok(plan)
    }

    /// A stable counting sort of the tensors by placement.
    fn update_descriptors(&mut self, step: &Step<'_>) -> Result<()> {
        let Self { target, plan, overlap } = self;
        let mut sizes = [(0, 0); Placement::COUNT];
        for (index, tensor) in step.tensors.iter().enumerate() {
            let placement = validate::get_placement(tensor, step, *target)
                .map_err(|problem| Error::tensor(index, problem))?;
            let size = &mut sizes[placement.index()];
            *size = (size.0 + 1, (tensor.len as u64).div_ceil(TILE).wrapping_add(size.1));
        }
        let mut end = (0, 0u64);
        plan.starts = array::from_fn(|placement| {
            let (start, size) = (end, sizes.get(placement).copied().unwrap_or_default());
            end = (start.0 + size.0, start.1.wrapping_add(size.1));
            start
        });
        if plan.descriptors.len() != step.tensors.len() {
            plan.descriptors.resize(step.tensors.len(), TensorDescriptor::default());
            plan.version += 1;
            overlap.invalidate(false);
        }

        let mut cursors = plan.starts;
        for (index, tensor) in step.tensors.iter().enumerate() {
            let to_error = |problem| Error::tensor(index, problem);
            let placement = validate::get_placement(tensor, step, *target).map_err(to_error)?;
            let (position, first_tile) = &mut cursors[placement.index()];
            let old = &mut plan.descriptors[*position];
            let new = validate::describe_tensor(tensor, step, *first_tile).map_err(to_error)?;
            if !is_bitwise_equal(old, &new) {
                overlap.invalidate(TensorDescriptor { grad: old.grad, ..new } == *old);
                plan.version += 1;
                *old = new;
            }
            *position += 1;
            *first_tile = first_tile.wrapping_add(new.len.div_ceil(TILE));
        }
        Ok(())
    }
}

/// `a == b` without the `memcmp` call that `==` makes for the array of state addresses.
#[inline(always)]
fn is_bitwise_equal(a: &TensorDescriptor, b: &TensorDescriptor) -> bool {
    type Words = [u64; size_of::<TensorDescriptor>() / 8];
    // SAFETY: kernel_abi.h declares all padding as fields, so every byte is initialized.
    let to_words = |descriptor| unsafe { mem::transmute::<TensorDescriptor, Words>(descriptor) };
    to_words(*a).iter().zip(to_words(*b)).fold(0, |differences, (a, b)| differences | a ^ b) == 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::multi_tensor::step::{Array, Tensor};
    use crate::{options::Group, plan::element_ranges};

    #[test]
    #[cfg(target_pointer_width = "64")]
    fn every_element_of_a_huge_tensor_is_planned_once() {
        let lengths = [(1 << 31) - 1, 0, 1 << 31, 1, (1 << 32) + 1, 0];
        let mut addresses = (1..).map(|n: usize| n << 36);
        let mut next_address = || addresses.next().unwrap();
        let tensors = lengths.map(|len| Tensor {
            len,
            weight: Array { address: next_address(), ..Array::default() },
            grad: Array { address: next_address(), ..Array::default() },
            exp_avg: next_address(),
            exp_avg_sq: next_address(),
            step: next_address(),
            ..Tensor::default()
        });
        let step = Step { tensors: &tensors, groups: &[Group::default()], ..Step::default() };
        let mut planner = Planner::new(Target::Gpu);
        let plan = planner.plan_step(&step, Aliasing::Unknown).unwrap();

        for chunk_tiles in [1 << 20, 1000, 4099] {
            let mut covered = [0; 6];
            let end = plan.all().tiles.end;
            for start in (0..end).step_by(chunk_tiles) {
                for (index, elements) in
                    element_ranges(&plan.descriptors, start..end.min(start + chunk_tiles as u64))
                {
                    assert_eq!(elements.start, covered[index]);
                    covered[index] = elements.end;
                }
            }
            assert_eq!(covered, lengths.map(|len| len as u64));
        }
    }
}
