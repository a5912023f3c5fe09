//! AVX-512, as on Skylake-SP and later CPUs.

use std::arch::x86_64::{_mm512_castps_si512 as as_bits, _mm512_castsi512_ps as as_f32, *};

use super::avx2;
use super::kernel::{feature_token, intrinsics};
use crate::math::simd::SimdBackend;

feature_token! {
    Avx512, is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq", "avx512vl", "popcnt"
}

type R = __m512i;
type M = __mmask16;

/// Returns the 32 permutation indices `first, second, first + step, second + step` and so on.
const fn build_indices(first: u16, second: u16, step: u16) -> R {
    let (mut indices, mut i) = ([[0u16; 2]; 16], 0);
    while i < 16 {
        indices[i as usize] = [first + i * step, second + i * step];
        i += 1;
    }
    // SAFETY: both types have 64 bytes, and every bit pattern is valid.
    unsafe { std::mem::transmute(indices) }
}

impl SimdBackend for Avx512 {
    const WIDTH: usize = 16;
    type Register = R;
    type Mask = M;

    intrinsics! {
        splat(x: u32) -> R = _mm512_set1_epi32(x as i32);
        load_u32(src: &[u32]) -> R = _mm512_loadu_si512(src[..16].as_ptr().cast());
        load_widen_u16(src: &[u16]) -> R =
            _mm512_cvtepu16_epi32(_mm256_loadu_si256(src[..16].as_ptr().cast()));
        store_u32(x: R, dst: &mut [u32]) = _mm512_storeu_si512(dst[..16].as_mut_ptr().cast(), x);
        store_narrow_u16(x: R, dst: &mut [u16]) =
            _mm256_storeu_si256(dst[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi16(x));
        prefetch(address: u64) = _mm_prefetch::<_MM_HINT_T0>(address as *const i8);

        add_f32(a: R, b: R) -> R = as_bits(_mm512_add_ps(as_f32(a), as_f32(b)));
        sub_f32(a: R, b: R) -> R = as_bits(_mm512_sub_ps(as_f32(a), as_f32(b)));
        mul_f32(a: R, b: R) -> R = as_bits(_mm512_mul_ps(as_f32(a), as_f32(b)));
        div_f32(a: R, b: R) -> R = as_bits(_mm512_div_ps(as_f32(a), as_f32(b)));
        fma_f32(a: R, b: R, c: R) -> R = as_bits(_mm512_fmadd_ps(as_f32(a), as_f32(b), as_f32(c)));
        sqrt_f32(x: R) -> R = as_bits(_mm512_sqrt_ps(as_f32(x)));
        lt_f32(a: R, b: R) -> M = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(as_f32(a), as_f32(b));
        le_f32(a: R, b: R) -> M = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(as_f32(a), as_f32(b));

        add_u32(a: R, b: R) -> R = _mm512_add_epi32(a, b);
        sub_u32(a: R, b: R) -> R = _mm512_sub_epi32(a, b);
        mul_u32(a: R, b: R) -> R = _mm512_mullo_epi32(a, b);
        max_i32(a: R, b: R) -> R = _mm512_max_epi32(a, b);
        eq_u32(a: R, b: R) -> M = _mm512_cmpeq_epi32_mask(a, b);
        and(a: R, b: R) -> R = _mm512_and_epi32(a, b);
        or(a: R, b: R) -> R = _mm512_or_epi32(a, b);
        xor(a: R, b: R) -> R = _mm512_xor_epi32(a, b);
        shl_u32(x: R, n: u32) -> R = _mm512_sllv_epi32(x, _mm512_set1_epi32(n as i32));
        shr_u32(x: R, n: u32) -> R = _mm512_srlv_epi32(x, _mm512_set1_epi32(n as i32));
        shr_i32(x: R, n: u32) -> R = _mm512_srav_epi32(x, _mm512_set1_epi32(n as i32));

        i32_to_f32(x: R) -> R = as_bits(_mm512_cvtepi32_ps(x));
        f32_to_i32(x: R) -> R = _mm512_cvttps_epi32(as_f32(x));
        f16_to_f32(x: R) -> R = as_bits(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(x)));
        f32_to_f16(x: R) -> R =
            _mm512_cvtepu16_epi32(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(as_f32(x)));

        and_mask(a: M, b: M) -> M = _kand_mask16(a, b);
        select(mask: M, a: R, b: R) -> R = _mm512_mask_blend_epi32(mask, b, a);
        to_bitmask(mask: M) -> u32 = _cvtmask16_u32(mask);

        load_u16(src: &[u16]) -> R = _mm512_loadu_si512(src[..32].as_ptr().cast());
        store_u16(x: R, dst: &mut [u16]) = _mm512_storeu_si512(dst[..32].as_mut_ptr().cast(), x);
        load_widen_u8(src: &[u8]) -> R =
            _mm512_cvtepu8_epi16(_mm256_loadu_si256(src[..32].as_ptr().cast()));
        store_narrow_u8(x: R, dst: &mut [u8]) =
            _mm256_storeu_si256(dst[..32].as_mut_ptr().cast(), _mm512_cvtepi16_epi8(x));
        zip_u16(low: R, high: R) -> [R; 2] = [
            _mm512_permutex2var_epi16(low, const { build_indices(0, 32, 1) }, high),
            _mm512_permutex2var_epi16(low, const { build_indices(16, 48, 1) }, high),
        ];
        unzip_low_u16(x: [R; 2]) -> R =
            _mm512_permutex2var_epi16(x[0], const { build_indices(0, 2, 4) }, x[1]);
        unzip_high_u16(x: [R; 2]) -> R =
            _mm512_permutex2var_epi16(x[0], const { build_indices(1, 3, 4) }, x[1]);

        add_u16(a: R, b: R) -> R = _mm512_add_epi16(a, b);
        sub_u16(a: R, b: R) -> R = _mm512_sub_epi16(a, b);
        max_i16(a: R, b: R) -> R = _mm512_max_epi16(a, b);
        reduce_max_u16(x: R) -> u16 = avx2::reduce_max_u16(
            _mm256_max_epu16(_mm512_castsi512_si256(x), _mm512_extracti64x4_epi64::<1>(x)),
        );
        shl_u16(x: R, n: u32) -> R = _mm512_sll_epi16(x, _mm_cvtsi32_si128(n as i32));
        shr_u16(x: R, n: u32) -> R = _mm512_srl_epi16(x, _mm_cvtsi32_si128(n as i32));
        keep_if_u16(x: R, test: R) -> R =
            _mm512_maskz_mov_epi16(_mm512_test_epi16_mask(test, test), x);
    }
}
