//! The operations that an instruction set implements, and the vector types built on them.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use super::{BLOCK, SIGN};

/// An instruction set with `WIDTH` lanes of 32 bits. A value proves that the CPU supports it.
///
/// Float operations are correctly rounded and preserve subnormals. Integer operations wrap.
pub trait SimdBackend: Copy {
    /// `2 * WIDTH` divides [`BLOCK`].
    const WIDTH: usize;
    /// Untyped bits. An operation's suffix gives its lane type.
    type Register: Copy;
    type Mask: Copy;

    fn splat(self, x: u32) -> Self::Register;
    // Loads and stores access a prefix of the slice. Widening zero-extends, and narrowing truncates.
    fn load_u32(self, src: &[u32]) -> Self::Register;
    fn load_widen_u16(self, src: &[u16]) -> Self::Register;
    fn store_u32(self, x: Self::Register, dst: &mut [u32]);
    fn store_narrow_u16(self, x: Self::Register, dst: &mut [u16]);

    /// `address` need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: u64) {}

    fn add_f32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn sub_f32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn mul_f32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn div_f32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn fma_f32(self, a: Self::Register, b: Self::Register, c: Self::Register) -> Self::Register;
    fn sqrt_f32(self, x: Self::Register) -> Self::Register;
    fn lt_f32(self, a: Self::Register, b: Self::Register) -> Self::Mask;
    fn le_f32(self, a: Self::Register, b: Self::Register) -> Self::Mask;

