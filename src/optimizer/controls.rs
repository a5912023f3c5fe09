//! Optional inputs and outputs of one step.

use std::{fmt, slice};

use super::handles::GroupId;
use crate::memory::{ArrayRef, Storage, StorageMut};
use crate::{address::Address, gpu::cuda};

type BoxedError = Box<dyn std::error::Error + Send + Sync>;
type Reduce<'a> = Box<dyn FnOnce(Sums<'_>) -> Result<(), BoxedError> + 'a>;

/// The extra inputs of [`Adam::step_with`](crate::Adam::step_with) and
/// [`Adam::capture`](crate::Adam::capture).
///
/// Each value is one `f32` in device memory. The device reads it when the step runs, so the host
/// never waits for it, and a captured graph rereads it at each replay.
#[derive(Default)]
#[must_use]
pub struct Controls<'a> {
    pub(super) stream: Option<cuda::Stream>,
    pub(super) lr: Vec<(GroupId, ArrayRef<'a>)>,
    pub(super) loss_scale: Option<ArrayRef<'a>>,
    pub(super) next_loss_scale: Option<ArrayRef<'a>>,
    pub(super) skip: Option<ArrayRef<'a>>,
    pub(super) reduce: Option<Reduce<'a>>,
    pub(super) reduce_per_tensor: Option<Reduce<'a>>,
}

impl fmt::Debug for Controls<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controls").field("stream", &self.stream).finish_non_exhaustive()
    }
}

impl<'a> Controls<'a> {
    /// No extra inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs on `stream` instead of the device's stream.
    #[cfg(feature = "cuda")]
    pub fn stream(self, stream: &std::sync::Arc<cudarc::driver::CudaStream>) -> Self {
        Self { stream: Some(stream.clone()), ..self }
    }

    /// Reads the learning rate of `group` from `lr`. The host cannot validate it: a negative value
    /// raises the loss, and with a non-finite value the step rejects every element.
    pub fn lr(mut self, group: GroupId, lr: &'a (impl Storage<Element = f32> + ?Sized)) -> Self {
        self.lr.push((group, lr.as_array_ref()));
        self
    }

    /// Reads the loss scale from `scale` instead of the optimizer's options. Unless it is finite
    /// and above 0, the step is skipped.
    pub fn loss_scale(self, scale: &'a (impl Storage<Element = f32> + ?Sized)) -> Self {
        Self { loss_scale: Some(scale.as_array_ref()), ..self }
    }

    /// Writes the next step's loss scale to `scale`, so that custom kernels can follow a dynamic
    /// loss scale without host synchronization.
    pub fn next_loss_scale_into(
        self,
        scale: &'a mut (impl StorageMut<Element = f32> + ?Sized),
    ) -> Self {
        Self { next_loss_scale: Some(scale.as_array_mut().0), ..self }
    }

    /// Skips the step unless `flag` is 0.
    pub fn skip_if(self, flag: &'a (impl Storage<Element = f32> + ?Sized)) -> Self {
        Self { skip: Some(flag.as_array_ref()), ..self }
    }

    /// For sharded training: calls `reduce` between the norm and the update, if the step needs a norm.
    ///
    /// `reduce` must replace each word by its sum over all ranks, as an integer all-reduce does. Every
    /// rank then clips by the same norm and skips the same steps. If it fails, the step changes nothing.
    pub fn reduce_norm(self, reduce: impl FnOnce(Sums<'_>) -> Result<(), BoxedError> + 'a) -> Self {
        Self { reduce: Some(Box::new(reduce)), ..self }
    }

    /// As [`reduce_norm`](Self::reduce_norm), for the per-tensor sums of squares of
    /// `max_tensor_norm`, in the order in which the tensors were added.
    ///
    /// All-reduce them if tensors are sharded across ranks. Otherwise pass a function that does nothing.
    pub fn reduce_tensor_norms(
        self,
        reduce: impl FnOnce(Sums<'_>) -> Result<(), BoxedError> + 'a,
    ) -> Self {
        Self { reduce_per_tensor: Some(Box::new(reduce)), ..self }
    }
}

/// This rank's sums of squared gradients, in device memory. Each is
/// [`SUM_WORDS`](crate::multi_tensor::SUM_WORDS) integers.
#[derive(Debug)]
#[non_exhaustive]
pub enum Sums<'a> {
    /// On the CPU.
    Host(&'a mut [u64]),
    /// On an NVIDIA GPU. Queue the reduction on the view's stream, which is the step's.
    #[cfg(feature = "cuda")]
    Cuda(cudarc::driver::CudaViewMut<'a, u64>),
    /// On an AMD GPU, at this address. Queue the reduction on the default stream.
    Hip(Address),
}

impl Sums<'_> {
    /// Calls `reduce` with the sums of squares of one step.
    ///
    /// # Safety
    ///
    /// `address` must point to `len` words of a pending step's sums, on a GPU if `on_gpu` and
    /// otherwise on the host. On CUDA, `stream` must be that step's.
    pub(super) unsafe fn call_reduce(
        (address, len): (Address, usize),
        on_gpu: bool,
        stream: Option<&cuda::Stream>,
        reduce: Reduce<'_>,
    ) -> Result<(), BoxedError> {
        // SAFETY: the caller guarantees that the words are valid, and nothing else uses them
        // between the phases.
        unsafe {
            match stream {
                #[cfg(feature = "cuda")]
                Some(stream) => {
                    cuda::with_view(stream, address, len, |view| reduce(Sums::Cuda(view)))
                }
                _ if on_gpu => reduce(Sums::Hip(address)),
                _ => reduce(Sums::Host(slice::from_raw_parts_mut(address as _, len))),
            }
        }
    }
}
