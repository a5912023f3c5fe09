//! AVX2 with FMA and F16C, as on Haswell and later CPUs.

use std::arch::x86_64::{_mm256_castps_si256 as as_bits, _mm256_castsi256_ps as as_f32, *};

use super::kernel::{feature_token, intrinsics};
use crate::math::simd::SimdBackend;

feature_token!(Avx2, is_x86_feature_detected: "avx2", "fma", "f16c", "popcnt");

type R = __m256i;

/// Reorders each 128-bit half into the low 16 bits of its four lanes, followed by their high 16 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn group_halves(x: R) -> R {
    let (low, high) = (0x0d0c_0908_0504_0100, 0x0f0e_0b0a_0706_0302);
    _mm256_shuffle_epi8(x, _mm256_set_epi64x(high, low, high, low))
}

/// Swaps 64-bit elements 1 and 2, because shuffles and unpacks do not cross 128-bit halves.
#[inline]
#[target_feature(enable = "avx2")]
fn swap_middle_u64(x: R) -> R {
    _mm256_permute4x64_epi64::<0b11_01_10_00>(x)
}

/// Truncates each lane to 16 bits. It shuffles bytes, because AVX2's pack instructions saturate.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow_to_u16(x: R) -> __m128i {
    _mm256_castsi256_si128(swap_middle_u64(group_halves(x)))
}

/// `phminposuw` finds the minimum of eight lanes, so this complements its input and its result.
#[inline]
#[target_feature(enable = "avx2")]
pub fn reduce_max_u16(x: R) -> u16 {
    let eight = _mm_max_epu16(_mm256_castsi256_si128(x), _mm256_extracti128_si256::<1>(x));
    !_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(eight, _mm_set1_epi16(-1)))) as u16
}

impl SimdBackend for Avx2 {
    const WIDTH: usize = 8;
    type Register = R;
    type Mask = R;

    intrinsics! {
        splat(x: u32) -> R = _mm256_set1_epi32(x as i32);
        load_u32(src: &[u32]) -> R = _mm256_loadu_si256(src[..8].as_ptr().cast());
        load_widen_u16(src: &[u16]) -> R =
            _mm256_cvtepu16_epi32(_mm_loadu_si128(src[..8].as_ptr().cast()));
        store_u32(x: R, dst: &mut [u32]) = _mm256_storeu_si256(dst[..8].as_mut_ptr().cast(), x);
        store_narrow_u16(x: R, dst: &mut [u16]) =
            _mm_storeu_si128(dst[..8].as_mut_ptr().cast(), narrow_to_u16(x));
        prefetch(address: u64) = _mm_prefetch::<_MM_HINT_T0>(address as *const i8);

        add_f32(a: R, b: R) -> R = as_bits(_mm256_add_ps(as_f32(a), as_f32(b)));
        sub_f32(a: R, b: R) -> R = as_bits(_mm256_sub_ps(as_f32(a), as_f32(b)));
        mul_f32(a: R, b: R) -> R = as_bits(_mm256_mul_ps(as_f32(a), as_f32(b)));
        div_f32(a: R, b: R) -> R = as_bits(_mm256_div_ps(as_f32(a), as_f32(b)));
        fma_f32(a: R, b: R, c: R) -> R = as_bits(_mm256_fmadd_ps(as_f32(a), as_f32(b), as_f32(c)));
        sqrt_f32(x: R) -> R = as_bits(_mm256_sqrt_ps(as_f32(x)));
        lt_f32(a: R, b: R) -> R = as_bits(_mm256_cmp_ps::<_CMP_LT_OQ>(as_f32(a), as_f32(b)));
        le_f32(a: R, b: R) -> R = as_bits(_mm256_cmp_ps::<_CMP_LE_OQ>(as_f32(a), as_f32(b)));

        add_u32(a: R, b: R) -> R = _mm256_add_epi32(a, b);
        sub_u32(a: R, b: R) -> R = _mm256_sub_epi32(a, b);
        mul_u32(a: R, b: R) -> R = _mm256_mullo_epi32(a, b);
        max_i32(a: R, b: R) -> R = _mm256_max_epi32(a, b);
        eq_u32(a: R, b: R) -> R = _mm256_cmpeq_epi32(a, b);
        and(a: R, b: R) -> R = _mm256_and_si256(a, b);
        or(a: R, b: R) -> R = _mm256_or_si256(a, b);
        xor(a: R, b: R) -> R = _mm256_xor_si256(a, b);
        shl_u32(x: R, n: u32) -> R = _mm256_sllv_epi32(x, _mm256_set1_epi32(n as i32));
        shr_u32(x: R, n: u32) -> R = _mm256_srlv_epi32(x, _mm256_set1_epi32(n as i32));
        shr_i32(x: R, n: u32) -> R = _mm256_srav_epi32(x, _mm256_set1_epi32(n as i32));

        i32_to_f32(x: R) -> R = as_bits(_mm256_cvtepi32_ps(x));
        f32_to_i32(x: R) -> R = _mm256_cvttps_epi32(as_f32(x));
        f16_to_f32(x: R) -> R = as_bits(_mm256_cvtph_ps(narrow_to_u16(x)));
        f32_to_f16(x: R) -> R =
            _mm256_cvtepu16_epi32(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(as_f32(x)));

        and_mask(a: R, b: R) -> R = _mm256_and_si256(a, b);
        select(mask: R, a: R, b: R) -> R =
            as_bits(_mm256_blendv_ps(as_f32(b), as_f32(a), as_f32(mask)));
        to_bitmask(mask: R) -> u32 = _mm256_movemask_ps(as_f32(mask)) as u32;

        load_u16(src: &[u16]) -> R = _mm256_loadu_si256(src[..16].as_ptr().cast());
        store_u16(x: R, dst: &mut [u16]) = _mm256_storeu_si256(dst[..16].as_mut_ptr().cast(), x);
        load_widen_u8(src: &[u8]) -> R =
            _mm256_cvtepu8_epi16(_mm_loadu_si128(src[..16].as_ptr().cast()));
        store_narrow_u8(x: R, dst: &mut [u8]) = {
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(x), _mm256_extracti128_si256::<1>(x));
            _mm_storeu_si128(dst[..16].as_mut_ptr().cast(), bytes)
        };
        zip_u16(low: R, high: R) -> [R; 2] = {
            let (low, high) = (swap_middle_u64(low), swap_middle_u64(high));
            [_mm256_unpacklo_epi16(low, high), _mm256_unpackhi_epi16(low, high)]
        };
        unzip_low_u16(x: [R; 2]) -> R =
            swap_middle_u64(_mm256_unpacklo_epi64(group_halves(x[0]), group_halves(x[1])));
        unzip_high_u16(x: [R; 2]) -> R =
            swap_middle_u64(_mm256_unpackhi_epi64(group_halves(x[0]), group_halves(x[1])));

        add_u16(a: R, b: R) -> R = _mm256_add_epi16(a, b);
        sub_u16(a: R, b: R) -> R = _mm256_sub_epi16(a, b);
        max_i16(a: R, b: R) -> R = _mm256_max_epi16(a, b);
        reduce_max_u16(x: R) -> u16 = reduce_max_u16(x);
        shl_u16(x: R, n: u32) -> R = _mm256_sll_epi16(x, _mm_cvtsi32_si128(n as i32));
        shr_u16(x: R, n: u32) -> R = _mm256_srl_epi16(x, _mm_cvtsi32_si128(n as i32));
        keep_if_u16(x: R, test: R) -> R =
            _mm256_andnot_si256(_mm256_cmpeq_epi16(test, _mm256_setzero_si256()), x);
    }
}
