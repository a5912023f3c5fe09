// Loads, updates and stores one pack of a tensor.
#pragma once

#include "moments.cuh"
#include "random.cuh"

// A tensor's element types and optional arrays. A constexpr value removes the branches on them.
struct TensorTypes {
  uint8_t weight_type, grad_type;
  bool has_remainder, amsgrad;
  // F32 if the tensor has no 16-bit copy.
  uint8_t copy_type;
  bool has_ema;

  __device__ __forceinline__ static TensorTypes from_descriptor(const TensorDescriptor& tensor) {
    return {tensor.weight_type,
            tensor.grad_type,
            tensor.state[REMAINDER] != 0,
            tensor.state[MAX_EXP_AVG_SQ] != 0,
            tensor.copy ? tensor.copy_type : F32,
            tensor.state[EMA] != 0};
  }

  __device__ __forceinline__ WeightFormat format() const { return {weight_type, has_remainder}; }

  // Packs the fields into a nonzero integer.
  __device__ __forceinline__ constexpr uint32_t to_key() const {
    return 1 | weight_type << 1 | grad_type << 3 | has_remainder << 5 | amsgrad << 6 |
           copy_type << 7 | has_ema << 9;
  }
};

// One element's index, and its address in each of a tensor's arrays.
struct alignas(VECTOR_BYTES) Cursor {
  WeightAddress weights;
  MomentAddress exp_avg, exp_avg_sq;
  uint64_t grad, index;
  MomentAddress max_exp_avg_sq;
  uint64_t copy, ema;

  // The cursor of element 0.
  __device__ __forceinline__ static Cursor from_descriptor(const TensorDescriptor& tensor) {
    const uint64_t code_bytes = (tensor.len + QUANT_BLOCK - 1) / QUANT_BLOCK * QUANT_BLOCK;
    const auto locate = [&](uint64_t moment) { return MomentAddress{moment, moment + code_bytes}; };
    return {{tensor.weight, tensor.state[REMAINDER]},
            locate(tensor.state[EXP_AVG]),
            locate(tensor.state[EXP_AVG_SQ]),
            tensor.grad,
            0,
            locate(tensor.state[MAX_EXP_AVG_SQ]),
            tensor.copy,
            tensor.state[EMA]};
  }

  // The cursor `count` elements later. Either `count` or `index` must be a multiple of QUANT_BLOCK.
  template <class Moment, class Count>
  __device__ __forceinline__ Cursor offset_by(TensorTypes types, Count count) const {
    const uint64_t n = count, blocks = count / QUANT_BLOCK;
    const auto advance = [&](MomentAddress moment) {
      return MomentAddress{moment.code + n * Moment::CODE_BYTES, moment.scale + blocks * 2};
    };
    return {{weights.high + n * size_of(types.weight_type), weights.remainder + n * 2},
            advance(exp_avg),
            advance(exp_avg_sq),
            grad + n * size_of(types.grad_type),
            index + n,
            advance(max_exp_avg_sq),
            copy + n * 2,
            ema + n * 4};
  }
};

// The same N elements of each of a tensor's arrays, and their new values.
template <template <unsigned> class Moment, unsigned N>
struct Operands {
  Pack<N> grads, ema;
  Weights<N> weights;
  Moment<N> exp_avg, exp_avg_sq, max_exp_avg_sq;
  float p[N], m[N], v[N], v_max[N];

  __device__ __forceinline__ void load(TensorTypes types, const Cursor& cursor, TailMask tail) {
    grads = load_pack<N>(cursor.grad, types.grad_type == F32, tail);
    weights.load(types.format(), cursor.weights, tail);
    exp_avg.load(cursor.exp_avg, tail);
    exp_avg_sq.load(cursor.exp_avg_sq, tail);
    if (types.amsgrad) max_exp_avg_sq.load(cursor.max_exp_avg_sq, tail);
  }

