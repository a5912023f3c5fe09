//! The random bits of stochastic rounding: a hash of seed, key, step count and element index.
//!
//! A strong hash derives new keys for each tensor and step, which makes an element's bits uniform and
//! independent across steps. So the per-element hash only has to decorrelate indices, and can be cheap.

use super::simd::{SimdBackend, U32Vector};
use crate::kernel_abi::Coefficients;

fn hash_splitmix64(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

#[inline]
pub fn set_random_keys(c: &mut Coefficients, seed: u64, key: u64, step: u64) {
    let hash = hash_splitmix64(hash_splitmix64(hash_splitmix64(seed) ^ key) ^ step);
    c.index_key = hash as u32;
    c.moment_key = (hash >> 32) as u32;
    c.weight_key = hash_splitmix64(hash) as u32;
}

/// 16 bits per lane each for the weight and the two moments.
pub struct RandomBits<S: SimdBackend> {
    pub p: U32Vector<S>,
    pub m: U32Vector<S>,
    pub v: U32Vector<S>,
}

/// For the elements from `first + offset` on. `first` is the index of a block's first element.
#[inline(always)]
pub fn get_random_bits<S: SimdBackend>(
    simd: S,
    c: &Coefficients,
    first: u64,
    offset: usize,
) -> RandomBits<S> {
    const MULTIPLIER: u32 = 0x9e37_79b1;
    let high = ((first >> 32) as u32).wrapping_mul(0x85eb_ca6b);
    let base = (first as u32).wrapping_add(high).wrapping_add(c.index_key);
    // (base + offset + lane) * MULTIPLIER, distributed so that the vector product is a constant.
    let x = U32Vector::iota(simd, offset) * MULTIPLIER + base.wrapping_mul(MULTIPLIER);
    let x = x ^ x >> 15;
    let moments = (x ^ c.moment_key) * 0x2c1b_3c6d;
    let weight = (x ^ c.weight_key) * 0x297a_2d39;
    RandomBits { p: weight >> 16, m: moments >> 16, v: moments & 0xffff }
}
