//! Loads, updates and stores one block of a tensor.
//!
//! Computing and storing are separate calls, so that the caller can software-pipeline them. In a
//! single loop, the operations that depend on the square root and the division would fill the CPU's
//! scheduler while they wait.

use std::hint;

use super::moments::{MomentBlock, MomentFormat};
use super::simd::{F32Vector, Pair, SimdBackend, pair};
use super::weights::{Values, WeightCopy, Weights};
use super::{BLOCK, adam::AdamState, random::get_random_bits};
use crate::kernel_abi::Coefficients;

/// The same [`BLOCK`] elements of each of a tensor's arrays.
pub struct Operands<'a, F: MomentFormat> {
    /// The index of the block's first element in the tensor.
    pub first: u64,
    pub grad: Values<'a, BLOCK>,
    pub weights: Weights<'a>,
    pub exp_avg: MomentBlock<'a, F>,
    pub exp_avg_sq: MomentBlock<'a, F>,
    pub max_exp_avg_sq: Option<MomentBlock<'a, F>>,
    pub ema: Option<&'a mut [u32; BLOCK]>,
    pub copy: Option<WeightCopy<'a>>,
}

/// A block's new values, as f32 bits.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct BlockResult {
    p: [u32; BLOCK],
    m: [u32; BLOCK],
    v: [u32; BLOCK],
    v_max: [u32; BLOCK],
    ema: [u32; BLOCK],
}

impl BlockResult {
    #[inline(always)]
    fn load<S: SimdBackend>(&self, simd: S, start: usize) -> AdamState<S> {
        AdamState {
            p: F32Vector::load(simd, &self.p[start..]),
            m: F32Vector::load(simd, &self.m[start..]),
            v: F32Vector::load(simd, &self.v[start..]),
            v_max: F32Vector::load(simd, &self.v_max[start..]),
            ema: F32Vector::load(simd, &self.ema[start..]),
        }
    }
}

impl<F: MomentFormat> Operands<'_, F> {
    #[inline(always)]
    fn load<S: SimdBackend>(&self, simd: S, c: &Coefficients, start: usize) -> Pair<AdamState<S>> {
        let (m, v) = (F::load(&self.exp_avg, simd, start), F::load(&self.exp_avg_sq, simd, start));
        let v_max = match &self.max_exp_avg_sq {
            Some(max) => F::load(max, simd, start),
            None => v,
        };
        let p = self.weights.load(simd, start);
        let ema = match &self.ema {
            Some(ema) if c.init_ema == 0 => Values::F32(ema).load_pair(simd, start),
            _ => p,
        };
        pair!(i => AdamState { p: p[i], m: m[i], v: v[i], v_max: v_max[i], ema: ema[i] })
    }

    #[inline(always)]
    pub fn compute<S: SimdBackend>(&self, simd: S, c: &Coefficients, result: &mut BlockResult) {
        let amsgrad = self.max_exp_avg_sq.is_some();
        for start in (0..BLOCK).step_by(2 * S::WIDTH) {
            let (old, grad) = (self.load(simd, c, start), self.grad.load_pair(simd, start));
            pair!(i => {
                let (new, start) = (old[i].apply_adam(grad[i], c, amsgrad), start + i * S::WIDTH);
                new.p.store(&mut result.p[start..]);
                new.m.store(&mut result.m[start..]);
                new.v.store(&mut result.v[start..]);
                if amsgrad {
                    new.v_max.store(&mut result.v_max[start..]);
                }
                if self.ema.is_some() {
                    new.ema.store(&mut result.ema[start..]);
                }
            });
        }
    }

    /// Returns a mask of the rejected elements: those whose new values are not storable, and which
    /// keep their old ones.
    #[inline(always)]
    pub fn store<S: SimdBackend>(mut self, simd: S, c: &Coefficients, result: &BlockResult) -> u32 {
        let (mut rejected_mask, all_lanes) = (0, u32::MAX >> (32 - S::WIDTH));
        for start in (0..BLOCK).step_by(2 * S::WIDTH) {
            let starts = [start, start + S::WIDTH];
            let mut new = pair!(i => result.load(simd, starts[i]));
            let storable = pair!(i => new[i].is_storable(self.weights.max_finite(), F::MAX_FINITE));
            if storable[0].and(storable[1]).to_bitmask() != all_lanes {
                hint::cold_path();
                let old = self.load(simd, c, start);
                new = pair!(i => new[i].blend(storable[i], old[i]));
                pair!(i => rejected_mask |= (storable[i].to_bitmask() ^ all_lanes) << starts[i]);
            }

            let random = pair!(i => get_random_bits(simd, c, self.first, starts[i]));
            self.weights.store(start, pair!(i => new[i].p), pair!(i => random[i].p));
            if let Some(copy) = &mut self.copy {
                pair!(i => copy.store(starts[i], new[i].p));
            }
            if let Some(ema) = &mut self.ema {
                pair!(i => new[i].ema.store(&mut ema[starts[i]..]));
            }
            let v_random = pair!(i => random[i].v);
            F::store(&mut self.exp_avg, start, pair!(i => new[i].m), pair!(i => random[i].m));
            F::store(&mut self.exp_avg_sq, start, pair!(i => new[i].v), v_random);
            if let Some(max) = &mut self.max_exp_avg_sq {
                // Using v's random bits preserves v_max >= v after rounding.
                F::store(max, start, pair!(i => new[i].v_max), v_random);
            }
        }
        F::finish_block(&mut self.exp_avg, simd);
        F::finish_block(&mut self.exp_avg_sq, simd);
        if let Some(max) = &mut self.max_exp_avg_sq {
            F::finish_block(max, simd);
        }
        rejected_mask
    }
}
