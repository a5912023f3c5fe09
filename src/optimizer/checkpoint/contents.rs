//! The in-memory description of a checkpoint.

use std::collections::BTreeMap;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::state::{Format, Slot};
use crate::{dtype::DType, optimizer::settings::Settings};

/// Caller-defined strings that are saved with a checkpoint, such as the position in the data set.
pub type Metadata = BTreeMap<String, String>;

/// Everything in a checkpoint except its arrays.
pub struct Contents {
    pub settings: Settings,
    pub tensors: Vec<TensorRecord>,
    pub progress: Progress,
    pub metadata: Metadata,
}

/// A saved tensor's attributes.
pub struct TensorRecord {
    pub name: Box<str>,
    pub dtype: DType,
    pub len: usize,
    pub shape: Option<Box<[usize]>>,
    pub group: usize,
    /// `None` if the file does not record it.
    pub frozen: Option<bool>,
}

/// `Adam::steps`, and the fields of the same names in the kernels' `Status`. It is serialized in the
/// manifest, so it is part of the format.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Progress {
    #[serde(default)]
    pub steps: Option<u64>,
    pub skipped_steps: u64,
    pub loss_scale: f32,
    #[serde(rename = "clean_steps")]
    pub growth_tracker: u64,
}

/// One of a saved tensor's arrays.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Field {
    State(Slot),
    Weights,
}

/// Identifies an array by its tensor's index in [`Contents::tensors`] and its field.
pub type ArrayId = (usize, Field);

impl Field {
    /// The suffix in the array's key, `{tensor name}.{suffix}`.
    pub(super) fn key_suffix(self) -> &'static str {
        match self {
            Self::State(slot) => slot.name(),
            Self::Weights => "data",
        }
    }
}

impl From<Slot> for Field {
    fn from(slot: Slot) -> Self {
        Self::State(slot)
    }
}

impl Contents {
    /// The type and shape that an array has in the file.
    pub(super) fn array_spec(&self, (tensor, field): ArrayId) -> (Dtype, Vec<usize>) {
        let TensorRecord { dtype, len, ref shape, group, .. } = self.tensors[tensor];
        let Field::State(slot) = field else {
            return (to_file_dtype(dtype), shape.as_deref().unwrap_or(&[len]).into());
        };
        match slot.format(self.settings.groups[group].moments, dtype) {
            Format::Count => (Dtype::U64, vec![]),
            Format::F32 => (Dtype::F32, vec![len]),
            Format::Bf16 => (Dtype::BF16, vec![len]),
            int8 @ (Format::SignedInt8 | Format::UnsignedInt8) => {
                (Dtype::U8, vec![int8.bytes(len)])
            }
            Format::Bf16Remainder | Format::F16Remainder => (Dtype::I16, vec![len]),
        }
    }
}

pub fn to_file_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
    }
}
