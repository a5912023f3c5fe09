// The storage formats of moments. Each struct holds one encoded pack of one moment.
//
// Memory holds a code of CODE_BYTES per element. A quantized format zero-pads the codes to a
// multiple of QUANT_BLOCK, and appends a 16-bit scale per block.
//
// SIGNED is true for exp_avg. Magnitudes up to MAX_FINITE always round to a finite value.
#pragma once

#include "weights.cuh"

struct MomentAddress {
  uint64_t code, scale;
};

template <uint8_t TYPE, unsigned N>
struct FloatMoment {
  static constexpr unsigned CODE_BYTES = TYPE == F32 ? 4 : 2;
  static constexpr float MAX_FINITE = TYPE == F32 ? MAX_F32 : MAX_BF16;
  Pack<N> pack;

  __device__ __forceinline__ void load(MomentAddress address, TailMask tail) {
    pack = load_pack<N>(address.code, TYPE == F32, tail);
  }

  template <bool SIGNED>
  __device__ __forceinline__ float decode(unsigned i) const {
    return to_float(pack, TYPE, i);
  }

  template <bool SIGNED, class RandomFn>
  __device__ __forceinline__ void store(MomentAddress address, const float (&x)[N], RandomFn random,
                                        TailMask tail) {
    if (TYPE == F32) {
      UNROLLED(i, N) pack.word[i] = __float_as_uint(x[i]);
    } else {
      pack = round_stochastic_bf16(x, random);
    }
    store_pack(pack, address.code, TYPE == F32, tail);
  }
};

template <unsigned N>
using F32Moment = FloatMoment<F32, N>;
template <unsigned N>
using Bf16Moment = FloatMoment<BF16, N>;

// A block-scaled minifloat. A magnitude is rounded to its exponent and 3 significand bits. The
// block's largest is its scale, and each code is an offset from the scale.
template <unsigned N>
struct Int8Moment {
  static constexpr unsigned CODE_BYTES = 1;
  static constexpr float MAX_FINITE = 0x1.ep127f;
  // The low significand bits of an f32 that rounding removes.
  static constexpr unsigned DROPPED_BITS = 20;

  uint32_t codes[N / 4];
  int32_t scale;

  // Packs byte `k` of each of four words into one word.
  __device__ __forceinline__ static uint32_t gather_bytes(const uint32_t* word, unsigned k) {
    const uint32_t pair = 0x40 + 0x11 * k;
    return __byte_perm(__byte_perm(word[0], word[1], pair), __byte_perm(word[2], word[3], pair),
                       0x5410);
  }

  __device__ __forceinline__ void load(MomentAddress address, TailMask tail) {
    *this = {};
    if (tail.count == 0) return;
    load_words<N / 4>(codes, address.code);
    scale = *as_global<const uint16_t>(address.scale);
  }

  template <bool SIGNED>
  __device__ __forceinline__ float decode(unsigned i) const {
    constexpr uint32_t MAX_CODE = SIGNED ? 127 : 255;
    // Equals (scale - MAX_CODE) << DROPPED_BITS, for which nvcc would subtract once per element.
    const uint32_t bias = __byte_perm(scale - MAX_CODE, 0, 0x1044) << (DROPPED_BITS - 16);
    const uint32_t word = codes[i / 4];
    const uint32_t code = __byte_perm(word & MAX_CODE * 0x01010101, 0, 0x4440 + i % 4);
    const uint32_t magnitude = code ? (code << DROPPED_BITS) + bias : 0;
    return __uint_as_float(SIGNED ? magnitude | (word << (24 - i % 4 * 8) & SIGN) : magnitude);
  }

  // All lanes of the warp must call this.
  template <bool SIGNED, class RandomFn>
  __device__ __forceinline__ void store(MomentAddress address, const float (&x)[N], RandomFn random,
                                        TailMask tail) {
    uint32_t bits[N];
    int32_t rounded[N];
    scale = 0;
    UNROLLED(i, N) {
      bits[i] = __float_as_uint(x[i]) + (random(i) << (DROPPED_BITS - 16));
      rounded[i] = bits[i] >> DROPPED_BITS & (SIGNED ? 0x7ff : 0xfff);
      scale = max(scale, rounded[i]);
    }
#pragma unroll
    for (unsigned lane_mask = 1; lane_mask < QUANT_BLOCK / N; lane_mask *= 2) {
      scale = max(scale, static_cast<int32_t>(shuffle_xor(scale, lane_mask)));
    }

    // exp_avg underflows to 0, and exp_avg_sq clamps to code 1: both make the step smaller. The
    // `min` only maps a zero to code 0.
    constexpr int32_t MAX_CODE = SIGNED ? 127 : 255, MIN_CODE = SIGNED ? 0 : 1;
    uint32_t code[N];
    UNROLLED(i, N) code[i] = min(max(rounded[i] + (MAX_CODE - scale), MIN_CODE), rounded[i] * 255);
    UNROLLED(w, N / 4) {
      codes[w] =
          gather_bytes(code + 4 * w, 0) | (SIGNED ? gather_bytes(bits + 4 * w, 3) & 0x80808080 : 0);
    }
    if (tail.count == 0) return;
    store_words<N / 4>(codes, address.code);
    if (get_lane_index() % (QUANT_BLOCK / N) == 0) *as_global<uint16_t>(address.scale) = scale;
  }
};
