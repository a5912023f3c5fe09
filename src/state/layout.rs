//! The state fields that a tensor needs, given its group's options, its type and its length.

use crate::dtype::{DType, Moments};
use crate::kernel_abi;
use crate::options::{Group, Offload};

/// One field of a tensor's state. Initial state is all zero bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Slot {
    /// The tensor's step count.
    Step = kernel_abi::STEP,
    /// The first moment.
    ExpAvg = kernel_abi::EXP_AVG,
    /// The second moment.
    ExpAvgSq = kernel_abi::EXP_AVG_SQ,
    /// The running maximum of the second moment.
    MaxExpAvgSq = kernel_abi::MAX_EXP_AVG_SQ,
    /// The low-order bits that extend a 16-bit weight to its f32 master weight.
    Remainder = kernel_abi::REMAINDER,
    /// The EMA of the f32 weights. While `EmaStep` is 0, the EMA is defined as the weights.
    Ema = kernel_abi::EMA,
    /// The number of steps that have updated the EMA.
    EmaStep = kernel_abi::EMA_STEP,
}

impl Slot {
    pub(crate) const COUNT: usize = kernel_abi::STATE_FIELDS as usize;

    /// All fields, indexed by `slot as usize`.
    pub const ALL: [Self; Self::COUNT] = [
        Self::Step,
        Self::ExpAvg,
        Self::ExpAvgSq,
        Self::MaxExpAvgSq,
        Self::Remainder,
        Self::Ema,
        Self::EmaStep,
    ];

    /// Its name in checkpoints and in messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Step => "step",
            Self::ExpAvg => "exp_avg",
            Self::ExpAvgSq => "exp_avg_sq",
            Self::MaxExpAvgSq => "max_exp_avg_sq",
            Self::Remainder => "remainder",
            Self::Ema => "ema",
            Self::EmaStep => "ema_step",
        }
    }

    /// Its storage format for a weight of type `dtype`, in a group with these `moments`.
    #[inline(always)]
    pub const fn format(self, moments: Moments, dtype: DType) -> Format {
        match (self, moments, dtype) {
            (Self::Step | Self::EmaStep, ..) => Format::Count,
            (Self::Ema, ..) => Format::F32,
            (Self::Remainder, _, DType::F16) => Format::F16Remainder,
            (Self::Remainder, ..) => Format::Bf16Remainder,
            (_, Moments::F32, _) => Format::F32,
            (_, Moments::Bf16, _) => Format::Bf16,
            (Self::ExpAvg, Moments::Int8, _) => Format::SignedInt8,
            (_, Moments::Int8, _) => Format::UnsignedInt8,
        }
    }

    /// The option that enables this field. It may change between steps, and the field keeps its
    /// values while disabled. Fields without an option are allocated together: a tensor that has a
    /// moment has all of them that its type and group require.
    pub const fn option(self) -> Option<&'static str> {
        match self {
            Self::Step | Self::ExpAvg | Self::ExpAvgSq | Self::Remainder => None,
            Self::MaxExpAvgSq => Some("amsgrad"),
            Self::Ema | Self::EmaStep => Some("ema"),
        }
    }

    #[inline(always)]
    fn is_used(self, group: &Group, dtype: DType) -> bool {
        match self {
            Self::Step | Self::ExpAvg | Self::ExpAvgSq => true,
            Self::MaxExpAvgSq => group.amsgrad,
            Self::Remainder => group.master_weights && dtype != DType::F32,
            Self::Ema | Self::EmaStep => group.ema.is_some(),
        }
    }
}

/// The storage format of a state field.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// One `u64` for the whole tensor.
    Count,
    /// An f32 for each element.
    F32,
    /// A bf16 for each element.
    Bf16,
    /// One byte per element, padded to whole blocks of 32, followed by a `u16` scale per block.
    SignedInt8,
    /// As `SignedInt8`, for non-negative values.
    UnsignedInt8,
    /// 16 bits per element, meaningful only together with the bf16 weight.
    Bf16Remainder,
    /// As `Bf16Remainder`, for an f16 weight.
    F16Remainder,
}

impl Format {
    /// The size in bytes for a tensor of `len` elements, or `usize::MAX` on overflow.
    #[inline(always)]
    pub const fn bytes(self, len: usize) -> usize {
        match self {
            Self::Count => size_of::<u64>(),
            Self::SignedInt8 | Self::UnsignedInt8 => Moments::Int8.bytes(len),
            _ => len.saturating_mul(self.stride()),
        }
    }

