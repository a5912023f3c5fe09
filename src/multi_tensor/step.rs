//! The caller's description of a step or an accumulation over raw memory.

use crate::options::{Group, LossScale};
use crate::{address::Address, dtype::DType, state::Slot};

/// A weight, a gradient or a 16-bit copy. It needs only its element type's alignment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Array {
    /// The address of its first element.
    pub address: Address,
    /// The type of its elements.
    pub dtype: DType,
    /// Whether it is in host memory although the device is a GPU, which requires a group with
    /// [`Offload::Cpu`](crate::Offload::Cpu). A weight may be on the host only if its gradient is,
    /// and a copy only if its weight is. A CPU device ignores this.
    pub on_host: bool,
}

/// One tensor of a step, with its state.
///
/// Initial state is all zero bytes. State is in device memory, or in host memory if the tensor's
/// group is offloaded. With [`Offload::Mapped`](crate::Offload::Mapped) that memory must be pinned,
/// for example by [`Pinned`](super::Pinned). [`Layout`](crate::state::Layout) lists the fields that
/// the group's options require, with their sizes. The other fields' addresses are ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tensor {
    /// The number of elements. If it is 0, only the step counts need valid addresses.
    pub len: usize,
    /// An index into [`Step::groups`].
    pub group: usize,
    /// Selects this tensor's random bits for stochastic rounding. It must be the same in every step
    /// and on every replica, so derive it from a name, not from a position in one step's list.
    pub key: u64,
    /// Its index among all the caller's tensors, below `u32::MAX`. It selects the tensor's norm in
    /// [`TensorNorms`], and identifies the tensor in an [`Outcome`](super::Outcome).
    pub index: usize,
    /// Read and written.
    pub weight: Array,
    /// Read-only.
    pub grad: Array,
    /// Receives the new f32 weights, rounded to the nearest f16 or bf16, unless the step is skipped.
    pub copy: Option<Array>,
    /// A `u64`: this tensor's step count.
    pub step: Address,
    /// The first moment: [`Moments::bytes`](crate::Moments::bytes) of the group's format.
    pub exp_avg: Address,
    /// The second moment, of the same size.
    pub exp_avg_sq: Address,
    /// With `amsgrad`, the second moment's running maximum, of the same size.
    pub max_exp_avg_sq: Address,
    /// With `master_weights` and a 16-bit weight, `len` 16-bit words.
    pub remainder: Address,
    /// With `ema`, the EMA: `len` values of `f32`.
    pub ema: Address,
    /// With `ema`, a `u64`: the number of steps that have updated the EMA.
    pub ema_step: Address,
}

impl Tensor {
    /// The field that holds the address of `slot`.
    #[inline(always)]
    pub fn address_mut(&mut self, slot: Slot) -> &mut Address {
        match slot {
            Slot::Step => &mut self.step,
            Slot::ExpAvg => &mut self.exp_avg,
            Slot::ExpAvgSq => &mut self.exp_avg_sq,
            Slot::MaxExpAvgSq => &mut self.max_exp_avg_sq,
            Slot::Remainder => &mut self.remainder,
            Slot::Ema => &mut self.ema,
            Slot::EmaStep => &mut self.ema_step,
        }
    }

    /// The address of `slot`.
    #[inline(always)]
    pub fn address(mut self, slot: Slot) -> Address {
        *self.address_mut(slot)
    }
}

/// Per-tensor gradient clipping. The addresses are in device memory.
///
/// A tensor whose norm is not finite is skipped: its step count does not advance, and all its elements
/// count as rejected. If [`Step::max_grad_norm`] is also set, the smaller clip factor applies.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TensorNorms {
    /// The maximum norm, after unscaling. An infinite value computes the norms without clipping.
    pub limit: f64,
    /// The number of norms. Each tensor's `index` must be below it.
    pub count: usize,
    /// [`SUM_WORDS`](super::SUM_WORDS) words per norm, which the first phase fills. If tensors are
    /// sharded, all-reduce the words before the second phase.
    pub sums_at: Address,
    /// Receives one `f32` per norm: unscaled, before clipping, and 0 if no tensor of the step has
    /// that index. A skipped step writes them too.
    pub norms_at: Address,
}

/// The arguments of one step. The fields that end in `_at` are addresses in device memory.
///
/// Build it and [`Tensor`] with `..Default::default()`: later releases may add fields.
#[derive(Debug, Clone, Copy, Default)]
pub struct Step<'a> {
    /// The tensors to update, in any order.
    pub tensors: &'a [Tensor],
    /// The parameter groups.
    pub groups: &'a [Group],
    /// Groups whose learning rate is an `f32` on the device: the group's index and the address.
    pub lr_at: &'a [(usize, Address)],
    /// The maximum global gradient norm, after unscaling.
    pub max_grad_norm: Option<f64>,
    /// Per-tensor gradient clipping.
    pub tensor_norms: Option<TensorNorms>,
    /// The factor that the loss was multiplied by.
    pub loss_scale: Option<LossScale>,
    /// An `f32` that replaces `loss_scale`. Unless it is finite and above 0, the step is skipped.
    pub loss_scale_at: Option<Address>,
    /// An `f32` that skips the step unless it is 0, such as GradScaler's `found_inf`.
    pub skip_at: Option<Address>,
    /// Whether the caller has checked for overflow, so that loss scaling alone needs no norm pass.
    pub overflow_checked: bool,
    /// [`SUM_WORDS`](super::SUM_WORDS) words for the sum of squares, instead of the stepper's buffer.
    pub sums_at: Option<Address>,
    /// An `f32` that receives the unscaled norm, before clipping.
    pub grad_norm_at: Option<Address>,
    /// An `f32` that receives the loss scale of the next step.
    pub next_loss_scale_at: Option<Address>,
    /// Only computes the norms, and writes them to `grad_norm_at` and `tensor_norms`. Of each
    /// tensor it reads `len`, `index` and `grad`, which must be in device memory, and `groups` may
    /// be empty. The [`Outcome`](super::Outcome) counts it as a step.
    pub norm_only: bool,
    /// Seeds stochastic rounding.
    pub seed: u64,
    /// The `CUstream` or `hipStream_t` to run on, instead of the device's stream.
    pub stream: Option<usize>,
    /// Allows the step to be captured if its stream is capturing a graph. Scalar options are fixed
    /// at capture; values that the step reads through an address can change between replays.
    pub capturable: bool,
}

/// One gradient of an [`Accumulation`]. Both arrays are in device memory, except that
/// [`Stepper::add_on_host`](super::Stepper::add_on_host) takes `sum` in host memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Addend {
    /// The number of elements in `grad` and in `sum`.
    pub len: usize,
    /// Read-only.
    pub grad: Array,
    /// The accumulated gradient: `len` values of `f32`.
    pub sum: Address,
    /// Whether this gradient initializes `sum`, whose previous contents are then not read.
    pub first: bool,
}

/// One pass of gradient accumulation: `sum += factor * grad`, rounded once, in f32.
#[derive(Debug, Clone, Copy)]
pub struct Accumulation<'a> {
    /// The gradients, in any order.
    pub addends: &'a [Addend],
    /// Multiplies each gradient, for instance by one over the number of micro-batches. Default 1.
    pub factor: f32,
    /// As [`Step::stream`].
    pub stream: Option<usize>,
    /// As [`Step::capturable`].
    pub capturable: bool,
}

impl Default for Accumulation<'_> {
    fn default() -> Self {
        Self { addends: &[], factor: 1.0, stream: None, capturable: false }
    }
}
