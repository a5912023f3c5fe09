//! The scalar work between the norm and the update: the skip decision, and each tensor's coefficients.
//!
//! It uses only `+ - * / sqrt`, which every backend rounds identically.

use crate::kernel_abi::{Coefficients, Hyperparameters, ScalingArgs, Status};
use crate::options::is_usable_scale;

/// Returns the factor that unscales the gradients and clips their `norm` to `max_norm`.
pub fn compute_grad_factor(max_norm: f64, norm: f64, loss_scale: f64) -> f64 {
    (max_norm / (norm + 1e-6)).min(1.0) / loss_scale
}

/// Decides whether to skip the step, computes its gradient factor, and writes both to `status`.
/// Returns the loss scale of the next step.
pub fn decide_step(
    args: &ScalingArgs,
    grad_norm: Option<f64>,
    scale: f64,
    is_skip_requested: bool,
    status: &mut Status,
) -> f32 {
    let norm = grad_norm.unwrap_or(0.0);
    let skip = is_skip_requested || !norm.is_finite() || !is_usable_scale(scale);
    status.grad_norm = norm;
    status.has_norm = grad_norm.is_some().into();
    status.grad_factor = compute_grad_factor(args.max_grad_norm, norm, scale);
    status.last_loss_scale = scale;
    status.steps = status.steps.wrapping_add(1);
    status.skipped = skip.into();
    status.skipped_steps = status.skipped_steps.wrapping_add(skip.into());
    status.previously_rejected = status.rejected;
    let is_dynamic = args.growth_interval != 0;
    if is_dynamic { adjust_loss_scale(args, scale as f32, skip, status) } else { scale as f32 }
}

fn adjust_loss_scale(args: &ScalingArgs, scale: f32, skip: bool, status: &mut Status) -> f32 {
    let (factor, growth_tracker) = match status.growth_tracker.wrapping_add(1) {
        _ if skip => (args.backoff_factor, 0),
        count if count >= args.growth_interval => (args.growth_factor, 0),
        count => (1.0, count),
    };
    let next = scale * factor;
    status.loss_scale = if next.is_finite() { next.max(args.min_loss_scale) } else { scale };
    status.growth_tracker = growth_tracker;
    status.loss_scale
}

/// The last bit of `pow` differs between math libraries.
fn pow_by_squaring(mut base: f64, mut exponent: u64) -> f64 {
    let mut result = 1.0;
    while exponent != 0 {
        if exponent & 1 == 1 {
            result *= base;
        }
        base *= base;
        exponent >>= 1;
    }
    result
}

/// Returns the coefficients at step count `step`, except the gradient factor and the random keys.
pub fn compute_coefficients(group: &Hyperparameters, lr: f64, step: u64) -> Coefficients {
    let (beta1, beta2) = (group.beta1, group.beta2);
    // With a smaller `eps`, a second moment that was flushed to 0 could make the step arbitrarily large.
    let min_eps = (f64::from(f32::MIN_POSITIVE) / (1.0 - beta2)).sqrt();
    let (l2_decay, decoupled_decay) = match group.decoupled_weight_decay {
        true => (0.0, lr * group.weight_decay),
        false => (group.weight_decay, 0.0),
    };
    let get_correction =
        |beta| if group.bias_correction { 1.0 - pow_by_squaring(beta, step) } else { 1.0 };
    Coefficients {
        l2_decay: l2_decay as f32,
        one_minus_beta1: (1.0 - beta1) as f32,
        one_minus_beta2: (1.0 - beta2) as f32,
        sqrt_v_correction: (1.0 / get_correction(beta2).sqrt()) as f32,
        eps: group.eps.max(min_eps) as f32,
        step_size: (lr / get_correction(beta1)) as f32,
        decoupled_decay: decoupled_decay as f32,
        one_minus_ema_decay: (1.0 - group.ema_decay) as f32,
        ..Coefficients::default()
    }
}

#[inline]
pub fn set_grad_factor(c: &mut Coefficients, group: &Hyperparameters, factor: f64) {
    // A loss scale near `f32::MAX` gives a `factor` that is subnormal in f32.
    let upscale = if factor < f32::MIN_POSITIVE.into() { (1u128 << 64) as f64 } else { 1.0 };
    c.grad_prescale = (1.0 / upscale) as f32;
    c.grad_factor = (if group.maximize { -factor } else { factor } * upscale) as f32;
}
