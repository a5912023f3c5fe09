//! Reads and sets a tensor's state and its master weights.

use super::weights::{IdleArray, IdleWeight};
use super::{adam::Adam, handles::Param};
use crate::error::{Result, check_length, check_option};
use crate::memory::{self, Storage, StorageMut};
use crate::state::{Layout, Slot, codec};

/// Access to a tensor's state. On a GPU each method waits for the optimizer's steps.
impl Adam {
    /// The number of steps that have updated `param`.
    pub fn step_count(&self, param: Param) -> Result<u64> {
        self.read_count(self.resolve_param(param)?, Slot::Step)
    }

    /// The first moment.
    pub fn exp_avg(&self, param: Param) -> Result<Vec<f32>> {
        self.read_values(self.resolve_param(param)?, Slot::ExpAvg)
    }

    /// The second moment.
    pub fn exp_avg_sq(&self, param: Param) -> Result<Vec<f32>> {
        self.read_values(self.resolve_param(param)?, Slot::ExpAvgSq)
    }

    /// The running maximum of the second moment, over the steps that had `amsgrad`.
    pub fn max_exp_avg_sq(&self, param: Param) -> Result<Vec<f32>> {
        self.read_values(self.resolve_param(param)?, Slot::MaxExpAvgSq)
    }

    /// Sets both moments and the step count, for example to continue from another optimizer. The
    /// moments are rounded to the nearest values of the group's format.
    ///
    /// AMSGrad's running maximum restarts at `exp_avg_sq`.
    pub fn set_moments(
        &mut self,
        param: Param,
        step_count: u64,
        exp_avg: &[f32],
        exp_avg_sq: &[f32],
    ) -> Result<()> {
        let index = self.resolve_param(param)?;
        check_option(step_count <= i64::MAX as u64, "step_count", "below 2^63", step_count)?;
        let first = self.encode_moment(index, Slot::ExpAvg, exp_avg)?;
        let second = self.encode_moment(index, Slot::ExpAvgSq, exp_avg_sq)?;
        let fields = [
            (Slot::Step, &step_count.to_le_bytes()[..]),
            (Slot::ExpAvg, &first),
            (Slot::ExpAvgSq, &second),
            (Slot::MaxExpAvgSq, &second),
        ];
        self.set_fields(index, &fields)
    }

    /// Sets the running maximum of the second moment, in a group with `amsgrad`.
    pub fn set_max_exp_avg_sq(&mut self, param: Param, values: &[f32]) -> Result<()> {
        let index = self.resolve_param(param)?;
        let amsgrad = self.settings.groups[self.entries[index].group].amsgrad;
        check_option(amsgrad, "amsgrad", "true for `set_max_exp_avg_sq`", amsgrad)?;
        let stored = self.encode_moment(index, Slot::MaxExpAvgSq, values)?;
        self.set_fields(index, &[(Slot::MaxExpAvgSq, &stored)])
    }

    /// The f32 master weights: `weight` joined with its remainder, if it has one.
    ///
    /// Any queued work may write `weight`, so this synchronizes the GPU.
    pub fn master_weights(
        &self,
        param: Param,
        weight: &(impl Storage + ?Sized),
    ) -> Result<Vec<f32>> {
        let (index, weight) = &self.acquire_weights([param.weight(weight)])?[0];
        self.read_masters(*index, weight)
    }

    /// Rounds `values` to nearest into `weight`, and stores the low-order bits in the remainder.
    ///
    /// It works before the first step, so f32 pretrained weights keep their precision. A group
    /// without `master_weights` has no remainder, and only rounds. This synchronizes the GPU.
    pub fn set_master_weights(
        &mut self,
        param: Param,
        weight: &mut (impl StorageMut + ?Sized),
        values: &[f32],
    ) -> Result<()> {
        let (index, mut weight) = self.acquire_weights_mut([param.weight_mut(weight)])?.remove(0);
        check_length("master weight", self.entries[index].len, values.len())
            .map_err(|problem| self.tensor_error(index, index, problem))?;
        let parts = codec::split(self.entries[index].dtype, values)?;
        self.store.allocate([(index, self.remainder_layout(index))])?;
        self.poison_on_error(|adam| adam.write_masters(index, &mut weight, &parts))
    }

    /// The EMA of the f32 weights, over the steps that had `ema`. Before the first such step it
    /// equals [`master_weights`](Self::master_weights), which is why this takes `weight`.
    pub fn ema(&self, param: Param, weight: &(impl Storage + ?Sized)) -> Result<Vec<f32>> {
        self.check_has_ema([self.resolve_param(param)?])?;
        let (index, weight) = &self.acquire_weights([param.weight(weight)])?[0];
        self.read_ema(*index, weight)
    }

