//! The storage formats of weights, gradients and 16-bit copies.

use super::simd::{F32Vector, Pair, SimdBackend, U16Vector, U32Vector, fma, pair};
use super::{BLOCK, EXPONENT, MAX_BF16, SIGN};

/// The bits of `N` read-only values.
#[derive(Clone, Copy)]
pub enum Values<'a, const N: usize> {
    F32(&'a [u32; N]),
    F16(&'a [u16; N]),
    Bf16(&'a [u16; N]),
}

impl<const N: usize> Values<'_, N> {
    #[inline(always)]
    pub fn load<S: SimdBackend>(self, simd: S, start: usize) -> F32Vector<S> {
        match self {
            Self::F32(x) => F32Vector::load(simd, &x[start..]),
            Self::F16(x) => U32Vector::load_u16(simd, &x[start..]).f16_to_f32(),
            Self::Bf16(x) => (U32Vector::load_u16(simd, &x[start..]) << 16).bitcast_f32(),
        }
    }

    #[inline(always)]
    pub fn load_pair<S: SimdBackend>(self, simd: S, start: usize) -> Pair<F32Vector<S>> {
        match self {
            Self::Bf16(x) => U16Vector::load(simd, &x[start..]).bf16_to_f32(),
            _ => pair!(i => self.load(simd, start + i * S::WIDTH)),
        }
    }
}

type U16Block<'a> = &'a mut [u16; BLOCK];

/// One block of a 16-bit copy of the weights.
pub enum WeightCopy<'a> {
    F16(U16Block<'a>),
    Bf16(U16Block<'a>),
}

impl WeightCopy<'_> {
    /// Rounds to nearest even, as a framework's cast does.
    #[inline(always)]
    pub fn store<S: SimdBackend>(&mut self, start: usize, p: F32Vector<S>) {
        match self {
            Self::F16(dst) => p.to_f16().store_u16(&mut dst[start..]),
            Self::Bf16(dst) => {
                let bits = p.to_bits();
                let nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
                let not_nan = p.le(f32::INFINITY);
                not_nan.select_u32(nearest, bits.splat_like(0x7fc0)).store_u16(&mut dst[start..]);
            }
        }
    }
}

/// One block of weights. 16-bit weights either have a remainder or are rounded stochastically.
pub enum Weights<'a> {
    F32(&'a mut [u32; BLOCK]),
    F16(U16Block<'a>, Option<U16Block<'a>>),
    Bf16(U16Block<'a>, Option<U16Block<'a>>),
}

impl Weights<'_> {
    /// The largest magnitude that always rounds to a finite value.
    #[inline(always)]
    pub fn max_finite(&self) -> f32 {
        match self {
            Self::F32(_) => f32::MAX,
            Self::F16(_, Some(_)) => 65520f32.next_down(),
            Self::F16(_, None) => 65504.0,
            Self::Bf16(_, Some(_)) => f32::from_bits(0x7f7f_7fff),
            Self::Bf16(_, None) => MAX_BF16,
        }
    }

    #[inline(always)]
    pub fn load<S: SimdBackend>(&self, simd: S, start: usize) -> Pair<F32Vector<S>> {
        match self {
            Self::F32(p) => Values::F32(p).load_pair(simd, start),
            Self::F16(p, None) => Values::F16(p).load_pair(simd, start),
            Self::Bf16(p, None) => Values::Bf16(p).load_pair(simd, start),
            Self::F16(high, Some(remainder)) => pair!(i => {
                let start = start + i * S::WIDTH;
                let high = U32Vector::load_u16(simd, &high[start..]);
                join_f16(high, U32Vector::load_u16(simd, &remainder[start..]))
            }),
            Self::Bf16(high, Some(remainder)) => {
                let high = U16Vector::load(simd, &high[start..]);
                join_bf16(high, U16Vector::load(simd, &remainder[start..]))
            }
        }
    }

    #[inline(always)]
    pub fn store<S: SimdBackend>(
        &mut self,
        start: usize,
        p: Pair<F32Vector<S>>,
        random: Pair<U32Vector<S>>,
    ) {
        let starts = [start, start + S::WIDTH];
        match self {
            Self::F32(dst) => _ = pair!(i => p[i].store(&mut dst[starts[i]..])),
            Self::F16(dst, None) => {
                pair!(i => round_stochastic_f16(p[i], random[i]).store_u16(&mut dst[starts[i]..]));
            }
            Self::Bf16(dst, None) => round_stochastic_bf16(p, random).store(&mut dst[start..]),
            Self::F16(high, Some(low)) => {
                pair!(i => {
                    let nearest = p[i].to_f16();
                    let h = nearest.f16_to_f32();
                    nearest.store_u16(&mut high[starts[i]..]);
                    to_fixed_point(p[i] - h, get_f16_ulp(h, 15)).store_u16(&mut low[starts[i]..]);
                });
            }
            // Ties round away from zero, so that a signed 16-bit remainder can represent every f32.
            Self::Bf16(high, Some(remainder)) => {
                let bits = pair!(i => p[i].to_bits());
                let low = U16Vector::from_low_halves(bits);
                (U16Vector::from_high_halves(bits) + (low >> 15)).store(&mut high[start..]);
                low.store(&mut remainder[start..]);
            }
        }
    }
}

