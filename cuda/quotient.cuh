// Adam's square root and division, correctly rounded and branch-free.
//
// NVIDIA's IEEE `sqrtf` and `/` each branch to a slow subroutine for zeros, which are most of an
// embedding's moments. The branches also prevent interleaving a pack's elements, and the subroutine
// raises the caller's register use.
//
// Here a hardware estimate takes two Newton corrections, one slightly too small and one slightly
// too large. They bracket the true value, so if both round to the same float, it is the correctly
// rounded result. A few values per million fail that test. It relies only on the estimates'
// documented error bounds.
#pragma once

#include "kernel_abi.h"

// A correction has about twice the relative error of the estimate, which NVIDIA and AMD both bound
// by 2^-22. The mock driver's estimates reach that bound.
constexpr float MARGIN = 0x1p-20f;

template <class T>
struct Checked {
  T value;
  // If false, `value` is unspecified. An intermediate NaN or infinity always makes it false.
  bool is_exact;
};

// Rounds estimate + residual * slope * factor, where `slope` has a relative error below MARGIN.
__device__ __forceinline__ Checked<float> refine_estimate(float estimate, float residual,
                                                          float slope, float factor) {
  const float undershoot = fmaf(residual, slope * (factor * (1 - MARGIN)), estimate);
  const float overshoot = fmaf(residual, slope * (factor * (1 + MARGIN)), estimate);
  return {undershoot, undershoot == overshoot};
}

// m / fma(sqrt(v), factor, eps), with each of the three operations correctly rounded.
__device__ __forceinline__ Checked<float> try_quotient(float m, float v, float factor, float eps) {
  // Scaling by a power of two is exact, and keeps the residuals of tiny operands from underflowing.
  constexpr float SCALE = 0x1p50f, SQRT_SCALE = 0x1p25f;

  // The addend changes only a radicand of 0, whose reciprocal square root must be finite.
  const float radicand = v * SCALE, rsqrt_v = estimate_rsqrt(radicand + 0x1p-126f);
  const float s = radicand * rsqrt_v;
  const Checked<float> root = refine_estimate(s, fmaf(-s, s, radicand), rsqrt_v, 0.5f);

  // An `eps` large enough to make the reciprocal subnormal overflows here, which clears `is_exact`.
  const float scaled_eps = eps * 0x1p64f * (SCALE / 0x1p64f);
  const float dividend = m * SCALE, divisor = fmaf(root.value, factor * SQRT_SCALE, scaled_eps);
  const float reciprocal = estimate_reciprocal(divisor), q = dividend * reciprocal;
  const Checked<float> result = refine_estimate(q, fmaf(-divisor, q, dividend), reciprocal, 1.0f);
  return {result.value, root.is_exact && result.is_exact};
}
