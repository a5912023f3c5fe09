//! A [`Buffer`] whose dtype is chosen at run time.

use fused_adam::{Buffer, DType, Device, Element, Param, Result, Update, bf16, f16};

pub enum DynBuffer {
    F32(Buffer<f32>),
    F16(Buffer<f16>),
    Bf16(Buffer<bf16>),
}

macro_rules! with_buffer {
    ($dyn_buffer:expr, $buffer:ident => $body:expr) => {
        match $dyn_buffer {
            DynBuffer::F32($buffer) => $body,
            DynBuffer::F16($buffer) => $body,
            DynBuffer::Bf16($buffer) => $body,
        }
    };
}
pub(crate) use with_buffer;

impl DynBuffer {
    pub fn new(device: &Device, dtype: DType, values: &[f32]) -> Result<Self> {
        fn convert<T: Element>(values: &[f32], cast: fn(f32) -> T) -> Vec<T> {
            values.iter().copied().map(cast).collect()
        }
        Ok(match dtype {
            DType::F32 => Self::F32(Buffer::from_slice(device, values)?),
            DType::F16 => Self::F16(Buffer::from_slice(device, &convert(values, f16::from_f32))?),
            DType::Bf16 => {
                Self::Bf16(Buffer::from_slice(device, &convert(values, bf16::from_f32))?)
            }
        })
    }

    pub fn update<'a>(&'a mut self, param: Param, grad: &'a Self) -> Update<'a> {
        with_buffer!(self, weight => with_buffer!(grad, grad => param.with(weight, grad)))
    }
}
