//! Validates each part of a step, and converts it to its kernel ABI struct.

use crate::dtype::{DType, Moments};
use crate::error::{Error, Problem, Result};
use crate::kernel_abi::{Hyperparameters, ScalingArgs, TensorDescriptor};
use crate::multi_tensor::step::{Addend, Array, Step, Tensor, TensorNorms};
use crate::options::{Group, LossScale, Offload, check_max_norm, validate_scaling};
use crate::state::{Layout, Slot};
use crate::{address::Address, math::norm::Bins, plan::Placement};

/// The kind of device that a plan is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Cpu,
    Gpu,
    /// A device without kernels, reachable only through `Transfers`.
    Foreign,
}

/// A byte range that a step reads or writes.
#[derive(Clone, Copy)]
pub struct ByteRange {
    pub operand: &'static str,
    pub address: Address,
    /// 0 for an array that the step does not use.
    pub bytes: usize,
    alignment: usize,
}

impl ByteRange {
    #[inline]
    fn typed<T>(operand: &'static str, address: Address, count: usize) -> Self {
        let bytes = count.saturating_mul(size_of::<T>());
        Self { operand, address, bytes, alignment: align_of::<T>() }
    }

    #[inline]
    fn of_array(operand: &'static str, Array { address, dtype, .. }: Array, len: usize) -> Self {
        Self { operand, address, bytes: len.saturating_mul(dtype.size()), alignment: dtype.size() }
    }

    /// Validates the range and returns its address, or 0 if it is unused.
    #[inline]
    fn validate(&self) -> Result<u64, Problem> {
        let Self { operand, address, bytes, alignment } = *self;
        if bytes == 0 {
            Ok(0)
        } else if address == 0 {
            Err(Problem::Null { operand })
        } else if address & (alignment - 1) != 0 {
            Err(Problem::Misaligned { operand, alignment })
        } else if address.checked_add(bytes).is_none() || bytes > isize::MAX as usize {
            Err(Problem::TooLarge { operand })
        } else {
            Ok(address as u64)
        }
    }
}

/// The ranges of `tensor`: first the read-only gradient, then the weight, the copy and each state
/// field, which are written.
#[inline(always)]
pub fn get_byte_ranges(tensor: &Tensor, group: &Group) -> [ByteRange; 3 + Slot::COUNT] {
    let Tensor { len, weight, copy, .. } = *tensor;
    let layout = Layout::of(group, weight.dtype, len);
    let mut ranges = [ByteRange::typed::<u16>("copy", 0, 0); _];
    ranges[0] = ByteRange::of_array("gradient", tensor.grad, tensor.len);
    ranges[1] = ByteRange::of_array("weight", weight, len);
    if let Some(copy) = copy {
        ranges[2] = ByteRange::typed::<u16>("copy", copy.address, len);
    }
    for slot in Slot::ALL {
        let (operand, address, bytes) = (slot.name(), tensor.address(slot), layout.bytes(slot));
        let alignment = slot.format(group.moments, weight.dtype).alignment();
        ranges[3 + slot as usize] = ByteRange { operand, address, bytes, alignment };
    }
    ranges
}

#[inline(always)]
pub fn describe_tensor(
    tensor: &Tensor,
    step: &Step<'_>,
    first_tile: u64,
) -> Result<TensorDescriptor, Problem> {
    let count = step.tensor_norms.map_or(u32::MAX as usize, |norms| norms.count);
    if tensor.index >= count {
        return Err(Problem::Index { index: tensor.index, count });
    }
    let (len, index, grad_type) = (tensor.len as u64, tensor.index as u32, tensor.grad.dtype as u8);
    if step.norm_only {
        let grad = ByteRange::of_array("gradient", tensor.grad, tensor.len).validate()?;
        return Ok(TensorDescriptor {
            first_tile,
            len,
            grad,
            index,
            grad_type,
            ..TensorDescriptor::default()
        });
    }
    let group = &step.groups[tensor.group];
    if tensor.copy.is_some_and(|copy| copy.dtype == DType::F32 || tensor.weight.dtype != DType::F32)
    {
        return Err(Problem::CopyType);
    }
    let [grad, weight, copy, fields @ ..] = get_byte_ranges(tensor, group);
    let (weight, grad, copy) = (weight.validate()?, grad.validate()?, copy.validate()?);
    let mut state = [0; Slot::COUNT];
    for (address, field) in state.iter_mut().zip(fields) {
        *address = field.validate()?;
    }
    Ok(TensorDescriptor {
        first_tile,
        len,
        weight,
        grad,
        copy,
        state,
        key: tensor.key,
        group: tensor.group as u32,
        index,
        weight_type: tensor.weight.dtype as u8,
        grad_type,
        copy_type: tensor.copy.unwrap_or_default().dtype as u8,
        moments: group.moments as u8,
        init_sum: 0,
    })
}

/// Builds the descriptor of an addend. Its `weight` field holds the address of the sum.
pub fn describe_addend(
    addend: &Addend,
    first_tile: u64,
    target: Target,
) -> Result<TensorDescriptor, Problem> {
    let Addend { len, grad, sum, first } = *addend;
    if target != Target::Cpu && grad.on_host {
        return Err(wrong_device("gradient", true));
    }
    Ok(TensorDescriptor {
        first_tile,
        len: len as u64,
        weight: ByteRange::typed::<f32>("sum", sum, len).validate()?,
        grad: ByteRange::of_array("gradient", grad, len).validate()?,
        grad_type: grad.dtype as u8,
        init_sum: first.into(),
        ..TensorDescriptor::default()
    })
}

