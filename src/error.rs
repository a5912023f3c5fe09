//! Error types.

use std::{io, path::PathBuf};

use crate::dtype::DType;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a failed call. The call changed nothing, unless this is
/// [`Interrupted`](Self::Interrupted).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option is outside its range.
    #[error("{name} must be {expected}, not {value}")]
    InvalidOption {
        /// The option's name.
        name: &'static str,
        /// The accepted values.
        expected: &'static str,
        /// The actual value.
        value: String,
    },
    /// A tensor is invalid.
    #[error("tensor {}: {problem}", name.as_ref().map_or(index.to_string(), |n| format!("`{n}`")))]
    Tensor {
        /// Its index in the step's list or, outside a step, among the optimizer's tensors.
        index: usize,
        /// Its name, if it has one.
        name: Option<String>,
        /// The cause.
        problem: Problem,
    },
    /// An argument other than a tensor of the step is invalid.
    #[error("{0}")]
    Argument(Problem),
    /// A backend is unavailable in this build or on this machine.
    #[error("{backend} is unavailable: {reason}")]
    Unavailable {
        /// "CUDA", "HIP", or an instruction set.
        backend: &'static str,
        /// The cause, and the remedy if there is one.
        reason: String,
    },
    /// The step cannot be captured in a graph, or cannot run during a capture.
    #[error("graph capture: {0}")]
    Capture(&'static str),
    /// A GPU driver call failed.
    #[error("{call} failed with {code}")]
    Driver {
        /// The name of the driver function.
        call: &'static str,
        /// The driver's name for the error.
        code: String,
    },
    /// A GPU driver call ran out of memory. It may succeed after memory is freed.
    #[error("the GPU is out of memory: {call} failed")]
    GpuOutOfMemory {
        /// The name of the driver function.
        call: &'static str,
    },
    /// The host is out of memory.
    #[error("cannot allocate {bytes} bytes of host memory: {cause}")]
    OutOfMemory {
        /// The requested size.
        bytes: usize,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The caller's reduction of the norm failed.
    #[error("cannot sum the norm across ranks: {0}")]
    Reduce(Box<dyn std::error::Error + Send + Sync>),
    /// A method of the caller's [`Transfers`](crate::multi_tensor::transfers::Transfers) failed.
    #[error("cannot copy between the device and the host: {0}")]
    Transfer(Box<dyn std::error::Error + Send + Sync>),
    /// A checkpoint cannot be written, or cannot be loaded into this optimizer.
    #[error("checkpoint {}: {problem}", path.display())]
    Checkpoint {
        /// The file's path.
        path: PathBuf,
        /// The cause.
        problem: CheckpointProblem,
    },
    /// A step or a load failed after it began to write.
    #[error("{0}; weights and state may be partly written, so restore both from a checkpoint")]
    Interrupted(Box<Error>),
    /// The state is poisoned: an earlier call was [`Interrupted`](Self::Interrupted), and no
    /// checkpoint has been loaded since.
    #[error("an earlier failure left the state partly written; load a checkpoint first")]
    Broken,
}

/// Why a tensor or another argument is invalid. An `operand` is an array name such as "gradient".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// An array has the wrong number of elements.
    #[error("the {operand} has {found} elements, not {expected}")]
    Length {
        /// The array's name.
        operand: &'static str,
        /// The required length.
        expected: usize,
        /// The actual length.
        found: usize,
    },
    /// A view's range is out of bounds.
    #[error("the range {start}..{end} is out of bounds for length {len}")]
    Range {
        /// The start of the range.
        start: usize,
        /// The exclusive end of the range.
        end: usize,
        /// The length of the buffer or view.
        len: usize,
    },
    /// The weight's type differs from the type that the tensor was added with.
    #[error("the weight is {found}, not {expected}")]
    DType {
        /// The type that the tensor was added with.
        expected: DType,
        /// The actual type.
        found: DType,
    },
    /// An array or a stream is on the wrong device.
    #[error("the {operand} is on {found}, not on {expected}")]
    Device {
        /// The name of the array or stream.
        operand: &'static str,
        /// The required device.
        expected: String,
        /// The actual device.
        found: String,
    },
    /// A required address is 0.
    #[error("the {operand} has a null address")]
    Null {
        /// The array's name.
        operand: &'static str,
    },
    /// An address is misaligned for its type.
    #[error("the {operand} is not aligned to {alignment} bytes")]
    Misaligned {
        /// The array's name.
        operand: &'static str,
        /// The required alignment in bytes.
        alignment: usize,
    },
    /// An array's size overflows.
    #[error("the {operand} does not fit in the address space")]
    TooLarge {
        /// The array's name.
        operand: &'static str,
    },
    /// An array overlaps one that the step writes.
    #[error("the {operand} overlaps the {other_operand} of tensor {other}")]
    Overlap {
        /// The name of this tensor's array.
        operand: &'static str,
        /// The other tensor's index in the step. It may be the same tensor.
        other: usize,
        /// The name of the other tensor's array.
        other_operand: &'static str,
    },
    /// cudarc would not order a slice's other uses with the step.
    #[error(
        "a cudarc slice and the step's stream belong to different `CudaContext`s, so their \
         work would be unordered; create the device with `Device::from(stream)`, or use `step_on`"
    )]
    Unordered,
    /// The copy is f32, or the weight is not.
    #[error("a copy must be f16 or bf16, and the weight that it copies must be f32")]
    CopyType,
    /// The group index is out of range.
    #[error("there is no group {0}")]
    UnknownGroup(usize),
    /// The tensor's `index` is out of range.
    #[error("`index` must be below {count}, not {index}; lower it, or raise `TensorNorms::count`")]
    Index {
        /// The tensor's index.
        index: usize,
        /// The exclusive upper bound.
        count: usize,
    },
    /// The call needs this tensor's weights, for the reason given.
    #[error("its weights were not passed to this call, which needs them because {0}")]
    WeightsLeftOut(&'static str),
    /// The step reduces the global norm across ranks, but has no reduction for the per-tensor norms.
    #[error(
        "a step with `max_tensor_norm` and `Controls::reduce_norm` also needs \
         `Controls::reduce_tensor_norms`; if no tensor is sharded, pass a function that does \
         nothing"
    )]
    UnreducedTensorNorms,
    /// A group's learning rate has no ratio to the default group's.
    #[error(
        "the groups' `lr` ratios are undefined, because the default group's `lr` has always been 0; \
         first set it to a nonzero value with `set_group`"
    )]
    NoLrRatio,
    /// One [`Param`](crate::Param) is listed twice in a call.
    #[error("it appears twice in the list; pass each tensor once")]
    Repeated,
    /// The optimizer already has a tensor of this name.
    #[error("another tensor has that name")]
    NameTaken,
    /// The tensor was removed from the optimizer.
    #[error("it was removed from the optimizer")]
    Removed,
    /// The optimizer's rules need the tensor's shape.
    #[error("the optimizer has rules, which need its shape; add it with `add_shaped`")]
    NoShape,
    /// The name is an alias of the given tensor, but the rules give the two names different options.
    #[error(
        "it is tied to `{0}`, and the rules give the two names different options; make them agree"
    )]
    TiedAcrossRules(String),
    /// The given call would discard or invalidate accumulated gradients.
    #[error(
        "`{0}` cannot run while gradients are accumulated; call `step_accumulated` or \
         `discard_accumulated` first"
    )]
    Accumulating(&'static str),
    /// A "parameter" or "group" handle belongs to another optimizer.
    #[error("the {0} belongs to another optimizer")]
    Foreign(&'static str),
}

/// Why a checkpoint cannot be written or loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointProblem {
    /// An I/O error.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The file is truncated, corrupt, or not a checkpoint.
    #[error("corrupt or not a checkpoint: {0}")]
    Damaged(String),
    /// The file was written by a newer release.
    #[error(
        "the format version is {found}, but this release reads up to {known}; upgrade fused-adam"
    )]
    Newer {
        /// The file's version.
        found: u32,
        /// The newest version that this release reads.
        known: u32,
    },
    /// The file is valid, but its tensors or groups do not match the optimizer's.
    #[error("{0}")]
    Mismatch(String),
}

impl Error {
    pub(crate) fn tensor(index: usize, problem: Problem) -> Self {
        Self::Tensor { index, name: None, problem }
    }

    pub(crate) fn interrupted(self) -> Self {
        Self::Interrupted(Box::new(self))
    }
}

#[inline(always)]
pub(crate) fn check_length(
    operand: &'static str,
    expected: usize,
    actual: usize,
) -> Result<(), Problem> {
    if expected == actual {
        Ok(())
    } else {
        Err(Problem::Length { operand, expected, found: actual })
    }
}

/// Rejects `value` unless `is_valid`. Write that condition so that it is false for NaN.
pub(crate) fn check_option(
    is_valid: bool,
    name: &'static str,
    expected: &'static str,
    value: impl std::fmt::Debug,
) -> Result<()> {
    is_valid.ok_or_else(|| Error::InvalidOption { name, expected, value: format!("{value:?}") })
}
