// The structs that the host passes to the kernels. The CPU backend uses them too, through the
// generated src/kernel_abi.rs. An address is a uint64_t, and 0 is null.
#pragma once

#include <stdint.h>

/// Elements per tile: the unit of the norm's partial sums, and of work partitioning.
static const uint32_t TILE = 2048;
/// Interleaved f32 accumulators per tile in the norm.
static const uint32_t ACCUMULATORS = 64;
/// Integer bins that hold a sum of squares exactly. One more word counts the non-finite tiles.
static const uint32_t BINS = 32;
/// Elements that share one scale in an int8 moment.
static const uint32_t QUANT_BLOCK = 32;
/// Elements per GPU thread and tile.
static const uint32_t PACK = 8;
/// Threads that update one tile.
static const uint32_t TILE_THREADS = TILE / PACK;
/// The maximum number of tiles in a chunk, so that its element count fits in 32 bits.
static const uint32_t MAX_CHUNK_TILES = 1 << 20;
/// The largest thread block that the kernels are compiled for.
static const uint32_t MAX_THREADS = 256;
/// Entries in `Status::non_finite_log`, whose format src/math/non_finite.rs describes.
static const uint32_t NON_FINITE_LOG_LEN = 32;

static const uint8_t F32 = 0;
static const uint8_t F16 = 1;
static const uint8_t BF16 = 2;

// Indices of a tensor's state fields, which src/state/layout.rs describes.
static const uint8_t STEP = 0;
static const uint8_t EXP_AVG = 1;
static const uint8_t EXP_AVG_SQ = 2;
static const uint8_t MAX_EXP_AVG_SQ = 3;
static const uint8_t REMAINDER = 4;
static const uint8_t EMA = 5;
static const uint8_t EMA_STEP = 6;
static const uint8_t STATE_FIELDS = 7;

/// The addresses, length and types of one tensor in a step.
typedef struct TensorDescriptor {
  /// The total number of tiles in all preceding descriptors.
  uint64_t first_tile;
  uint64_t len;
  /// In a gradient accumulation, the address of the f32 sum.
  uint64_t weight;
  uint64_t grad;
  uint64_t copy;
  uint64_t key;
  uint64_t state[STATE_FIELDS];
  uint32_t group;
  /// `Tensor::index`.
  uint32_t index;
  uint8_t weight_type;
  uint8_t grad_type;
  uint8_t copy_type;
  /// The format of the moments. Only the host reads it, since each format has its own kernel.
  uint8_t moments;
  /// In a gradient accumulation, whether this gradient initializes the sum.
  uint32_t init_sum;
} TensorDescriptor;

/// The options of a parameter group that the arithmetic uses.
typedef struct Hyperparameters {
  double lr;
  /// A float that overrides `lr`.
  uint64_t lr_ptr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  double ema_decay;
  bool decoupled_weight_decay;
  bool bias_correction;
  bool maximize;
  uint8_t padding[5];
} Hyperparameters;

/// The scalars of the Adam update for one tensor at its step count t.
typedef struct alignas(16) Coefficients {
  /// clip / loss_scale / grad_prescale, negated for `maximize`. `clip` is the minimum of 1 and of
  /// max_norm / (norm + 1e-6) for the global norm and for this tensor's norm.
  float grad_factor;
  /// weight_decay for Adam, and 0 for AdamW.
  float l2_decay;
  float one_minus_beta1;
  float one_minus_beta2;
  /// 1 / sqrt(1 - beta2^t), or 1 without bias correction.
  float sqrt_v_correction;
  /// max(eps, sqrt(2^-126 / (1 - beta2))).
  float eps;
  /// lr / (1 - beta1^t), or lr without bias correction.
  float step_size;
  /// lr * weight_decay for AdamW, and 0 for Adam.
  float decoupled_decay;
  /// The hash keys of stochastic rounding.
  uint32_t index_key, moment_key, weight_key;
  /// 2^-64 if `grad_factor` would otherwise be subnormal, else 1.
  float grad_prescale;
  float one_minus_ema_decay;
  /// Whether the EMA has had no step yet, and so is initialized to the weight.
  uint32_t init_ema;
  /// Whether this tensor is skipped because its norm is not finite.
  uint32_t skip;
  uint32_t padding;
} Coefficients;

/// The inputs and outputs of gradient clipping, loss scaling and step skipping.
typedef struct ScalingArgs {
  /// The global sum of squares: BINS + 1 words.
  uint64_t global_sum_ptr;
  /// A float that skips the step unless it is 0.
  uint64_t skip_flag_ptr;
  /// A float that overrides `loss_scale`.
  uint64_t loss_scale_ptr;
  /// A float that receives the global norm.
  uint64_t grad_norm_ptr;
  /// A float that receives the loss scale of the next step.
  uint64_t next_loss_scale_ptr;
  /// Arrays of `tensor_count` elements: the sums of squares, and floats that receive the norms.
  uint64_t tensor_sums_ptr, tensor_norms_ptr;
  double max_grad_norm;
  double max_tensor_norm;
  double loss_scale;
  float growth_factor;
  float backoff_factor;
  float min_loss_scale;
  uint32_t tensor_count;
  /// 0 unless the loss scale is dynamic.
  uint64_t growth_interval;
} ScalingArgs;

/// The result of the last step, and the counters that persist across steps. Zero-initialized.
typedef struct Status {
  double grad_norm;
  double grad_factor;
  double last_loss_scale;
  uint64_t skipped_steps;
  /// Elements whose update was rejected: in all steps, and in all but the last.
  uint64_t rejected;
  uint64_t previously_rejected;
  /// Unskipped steps since the dynamic loss scale last changed, as in torch's GradScaler.
  uint64_t growth_tracker;
  /// The dynamic loss scale, or 0 before its first adjustment.
  float loss_scale;
  uint32_t skipped;
  /// Thread blocks of `fused_adam_prepare` that have read this struct. 0 between launches.
  uint32_t arrived_blocks;
  /// Whether the last step computed `grad_norm`.
  uint32_t has_norm;
  /// The number of steps, including skipped ones.
  uint32_t steps;
  uint32_t padding;
  uint64_t non_finite_log[NON_FINITE_LOG_LEN];
} Status;

/// The descriptors and the tiles that one launch processes.
typedef struct LaunchRange {
  uint64_t descriptors;
  uint64_t first_tile;
  uint64_t end_tile;
  /// Consecutive tiles per chunk, which is a launch's unit of work.
  uint64_t chunk_tiles;
  uint32_t first_descriptor;
  uint32_t end_descriptor;
} LaunchRange;

typedef struct NormArgs {
  LaunchRange range;
  ScalingArgs scaling;
  uint64_t status;
} NormArgs;

typedef struct PrepareArgs {
  LaunchRange range;
  ScalingArgs scaling;
  uint64_t groups;
  uint64_t coefficients;
  uint64_t status;
  uint64_t seed;
} PrepareArgs;

typedef struct UpdateArgs {
  LaunchRange range;
  uint64_t coefficients;
  uint64_t status;
} UpdateArgs;

typedef struct AccumulateArgs {
  LaunchRange range;
  float factor;
  uint32_t padding;
} AccumulateArgs;
