//! Typed views of candle's storage, and their conversion to the arguments of [`fused_adam`].

use std::ops::Range;

#[cfg(feature = "cuda")]
use candle_core::cuda::CudaStorageSlice;
use candle_core::{CpuStorage, Device, Error, Layout, Storage, Tensor};
#[cfg(feature = "cuda")]
use fused_adam::cudarc::driver::{CudaView, CudaViewMut};
use fused_adam::{DType, bf16, f16};

use crate::error::Problem;

/// Returns the dtype of `tensor`, which must be f32, f16 or bf16.
pub fn check_dtype(operand: &'static str, tensor: &Tensor) -> Result<DType, Problem> {
    match tensor.dtype() {
        candle_core::DType::F32 => Ok(DType::F32),
        candle_core::DType::F16 => Ok(DType::F16),
        candle_core::DType::BF16 => Ok(DType::Bf16),
        actual => Err(Problem::DType { operand, found: actual }),
    }
}

/// Returns the same GPU with the same stream, so that steps are ordered with candle's operators.
pub fn convert_gpu(device: &Device) -> Result<fused_adam::Device, Problem> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => Ok(cuda.cuda_stream().into()),
        other => Err(Problem::Backend(other.location())),
    }
}

/// Defines an enum for the elements of a contiguous tensor, which borrows them mutably if given `mut`.
macro_rules! define_elements {
    ($name:ident, $cuda_view:ident, $get:ident, $try_slice:ident $(, $mut:tt)?) => {
        pub enum $name<'a> {
            F32(&'a $($mut)? [f32]),
            F16(&'a $($mut)? [f16]),
            Bf16(&'a $($mut)? [bf16]),
            #[cfg(feature = "cuda")]
            CudaF32($cuda_view<'a, f32>),
            #[cfg(feature = "cuda")]
            CudaF16($cuda_view<'a, f16>),
            #[cfg(feature = "cuda")]
            CudaBf16($cuda_view<'a, bf16>),
        }

        impl<'a> $name<'a> {
            pub fn new(storage: &'a $($mut)? Storage, layout: &Layout) -> Result<Self, Error> {
                let elements = get_element_range(layout).and_then(|range| match storage {
                    Storage::Cpu(CpuStorage::F32(data)) => data.$get(range).map(Self::F32),
                    Storage::Cpu(CpuStorage::F16(data)) => data.$get(range).map(Self::F16),
                    Storage::Cpu(CpuStorage::BF16(data)) => data.$get(range).map(Self::Bf16),
                    #[cfg(feature = "cuda")]
                    Storage::Cuda(storage) => match &$($mut)? storage.slice {
                        CudaStorageSlice::F32(data) => data.$try_slice(range).map(Self::CudaF32),
                        CudaStorageSlice::F16(data) => data.$try_slice(range).map(Self::CudaF16),
                        CudaStorageSlice::BF16(data) => data.$try_slice(range).map(Self::CudaBf16),
                        _ => None,
                    },
                    _ => None,
                });
                elements.ok_or_else(|| make_layout_error(layout))
            }
        }
    };
}
define_elements!(Elements, CudaView, get, try_slice);
define_elements!(ElementsMut, CudaViewMut, get_mut, try_slice_mut, mut);

/// Evaluates `$body` with `$name` rebound from an `&Elements` or `&mut ElementsMut` to the typed slice
/// or view that it contains.
macro_rules! dispatch {
    (&mut $name:ident => $body:expr) => {
        dispatch!(ElementsMut, &mut **$name, $name => $body)
    };
    (&$name:ident => $body:expr) => {
        dispatch!(Elements, *$name, $name => $body)
    };
    ($enum:ident, $slice:expr, $name:ident => $body:expr) => {
        match $name {
            $enum::F32($name) => { let $name = $slice; $body }
            $enum::F16($name) => { let $name = $slice; $body }
            $enum::Bf16($name) => { let $name = $slice; $body }
            #[cfg(feature = "cuda")]
            $enum::CudaF32($name) => $body,
            #[cfg(feature = "cuda")]
            $enum::CudaF16($name) => $body,
            #[cfg(feature = "cuda")]
            $enum::CudaBf16($name) => $body,
        }
    };
}
pub(crate) use dispatch;

fn get_element_range(layout: &Layout) -> Option<Range<usize>> {
    // An empty view may start past the end of its storage.
    layout.contiguous_offsets().map(|(start, end)| if start == end { 0..0 } else { start..end })
}

/// dtypes and devices are validated earlier, so only an invalid `Tensor::from_storage` causes this.
#[cold]
fn make_layout_error(layout: &Layout) -> Error {
    Error::msg(format!(
        "a tensor's storage must contain its layout, but does not contain {layout:?}"
    ))
}