// Both joins ignore a remainder that is invalid for `high`, which the user may have modified.

#[inline(always)]
fn join_bf16<S: SimdBackend>(high: U16Vector<S>, remainder: U16Vector<S>) -> Pair<F32Vector<S>> {
    // The minimum valid remainder is 0 if `high` is +0 or -0, and -32768 otherwise.
    let remainder = remainder.signed_max(high.splat_like(0x8000).keep_if_nonzero(high << 1));
    (high - (remainder >> 15)).concat_to_f32(remainder)
}

#[inline(always)]
fn join_f16<S: SimdBackend>(high: U32Vector<S>, remainder: U32Vector<S>) -> F32Vector<S> {
    let h = high.f16_to_f32();
    let joined = fma(remainder.sign_extend_i16().i32_to_f32(), get_f16_ulp(h, 15), h);
    joined.to_f16().eq(high).select(joined, h)
}

#[inline(always)]
pub fn round_stochastic_bf16<S: SimdBackend>(
    x: Pair<F32Vector<S>>,
    random: Pair<U32Vector<S>>,
) -> U16Vector<S> {
    U16Vector::from_high_halves(pair!(i => x[i].to_bits() + random[i]))
}

#[inline(always)]
fn round_stochastic_f16<S: SimdBackend>(x: F32Vector<S>, random: U32Vector<S>) -> U32Vector<S> {
    let unit = get_f16_ulp(x, 16);
    let fixed_point = (to_fixed_point(x.abs(), unit) + random) & 0xffff_0000;
    let rounded = (fixed_point.i32_to_f32() * unit).to_bits() | x.to_bits() & SIGN;
    x.abs().le(f32::MAX).select(rounded.bitcast_f32(), x).to_f16()
}

/// Returns the f16 ulp at `x`, times 2^-shift.
#[inline(always)]
fn get_f16_ulp<S: SimdBackend>(x: F32Vector<S>, shift: u32) -> F32Vector<S> {
    let exponent = x.to_bits() & EXPONENT;
    (exponent.signed_max(exponent.splat_like(113 << 23)) - ((10 + shift) << 23)).bitcast_f32()
}

/// Returns `trunc(x / unit)` for a `unit` that is a power of two, or 0 if `x` is not finite.
#[inline(always)]
fn to_fixed_point<S: SimdBackend>(x: F32Vector<S>, unit: F32Vector<S>) -> U32Vector<S> {
    let reciprocal = (unit.to_bits().splat_like(254 << 23) - unit.to_bits()).bitcast_f32();
    x.abs().le(f32::MAX).select(x * reciprocal, x.splat_like(0.0)).to_i32()
}
