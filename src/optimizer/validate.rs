//! Checks handles, and the types, lengths and devices that a step over raw addresses cannot check.

use super::handles::{GroupId, Operands, Param};
use super::{adam::Adam, entry::Entry};
use crate::error::{Error, Problem, Result, check_length};
use crate::gpu::{cuda, driver::ContextId};
use crate::{memory::ArrayRef, options::Offload};

impl Adam {
    /// Returns the index of `group` in `settings.groups`.
    pub(super) fn resolve_group(&self, group: GroupId) -> Result<usize> {
        if group.optimizer != self.id {
            return Err(Error::Argument(Problem::Foreign("group")));
        }
        Ok(group.index as usize)
    }

    /// Returns the index of `param` in `entries`.
    pub(super) fn resolve_param(&self, param: Param) -> Result<usize> {
        if param.optimizer != self.id {
            return Err(Error::Argument(Problem::Foreign("parameter")));
        }
        let index = param.index as usize;
        if self.entries[index].is_removed() {
            return Err(self.tensor_error(index, index, Problem::Removed));
        }
        Ok(index)
    }

    #[inline(always)]
    pub(super) fn check_operands(
        &self,
        entry: &Entry,
        operands: &Operands<'_, '_>,
    ) -> Result<(), Problem> {
        self.check_weight(entry, &operands.weight)?;
        self.check_operand("gradient", entry, &operands.grad)?;
        match &operands.copy {
            Some(copy) => self.check_operand("copy", entry, copy),
            None => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn check_weight(&self, entry: &Entry, weight: &ArrayRef<'_>) -> Result<(), Problem> {
        if weight.dtype != entry.dtype {
            return Err(Problem::DType { expected: entry.dtype, found: weight.dtype });
        }
        self.check_operand("weight", entry, weight)
    }

    /// Checks the length and the device of a tensor's weight, gradient or copy.
    #[inline(always)]
    pub(super) fn check_operand(
        &self,
        operand: &'static str,
        entry: &Entry,
        array: &ArrayRef<'_>,
    ) -> Result<(), Problem> {
        check_length(operand, entry.len, array.len)?;
        match array.context_id() {
            None if self.settings.groups[entry.group].offload == Offload::Cpu => Ok(()),
            context_id => self.check_device(operand, context_id),
        }
    }

    /// Checks that `array` is one element on the optimizer's device.
    pub(super) fn check_scalar(
        &self,
        operand: &'static str,
        array: &ArrayRef<'_>,
    ) -> Result<(), Problem> {
        check_length(operand, 1, array.len)?;
        self.check_device(operand, array.context_id())
    }

    pub(super) fn check_stream(&self, stream: Option<&cuda::Stream>) -> Result<()> {
        let Some(stream) = stream else { return Ok(()) };
        self.check_device("stream", Some(cuda::get_context_id(stream))).map_err(Error::Argument)
    }

    #[inline(always)]
    fn check_device(
        &self,
        operand: &'static str,
        actual: Option<ContextId>,
    ) -> Result<(), Problem> {
        let expected = self.device.queue().map(|queue| queue.gpu.id);
        if actual == expected { Ok(()) } else { Err(wrong_device(operand, expected, actual)) }
    }

    /// The error for entry `index`, which is at `position` in the caller's list.
    #[cold]
    pub(super) fn tensor_error(&self, position: usize, index: usize, problem: Problem) -> Error {
        Error::Tensor { index: position, name: Some(self.entries[index].name().into()), problem }
    }

    /// Adds the name to an [`Error::Tensor`]. `indices` maps its list position to an entry.
    #[cold]
    pub(super) fn add_tensor_name(&self, indices: &[usize], error: Error) -> Error {
        match error {
            Error::Tensor { index, problem, .. } => {
                self.tensor_error(index, indices[index], problem)
            }
            other => other,
        }
    }

    /// Converts an [`Error::Argument`] to a [`tensor_error`](Self::tensor_error).
    #[cold]
    pub(super) fn attribute_to_tensor(&self, position: usize, index: usize, error: Error) -> Error {
        match error {
            Error::Argument(problem) => self.tensor_error(position, index, problem),
            other => other,
        }
    }
}

#[cold]
pub fn wrong_device(
    operand: &'static str,
    expected: Option<ContextId>,
    actual: Option<ContextId>,
) -> Problem {
    let [expected, mut actual] = [expected, actual].map(|context_id| {
        context_id.map_or("the host".into(), |context_id| context_id.to_string())
    });
    if actual == expected {
        actual = format!("another context of {actual}");
    }
    Problem::Device { operand, expected, found: actual }
}
