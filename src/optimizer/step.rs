//! Converts borrowed tensors to a raw [`Step`], and submits it.

use std::mem;

use super::controls::{Controls, Sums};
use super::handles::{Operands, Update};
use super::store::{Rollback, Store};
use super::{adam::Adam, borrows::Borrows, entry::Entry, report::Report};
use crate::error::{Error, Problem, Result};
use crate::multi_tensor::{Address, Aliasing, SUM_WORDS, Step, Tensor};
use crate::{memory::ArrayRef, state::Slot};

impl Adam {
    /// Takes one step over any subset of the tensors. Omitted and frozen tensors keep their weights
    /// and their step counts.
    ///
    /// On a GPU it queues the work on the device's stream and returns without waiting, unless a
    /// group has [`Offload::Cpu`](crate::Offload::Cpu).
    pub fn step<'a>(
        &mut self,
        updates: impl IntoIterator<Item = Update<'a>>,
    ) -> Result<Report<'_>> {
        self.step_with(Controls::new(), updates)
    }

    /// As [`step`](Self::step), on another stream of the same CUDA device.
    #[cfg(feature = "cuda")]
    pub fn step_on<'a>(
        &mut self,
        stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        updates: impl IntoIterator<Item = Update<'a>>,
    ) -> Result<Report<'_>> {
        self.step_with(Controls::new().stream(stream), updates)
    }

    /// As [`step`](Self::step), with scalars on the device or a norm that is reduced across ranks.
    pub fn step_with<'a>(
        &mut self,
        controls: Controls<'_>,
        updates: impl IntoIterator<Item = Update<'a>>,
    ) -> Result<Report<'_>> {
        self.take_step(controls, updates.into_iter().map(|update| update.0))?;
        Ok(self.report())
    }

    /// Records a step into the graph that its stream is capturing, and runs nothing.
    ///
    /// Each replay is one step: step counts advance, a dynamic loss scale adjusts, and the values
    /// of `controls` are reread. All other options are fixed at capture. Read a replay's result
    /// with [`report`](Self::report). It rejects a stream that is not capturing, and a group with
    /// [`Offload::Cpu`](crate::Offload::Cpu).
    ///
    /// # Safety
    ///
    /// Replays outlive these borrows. This optimizer and all memory in `controls` and `updates`
    /// must outlive the last replay. During a replay, nothing else may write that memory, read what
    /// the step writes, or use the optimizer's state, so order other steps with replays.
    ///
    /// State may be reallocated by [`remove`](Self::remove), by [`reset`](Self::reset), and by a
    /// [`set_group`](Self::set_group) that changes how it is stored. No replay may follow those calls.
    pub unsafe fn capture<'a>(
        &mut self,
        controls: Controls<'_>,
        updates: impl IntoIterator<Item = Update<'a>>,
    ) -> Result<()> {
        // SAFETY: the preconditions are the same.
        unsafe { self.run_step(controls, updates.into_iter().map(|update| update.0), true) }
    }

    pub(super) fn take_step<'w, 'g>(
        &mut self,
        controls: Controls<'_>,
        updates: impl Iterator<Item = Operands<'w, 'g>>,
    ) -> Result<()> {
        // SAFETY: `run_step` has no preconditions without capture: an eager step completes, in
        // stream order, before its borrows end.
        unsafe { self.run_step(controls, updates, false) }?;
        self.steps = self.steps.saturating_add(1);
        Ok(())
    }

    /// # Safety
    ///
    /// If `capturing`, as for [`capture`](Self::capture).
    unsafe fn run_step<'w, 'g>(
        &mut self,
        mut controls: Controls<'_>,
        updates: impl Iterator<Item = Operands<'w, 'g>>,
        capturing: bool,
    ) -> Result<()> {
        self.stepper.check_whole()?;
        self.grad_sums.check_empty("step")?;
        let stream = controls.stream.take();
        self.check_stream(stream.as_ref())?;
        let device = self.device.clone();
        let mut borrows = Borrows::new(&device, stream.as_ref())?;
        if borrows.is_capturing != capturing {
            return Err(Error::Capture(match capturing {
                true => "`capture` needs a GPU stream that has begun a capture",
                false => "replays would outlive this step's borrows; use `Adam::capture`",
            }));
        }
        self.call_count += 1;
        self.step_tensors.clear();
        self.step_indices.clear();
        let mut is_state_allocated = true;
        for update in updates {
            is_state_allocated &= self.push_tensor(update, &mut borrows)?;
        }
        // SAFETY: the preconditions are the same, and the borrows of `updates` are still live.
        let result = unsafe { self.submit(controls, &mut borrows, is_state_allocated) };
        match &result {
            Ok(()) => {
                self.last_step.call = self.call_count;
                mem::swap(&mut self.last_step.indices, &mut self.step_indices);
                // Reserve now, so that the second step does not allocate.
                self.step_indices.clear();
                self.step_indices.reserve(self.step_tensors.len());
            }
            Err(Error::Interrupted(_)) => self.stepper.interrupt(),
            Err(_) => {}
        }
        result.map_err(|error| self.add_tensor_name(&self.step_indices, error))
    }

    /// Validates `update` and appends it to `step_tensors`. Returns whether all its state is allocated.
    ///
    /// Inlined into the caller's loop, where each array's storage type is known, so that most
    /// checks are optimized away.
    #[inline(always)]
    fn push_tensor<'s, 'w: 's, 'g: 's>(
        &mut self,
        update: Operands<'w, 'g>,
        borrows: &mut Borrows<'s>,
    ) -> Result<bool> {
        let (position, index) = (self.step_tensors.len(), update.param.index as usize);
        if update.param.optimizer != self.id {
            return Err(Error::tensor(position, Problem::Foreign("parameter")));
        }
        if self.entries[index].last_call >= self.call_count {
            return self.check_skippable(position, index).map(|()| true);
        }
        self.check_operands(&self.entries[index], &update)
            .map_err(|problem| self.tensor_error(position, index, problem))?;
        self.entries[index].last_call = self.call_count;
        let to_error = |error| self.attribute_to_tensor(position, index, error);
        let weight = borrows.register(update.weight).map_err(to_error)?;
        let grad = borrows.register(update.grad).map_err(to_error)?;
        let copy = update.copy.map(|copy| borrows.register(copy)).transpose().map_err(to_error)?;
        let Entry { len, group, dtype, key, .. } = self.entries[index];
        let mut tensor = Tensor { len, group, key, index, weight, grad, copy, ..Tensor::default() };
        set_state_addresses(&mut tensor, &self.store, index);
        self.step_tensors.push(tensor);
        self.step_indices.push(index);
        Ok(self.store.layout(index).satisfies(&self.settings.groups[group], dtype))
    }

    /// # Safety
    ///
    /// As for [`run_step`](Self::run_step), and the borrows behind `step_tensors` must be live.
    unsafe fn submit<'s, 'a: 's>(
        &mut self,
        controls: Controls<'a>,
        borrows: &mut Borrows<'s>,
        is_state_allocated: bool,
    ) -> Result<()> {
        let mut register = |operand, array: ArrayRef<'a>| -> Result<Address> {
            self.check_scalar(operand, &array).map_err(Error::Argument)?;
            Ok(borrows.register(array)?.address)
        };
        let mut optional = |operand, array: Option<_>| array.map(|array| register(operand, array));
        let loss_scale_at = optional("loss scale", controls.loss_scale).transpose()?;
        let next_loss_scale_at =
            optional("next loss scale", controls.next_loss_scale).transpose()?;
        let skip_at = optional("skip flag", controls.skip).transpose()?;
        let mut lr_at = Vec::new();
        for (group, lr) in controls.lr {
            lr_at.push((self.resolve_group(group)?, register("learning rate", lr)?));
        }
        let reduces_only_global_norm =
            controls.reduce.is_some() && controls.reduce_per_tensor.is_none();
        if reduces_only_global_norm && self.settings.max_tensor_norm.is_some() {
            return Err(Error::Argument(Problem::UnreducedTensorNorms));
        }
        let (gpu, count) = (self.device.gpu(), self.entries.len());
        let reserve = |max_norm| self.norm_buffers.reserve(gpu, max_norm, count);
        let tensor_norms = self.settings.max_tensor_norm.map(reserve).transpose()?;
        let rollback = if is_state_allocated { None } else { Some(self.allocate_step_state()?) };

        let step = Step {
            tensors: &self.step_tensors,
            groups: &self.settings.groups,
            lr_at: &lr_at,
            max_grad_norm: self.settings.max_grad_norm,
            tensor_norms,
            loss_scale: self.settings.loss_scale,
            loss_scale_at,
            next_loss_scale_at,
            skip_at,
            seed: self.settings.seed,
            stream: Some(borrows.raw_stream),
            capturable: borrows.is_capturing,
            ..Step::default()
        };
        let result = borrows.run_ordered(|| {
            let aliasing = if borrows.may_alias { Aliasing::Unknown } else { Aliasing::Disjoint };
            // SAFETY: each array was checked against its entry and is borrowed, exclusively if it
            // is written, and no entry is listed twice. GPU memory is freed only in stream order or
            // after a wait.
            let mut pending = unsafe { self.stepper.begin_with_aliasing(&step, aliasing) }?;
            let global_sums = pending.sums().map(|address| (address, SUM_WORDS));
            let tensor_sums =
                tensor_norms.filter(|_| count > 0).map(|norms| (norms.sums_at, count * SUM_WORDS));
            let reductions =
                [controls.reduce.zip(global_sums), controls.reduce_per_tensor.zip(tensor_sums)];
            for (reduce, words) in reductions.into_iter().flatten() {
                // SAFETY: `words` belong to `pending`, and `run_ordered` has just cleared cudarc's
                // errors.
                unsafe { Sums::call_reduce(words, self.device.is_gpu(), borrows.stream, reduce) }
                    .map_err(Error::Reduce)?;
            }
            pending.apply()
        });
        if result.is_ok() {
            self.norm_buffers.last_used = tensor_norms;
        }
        if let Some(rollback) = rollback
            && !matches!(result, Ok(()) | Err(Error::Interrupted(_)))
        {
            self.store.roll_back(rollback);
        }
        result
    }

    #[cold]
    fn allocate_step_state(&mut self) -> Result<Rollback> {
        let layouts: Vec<_> =
            self.step_indices.iter().map(|&index| (index, self.required_layout(index))).collect();
        let rollback = self.store.allocate(layouts)?;
        for (tensor, &index) in self.step_tensors.iter_mut().zip(&self.step_indices) {
            set_state_addresses(tensor, &self.store, index);
        }
        Ok(rollback)
    }

    /// Accepts a frozen entry, which the step skips, and rejects one that is removed or listed twice.
    #[cold]
    fn check_skippable(&self, position: usize, index: usize) -> Result<()> {
        let problem = match &self.entries[index] {
            entry if entry.is_removed() => Problem::Removed,
            entry if entry.is_trainable() => Problem::Repeated,
            _ => return Ok(()),
        };
        Err(self.tensor_error(position, index, problem))
    }
}

#[inline(always)]
fn set_state_addresses(tensor: &mut Tensor, store: &Store, index: usize) {
    for (slot, address) in Slot::ALL.into_iter().zip(store.addresses(index)) {
        *tensor.address_mut(slot) = address;
    }
}
