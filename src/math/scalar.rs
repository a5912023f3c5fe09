//! The portable SIMD backend, with one lane.

use half::f16;

use super::simd::SimdBackend;

#[derive(Clone, Copy)]
pub struct Scalar;

macro_rules! methods {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? {
            $body
        }
    )*};
}

#[inline(always)]
fn as_f32(bits: u32) -> f32 {
    f32::from_bits(bits)
}

#[inline(always)]
fn split_u16(x: u32) -> [u16; 2] {
    [x as u16, (x >> 16) as u16]
}

#[inline(always)]
fn join_u16(low: u16, high: u16) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

#[inline(always)]
fn map_u16(a: u32, b: u32, operation: impl Fn(u16, u16) -> u16) -> u32 {
    let (a, b) = (split_u16(a), split_u16(b));
    join_u16(operation(a[0], b[0]), operation(a[1], b[1]))
}

impl SimdBackend for Scalar {
    const WIDTH: usize = 1;
    type Register = u32;
    type Mask = bool;

    methods! {
        splat(x: u32) -> u32 = x;
        load_u32(src: &[u32]) -> u32 = src[0];
        load_widen_u16(src: &[u16]) -> u32 = src[0].into();
        store_u32(x: u32, dst: &mut [u32]) = dst[0] = x;
        store_narrow_u16(x: u32, dst: &mut [u16]) = dst[0] = x as u16;

        add_f32(a: u32, b: u32) -> u32 = (as_f32(a) + as_f32(b)).to_bits();
        sub_f32(a: u32, b: u32) -> u32 = (as_f32(a) - as_f32(b)).to_bits();
        mul_f32(a: u32, b: u32) -> u32 = (as_f32(a) * as_f32(b)).to_bits();
        div_f32(a: u32, b: u32) -> u32 = (as_f32(a) / as_f32(b)).to_bits();
        fma_f32(a: u32, b: u32, c: u32) -> u32 = as_f32(a).mul_add(as_f32(b), as_f32(c)).to_bits();
        sqrt_f32(x: u32) -> u32 = as_f32(x).sqrt().to_bits();
        lt_f32(a: u32, b: u32) -> bool = as_f32(a) < as_f32(b);
        le_f32(a: u32, b: u32) -> bool = as_f32(a) <= as_f32(b);

        add_u32(a: u32, b: u32) -> u32 = a.wrapping_add(b);
        sub_u32(a: u32, b: u32) -> u32 = a.wrapping_sub(b);
        mul_u32(a: u32, b: u32) -> u32 = a.wrapping_mul(b);
        max_i32(a: u32, b: u32) -> u32 = (a as i32).max(b as i32) as u32;
        eq_u32(a: u32, b: u32) -> bool = a == b;
        and(a: u32, b: u32) -> u32 = a & b;
        or(a: u32, b: u32) -> u32 = a | b;
        xor(a: u32, b: u32) -> u32 = a ^ b;
        shl_u32(x: u32, n: u32) -> u32 = x << n;
        shr_u32(x: u32, n: u32) -> u32 = x >> n;
        shr_i32(x: u32, n: u32) -> u32 = (x as i32 >> n) as u32;

        i32_to_f32(x: u32) -> u32 = (x as i32 as f32).to_bits();
        f32_to_i32(x: u32) -> u32 = as_f32(x) as i32 as u32;
        f16_to_f32(x: u32) -> u32 = f16::from_bits(x as u16).to_f32().to_bits();
        f32_to_f16(x: u32) -> u32 = f16::from_f32(as_f32(x)).to_bits().into();

        and_mask(a: bool, b: bool) -> bool = a & b;
        select(mask: bool, a: u32, b: u32) -> u32 = if mask { a } else { b };
        to_bitmask(mask: bool) -> u32 = mask.into();

        load_u16(src: &[u16]) -> u32 = join_u16(src[0], src[1]);
        store_u16(x: u32, dst: &mut [u16]) = dst[..2].copy_from_slice(&split_u16(x));
        load_widen_u8(src: &[u8]) -> u32 = join_u16(src[0].into(), src[1].into());
        store_narrow_u8(x: u32, dst: &mut [u8]) = (dst[0], dst[1]) = (x as u8, (x >> 16) as u8);
        zip_u16(low: u32, high: u32) -> [u32; 2] =
            [0, 1].map(|lane| join_u16(split_u16(low)[lane], split_u16(high)[lane]));
        unzip_low_u16(x: [u32; 2]) -> u32 = join_u16(split_u16(x[0])[0], split_u16(x[1])[0]);
        unzip_high_u16(x: [u32; 2]) -> u32 = join_u16(split_u16(x[0])[1], split_u16(x[1])[1]);

        add_u16(a: u32, b: u32) -> u32 = map_u16(a, b, u16::wrapping_add);
        sub_u16(a: u32, b: u32) -> u32 = map_u16(a, b, u16::wrapping_sub);
        max_i16(a: u32, b: u32) -> u32 = map_u16(a, b, |a, b| (a as i16).max(b as i16) as u16);
        reduce_max_u16(x: u32) -> u16 = split_u16(x)[0].max(split_u16(x)[1]);
        shl_u16(x: u32, n: u32) -> u32 = map_u16(x, x, |x, _| x << n);
        shr_u16(x: u32, n: u32) -> u32 = map_u16(x, x, |x, _| x >> n);
        keep_if_u16(x: u32, test: u32) -> u32 =
            map_u16(x, test, |x, test| if test == 0 { 0 } else { x });
    }
}