    /// The bytes that are allocated for state and for accumulated gradients, on the device and the host.
    pub fn allocated_bytes(&self) -> usize {
        self.store.allocated_bytes() + self.grad_sums.allocated_bytes()
    }

    /// Reads `weight`, joined with the remainder of tensor `index` if it has one.
    pub(super) fn read_masters(&self, index: usize, weight: &IdleArray<'_>) -> Result<Vec<f32>> {
        let remainder = self.read_field(index, Slot::Remainder)?;
        codec::join(weight.dtype, &weight.to_bytes()?, remainder.as_deref())
    }

    /// Reads the EMA of tensor `index`, or its master weights if it has none.
    pub(super) fn read_ema(&self, index: usize, weight: &IdleArray<'_>) -> Result<Vec<f32>> {
        match self.read_count(index, Slot::EmaStep)? {
            0 => self.read_masters(index, weight),
            _ => self.read_values(index, Slot::Ema),
        }
    }

    /// Checks that at least one of these tensors has an EMA, or is in a group with `ema`.
    pub(super) fn check_has_ema(&self, indices: impl IntoIterator<Item = usize>) -> Result<()> {
        for index in indices {
            let is_enabled = self.settings.groups[self.entries[index].group].ema.is_some();
            if is_enabled || self.read_count(index, Slot::EmaStep)? != 0 {
                return Ok(());
            }
        }
        check_option(false, "ema", "set before the EMA is read", None::<f64>)
    }

    /// A layout with only the remainder, or an empty one if the tensor's options require none.
    pub(super) fn remainder_layout(&self, index: usize) -> Layout {
        self.required_layout(index).filter(|slot| slot == Slot::Remainder)
    }

    /// Writes the result of [`codec::split`]. The remainder is dropped if the tensor has no such field.
    pub(super) fn write_masters(
        &mut self,
        index: usize,
        weight: &mut IdleWeight<'_>,
        (high, remainder): &(Vec<u8>, Vec<u8>),
    ) -> Result<()> {
        weight.write(0, high)?;
        // SAFETY: acquiring `weight` synchronized the device.
        unsafe { self.write_field(index, Slot::Remainder, 0, remainder) }
    }

    /// Copies `source` to the field `slot` at byte `offset`, if the tensor has that field.
    ///
    /// # Safety
    ///
    /// All steps must have completed.
    pub(super) unsafe fn write_field(
        &mut self,
        index: usize,
        slot: Slot,
        offset: usize,
        source: &[u8],
    ) -> Result<()> {
        match self.store.layout(index).format(slot) {
            // SAFETY: the caller guarantees that no step is running.
            Some(_) => unsafe { self.store.write(index, slot, offset, source) },
            None => Ok(()),
        }
    }

    pub(super) fn read_count(&self, index: usize, slot: Slot) -> Result<u64> {
        Ok(self.read_field(index, slot)?.map_or(0, |bytes| bytemuck::pod_read_unaligned(&bytes)))
    }

    pub(super) fn read_values(&self, index: usize, slot: Slot) -> Result<Vec<f32>> {
        let layout = self.store.layout(index);
        match layout.format(slot).zip(self.read_field(index, slot)?) {
            Some((format, bytes)) => format.decode(&bytes, layout.len()),
            None => memory::allocate_zeroed(layout.len()),
        }
    }

    /// Reads the bytes of the field `slot`, if the tensor has it.
    pub(super) fn read_field(&self, index: usize, slot: Slot) -> Result<Option<Vec<u8>>> {
        let layout = self.store.layout(index);
        if layout.format(slot).is_none() {
            return Ok(None);
        }
        let mut bytes = memory::allocate_zeroed(layout.bytes(slot))?;
        self.stepper.wait()?;
        // SAFETY: all steps have completed.
        unsafe { self.store.read(index, slot, 0, &mut bytes) }?;
        Ok(Some(bytes))
    }

    /// Encodes `values` as the moment `slot`, in the format of the tensor's group.
    fn encode_moment(&self, index: usize, slot: Slot, values: &[f32]) -> Result<Vec<u8>> {
        let entry = &self.entries[index];
        check_length(slot.name(), entry.len, values.len())
            .map_err(|problem| self.tensor_error(index, index, problem))?;
        slot.encode(self.settings.groups[entry.group].moments, values)
    }

    /// Allocates the tensor's required state, and writes each of `fields` that it then has.
    fn set_fields(&mut self, index: usize, fields: &[(Slot, &[u8])]) -> Result<()> {
        self.stepper.wait()?;
        self.store.allocate([(index, self.required_layout(index))])?;
        self.poison_on_error(|adam| {
            // SAFETY: all steps have completed.
            fields
                .iter()
                .try_for_each(|&(slot, bytes)| unsafe { adam.write_field(index, slot, 0, bytes) })
        })
    }
}
