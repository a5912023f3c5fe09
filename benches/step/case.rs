//! The benchmarked step configurations, and the memory traffic of each.

use clap::ValueEnum;
use fused_adam::state::{self, Format};
use fused_adam::{Config, DType, Moments, Offload};

use crate::workload::Workload;

/// A step configuration. 16-bit weights have f32 master weights unless stated otherwise.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Row {
    /// f32 weights, gradients and moments
    F32,
    /// f32, clipped
    F32Clip,
    /// bf16 weights and gradients
    Bf16,
    /// bf16, clipped
    Bf16Clip,
    /// bf16, with an EMA of the weights
    Bf16Ema,
    /// bf16, clipped, with bf16 moments
    Bf16Moments,
    /// bf16, clipped, with int8 moments
    Int8Moments,
    /// f32 weights and gradients, with int8 moments
    F32Int8,
    /// bf16, with the state in host memory
    Offload,
    /// bf16, with the state in mapped host memory, updated by the GPU
    Mapped,
    /// bf16 weights with f32 gradients
    F32Grads,
    /// f16 weights and gradients
    F16,
    /// bf16 without a remainder, rounded stochastically
    NoRemainder,
    /// Five combinations of weight and gradient dtypes, in rotation
    Mixed,
    /// f32 with AMSGrad
    Amsgrad,
    /// f32, with one group per tensor
    Groups,
    /// f32, in views that start one element into their allocations
    Unaligned,
    /// f32, with gradient addresses that change every step
    Moving,
    /// f32, with 99% of the gradients zero
    Zeros,
    /// f32, with gradients whose squares are subnormal
    Subnormal,
}

pub type Case = (Workload, Row);

/// The options and input data of a [`Row`].
#[derive(Clone, Copy)]
pub struct StepSpec {
    pub config: Config,
    /// `(weight, gradient)` dtypes, assigned to the tensors in rotation.
    pub dtypes: &'static [(DType, DType)],
    pub group_per_tensor: bool,
    pub layout: Layout,
    /// The maximum gradient magnitude.
    pub grad_scale: f32,
    /// The fraction of gradient elements that are nonzero.
    pub grad_density: f32,
}

/// The memory layout of weights and gradients.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Fixed,
    Unaligned,
    Moving,
}

impl Row {
    pub fn spec(self) -> StepSpec {
        use DType::{Bf16, F16, F32};

        let config = Config::adamw(1e-4);
        let clipped = config.max_grad_norm(1.0);
        let f32 = StepSpec {
            config,
            dtypes: &[(F32, F32)],
            group_per_tensor: false,
            layout: Layout::Fixed,
            grad_scale: 1e-2,
            grad_density: 1.0,
        };
        let bf16 = StepSpec { dtypes: &[(Bf16, Bf16)], ..f32 };
        let mixed = &[(F32, F32), (Bf16, Bf16), (F16, F16), (F32, Bf16), (Bf16, F32)];
        match self {
            Self::F32 => f32,
            Self::F32Clip => StepSpec { config: clipped, ..f32 },
            Self::Bf16 => bf16,
            Self::Bf16Clip => StepSpec { config: clipped, ..bf16 },
            Self::Bf16Ema => StepSpec { config: config.ema(Some(0.999)), ..bf16 },
            Self::Bf16Moments => StepSpec { config: clipped.moments(Moments::Bf16), ..bf16 },
            Self::Int8Moments => StepSpec { config: clipped.moments(Moments::Int8), ..bf16 },
            Self::F32Int8 => StepSpec { config: config.moments(Moments::Int8), ..f32 },
            Self::Offload => StepSpec { config: config.offload(true), ..bf16 },
            Self::Mapped => StepSpec { config: config.offload(Offload::Mapped), ..bf16 },
            Self::F32Grads => StepSpec { dtypes: &[(Bf16, F32)], ..f32 },
            Self::F16 => StepSpec { dtypes: &[(F16, F16)], ..f32 },
            Self::NoRemainder => StepSpec { config: config.master_weights(false), ..bf16 },
            Self::Mixed => StepSpec { dtypes: mixed, ..f32 },
            Self::Amsgrad => StepSpec { config: config.amsgrad(true), ..f32 },
            Self::Groups => StepSpec { group_per_tensor: true, ..f32 },
            Self::Unaligned => StepSpec { layout: Layout::Unaligned, ..f32 },
            Self::Moving => StepSpec { layout: Layout::Moving, ..f32 },
            Self::Zeros => StepSpec { grad_density: 0.01, ..f32 },
            Self::Subnormal => StepSpec { grad_scale: 1e-19, ..f32 },
        }
    }
}

/// The total element count and byte sizes of the tensors that share one pair of dtypes.
pub struct ArraySizes {
    pub len: usize,
    pub grad_bytes: usize,
    pub weight_bytes: usize,
    pub state_bytes: Vec<usize>,
}

impl StepSpec {
    pub fn is_clipped(&self) -> bool {
        self.config.max_grad_norm.is_some()
    }

    /// The array sizes for tensors of lengths `lengths`, one entry per pair of dtypes.
    pub fn array_sizes(&self, lengths: &[usize]) -> Vec<ArraySizes> {
        let group = self.config.group;
        let compute_sizes = |(pair_index, &(weight, grad)): (usize, &(DType, DType))| {
            let len = lengths.iter().skip(pair_index).step_by(self.dtypes.len()).sum();
            let layout = state::Layout::of(&group, weight, len);
            let arrays = layout.slots().filter(|&(_, format)| format != Format::Count);
            let state_bytes = arrays.map(|(slot, _)| layout.bytes(slot)).collect();
            let (grad_bytes, weight_bytes) = (grad.size() * len, weight.size() * len);
            ArraySizes { len, grad_bytes, weight_bytes, state_bytes }
        };
        self.dtypes.iter().enumerate().take(lengths.len()).map(compute_sizes).collect()
    }

    pub fn state_bytes(&self, lengths: &[usize]) -> usize {
        self.array_sizes(lengths).iter().flat_map(|sizes| &sizes.state_bytes).sum()
    }

    /// The minimum number of bytes that a step reads and writes.
    pub fn traffic_bytes(&self, lengths: &[usize]) -> usize {
        let grad_passes = if self.is_clipped() { 2 } else { 1 };
        let count_bytes =
            |sizes: &ArraySizes| grad_passes * sizes.grad_bytes + 2 * sizes.weight_bytes;
        self.array_sizes(lengths).iter().map(count_bytes).sum::<usize>()
            + 2 * self.state_bytes(lengths)
    }
}