#[inline(always)]
pub fn get_placement(
    tensor: &Tensor,
    step: &Step<'_>,
    target: Target,
) -> Result<Placement, Problem> {
    if step.norm_only {
        return match (target, tensor.grad.on_host) {
            (Target::Cpu, _) | (Target::Gpu, false) => Ok(Placement::Resident(Moments::F32)),
            (Target::Gpu, true) => Err(wrong_device("gradient", true)),
            (Target::Foreign, false) => Ok(Placement::Staged),
            (Target::Foreign, true) => Ok(Placement::Host),
        };
    }
    let Some(group) = step.groups.get(tensor.group) else {
        return Err(Problem::UnknownGroup(tensor.group));
    };
    if target == Target::Cpu {
        return Ok(Placement::Resident(group.moments));
    }
    let copy_on_host = tensor.copy.map(|copy| copy.on_host);
    match (group.offload == Offload::Cpu, tensor.weight.on_host, tensor.grad.on_host, copy_on_host)
    {
        (false, ..) if target == Target::Foreign => Err(offload_required()),
        (false, true, ..) => Err(wrong_device("weight", true)),
        (false, _, true, _) => Err(wrong_device("gradient", true)),
        (_, false, _, Some(true)) => Err(wrong_device("copy", true)),
        (false, ..) => Ok(Placement::Resident(group.moments)),
        (true, false, false, _) => Ok(Placement::Staged),
        (true, false, true, _) => Ok(Placement::StagedWeight),
        (true, true, false, _) => Err(wrong_device("gradient", false)),
        (true, true, true, Some(false)) => Ok(Placement::StagedCopy),
        (true, true, true, _) => Ok(Placement::Host),
    }
}

#[cold]
fn offload_required() -> Problem {
    let expected = "the host (set `Offload::Cpu`)".into();
    Problem::Device { operand: "state", expected, found: "a device with no kernels".into() }
}

#[cold]
fn wrong_device(operand: &'static str, on_host: bool) -> Problem {
    let (actual, expected) = match on_host {
        true => ("the host", "the GPU"),
        false => ("the GPU", "the host, like its weight"),
    };
    Problem::Device { operand, expected: expected.into(), found: actual.into() }
}

pub fn fill_hyperparameters(step: &Step<'_>, groups: &mut Vec<Hyperparameters>) -> Result<()> {
    groups.clear();
    for group in step.groups {
        group.validate()?;
        groups.push(Hyperparameters {
            lr: group.lr,
            beta1: group.betas.0,
            beta2: group.betas.1,
            eps: group.eps,
            weight_decay: group.weight_decay,
            ema_decay: group.ema.unwrap_or(1.0),
            decoupled_weight_decay: group.decoupled_weight_decay,
            bias_correction: group.bias_correction,
            maximize: group.maximize,
            ..Hyperparameters::default()
        });
    }
    for &(index, address) in step.lr_at {
        let group = groups.get_mut(index).ok_or(Error::Argument(Problem::UnknownGroup(index)))?;
        group.lr_ptr = validate_optional::<f32>("learning rate", Some(address), 1)?;
    }
    Ok(())
}

/// Returns the clipping and loss scaling arguments, and whether the step needs the global norm.
pub fn build_scaling_args(step: &Step<'_>) -> Result<(ScalingArgs, bool)> {
    validate_scaling(step.max_grad_norm, step.loss_scale)?;
    let is_scaled = step.loss_scale.is_some() || step.loss_scale_at.is_some();
    let needs_norm = step.max_grad_norm.is_some()
        || step.grad_norm_at.is_some()
        || is_scaled && !step.overflow_checked;
    let validate_f32 = |operand, address| validate_optional::<f32>(operand, address, 1);
    let global_sum = step.sums_at.filter(|_| needs_norm);
    let mut scaling = ScalingArgs {
        global_sum_ptr: validate_optional::<Bins>("sum of squares", global_sum, 1)?,
        skip_flag_ptr: validate_f32("skip flag", step.skip_at)?,
        loss_scale_ptr: validate_f32("loss scale", step.loss_scale_at)?,
        grad_norm_ptr: validate_f32("norm", step.grad_norm_at)?,
        next_loss_scale_ptr: validate_f32("next loss scale", step.next_loss_scale_at)?,
        max_grad_norm: step.max_grad_norm.unwrap_or(f64::INFINITY),
        loss_scale: step.loss_scale.map_or(1.0, |scale| scale.initial()),
        ..ScalingArgs::default()
    };
    if let (Some(LossScale::Dynamic(scaler)), None) = (step.loss_scale, step.loss_scale_at) {
        scaling.growth_factor = scaler.growth_factor;
        scaling.backoff_factor = scaler.backoff_factor;
        scaling.min_loss_scale = scaler.min_scale.min(scaler.init_scale);
        scaling.growth_interval = scaler.growth_interval;
    }
    if let Some(TensorNorms { limit, count, sums_at, norms_at }) = step.tensor_norms {
        check_max_norm("max_tensor_norm", Some(limit))?;
        let too_many = |_| Error::Argument(Problem::TooLarge { operand: "per-tensor norm buffer" });
        (scaling.max_tensor_norm, scaling.tensor_count) =
            (limit, count.try_into().map_err(too_many)?);
        scaling.tensor_sums_ptr =
            validate_optional::<Bins>("per-tensor sum-of-squares buffer", Some(sums_at), count)?;
        scaling.tensor_norms_ptr =
            validate_optional::<f32>("per-tensor norm buffer", Some(norms_at), count)?;
    }
    Ok((scaling, needs_norm))
}

fn validate_optional<T>(
    operand: &'static str,
    address: Option<Address>,
    count: usize,
) -> Result<u64> {
    let validate = |address| ByteRange::typed::<T>(operand, address, count).validate();
    address.map_or(Ok(0), validate).map_err(Error::Argument)
}
