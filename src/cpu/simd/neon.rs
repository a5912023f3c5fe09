//! NEON on 64-bit Arm.

use std::arch::aarch64::{
    vreinterpretq_f32_u32 as as_f32, vreinterpretq_s32_u32 as as_i32,
    vreinterpretq_u16_u32 as as_u16, vreinterpretq_u32_f32 as from_f32,
    vreinterpretq_u32_s32 as from_i32, vreinterpretq_u32_u16 as from_u16, *,
};

use super::kernel::{feature_token, intrinsics};
use crate::math::simd::SimdBackend;

feature_token!(Neon, is_aarch64_feature_detected: "neon");

type R = uint32x4_t;

impl SimdBackend for Neon {
    const WIDTH: usize = 4;
    type Register = R;
    type Mask = R;

    intrinsics! {
        splat(x: u32) -> R = vdupq_n_u32(x);
        load_u32(src: &[u32]) -> R = vld1q_u32(src[..4].as_ptr());
        load_widen_u16(src: &[u16]) -> R = vmovl_u16(vld1_u16(src[..4].as_ptr()));
        store_u32(x: R, dst: &mut [u32]) = vst1q_u32(dst[..4].as_mut_ptr(), x);
        store_narrow_u16(x: R, dst: &mut [u16]) = vst1_u16(dst[..4].as_mut_ptr(), vmovn_u32(x));

        add_f32(a: R, b: R) -> R = from_f32(vaddq_f32(as_f32(a), as_f32(b)));
        sub_f32(a: R, b: R) -> R = from_f32(vsubq_f32(as_f32(a), as_f32(b)));
        mul_f32(a: R, b: R) -> R = from_f32(vmulq_f32(as_f32(a), as_f32(b)));
        div_f32(a: R, b: R) -> R = from_f32(vdivq_f32(as_f32(a), as_f32(b)));
        fma_f32(a: R, b: R, c: R) -> R = from_f32(vfmaq_f32(as_f32(c), as_f32(a), as_f32(b)));
        sqrt_f32(x: R) -> R = from_f32(vsqrtq_f32(as_f32(x)));
        lt_f32(a: R, b: R) -> R = vcltq_f32(as_f32(a), as_f32(b));
        le_f32(a: R, b: R) -> R = vcleq_f32(as_f32(a), as_f32(b));

        add_u32(a: R, b: R) -> R = vaddq_u32(a, b);
        sub_u32(a: R, b: R) -> R = vsubq_u32(a, b);
        mul_u32(a: R, b: R) -> R = vmulq_u32(a, b);
        max_i32(a: R, b: R) -> R = from_i32(vmaxq_s32(as_i32(a), as_i32(b)));
        eq_u32(a: R, b: R) -> R = vceqq_u32(a, b);
        and(a: R, b: R) -> R = vandq_u32(a, b);
        or(a: R, b: R) -> R = vorrq_u32(a, b);
        xor(a: R, b: R) -> R = veorq_u32(a, b);
        shl_u32(x: R, n: u32) -> R = vshlq_u32(x, vdupq_n_s32(n as i32));
        shr_u32(x: R, n: u32) -> R = vshlq_u32(x, vdupq_n_s32(-(n as i32)));
        shr_i32(x: R, n: u32) -> R = from_i32(vshlq_s32(as_i32(x), vdupq_n_s32(-(n as i32))));

        i32_to_f32(x: R) -> R = from_f32(vcvtq_f32_s32(as_i32(x)));
        f32_to_i32(x: R) -> R = from_i32(vcvtq_s32_f32(as_f32(x)));
        f16_to_f32(x: R) -> R = from_f32(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(x))));
        f32_to_f16(x: R) -> R = vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(as_f32(x))));

        and_mask(a: R, b: R) -> R = vandq_u32(a, b);
        select(mask: R, a: R, b: R) -> R = vbslq_u32(mask, a, b);
        to_bitmask(mask: R) -> u32 = vaddvq_u32(vandq_u32(mask, vld1q_u32([1, 2, 4, 8].as_ptr())));

        load_u16(src: &[u16]) -> R = from_u16(vld1q_u16(src[..8].as_ptr()));
        store_u16(x: R, dst: &mut [u16]) = vst1q_u16(dst[..8].as_mut_ptr(), as_u16(x));
        load_widen_u8(src: &[u8]) -> R = from_u16(vmovl_u8(vld1_u8(src[..8].as_ptr())));
        store_narrow_u8(x: R, dst: &mut [u8]) =
            vst1_u8(dst[..8].as_mut_ptr(), vmovn_u16(as_u16(x)));
        zip_u16(low: R, high: R) -> [R; 2] = {
            let (low, high) = (as_u16(low), as_u16(high));
            [from_u16(vzip1q_u16(low, high)), from_u16(vzip2q_u16(low, high))]
        };
        unzip_low_u16(x: [R; 2]) -> R = from_u16(vuzp1q_u16(as_u16(x[0]), as_u16(x[1])));
        unzip_high_u16(x: [R; 2]) -> R = from_u16(vuzp2q_u16(as_u16(x[0]), as_u16(x[1])));

        add_u16(a: R, b: R) -> R = from_u16(vaddq_u16(as_u16(a), as_u16(b)));
        sub_u16(a: R, b: R) -> R = from_u16(vsubq_u16(as_u16(a), as_u16(b)));
        max_i16(a: R, b: R) -> R =
            vreinterpretq_u32_s16(vmaxq_s16(vreinterpretq_s16_u32(a), vreinterpretq_s16_u32(b)));
        reduce_max_u16(x: R) -> u16 = vmaxvq_u16(as_u16(x));
        shl_u16(x: R, n: u32) -> R = from_u16(vshlq_u16(as_u16(x), vdupq_n_s16(n as i16)));
        shr_u16(x: R, n: u32) -> R = from_u16(vshlq_u16(as_u16(x), vdupq_n_s16(-(n as i16))));
        keep_if_u16(x: R, test: R) -> R =
            vandq_u32(x, from_u16(vtstq_u16(as_u16(test), as_u16(test))));
    }
}
