//! Element types of weights and gradients, and storage formats of moments.

use std::fmt;

use half::{bf16, f16};

use crate::kernel_abi;

/// The element type of a weight, a gradient or a 16-bit copy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum DType {
    /// IEEE single precision.
    #[default]
    F32 = kernel_abi::F32,
    /// IEEE half precision.
    F16 = kernel_abi::F16,
    /// bfloat16.
    Bf16 = kernel_abi::BF16,
}

impl DType {
    pub(crate) const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    /// The size of an element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// The inverse of `as u8`.
    pub(crate) const fn from_code(code: u8) -> Self {
        match code {
            kernel_abi::F16 => Self::F16,
            kernel_abi::BF16 => Self::Bf16,
            _ => Self::F32,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// [`f32`], [`f16`](struct@f16) or [`bf16`].
pub trait Element: sealed::Sealed + bytemuck::Pod + Send + Sync {
    /// The corresponding [`DType`].
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! impl_element {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
impl_element!(f32 => F32, f16 => F16, bf16 => Bf16);

/// The storage format of moments. [The manual](crate::manual::precision) compares the formats.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Moments {
    /// 8 bytes per parameter.
    #[default]
    F32,
    /// 4 bytes per parameter.
    Bf16,
    /// 2.125 bytes per parameter: 8-bit floats, with one scale per block of 32.
    Int8,
}

impl Moments {
    /// All formats, ordered by discriminant.
    pub(crate) const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::Int8];

    /// The size in bytes of one moment of `len` elements, or `usize::MAX` on overflow.
    pub const fn bytes(self, len: usize) -> usize {
        const BLOCK: usize = kernel_abi::QUANT_BLOCK as usize;
        match self {
            Self::F32 => len.saturating_mul(4),
            Self::Bf16 => len.saturating_mul(2),
            Self::Int8 => len.div_ceil(BLOCK).saturating_mul(BLOCK + 2),
        }
    }

    /// The required alignment of a moment, in bytes.
    pub const fn alignment(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::Int8 => kernel_abi::PACK as usize,
        }
    }
}

impl fmt::Display for Moments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        })
    }
}