    fn add_u32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn sub_u32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn mul_u32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn max_i32(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn eq_u32(self, a: Self::Register, b: Self::Register) -> Self::Mask;
    fn and(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn or(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn xor(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn shl_u32(self, x: Self::Register, n: u32) -> Self::Register;
    fn shr_u32(self, x: Self::Register, n: u32) -> Self::Register;
    fn shr_i32(self, x: Self::Register, n: u32) -> Self::Register;

    fn i32_to_f32(self, x: Self::Register) -> Self::Register;
    /// Truncates. Each lane must be in the range of `i32`.
    fn f32_to_i32(self, x: Self::Register) -> Self::Register;
    /// Each 32-bit lane must hold a zero-extended f16.
    fn f16_to_f32(self, x: Self::Register) -> Self::Register;
    /// Rounds to nearest, and zero-extends to 32 bits.
    fn f32_to_f16(self, x: Self::Register) -> Self::Register;

    fn and_mask(self, a: Self::Mask, b: Self::Mask) -> Self::Mask;
    /// Takes `a` where `mask` is set, and `b` elsewhere.
    fn select(self, mask: Self::Mask, a: Self::Register, b: Self::Register) -> Self::Register;
    /// Bit i is lane i.
    fn to_bitmask(self, mask: Self::Mask) -> u32;

    // The operations below treat a register as `2 * WIDTH` lanes of 16 bits.
    fn load_u16(self, src: &[u16]) -> Self::Register;
    fn store_u16(self, x: Self::Register, dst: &mut [u16]);
    fn load_widen_u8(self, src: &[u8]) -> Self::Register;
    /// Each lane must be below 256.
    fn store_narrow_u8(self, x: Self::Register, dst: &mut [u8]);
    /// Returns the 32-bit lanes `high[i] << 16 | low[i]`, in order. The next two are its inverse.
    fn zip_u16(self, low: Self::Register, high: Self::Register) -> [Self::Register; 2];
    fn unzip_low_u16(self, x: [Self::Register; 2]) -> Self::Register;
    fn unzip_high_u16(self, x: [Self::Register; 2]) -> Self::Register;

    fn add_u16(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn sub_u16(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn max_i16(self, a: Self::Register, b: Self::Register) -> Self::Register;
    /// Each lane must be below 2^15.
    fn reduce_max_u16(self, x: Self::Register) -> u16;
    fn shl_u16(self, x: Self::Register, n: u32) -> Self::Register;
    fn shr_u16(self, x: Self::Register, n: u32) -> Self::Register;
    /// Takes `x` where `test` is nonzero, and 0 elsewhere.
    fn keep_if_u16(self, x: Self::Register, test: Self::Register) -> Self::Register;
}

/// Two consecutive vectors of 32-bit lanes, which have as many lanes as one [`U16Vector`].
pub type Pair<T> = [T; 2];

/// Builds a [`Pair`] from `$body` for `$index` = 0 and 1. A closure would not inherit its caller's
/// target features.
macro_rules! pair {
    ($index:ident => $body:expr) => {
        [pair!($index = 0 => $body), pair!($index = 1 => $body)]
    };
    ($index:ident = $value:literal => $body:expr) => {{
        let $index: usize = $value;
        $body
    }};
}
pub(crate) use pair;

/// Declares each vector type with its lane type, and the 32-bit pattern that splats a value.
macro_rules! vector_types {
    ($($(#[$doc:meta])* $name:ident($x:ident: $lane:ty) = $bits:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name<S: SimdBackend>(S, S::Register);

        impl<S: SimdBackend> $name<S> {
            #[inline(always)]
            pub fn splat(simd: S, $x: $lane) -> Self {
                Self(simd, simd.splat($bits))
            }

            /// As `splat`, with the backend of `self`.
            #[inline(always)]
            pub fn splat_like(self, x: $lane) -> Self {
                Self::splat(self.0, x)
            }
        }
    )*};
}

vector_types! {
    F32Vector(x: f32) = x.to_bits();
    U32Vector(x: u32) = x;
    /// `2 * WIDTH` lanes. Most work on the 8-bit and 16-bit formats fits in 16 bits, and so takes
    /// half the instructions that [`U32Vector`] would.
    U16Vector(x: u16) = u32::from(x) * 0x1_0001;
}

/// One `bool` per 32-bit lane.
#[derive(Clone, Copy)]
pub struct Mask<S: SimdBackend>(S, S::Mask);

/// Implements each operator between two vectors, and between a vector and a scalar.
macro_rules! operators {
    ($vector:ident, $scalar:ty: $($trait:ident $method:ident $op:ident),*) => {$(
        impl<S: SimdBackend> $trait for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$op(self.1, other.1))
            }
        }
        impl<S: SimdBackend> $trait<$scalar> for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: $scalar) -> Self {
                self.$method(self.splat_like(other))
            }
        }
    )*};
}
operators!(F32Vector, f32: Add add add_f32, Sub sub sub_f32, Mul mul mul_f32, Div div div_f32);
operators!(U32Vector, u32: Add add add_u32, Sub sub sub_u32, Mul mul mul_u32);
operators!(U32Vector, u32: BitAnd bitand and, BitOr bitor or, BitXor bitxor xor);
operators!(U16Vector, u16: Add add add_u16, Sub sub sub_u16, BitAnd bitand and, BitOr bitor or);

macro_rules! shifts {
    ($vector:ident: $($trait:ident $method:ident $op:ident),*) => {$(
        impl<S: SimdBackend> $trait<u32> for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, n: u32) -> Self {
                Self(self.0, self.0.$op(self.1, n))
            }
        }
    )*};
}
shifts!(U32Vector: Shl shl shl_u32, Shr shr shr_u32);
shifts!(U16Vector: Shl shl shl_u16, Shr shr shr_u16);

/// Defines methods that pass the registers of `self` and of their arguments to a backend operation.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ident = $op:ident;)*) => {$(
        #[inline(always)]
        pub fn $name(self, $($argument: $type),*) -> $output<S> {
            $output(self.0, self.0.$op(self.1, $($argument.1),*))
        }
    )*};
}

/// Defines each pair of a load and a store for slices of one element type.
macro_rules! loads_and_stores {
    ($($element:ty: $load:ident = $load_op:ident, $store:ident = $store_op:ident;)*) => {$(
        #[inline(always)]
        pub fn $load(simd: S, src: &[$element]) -> Self {
            Self(simd, simd.$load_op(src))
        }

        #[inline(always)]
        pub fn $store(self, dst: &mut [$element]) {
            self.0.$store_op(self.1, dst);
        }
    )*};
}

/// `a * b + c`, rounded once.
#[inline(always)]
pub fn fma<S: SimdBackend>(
    a: F32Vector<S>,
    b: impl Operand<S>,
    c: impl Operand<S>,
) -> F32Vector<S> {
    F32Vector(a.0, a.0.fma_f32(a.1, b.to_register(a.0), c.to_register(a.0)))
}

/// An [`F32Vector`], or an `f32` to splat.
pub trait Operand<S: SimdBackend> {
    fn to_register(self, simd: S) -> S::Register;
}

