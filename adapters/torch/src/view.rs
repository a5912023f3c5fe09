//! A tensor's address, dtype and layout, and the layout comparisons that a step needs.

use std::fmt;

use dlpark::ffi::{DLDataType, DLDevice, DLDeviceType};
use fused_adam::DType;
use fused_adam::multi_tensor::{Address, Array};

/// The crate's dtype for `dtype`, if a weight can have it.
#[inline(always)]
pub fn to_weight_dtype(dtype: DLDataType) -> Option<DType> {
    match dtype {
        DLDataType::F32 => Some(DType::F32),
        DLDataType::F16 => Some(DType::F16),
        DLDataType::BF16 => Some(DType::Bf16),
        _ => None,
    }
}

/// Parses a name such as `torch.bfloat16`, if a weight can have that dtype.
pub fn parse_weight_dtype(name: &str) -> Option<DLDataType> {
    let candidates = [DLDataType::F32, DLDataType::F16, DLDataType::BF16];
    candidates.into_iter().find(|&dtype| get_dtype_name(dtype) == name.trim_prefix("torch."))
}

/// torch's name for the dtype of a weight or of a state tensor.
pub fn get_dtype_name(dtype: DLDataType) -> &'static str {
    match dtype {
        DLDataType::I64 => "int64",
        DLDataType::F16 => "float16",
        DLDataType::F32 => "float32",
        DLDataType::BF16 => "bfloat16",
        _ => "uint8",
    }
}

/// The memory that holds a tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Location {
    Host,
    /// A CUDA or ROCm device.
    Gpu(DLDevice),
    /// The index of an accelerator that the crate has no driver for.
    Foreign(i32),
}

impl Location {
    /// Returns `None` for a device that the crate has no driver for.
    #[inline(always)]
    pub fn from_dlpack(device: DLDevice) -> Option<Self> {
        match device.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => Some(Self::Host),
            DLDeviceType::CUDA | DLDeviceType::ROCM => Some(Self::Gpu(device)),
            _ => None,
        }
    }

    pub fn gpu_index(self) -> Option<i32> {
        match self {
            Self::Gpu(device) => Some(device.device_id),
            _ => None,
        }
    }

    pub fn foreign_index(self) -> Option<i32> {
        match self {
            Self::Foreign(index) => Some(index),
            _ => None,
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(f, "cpu"),
            Self::Gpu(device) => write!(f, "cuda:{}", device.device_id),
            Self::Foreign(index) => write!(f, "accelerator {index}"),
        }
    }
}

/// A snapshot of a tensor's metadata. The tensor owns `shape` and `strides`, so a view must be dropped
/// before any Python code runs.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub address: Address,
    pub location: Location,
    pub dtype: DLDataType,
    pub len: usize,
    pub shape: &'a [i64],
    pub strides: &'a [i64],
}

impl TensorView<'_> {
    /// Copies the shape and strides into `buffer`, so that the result stays valid while Python runs.
    #[inline(always)]
    pub fn copy_into(self, buffer: &mut Vec<i64>) -> TensorView<'_> {
        buffer.clear();
        buffer.extend(self.shape.iter().chain(self.strides));
        let (shape, strides) = buffer.split_at(self.shape.len());
        let Self { address, location, dtype, len, .. } = self;
        TensorView { address, location, dtype, len, shape, strides }
    }

    /// Converts a weight, a gradient or a copy. Returns `None` if the crate lacks its dtype.
    pub fn to_array(self) -> Option<Array> {
        let dtype = to_weight_dtype(self.dtype)?;
        Some(Array { address: self.address, dtype, on_host: self.location == Location::Host })
    }

    /// The address, if the tensor is contiguous and has this `dtype`, `len` and `location`.
    pub fn flat_address(
        &self,
        dtype: DLDataType,
        len: usize,
        location: Location,
    ) -> Option<Address> {
        let matches = self.dtype == dtype && self.len == len && self.location == location;
        (matches && self.is_contiguous()).then_some(self.address)
    }

    pub fn is_contiguous(&self) -> bool {
        self.len == 0 || is_packed(self.dims().rev())
    }

    /// Whether the tensor is contiguous in some permutation of its dimensions.
    pub fn is_dense(&self) -> bool {
        self.is_contiguous() || {
            let mut dims: Vec<_> = self.dims().collect();
            dims.sort_unstable_by_key(|&(_, stride)| stride);
            is_packed(dims.into_iter())
        }
    }

    /// Whether both tensors hold the same logical element at each offset.
    #[inline(always)]
    pub fn has_layout_of(&self, other: &Self) -> bool {
        self.shape.len() == other.shape.len() && self.has_leading_dims_of(other, 1)
    }

    /// Whether this tensor has an aligned byte pair, in an extra last dimension, for each element of
    /// `weight`, in the same order.
    #[inline(always)]
    pub fn has_remainder_layout_of(&self, weight: &Self) -> bool {
        let ndim = weight.shape.len();
        self.shape.get(ndim..) == Some(&[2])
            && (self.len == 0 || self.strides[ndim] == 1 && self.address.is_multiple_of(2))
            && self.has_leading_dims_of(weight, 2)
    }

    /// Whether the leading dimensions have `other`'s sizes, and its strides times `stride_factor`.
    #[inline(always)]
    fn has_leading_dims_of(&self, other: &Self, stride_factor: i64) -> bool {
        let actual = self.shape.iter().zip(self.strides);
        let expected = other.shape.iter().zip(other.strides);
        actual.zip(expected).all(|((&size, &stride), (&other_size, &other_stride))| {
            size == other_size
                && (stride == other_stride.wrapping_mul(stride_factor)
                    || size == 1
                    || self.len == 0)
        })
    }

    /// The size and stride of each dimension, except those of size 1, whose strides are arbitrary.
    fn dims(&self) -> impl DoubleEndedIterator<Item = (i64, i64)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|&(size, _)| size != 1)
    }
}

/// Whether each stride is the product of the preceding sizes.
fn is_packed(mut dims: impl Iterator<Item = (i64, i64)>) -> bool {
    dims.try_fold(1, |expected, (size, stride)| (stride == expected).then(|| expected * size))
        .is_some()
}
