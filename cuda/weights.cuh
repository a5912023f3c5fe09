// The storage formats of weights, gradients and 16-bit copies.
#pragma once

#include "adam.cuh"
#include "pack.cuh"

constexpr uint32_t SIGN = 0x80000000;
constexpr uint32_t EXPONENT = 0x7f800000;
constexpr float MAX_BF16 = 0x1.fep127f;

__device__ __forceinline__ unsigned size_of(uint8_t type) { return type == F32 ? 4 : 2; }

template <unsigned N>
__device__ __forceinline__ float to_float(const Pack<N>& pack, uint8_t type, unsigned i) {
  if (type == F32) return __uint_as_float(pack.word[i]);
  return type == BF16 ? __uint_as_float(pack.get_u16(i) << 16) : half_to_float(pack.get_u16(i));
}

// Rounds to nearest even, as a framework's cast does.
template <unsigned N>
__device__ __forceinline__ Pack<N> round_to_16_bits(const float (&x)[N], uint8_t type) {
  Pack<N> pack = {};
  if (type == BF16) {
    UNROLLED(i, N) {
      const uint32_t bits = __float_as_uint(x[i]);
      const bool is_nan = (bits & ~SIGN) > EXPONENT;
      pack.set_u16(i, is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
  } else {
    UNROLLED(i, N) pack.set_u16(i, float_to_half(x[i]));
  }
  return pack;
}

// `random(i)` returns 16 random bits for element `i`.
template <unsigned N, class RandomFn>
__device__ __forceinline__ Pack<N> round_stochastic_bf16(const float (&x)[N], RandomFn random) {
  Pack<N> pack = {};
  UNROLLED(i, N) pack.set_u16_from_high(i, __float_as_uint(x[i]) + random(i));
  return pack;
}

// Returns the f16 ulp at `x`, times 2^-shift.
__device__ __forceinline__ float get_f16_ulp(float x, uint32_t shift) {
  const uint32_t exponent = __float_as_uint(x) & EXPONENT, minimum = 113u << 23;
  return __uint_as_float((exponent > minimum ? exponent : minimum) - ((10 + shift) << 23));
}

// Returns trunc(x / unit) for a `unit` that is a power of two, or 0 if `x` is not finite.
__device__ __forceinline__ int32_t to_fixed_point(float x, float unit) {
  const float reciprocal = __uint_as_float((254u << 23) - __float_as_uint(unit));
  return static_cast<int32_t>(fabsf(x) <= MAX_F32 ? x * reciprocal : 0.0f);
}

__device__ __forceinline__ uint32_t round_stochastic_f16(float x, uint32_t random) {
  const float unit = get_f16_ulp(x, 16);
  const int32_t fixed_point = (to_fixed_point(fabsf(x), unit) + random) & 0xffff0000;
  const uint32_t magnitude = __float_as_uint(static_cast<float>(fixed_point) * unit);
  const float rounded = __uint_as_float(magnitude | (__float_as_uint(x) & SIGN));
  return float_to_half(fabsf(x) <= MAX_F32 ? rounded : x);
}

// Both joins ignore a remainder that is invalid for `high`, which the user may have modified. In
// bf16 it would give a NaN, which fails the fast path, so only the slow path sets `check`.
__device__ __forceinline__ float join_bf16(uint32_t high, int32_t remainder, bool check) {
  const bool is_invalid = check && (high & 0x7fff) == 0 && remainder < 0;
  return __uint_as_float((high << 16) + (is_invalid ? 0 : remainder));
}

__device__ __forceinline__ float join_f16(uint32_t high, int32_t remainder) {
  const float h = half_to_float(high);
  const float joined = fmaf(static_cast<float>(remainder), get_f16_ulp(h, 15), h);
  return float_to_half(joined) == high ? joined : h;
}

struct WeightAddress {
  uint64_t high, remainder;
};

struct WeightFormat {
  uint8_t type;
  bool has_remainder;

  // The largest magnitude that always rounds to a finite value.
  __device__ __forceinline__ float max_finite() const {
    if (type == F32) return MAX_F32;
    if (type == BF16) return has_remainder ? 0x1.fefffep127f : MAX_BF16;
    return has_remainder ? 0x1.ffdffep15f : 65504.0f;
  }
};

// A pack of weights in their storage format.
template <unsigned N>
struct Weights {
  Pack<N> high, remainder;

  __device__ __forceinline__ void load(WeightFormat format, WeightAddress address, TailMask tail) {
    high = load_pack<N>(address.high, format.type == F32, tail);
    if (format.has_remainder) remainder = load_pack<N>(address.remainder, false, tail);
  }

  __device__ __forceinline__ float decode(WeightFormat format, unsigned i, bool check) const {
    if (!format.has_remainder) return to_float(high, format.type, i);
    const int16_t low = remainder.get_u16(i);
    return format.type == BF16 ? join_bf16(high.get_u16(i), low, check)
                               : join_f16(high.get_u16(i), low);
  }

  template <class RandomFn>
  __device__ __forceinline__ void store(WeightFormat format, WeightAddress address,
                                        const float (&p)[N], RandomFn random, TailMask tail) {
    if (format.type == F32) {
      UNROLLED(i, N) high.word[i] = __float_as_uint(p[i]);
    } else if (format.type == BF16 && format.has_remainder) {
      UNROLLED(i, N) {
        high.set_u16_from_high(i, __float_as_uint(p[i]) + 0x8000);
        remainder.set_u16(i, __float_as_uint(p[i]));
      }
    } else if (format.type == BF16) {
      high = round_stochastic_bf16(p, random);
    } else if (format.has_remainder) {
      UNROLLED(i, N) {
        const uint16_t nearest = float_to_half(p[i]);
        const float h = half_to_float(nearest);
        high.set_u16(i, nearest);
        remainder.set_u16(i, to_fixed_point(p[i] - h, get_f16_ulp(h, 15)));
      }
    } else {
      UNROLLED(i, N) high.set_u16(i, round_stochastic_f16(p[i], random(i)));
    }
    store_pack(high, address.high, format.type == F32, tail);
    if (format.has_remainder) store_pack(remainder, address.remainder, false, tail);
  }
};