impl<S: SimdBackend> Operand<S> for F32Vector<S> {
    #[inline(always)]
    fn to_register(self, _: S) -> S::Register {
        self.1
    }
}

impl<S: SimdBackend> Operand<S> for f32 {
    #[inline(always)]
    fn to_register(self, simd: S) -> S::Register {
        simd.splat(self.to_bits())
    }
}

impl<S: SimdBackend> F32Vector<S> {
    loads_and_stores! {
        u32: load = load_u32, store = store_u32;
    }

    forward! {
        sqrt() -> F32Vector = sqrt_f32;
        lt(other: Self) -> Mask = lt_f32;
        to_i32() -> U32Vector = f32_to_i32;
        to_f16() -> U32Vector = f32_to_f16;
    }

    #[inline(always)]
    pub fn to_bits(self) -> U32Vector<S> {
        U32Vector(self.0, self.1)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        (self.to_bits() & !SIGN).bitcast_f32()
    }

    /// False for NaN.
    #[inline(always)]
    pub fn le(self, bound: f32) -> Mask<S> {
        Mask(self.0, self.0.le_f32(self.1, self.splat_like(bound).1))
    }
}

impl<S: SimdBackend> U32Vector<S> {
    loads_and_stores! {
        u16: load_u16 = load_widen_u16, store_u16 = store_narrow_u16;
    }

    forward! {
        f16_to_f32() -> F32Vector = f16_to_f32;
        i32_to_f32() -> F32Vector = i32_to_f32;
        signed_max(other: Self) -> U32Vector = max_i32;
        eq(other: Self) -> Mask = eq_u32;
    }

    /// `start`, `start + 1` and so on, all below [`BLOCK`].
    #[inline(always)]
    pub fn iota(simd: S, start: usize) -> Self {
        const INDICES: [u32; BLOCK] = {
            let (mut indices, mut i) = ([0; BLOCK], 0);
            while i < BLOCK {
                indices[i] = i as u32;
                i += 1;
            }
            indices
        };
        Self(simd, simd.load_u32(&INDICES[start..]))
    }

    #[inline(always)]
    pub fn bitcast_f32(self) -> F32Vector<S> {
        F32Vector(self.0, self.1)
    }

    #[inline(always)]
    pub fn sign_extend_i16(self) -> Self {
        Self(self.0, self.0.shr_i32((self << 16).1, 16))
    }
}

impl<S: SimdBackend> U16Vector<S> {
    loads_and_stores! {
        u16: load = load_u16, store = store_u16;
        u8: load_u8 = load_widen_u8, store_u8 = store_narrow_u8;
    }

    forward! {
        signed_max(other: Self) -> U16Vector = max_i16;
        keep_if_nonzero(test: Self) -> U16Vector = keep_if_u16;
    }

    #[inline(always)]
    pub fn from_low_halves([a, b]: Pair<U32Vector<S>>) -> Self {
        Self(a.0, a.0.unzip_low_u16([a.1, b.1]))
    }

    #[inline(always)]
    pub fn from_high_halves([a, b]: Pair<U32Vector<S>>) -> Self {
        Self(a.0, a.0.unzip_high_u16([a.1, b.1]))
    }

    /// Returns the floats whose bits are `self << 16 | low`.
    #[inline(always)]
    pub fn concat_to_f32(self, low: Self) -> Pair<F32Vector<S>> {
        let zipped = self.0.zip_u16(low.1, self.1);
        pair!(i => F32Vector(self.0, zipped[i]))
    }

    #[inline(always)]
    pub fn bf16_to_f32(self) -> Pair<F32Vector<S>> {
        self.concat_to_f32(self.splat_like(0))
    }

    #[inline(always)]
    pub fn reduce_max(self) -> u16 {
        self.0.reduce_max_u16(self.1)
    }
}

impl<S: SimdBackend> Mask<S> {
    forward! {
        select(if_set: F32Vector<S>, if_clear: F32Vector<S>) -> F32Vector = select;
        select_u32(if_set: U32Vector<S>, if_clear: U32Vector<S>) -> U32Vector = select;
        and(other: Self) -> Mask = and_mask;
    }

    #[inline(always)]
    pub fn to_bitmask(self) -> u32 {
        self.0.to_bitmask(self.1)
    }
}
