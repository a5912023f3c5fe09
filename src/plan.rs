//! A validated step in the form that backends execute: a table of tensor descriptors and one range
//! of tiles.
//!
//! Each tensor starts on a new tile, and backends partition their work by tiles, so that many small
//! tensors parallelize as well as one large tensor.

use std::ops::Range;

use crate::dtype::Moments;
use crate::kernel_abi::{self, Hyperparameters, ScalingArgs, TensorDescriptor};

pub const TILE: u64 = kernel_abi::TILE as u64;

/// Which processor updates a tensor, and where its arrays are. Descriptors are sorted by placement,
/// so that each launch takes a contiguous range of them.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// The device updates it, and can address all its arrays.
    Resident(Moments),
    /// The CPU updates it. The weight, the gradient and any copy are staged from or to the device.
    Staged,
    /// As `Staged`, with the gradient in host memory.
    StagedWeight,
    /// The CPU updates it, and only the 16-bit copy is staged to the device.
    StagedCopy,
    /// The CPU updates it, and all its arrays are in host memory.
    Host,
}

impl Placement {
    pub const COUNT: usize = Moments::ALL.len() + 4;

    /// The sort key, below [`COUNT`](Self::COUNT).
    pub fn index(self) -> usize {
        match self {
            Self::Resident(moments) => moments as usize,
            Self::Staged => Self::COUNT - 4,
            Self::StagedWeight => Self::COUNT - 3,
            Self::StagedCopy => Self::COUNT - 2,
            Self::Host => Self::COUNT - 1,
        }
    }
}

/// A contiguous range of descriptors, and their tiles.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Section {
    pub descriptors: Range<usize>,
    pub tiles: Range<u64>,
}

/// The tables of one step or accumulation. `multi_tensor`'s planner writes it, and backends read it.
#[derive(Default)]
pub struct Plan {
    pub descriptors: Vec<TensorDescriptor>,
    /// Changes whenever `descriptors` does.
    pub version: u64,
    /// The first descriptor and the first tile of each placement, followed by the total counts.
    pub starts: [(usize, u64); Placement::COUNT + 1],
    pub groups: Vec<Hyperparameters>,
    /// The clipping and loss scaling arguments, as the caller gave them.
    pub scaling: ScalingArgs,
    pub needs_global_norm: bool,
    /// Whether the descriptors hold only gradients, so that no tensor may be updated.
    pub is_norm_only: bool,
    pub seed: u64,
}

impl Plan {
    /// Whether the step needs a global or per-tensor sum of squares.
    pub fn needs_sum_of_squares(&self) -> bool {
        self.needs_global_norm || self.scaling.tensor_count != 0
    }

    /// `scaling`, with `default_sum_ptr` if the step needs the global norm and has no buffer for it.
    pub fn scaling_args(&self, default_sum_ptr: u64) -> ScalingArgs {
        let use_default = self.needs_global_norm && self.scaling.global_sum_ptr == 0;
        let global_sum_ptr =
            if use_default { default_sum_ptr } else { self.scaling.global_sum_ptr };
        ScalingArgs { global_sum_ptr, ..self.scaling }
    }

    /// The tensors of `placement`.
    pub fn section(&self, placement: Placement) -> Section {
        self.slice(placement.index()..placement.index() + 1)
    }

    /// The tensors whose placement sorts before `placement`.
    pub fn section_before(&self, placement: Placement) -> Section {
        self.slice(0..placement.index())
    }

    /// The tensors that the CPU updates on behalf of another device.
    pub fn offloaded(&self) -> Section {
        self.slice(Placement::Staged.index()..Placement::COUNT)
    }

    pub fn all(&self) -> Section {
        self.slice(0..Placement::COUNT)
    }

    fn slice(&self, placements: Range<usize>) -> Section {
        let (start, end) = (self.starts[placements.start], self.starts[placements.end]);
        Section { descriptors: start.0..end.0, tiles: start.1..end.1 }
    }
}

/// The tiles that consecutive `descriptors` cover.
pub fn tile_range(descriptors: &[TensorDescriptor]) -> Range<u64> {
    match (descriptors.first(), descriptors.last()) {
        (Some(first), Some(last)) => first.first_tile..last.first_tile + last.len.div_ceil(TILE),
        _ => 0..0,
    }
}

/// Yields the index and the element range of each of `descriptors` that has elements in `tiles`.
pub fn element_ranges(
    descriptors: &[TensorDescriptor],
    tiles: Range<u64>,
) -> impl Iterator<Item = (usize, Range<u64>)> {
    let first =
        descriptors.partition_point(|tensor| tensor.first_tile <= tiles.start).saturating_sub(1);
    let candidates = (first..)
        .zip(&descriptors[first..])
        .take_while(move |(_, tensor)| tensor.first_tile < tiles.end);
    candidates.filter_map(move |(index, tensor)| {
        let start = tiles.start.saturating_sub(tensor.first_tile) * TILE;
        let end = tensor.len.min((tiles.end - tensor.first_tile) * TILE);
        (start < end).then_some((index, start..end))
    })
}
