//! The Adam update of one element, with the [`Coefficients`] of its tensor and step:
//!
//! ```text
//! g = grad * grad_factor + l2_decay * p
//! m = beta1 * m + (1 - beta1) * g
//! v = beta2 * v + (1 - beta2) * g * g
//! p = p - step_size * m / (sqrt(v) * sqrt_v_correction + eps) - decoupled_decay * p
//! ema = ema + (1 - ema_decay) * (p - ema)
//! ```
//!
//! AMSGrad takes the square root of the running maximum of `v`.

use super::simd::{F32Vector, Mask, SimdBackend, fma};
use crate::kernel_abi::Coefficients;

/// A weight, its two moments, AMSGrad's running maximum of the second moment, and the weight's EMA.
#[derive(Clone, Copy)]
pub struct AdamState<S: SimdBackend> {
    pub p: F32Vector<S>,
    pub m: F32Vector<S>,
    pub v: F32Vector<S>,
    pub v_max: F32Vector<S>,
    pub ema: F32Vector<S>,
}

impl<S: SimdBackend> AdamState<S> {
    #[inline(always)]
    pub fn apply_adam(self, grad: F32Vector<S>, c: &Coefficients, amsgrad: bool) -> Self {
        let g = fma(self.p, c.l2_decay, grad * c.grad_prescale * c.grad_factor);
        let m = fma(g, c.one_minus_beta1, fma(self.m, -c.one_minus_beta1, self.m));
        let v = fma(g * c.one_minus_beta2, g, fma(self.v, -c.one_minus_beta2, self.v));
        let (m, v) = (flush_subnormal(m, m.abs()), flush_subnormal(v, v));
        let v_max = if amsgrad { self.v_max.lt(v).select(v, self.v_max) } else { v };
        let q = m / fma(v_max.sqrt(), c.sqrt_v_correction, c.eps);
        let p = self.p - fma(q, c.step_size, self.p * c.decoupled_decay);
        let ema = fma(p - self.ema, c.one_minus_ema_decay, self.ema);
        // A non-finite EMA would never recover, so it restarts at the new weight.
        Self { p, m, v, v_max, ema: ema.abs().le(f32::MAX).select(ema, p) }
    }

    /// Whether it is finite in its storage formats. NaN fails both comparisons. `m` needs no check: a
    /// gradient that takes it above `max_moment` overflows `v`, and a non-finite `m` propagates to `p`.
    #[inline(always)]
    pub fn is_storable(self, max_weight: f32, max_moment: f32) -> Mask<S> {
        self.p.abs().le(max_weight).and(self.v.le(max_moment))
    }

    /// Takes the lanes of `self` where `mask` is set, and those of `other` elsewhere.
    #[inline(always)]
    pub fn blend(self, mask: Mask<S>, other: Self) -> Self {
        Self {
            p: mask.select(self.p, other.p),
            m: mask.select(self.m, other.m),
            v: mask.select(self.v, other.v),
            v_max: mask.select(self.v_max, other.v_max),
            ema: mask.select(self.ema, other.ema),
        }
    }
}

/// Without the flush, a moment that receives only zero gradients would stay subnormal indefinitely,
/// which is slow on many CPUs.
#[inline(always)]
fn flush_subnormal<S: SimdBackend>(x: F32Vector<S>, magnitude: F32Vector<S>) -> F32Vector<S> {
    magnitude.lt(x.splat_like(f32::MIN_POSITIVE)).select(x.splat_like(0.0), x)
}
