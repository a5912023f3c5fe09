// The Adam update of one element, with the `Coefficients` of kernel_abi.h:
//
//     g = grad * grad_factor + l2_decay * p
//     m = beta1 * m + (1 - beta1) * g
//     v = beta2 * v + (1 - beta2) * g * g
//     p = p - step_size * m / (sqrt(v) * sqrt_v_correction + eps) - decoupled_decay * p
//     ema = ema + (1 - ema_decay) * (p - ema)
#pragma once

#include "quotient.cuh"

constexpr float MIN_NORMAL = 0x1p-126f;
constexpr float MAX_F32 = 0x1.fffffep127f;

// A weight, its two moments, and AMSGrad's running maximum of the second moment.
struct AdamState {
  float p, m, v, v_max;
};

// Without the flush, a moment that receives only zero gradients would stay subnormal indefinitely.
__device__ __forceinline__ float flush_subnormal(float x, float magnitude) {
  return magnitude < MIN_NORMAL ? 0.0f : x;
}

__device__ __forceinline__ AdamState update_moments(const AdamState& old, float grad,
                                                    const Coefficients& c, bool amsgrad) {
  const float g = fmaf(c.l2_decay, old.p, c.grad_factor * grad);
  float m = fmaf(c.one_minus_beta1, g, fmaf(-c.one_minus_beta1, old.m, old.m));
  float v = fmaf(c.one_minus_beta2 * g, g, fmaf(-c.one_minus_beta2, old.v, old.v));
  m = flush_subnormal(m, fabsf(m)), v = flush_subnormal(v, v);
  return {old.p, m, v, !amsgrad || old.v_max < v ? v : old.v_max};
}

// `q` is m / fma(sqrt(v), sqrt_v_correction, eps).
__device__ __forceinline__ AdamState update_weight(const AdamState& x, float q,
                                                   const Coefficients& c) {
  return {x.p - fmaf(c.step_size, q, c.decoupled_decay * x.p), x.m, x.v, x.v_max};
}

__device__ __forceinline__ AdamState apply_adam(const AdamState& old, float grad,
                                                const Coefficients& c, bool amsgrad) {
  const AdamState x = update_moments(old, grad, c, amsgrad);
  const Checked<float> q = try_quotient(x.m, x.v_max, c.sqrt_v_correction, c.eps);
  return update_weight(
      x, q.is_exact ? q.value : x.m / fmaf(sqrtf(x.v_max), c.sqrt_v_correction, c.eps), c);
}

// `apply_adam` without the branch to IEEE division.
__device__ __forceinline__ Checked<AdamState> try_adam(const AdamState& old, float grad,
                                                       const Coefficients& c, bool amsgrad) {
  const AdamState x = update_moments(old, grad, c, amsgrad);
  const Checked<float> q = try_quotient(x.m, x.v_max, c.sqrt_v_correction, c.eps);
  return {update_weight(x, q.value, c), q.is_exact};
}

// A non-finite EMA would never recover, so it restarts at the new weight `p`.
__device__ __forceinline__ float update_ema(float ema, float p, const Coefficients& c) {
  const float next = fmaf(c.one_minus_ema_decay, p - ema, ema);
  return fabsf(next) <= MAX_F32 ? next : p;
}

// Whether `x` is finite in its storage formats. NaN fails both comparisons. `m` needs no check: a
// gradient that takes it above `max_moment` overflows `v`, and a non-finite `m` propagates to `p`.
__device__ __forceinline__ bool is_storable(const AdamState& x, float max_weight,
                                            float max_moment) {
  return (fabsf(x.p) <= max_weight) & (x.v <= max_moment);
}
