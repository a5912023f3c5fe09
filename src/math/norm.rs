//! The sum of the squared gradients, bitwise identical for any thread count and order of tensors.
//!
//! A tile is summed in f32, in a fixed order. Its sum is added to integer bins, where addition is
//! exact and therefore associative.

use super::simd::{F32Vector, SimdBackend, fma};
use super::{EXPONENT, weights::Values};
use crate::kernel_abi::{self, ScalingArgs, Status};

/// The number of `u64` words in a sum of squares.
///
/// The words are integers, so adding those of several devices or ranks element-wise gives the exact
/// sum over all their gradients. With fewer than 2^43 gradient elements, no word reaches 2^63.
pub const SUM_WORDS: usize = BINS + 1;

pub const ACCUMULATORS: usize = kernel_abi::ACCUMULATORS as usize;
const BINS: usize = kernel_abi::BINS as usize;

/// Returns this step's loss scale. `device_scale` is the value at `args.loss_scale_ptr`.
pub fn get_loss_scale(args: &ScalingArgs, device_scale: Option<f32>, status: &Status) -> f64 {
    let is_adjusted = args.growth_interval != 0 && status.loss_scale != 0.0;
    is_adjusted.then_some(status.loss_scale).or(device_scale).map_or(args.loss_scale, f64::from)
}

/// `skip_flag` is the value at `ScalingArgs::skip_flag_ptr`.
pub fn is_skip_requested(skip_flag: Option<f32>) -> bool {
    skip_flag.is_some_and(|flag| flag != 0.0)
}

/// Returns 2^-floor(log2(`loss_scale`)), clamped to a normal `f32`. A step multiplies the gradients by
/// it before squaring, which is exact, so that a large loss scale does not overflow their squares.
pub fn unscaler(loss_scale: f64) -> f32 {
    let exponent = ((loss_scale as f32).to_bits() & EXPONENT) >> 23;
    f32::from_bits((254 - exponent.clamp(1, 253)) << 23)
}

/// The partial sums of one tile. Element i is added to accumulator `i % ACCUMULATORS`.
pub struct TileSum<S: SimdBackend> {
    simd: S,
    /// Only the first `VECTORS` are used, because an array's length cannot depend on `S`.
    vectors: [F32Vector<S>; ACCUMULATORS],
}

impl<S: SimdBackend> TileSum<S> {
    const VECTORS: usize = ACCUMULATORS / S::WIDTH;

    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { simd, vectors: [F32Vector::splat(simd, 0.0); ACCUMULATORS] }
    }

    #[inline(always)]
    pub fn add_squares(&mut self, grads: Values<'_, ACCUMULATORS>, unscale: f32) {
        for i in 0..Self::VECTORS {
            let g = grads.load(self.simd, i * S::WIDTH) * unscale;
            self.vectors[i] = fma(g, g, self.vectors[i]);
        }
    }

    /// The tree reduction `a[j] += a[j + h]` for h = 32, 16, ..., 1.
    #[inline(always)]
    pub fn reduce_accumulators(self) -> f32 {
        let mut sums = [0u32; ACCUMULATORS];
        for i in 0..Self::VECTORS {
            self.vectors[i].store(&mut sums[i * S::WIDTH..]);
        }
        let mut sums: [f32; ACCUMULATORS] = bytemuck::cast(sums);
        for h in [32, 16, 8, 4, 2, 1] {
            for j in 0..h {
                sums[j] += sums[j + h];
            }
        }
        sums[0]
    }
}

/// An exact sum. Bin b counts units of 2^(8b - 150), and the last word counts non-finite addends.
pub type Bins = [u64; SUM_WORDS];

#[inline]
pub fn add_to_bins(sum: f32, bins: &mut Bins) {
    let exponent_field = (sum.to_bits() & EXPONENT) >> 23;
    let significand = sum.to_bits() & 0x7f_ffff | u32::from(exponent_field != 0) << 23;
    let exponent = exponent_field.max(1);
    if sum.is_finite() {
        bins[exponent as usize >> 3] += u64::from(significand) << (exponent & 7);
    } else {
        bins[BINS] += 1;
    }
}

pub fn is_finite(bins: &Bins) -> bool {
    bins[BINS] == 0
}

pub fn merge_bins(total: &mut Bins, addend: &Bins) {
    total.iter_mut().zip(addend).for_each(|(total, addend)| *total += addend);
}

/// Returns the norm of the unscaled gradients, or infinity if any tile's sum was not finite.
pub fn finish_norm(bins: &Bins, loss_scale: f64) -> f64 {
    let (mut total, mut unit) = (0.0, f64::from_bits((1023 - 150) << 52));
    for &bin in &bins[..BINS] {
        total += bin as f64 * unit;
        unit *= 256.0;
    }
    let norm = if is_finite(bins) { total.sqrt() } else { f64::INFINITY };
    norm / (loss_scale * f64::from(unscaler(loss_scale)))
}