    /// The required alignment in bytes.
    #[inline(always)]
    pub const fn alignment(self) -> usize {
        match self {
            Self::Count => size_of::<u64>(),
            Self::SignedInt8 | Self::UnsignedInt8 => Moments::Int8.alignment(),
            _ => self.stride(),
        }
    }

    /// The distance between elements in bytes.
    #[inline(always)]
    pub(crate) const fn stride(self) -> usize {
        match self {
            Self::Count => 0,
            Self::F32 => 4,
            Self::Bf16 | Self::Bf16Remainder | Self::F16Remainder => 2,
            Self::SignedInt8 | Self::UnsignedInt8 => 1,
        }
    }

    /// The number of elements per quantization block, or 1 for a format without blocks.
    pub const fn block_len(self) -> usize {
        if self.has_blocks() { kernel_abi::QUANT_BLOCK as usize } else { 1 }
    }

    /// Whether the format is block-quantized. Elements are then padded to whole blocks, and each
    /// block stores its largest magnitude as its scale.
    #[inline(always)]
    pub const fn has_blocks(self) -> bool {
        matches!(self, Self::SignedInt8 | Self::UnsignedInt8)
    }
}

/// The fields of one tensor's state, with their formats and offload mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    len: usize,
    formats: [Option<Format>; Slot::COUNT],
    offload: Offload,
}

impl Layout {
    /// The layout that `group` requires for a weight of `len` elements of type `dtype`.
    #[inline(always)]
    pub fn of(group: &Group, dtype: DType, len: usize) -> Self {
        let mut layout = Self::empty(len, group.offload);
        for slot in Slot::ALL {
            if slot.is_used(group, dtype) {
                layout.set(slot, Some(slot.format(group.moments, dtype)));
            }
        }
        layout
    }

    /// The format of `slot`, if the tensor has it.
    #[inline(always)]
    pub fn format(&self, slot: Slot) -> Option<Format> {
        self.formats[slot as usize]
    }

    /// The size of `slot` in bytes, or 0 if the tensor does not have it.
    #[inline(always)]
    pub fn bytes(&self, slot: Slot) -> usize {
        self.format(slot).map_or(0, |format| format.bytes(self.len))
    }

    /// The fields that the tensor has.
    #[inline(always)]
    pub fn slots(&self) -> impl Iterator<Item = (Slot, Format)> + Clone + use<> {
        let formats = self.formats;
        Slot::ALL.into_iter().filter_map(move |slot| Some((slot, formats[slot as usize]?)))
    }

    /// Where the state is stored if the weight is on a GPU.
    #[inline(always)]
    pub fn offload(&self) -> Offload {
        self.offload
    }

    /// A layout with no fields.
    #[inline(always)]
    pub(crate) fn empty(len: usize, offload: Offload) -> Self {
        Self { len, formats: [None; _], offload }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn with_offload(self, offload: Offload) -> Self {
        Self { offload, ..self }
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, slot: Slot, format: Option<Format>) {
        self.formats[slot as usize] = format;
    }

    /// Whether this layout has every field that `group` requires, in the right format and offload mode.
    ///
    /// This runs per tensor and step, so it avoids building a [`Layout::of`] to compare with.
    #[inline(always)]
    pub(crate) fn satisfies(&self, group: &Group, dtype: DType) -> bool {
        let mut is_satisfied = self.offload == group.offload;
        for slot in Slot::ALL {
            let required = Some(slot.format(group.moments, dtype));
            is_satisfied &= !slot.is_used(group, dtype) || self.format(slot) == required;
        }
        is_satisfied
    }

    /// This layout with only the fields that `keep` accepts.
    pub(crate) fn filter(mut self, keep: impl Fn(Slot) -> bool) -> Self {
        Slot::ALL.into_iter().filter(|&slot| !keep(slot)).for_each(|slot| self.set(slot, None));
        self
    }

    /// This layout with the fields of `other` added.
    pub(crate) fn union(mut self, other: &Self) -> Self {
        other.slots().for_each(|(slot, format)| self.set(slot, Some(format)));
        self
    }

    /// The layout of the same state after conversion to the options of `group` and to `dtype`.
    pub(crate) fn converted(&self, group: &Group, dtype: DType) -> Self {
        let mut layout = Self::empty(self.len, group.offload);
        for slot in Slot::ALL {
            let is_kept = match slot {
                // A tensor that has any state also has the remainder, if `group` requires one.
                Slot::Remainder => slot.is_used(group, dtype) && self.slots().next().is_some(),
                _ => self.format(slot).is_some(),
            };
            layout.set(slot, is_kept.then_some(slot.format(group.moments, dtype)));
        }
        layout
    }
}
