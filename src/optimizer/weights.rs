//! Synchronous host access to borrowed weights, outside a step.

use std::{marker::PhantomData, sync::Arc};

use super::adam::Adam;
use super::handles::{Weight, WeightMut};
use crate::error::{Problem, Result};
use crate::memory::{self, ArrayRef};
use crate::{address::Address, dtype::DType, gpu::Gpu, state::codec};

/// A borrowed array that no queued work uses.
pub(super) struct IdleArray<'a> {
    gpu: Option<Arc<Gpu>>,
    address: Address,
    pub dtype: DType,
    bytes: usize,
    _borrow: PhantomData<&'a ()>,
}

/// Exclusively borrowed weights and their optional 16-bit copy, which no queued work uses.
pub(super) struct IdleWeight<'a> {
    pub weight: IdleArray<'a>,
    copy: Option<IdleArray<'a>>,
}

impl IdleArray<'_> {
    /// Copies to `destination`, starting at byte `offset`.
    pub fn read(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        assert!(offset + destination.len() <= self.bytes);
        // SAFETY: the range lies within the borrowed array, which is on `self.gpu` and idle.
        unsafe { memory::read(self.gpu.as_ref(), destination, self.address + offset) }
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = memory::allocate_zeroed(self.bytes)?;
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }
}

impl IdleWeight<'_> {
    /// Copies `source` to the weights at byte `offset`, and rounds the same elements into the copy.
    pub fn write(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        let Self { weight, copy } = self;
        assert!(offset + source.len() <= weight.bytes);
        // SAFETY: the range lies within the exclusively borrowed array, which is on `weight.gpu`
        // and idle.
        unsafe { memory::write(weight.gpu.as_ref(), weight.address + offset, source) }?;
        let Some(copy) = copy else { return Ok(()) };
        let rounded = codec::round_to_16_bits(copy.dtype, source);
        // SAFETY: as above. The copy has as many elements as the f32 weights, at half their size.
        unsafe { memory::write(copy.gpu.as_ref(), copy.address + offset / 2, &rounded) }
    }
}

impl Adam {
    /// Validates `weights`, and waits until no queued work uses them. Returns each with its entry index.
    pub(super) fn acquire_weights<'a>(
        &self,
        weights: impl IntoIterator<Item = Weight<'a>>,
    ) -> Result<Vec<(usize, IdleArray<'a>)>> {
        let to_mut = |Weight { param, array }| WeightMut { param, array, copy: None };
        let idle = self.acquire_weights_mut(weights.into_iter().map(to_mut))?.into_iter();
        // Only the read-only part is returned, since these borrows are shared.
        Ok(idle.map(|(index, idle)| (index, idle.weight)).collect())
    }

    /// As [`acquire_weights`](Self::acquire_weights), for writing.
    pub(super) fn acquire_weights_mut<'a>(
        &self,
        weights: impl IntoIterator<Item = WeightMut<'a>>,
    ) -> Result<Vec<(usize, IdleWeight<'a>)>> {
        let mut checked = Vec::new();
        for WeightMut { param, array: weight, copy } in weights {
            let index = self.resolve_param(param)?;
            self.check_weight_and_copy(index, &weight, copy.as_ref())
                .map_err(|problem| self.tensor_error(index, index, problem))?;
            checked.push((index, weight, copy));
        }
        checked.sort_by_key(|&(index, ..)| index);
        if let Some([(index, ..), _]) = checked.array_windows().find(|[a, b]| a.0 == b.0) {
            return Err(self.tensor_error(*index, *index, Problem::Repeated));
        }
        if !checked.is_empty() {
            self.device.synchronize()?;
        }
        let to_idle = |array: ArrayRef<'a>| IdleArray {
            gpu: self.device.gpu().filter(|_| array.context_id().is_some()).cloned(),
            dtype: array.dtype,
            bytes: array.len * array.dtype.size(),
            address: array.into_address(self.device.stream(), &mut Vec::new()),
            _borrow: PhantomData,
        };
        let idle = checked.into_iter().map(|(index, weight, copy)| {
            (index, IdleWeight { weight: to_idle(weight), copy: copy.map(to_idle) })
        });
        Ok(idle.collect())
    }

    fn check_weight_and_copy(
        &self,
        index: usize,
        weight: &ArrayRef<'_>,
        copy: Option<&ArrayRef<'_>>,
    ) -> Result<(), Problem> {
        let entry = &self.entries[index];
        self.check_weight(entry, weight)?;
        let Some(copy) = copy else { return Ok(()) };
        if entry.dtype != DType::F32 || copy.dtype == DType::F32 {
            return Err(Problem::CopyType);
        }
        self.check_operand("copy", entry, copy)
    }
}
