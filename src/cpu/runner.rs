//! The two phases of a step on the CPU.

use super::pointers::{to_ptr, to_slice};
use super::{executor::Cpu, norm::SumsOfSquares, update::Rejected};
use crate::kernel_abi::{Coefficients, ScalingArgs, Status, TensorDescriptor};
use crate::math::norm::{Bins, finish_norm, get_loss_scale, is_skip_requested};
use crate::math::prepare::{
    compute_coefficients, compute_grad_factor, decide_step, set_grad_factor,
};
use crate::math::{non_finite::log_non_finite, random::set_random_keys};
use crate::{error::Result, plan::Plan, state::Slot};

/// The CPU counterpart of the GPU's `Launcher`.
pub struct StepRunner {
    pub cpu: Cpu,
    pub status: Status,
    /// Holds the global sum of squares if the step has no buffer for it.
    global_sum: Bins,
    coefficients: Vec<Coefficients>,
    /// The rejected elements and non-finite tensors of the current step.
    rejected: Rejected,
}

impl StepRunner {
    pub fn new(cpu: Cpu) -> Self {
        let (status, coefficients, rejected) = Default::default();
        Self { cpu, status, global_sum: [0; _], coefficients, rejected }
    }

    pub fn scaling_args(&mut self, plan: &Plan) -> ScalingArgs {
        plan.scaling_args((&raw mut self.global_sum).expose_provenance() as u64)
    }

    /// The first phase. `pass` must compute [`Cpu::sum_squares`] over all the plan's descriptors.
    ///
    /// # Safety
    ///
    /// The addresses in the plan's scaling arguments and groups, and those of its step counts, must
    /// be host memory that meets the preconditions of `Stepper::begin`.
    pub unsafe fn sum_squares(
        &mut self,
        plan: &Plan,
        pass: impl for<'a> FnOnce(&Cpu, f64, &'a mut [Bins]) -> Result<SumsOfSquares<'a>>,
    ) -> Result<()> {
        self.rejected = Rejected::default();
        if !plan.needs_sum_of_squares() {
            return Ok(());
        }
        let args = self.scaling_args(plan);
        // SAFETY: each address is null, is that of `self.global_sum`, or is valid by the precondition.
        unsafe {
            let read_f32 = |address| to_ptr::<f32>(address).as_ref().copied();
            let loss_scale = get_loss_scale(&args, read_f32(args.loss_scale_ptr), &self.status);
            let per_tensor = to_slice(args.tensor_sums_ptr, args.tensor_count);
            let sums = pass(&self.cpu, loss_scale, per_tensor)?;
            if let Some(global_sum) = to_ptr::<Bins>(args.global_sum_ptr).as_mut() {
                *global_sum = sums.global;
            }
            if !is_skip_requested(read_f32(args.skip_flag_ptr)) {
                self.rejected.tensors = sums.non_finite;
            }
        }
        Ok(())
    }

    /// The second phase. `pass` must run [`Cpu::update`] over all the plan's descriptors.
    ///
    /// # Safety
    ///
    /// As for [`sum_squares`](Self::sum_squares).
    pub unsafe fn apply(
        &mut self,
        plan: &Plan,
        pass: impl FnOnce(&Cpu, &[Coefficients], &mut Rejected) -> Result<()>,
    ) -> Result<()> {
        let args = self.scaling_args(plan);
        let Self { cpu, status, coefficients, rejected, .. } = self;
        // SAFETY: as in `sum_squares`. The precondition also covers every tensor's step counts.
        unsafe {
            let read_f32 = |address| to_ptr::<f32>(address).as_ref().copied();
            let write_f32 = |address, value| to_ptr::<f32>(address).as_mut().map(|x| *x = value);
            let scale = get_loss_scale(&args, read_f32(args.loss_scale_ptr), status);
            let global_sum = to_ptr::<Bins>(args.global_sum_ptr).as_ref();
            let grad_norm = global_sum.map(|sum| finish_norm(sum, scale));
            let skip = is_skip_requested(read_f32(args.skip_flag_ptr));
            let next_scale = decide_step(&args, grad_norm, scale, skip, status);
            write_f32(args.grad_norm_ptr, status.grad_norm as f32);
            write_f32(args.next_loss_scale_ptr, next_scale);

            let sums = to_slice(args.tensor_sums_ptr, args.tensor_count);
            let norms = to_slice(args.tensor_norms_ptr, args.tensor_count);
            for (norm, sum) in norms.iter_mut().zip(sums) {
                *norm = finish_norm(sum, scale) as f32;
            }
            if status.skipped == 0 && !plan.is_norm_only {
                let get_lr = |group: usize| read_f32(plan.groups[group].lr_ptr);
                prepare_tensors(plan, &plan.descriptors, get_lr, status, norms, coefficients);
                pass(cpu, coefficients, rejected)?;
            }
        }
        status.rejected += rejected.element_count;
        log_non_finite(status, &rejected.tensors);
        Ok(())
    }
}

/// Advances the step counts of `descriptors` and computes their `coefficients`, for the step that
/// `status` describes. `get_lr` may override a group's learning rate. `norms` holds the per-tensor
/// norms, or is empty.
///
/// # Safety
///
/// The step counts must be valid host memory that nothing else accesses.
pub unsafe fn prepare_tensors(
    plan: &Plan,
    descriptors: &[TensorDescriptor],
    get_lr: impl Fn(usize) -> Option<f32>,
    status: &Status,
    norms: &[f32],
    coefficients: &mut Vec<Coefficients>,
) {
    // A group's tensors nearly always have the same step count, and the powers of the betas cost more
    // than the update of a small tensor.
    let mut cache = vec![None; plan.groups.len()];
    coefficients.clear();
    coefficients.extend(descriptors.iter().map(|tensor| {
        let tensor_norm = norms.get(tensor.index as usize);
        if tensor_norm.is_some_and(|norm| !norm.is_finite()) {
            return Coefficients { skip: 1, ..Coefficients::default() };
        }
        // SAFETY: the caller guarantees valid step counts, and an absent one has a null address.
        let get_count = |slot: Slot| unsafe { to_ptr::<u64>(tensor.state[slot as usize]).as_mut() };
        let step_count = get_count(Slot::Step).expect("every tensor has a step count");
        *step_count = step_count.wrapping_add(1);
        let step = *step_count;
        let (index, group) = (tensor.group as usize, &plan.groups[tensor.group as usize]);
        let mut c = match cache[index] {
            Some((cached_step, c)) if cached_step == step => c,
            _ => {
                let lr = get_lr(index).map_or(group.lr, f64::from);
                let mut c = compute_coefficients(group, lr, step);
                set_grad_factor(&mut c, group, status.grad_factor);
                cache[index] = Some((step, c));
                c
            }
        };
        if let Some(&norm) = tensor_norm {
            let max_norm = plan.scaling.max_tensor_norm;
            let factor = compute_grad_factor(max_norm, norm.into(), status.last_loss_scale);
            set_grad_factor(&mut c, group, factor.min(status.grad_factor));
        }
        if let Some(ema_step) = get_count(Slot::EmaStep) {
            // While `step_size` is 0, the EMA stays uninitialized. PyTorch takes such a step to
            // create the state, before it loads the weights.
            c.init_ema = (*ema_step == 0).into();
            *ema_step = ema_step.wrapping_add((*ema_step != 0 || c.step_size != 0.0).into());
        }
        set_random_keys(&mut c, plan.seed, tensor.key, step);
        c
    }));
}
