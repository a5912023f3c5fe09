//! The structs that the host shares with the kernels. Generated from cuda/kernel_abi.h by
//! scripts/generate/bindings.

/// Elements per tile: the unit of the norm's partial sums, and of work partitioning.
pub const TILE: u32 = 2048;
/// Interleaved f32 accumulators per tile in the norm.
pub const ACCUMULATORS: u32 = 64;
/// Integer bins that hold a sum of squares exactly. One more word counts the non-finite tiles.
pub const BINS: u32 = 32;
/// Elements that share one scale in an int8 moment.
pub const QUANT_BLOCK: u32 = 32;
/// Elements per GPU thread and tile.
pub const PACK: u32 = 8;
/// Threads that update one tile.
pub const TILE_THREADS: u32 = 256;
/// The maximum number of tiles in a chunk, so that its element count fits in 32 bits.
pub const MAX_CHUNK_TILES: u32 = 1048576;
/// The largest thread block that the kernels are compiled for.
pub const MAX_THREADS: u32 = 256;
/// Entries in `Status::non_finite_log`, whose format src/math/non_finite.rs describes.
pub const NON_FINITE_LOG_LEN: u32 = 32;
pub const F32: u8 = 0;
pub const F16: u8 = 1;
pub const BF16: u8 = 2;
pub const STEP: u8 = 0;
pub const EXP_AVG: u8 = 1;
pub const EXP_AVG_SQ: u8 = 2;
pub const MAX_EXP_AVG_SQ: u8 = 3;
pub const REMAINDER: u8 = 4;
pub const EMA: u8 = 5;
pub const EMA_STEP: u8 = 6;
pub const STATE_FIELDS: u8 = 7;
/// The addresses, length and types of one tensor in a step.
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct TensorDescriptor {
    /// The total number of tiles in all preceding descriptors.
    pub first_tile: u64,
    pub len: u64,
    /// In a gradient accumulation, the address of the f32 sum.
    pub weight: u64,
    pub grad: u64,
    pub copy: u64,
    pub key: u64,
    pub state: [u64; 7usize],
    pub group: u32,
    /// `Tensor::index`.
    pub index: u32,
    pub weight_type: u8,
    pub grad_type: u8,
    pub copy_type: u8,
    /// The format of the moments. Only the host reads it, since each format has its own kernel.
    pub moments: u8,
    /// In a gradient accumulation, whether this gradient initializes the sum.
    pub init_sum: u32,
}
/// The options of a parameter group that the arithmetic uses.
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Hyperparameters {
    pub lr: f64,
    /// A float that overrides `lr`.
    pub lr_ptr: u64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    pub ema_decay: f64,
    pub decoupled_weight_decay: bool,
    pub bias_correction: bool,
    pub maximize: bool,
    pub padding: [u8; 5usize],
}
/// The scalars of the Adam update for one tensor at its step count t.
#[repr(C)]
#[repr(align(16))]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Coefficients {
    /// clip / loss_scale / grad_prescale, negated for `maximize`. `clip` is the minimum of 1 and of
    /// max_norm / (norm + 1e-6) for the global norm and for this tensor's norm.
    pub grad_factor: f32,
    /// weight_decay for Adam, and 0 for AdamW.
    pub l2_decay: f32,
    pub one_minus_beta1: f32,
    pub one_minus_beta2: f32,
    /// 1 / sqrt(1 - beta2^t), or 1 without bias correction.
    pub sqrt_v_correction: f32,
    /// max(eps, sqrt(2^-126 / (1 - beta2))).
    pub eps: f32,
    /// lr / (1 - beta1^t), or lr without bias correction.
    pub step_size: f32,
    /// lr * weight_decay for AdamW, and 0 for Adam.
    pub decoupled_decay: f32,
    /// The hash keys of stochastic rounding.
    pub index_key: u32,
    /// The hash keys of stochastic rounding.
    pub moment_key: u32,
    /// The hash keys of stochastic rounding.
    pub weight_key: u32,
    /// 2^-64 if `grad_factor` would otherwise be subnormal, else 1.
    pub grad_prescale: f32,
    pub one_minus_ema_decay: f32,
    /// Whether the EMA has had no step yet, and so is initialized to the weight.
    pub init_ema: u32,
    /// Whether this tensor is skipped because its norm is not finite.
    pub skip: u32,
    pub padding: u32,
}
/// The inputs and outputs of gradient clipping, loss scaling and step skipping.
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct ScalingArgs {
    /// The global sum of squares: BINS + 1 words.
    pub global_sum_ptr: u64,
    /// A float that skips the step unless it is 0.
    pub skip_flag_ptr: u64,
    /// A float that overrides `loss_scale`.
    pub loss_scale_ptr: u64,
    /// A float that receives the global norm.
    pub grad_norm_ptr: u64,
    /// A float that receives the loss scale of the next step.
    pub next_loss_scale_ptr: u64,
    /// Arrays of `tensor_count` elements: the sums of squares, and floats that receive the norms.
    pub tensor_sums_ptr: u64,
    /// Arrays of `tensor_count` elements: the sums of squares, and floats that receive the norms.
    pub tensor_norms_ptr: u64,
    pub max_grad_norm: f64,
    pub max_tensor_norm: f64,
    pub loss_scale: f64,
    pub growth_factor: f32,
    pub backoff_factor: f32,
    pub min_loss_scale: f32,
    pub tensor_count: u32,
    /// 0 unless the loss scale is dynamic.
    pub growth_interval: u64,
}
/// The result of the last step, and the counters that persist across steps. Zero-initialized.
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct Status {
    pub grad_norm: f64,
    pub grad_factor: f64,
    pub last_loss_scale: f64,
    pub skipped_steps: u64,
    /// Elements whose update was rejected: in all steps, and in all but the last.
    pub rejected: u64,
    pub previously_rejected: u64,
    /// Unskipped steps since the dynamic loss scale last changed, as in torch's GradScaler.
    pub growth_tracker: u64,
    /// The dynamic loss scale, or 0 before its first adjustment.
    pub loss_scale: f32,
    pub skipped: u32,
    /// Thread blocks of `fused_adam_prepare` that have read this struct. 0 between launches.
    pub arrived_blocks: u32,
    /// Whether the last step computed `grad_norm`.
    pub has_norm: u32,
    /// The number of steps, including skipped ones.
    pub steps: u32,
    pub padding: u32,
    pub non_finite_log: [u64; 32usize],
}
/// The descriptors and the tiles that one launch processes.
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct LaunchRange {
    pub descriptors: u64,
    pub first_tile: u64,
    pub end_tile: u64,
    /// Consecutive tiles per chunk, which is a launch's unit of work.
    pub chunk_tiles: u64,
    pub first_descriptor: u32,
    pub end_descriptor: u32,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct NormArgs {
    pub range: LaunchRange,
    pub scaling: ScalingArgs,
    pub status: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct PrepareArgs {
    pub range: LaunchRange,
    pub scaling: ScalingArgs,
    pub groups: u64,
    pub coefficients: u64,
    pub status: u64,
    pub seed: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct UpdateArgs {
    pub range: LaunchRange,
    pub coefficients: u64,
    pub status: u64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone, PartialEq)]
pub struct AccumulateArgs {
    pub range: LaunchRange,
    pub factor: f32,
    pub padding: u32,
}
