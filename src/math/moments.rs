//! The storage formats of moments.

use super::simd::{F32Vector, Pair, SimdBackend, U16Vector, U32Vector, pair};
use super::weights::{Values, round_stochastic_bf16};
use super::{BLOCK, MAX_BF16};
use crate::dtype::Moments;

/// Memory holds one code per element. A quantized format zero-pads the codes to a multiple of
/// [`BLOCK`], and appends a 16-bit scale per block.
pub trait MomentFormat: Sized {
    const MOMENTS: Moments;
    type Code: bytemuck::Pod;
    /// Scales per block: 0 or 1.
    const SCALES: usize = 0;
    /// The largest magnitude that always rounds to a finite value.
    const MAX_FINITE: f32;

    fn load<S: SimdBackend>(block: &MomentBlock<Self>, simd: S, start: usize)
    -> Pair<F32Vector<S>>;

    /// Rounds `x` into the elements from `start` on. Later elements can still be loaded.
    fn store<S: SimdBackend>(
        block: &mut MomentBlock<Self>,
        start: usize,
        x: Pair<F32Vector<S>>,
        random: Pair<U32Vector<S>>,
    );

    /// Must follow the block's last `store`.
    #[inline(always)]
    fn finish_block<S: SimdBackend>(_block: &mut MomentBlock<Self>, _simd: S) {}
}

/// Evaluates `$body` with `$format` as an alias of the [`MomentFormat`] for `$moments`.
macro_rules! with_format {
    ($moments:expr, $format:ident => $body:expr) => {
        with_format!(@arms $moments, $format, $body, F32 Bf16 Int8)
    };
    (@arms $moments:expr, $format:ident, $body:expr, $($name:ident)*) => {
        match $moments {$(
            $crate::dtype::Moments::$name => {
                type $format = $crate::math::moments::$name;
                $body
            }
        )*}
    };
}
pub(crate) use with_format;

/// One block of one moment.
pub struct MomentBlock<'a, F: MomentFormat> {
    pub codes: &'a mut [F::Code; BLOCK],
    pub scales: &'a mut [u16],
    /// True for `exp_avg`.
    pub is_signed: bool,
    /// The high 16 bits of the rounded values, which `store` writes for `finish_block`. An inline
    /// array with dynamic indices would keep this whole struct out of registers.
    pub scratch: &'a mut [u16; BLOCK],
}

pub struct F32;

impl MomentFormat for F32 {
    const MOMENTS: Moments = Moments::F32;
    type Code = u32;
    const MAX_FINITE: f32 = f32::MAX;

    #[inline(always)]
    fn load<S: SimdBackend>(
        block: &MomentBlock<Self>,
        simd: S,
        start: usize,
    ) -> Pair<F32Vector<S>> {
        Values::F32(block.codes).load_pair(simd, start)
    }

    #[inline(always)]
    fn store<S: SimdBackend>(
        block: &mut MomentBlock<Self>,
        start: usize,
        x: Pair<F32Vector<S>>,
        _: Pair<U32Vector<S>>,
    ) {
        pair!(i => x[i].store(&mut block.codes[start + i * S::WIDTH..]));
    }
}

/// Rounded stochastically: `0.999 * v` rounded to nearest is `v`, so the moment would never decay.
pub struct Bf16;

impl MomentFormat for Bf16 {
    const MOMENTS: Moments = Moments::Bf16;
    type Code = u16;
    const MAX_FINITE: f32 = MAX_BF16;

    #[inline(always)]
    fn load<S: SimdBackend>(
        block: &MomentBlock<Self>,
        simd: S,
        start: usize,
    ) -> Pair<F32Vector<S>> {
        Values::Bf16(block.codes).load_pair(simd, start)
    }

    #[inline(always)]
    fn store<S: SimdBackend>(
        block: &mut MomentBlock<Self>,
        start: usize,
        x: Pair<F32Vector<S>>,
        random: Pair<U32Vector<S>>,
    ) {
        round_stochastic_bf16(x, random).store(&mut block.codes[start..]);
    }
}

/// A block-scaled minifloat. A magnitude is rounded stochastically to its exponent and 3 significand
/// bits. The block's largest is its scale, and each code is an offset from the scale.
pub struct Int8;

/// The code of a magnitude that equals the scale. A signed moment has its sign in bit 7.
#[inline(always)]
fn get_max_code(is_signed: bool) -> u16 {
    if is_signed { 127 } else { 255 }
}

impl MomentFormat for Int8 {
    const MOMENTS: Moments = Moments::Int8;
    type Code = u8;
    const SCALES: usize = 1;
    const MAX_FINITE: f32 = f32::from_bits(0x7f70_0000);

    #[inline(always)]
    fn load<S: SimdBackend>(
        block: &MomentBlock<Self>,
        simd: S,
        start: usize,
    ) -> Pair<F32Vector<S>> {
        let max_code = get_max_code(block.is_signed);
        let byte = U16Vector::load_u8(simd, &block.codes[start..]);
        let code = if block.is_signed { byte & max_code } else { byte };
        let abs = ((code + block.scales[0].wrapping_sub(max_code)) << 4).keep_if_nonzero(code);
        if block.is_signed { abs | byte << 8 & 0x8000 } else { abs }.bf16_to_f32()
    }

    #[inline(always)]
    fn store<S: SimdBackend>(
        block: &mut MomentBlock<Self>,
        start: usize,
        x: Pair<F32Vector<S>>,
        random: Pair<U32Vector<S>>,
    ) {
        let rounded = pair!(i => x[i].to_bits() + (random[i] << 4));
        U16Vector::from_high_halves(rounded).store(&mut block.scratch[start..]);
    }

    #[inline(always)]
    fn finish_block<S: SimdBackend>(block: &mut MomentBlock<Self>, simd: S) {
        let mut scale = U16Vector::splat(simd, 0);
        for start in (0..BLOCK).step_by(2 * S::WIDTH) {
            scale = scale.signed_max(U16Vector::load(simd, &block.scratch[start..]) >> 4 & 0x7ff);
        }
        let scale = scale.reduce_max();
        block.scales[0] = scale;

        // exp_avg underflows to 0, and exp_avg_sq clamps to code 1: both make the step smaller.
        let min_code = U16Vector::splat(simd, u16::from(!block.is_signed));
        for start in (0..BLOCK).step_by(2 * S::WIDTH) {
            let rounded = U16Vector::load(simd, &block.scratch[start..]);
            let abs = rounded >> 4 & 0x7ff;
            let unclamped = abs + get_max_code(block.is_signed).wrapping_sub(scale);
            let code = unclamped.signed_max(min_code).keep_if_nonzero(abs);
            let byte = if block.is_signed { code | rounded >> 8 & 0x80 } else { code };
            byte.store_u8(&mut block.codes[start..]);
        }
    }
}