  // The branch-free `compute`, for c.grad_prescale == 1. If it returns false, do not store.
  __device__ __forceinline__ bool try_compute(TensorTypes types, const Coefficients& c) {
    bool fast_path_ok = true;
    UNROLLED(i, N) {
      const auto x = try_adam(decode_state(types, i, false), get_grad(types, i), c, types.amsgrad);
      fast_path_ok &=
          x.is_exact & is_storable(x.value, types.format().max_finite(), Moment<N>::MAX_FINITE);
      set_state(i, x.value);
    }
    return fast_path_ok;
  }

  // Returns a mask of the rejected elements: those whose new values are not storable.
  __device__ __forceinline__ unsigned compute(TensorTypes types, const Coefficients& c) {
    unsigned rejected_mask = 0;
    UNROLLED(i, N) {
      const AdamState x = apply_adam(decode_state(types, i, true),
                                     get_grad(types, i) * c.grad_prescale, c, types.amsgrad);
      rejected_mask |= !is_storable(x, types.format().max_finite(), Moment<N>::MAX_FINITE) << i;
      set_state(i, x);
    }
    return rejected_mask;
  }

  // Resets the elements in `rejected_mask` to their loaded values.
  __device__ __forceinline__ void restore(TensorTypes types, unsigned rejected_mask) {
    UNROLLED(i, N) if (rejected_mask >> i & 1) set_state(i, decode_state(types, i, true));
  }

  // The EMA is loaded and stored separately, so that the slow path can reduce register pressure.
  __device__ __forceinline__ void load_ema(const Cursor& cursor, TailMask tail) {
    ema = load_pack<N>(cursor.ema, true, tail);
  }

  // Stores the loaded weights as the EMA.
  __device__ __forceinline__ void init_ema(TensorTypes types, const Cursor& cursor, TailMask tail) {
    UNROLLED(i, N) ema.word[i] = __float_as_uint(weights.decode(types.format(), i, true));
    store_pack(ema, cursor.ema, true, tail);
  }

  __device__ __forceinline__ void store_ema(const Cursor& cursor, const Coefficients& c,
                                            unsigned rejected_mask, TailMask tail) {
    UNROLLED(i, N) if (!(rejected_mask >> i & 1)) {
      ema.word[i] = __float_as_uint(update_ema(__uint_as_float(ema.word[i]), p[i], c));
    }
    store_pack(ema, cursor.ema, true, tail);
  }

  // All lanes of the warp must call this.
  __device__ __forceinline__ void store(TensorTypes types, const Cursor& cursor,
                                        const Coefficients& c, TailMask tail) {
    const auto p_random = [&](unsigned i) { return get_random_bits(c, cursor.index, i).p; };
    const auto m_random = [&](unsigned i) { return get_random_bits(c, cursor.index, i).m; };
    const auto v_random = [&](unsigned i) { return get_random_bits(c, cursor.index, i).v; };
    weights.store(types.format(), cursor.weights, p, p_random, tail);
    if (types.copy_type != F32) {
      store_pack(round_to_16_bits(p, types.copy_type), cursor.copy, false, tail);
    }
    exp_avg.template store<true>(cursor.exp_avg, m, m_random, tail);
    exp_avg_sq.template store<false>(cursor.exp_avg_sq, v, v_random, tail);
    if (types.amsgrad) {
      // Using v's random bits preserves v_max >= v after rounding.
      max_exp_avg_sq.template store<false>(cursor.max_exp_avg_sq, v_max, v_random, tail);
    }
  }

 private:
  __device__ __forceinline__ float get_grad(TensorTypes types, unsigned i) const {
    return to_float(grads, types.grad_type, i);
  }

  __device__ __forceinline__ AdamState decode_state(TensorTypes types, unsigned i,
                                                    bool check_remainder) const {
    return {weights.decode(types.format(), i, check_remainder), exp_avg.template decode<true>(i),
            exp_avg_sq.template decode<false>(i),
            types.amsgrad ? max_exp_avg_sq.template decode<false>(i) : 0.0f};
  }

  __device__ __forceinline__ void set_state(unsigned i, const AdamState& x) {
    p[i] = x.p, m[i] = x.m, v[i] = x.v, v_max[i] = x.v_max;
  }
};
