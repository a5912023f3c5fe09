//! A weight and its gradient, of any dtypes, in each kind of memory that a step can borrow.

use fused_adam::cudarc::driver::CudaSlice;
use fused_adam::{Buffer, Element, Param, Update};

/// A weight and a gradient that a step can borrow.
pub trait Tensor {
    fn borrow_update(&mut self, param: Param) -> Update<'_>;
}

/// Device buffers. If `alternate_grad` is set, steps alternate between it and `grad`.
pub struct Buffers<W: Element, G: Element> {
    pub weight: Buffer<W>,
    pub grad: Buffer<G>,
    pub alternate_grad: Option<Buffer<G>>,
}

impl<W: Element, G: Element> Tensor for Buffers<W, G> {
    fn borrow_update(&mut self, param: Param) -> Update<'_> {
        if let Some(alternate) = &mut self.alternate_grad {
            std::mem::swap(&mut self.grad, alternate);
        }
        param.with(&mut self.weight, &self.grad)
    }
}

/// Host memory, borrowed from element 1 so that it is unaligned.
pub struct Unaligned<W, G> {
    pub weight: Vec<W>,
    pub grad: Vec<G>,
}

impl<W: Element, G: Element> Tensor for Unaligned<W, G> {
    fn borrow_update(&mut self, param: Param) -> Update<'_> {
        param.with(&mut self.weight[1..], &self.grad[1..])
    }
}

/// CUDA memory, viewed from element 1. It cannot implement [`Tensor`], because a step borrows the
/// views, which themselves borrow this struct.
pub struct UnalignedCuda {
    pub weight: CudaSlice<f32>,
    pub grad: CudaSlice<f32>,
}
