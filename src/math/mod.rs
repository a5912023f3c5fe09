//! The arithmetic, in safe code that is generic over the SIMD backend. Start at [`adam`].
//!
//! Each file is bitwise equivalent to the header of the same name in cuda/, which the golden vectors
//! test. Every SIMD function is `inline(always)`, so that it inherits its caller's target features.

pub mod adam;
pub mod moments;
pub mod non_finite;
pub mod norm;
pub mod prepare;
pub mod random;
pub mod scalar;
pub mod simd;
pub mod update;
pub mod weights;

/// The number of elements that the CPU updates at a time: one quantization block.
pub const BLOCK: usize = crate::kernel_abi::QUANT_BLOCK as usize;

const SIGN: u32 = 0x8000_0000;
const EXPONENT: u32 = 0x7f80_0000;
const MAX_BF16: f32 = f32::from_bits(0x7f7f_0000);
