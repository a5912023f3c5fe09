//! The JSON manifest in the header's metadata, which holds everything except the arrays.
//!
//! These types define the format. They are separate from the public types, so that those can change.

use serde::{Deserialize, Serialize};

use super::contents::{Contents, Metadata, Progress, TensorRecord};
use super::error::{FileError, corrupt};
use crate::dtype::{DType, Moments};
use crate::error::CheckpointProblem;
use crate::optimizer::{
    rules::element_count,
    settings::{LrRatio, Settings},
};
use crate::options::{self, check_max_norm, is_usable_scale, validate_scaling};

/// The key of the manifest in the header's metadata.
pub const KEY: &str = "fused_adam";

/// A change to what is saved, or to what it means, needs a new version, a migration from each older
/// one, and a new file in tests/checkpoints/.
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    seed: u64,
    /// A string, since JSON has no infinity.
    max_grad_norm: Option<String>,
    /// Also a string. Absent in version 1.
    #[serde(default)]
    max_tensor_norm: Option<String>,
    loss_scale: Option<SavedLossScale>,
    progress: Progress,
    groups: Vec<SavedGroup>,
    /// Each group's [`LrRatio`], as `(group_lr, default_lr)`. Absent in version 1.
    #[serde(default)]
    lr_shares: Vec<(f64, f64)>,
    tensors: Vec<SavedTensor>,
    metadata: Metadata,
}

#[derive(Serialize, Deserialize)]
struct SavedTensor {
    name: Box<str>,
    dtype: String,
    len: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shape: Option<Box<[usize]>>,
    group: usize,
    #[serde(default)]
    frozen: Option<bool>,
}

#[derive(Serialize, Deserialize)]
struct SavedLossScale(#[serde(with = "LossScaleVariants")] options::LossScale);

#[derive(Serialize, Deserialize)]
#[serde(remote = "options::LossScale", rename_all = "lowercase")]
enum LossScaleVariants {
    Fixed(f64),
    Dynamic(#[serde(with = "LossScalerFields")] options::LossScaler),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "options::LossScaler")]
struct LossScalerFields {
    init_scale: f32,
    growth_factor: f32,
    backoff_factor: f32,
    growth_interval: u64,
    #[serde(default = "default_min_scale")]
    min_scale: f32,
}

/// Version 1 has no `min_scale`.
fn default_min_scale() -> f32 {
    options::LossScaler::default().min_scale
}

#[derive(Serialize, Deserialize)]
struct SavedGroup(#[serde(with = "GroupFields")] options::Group);

#[derive(Serialize, Deserialize)]
#[serde(remote = "options::Group")]
struct GroupFields {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    decoupled_weight_decay: bool,
    bias_correction: bool,
    amsgrad: bool,
    maximize: bool,
    #[serde(default)]
    ema: Option<f64>,
    #[serde(with = "MomentsName")]
    moments: Moments,
    master_weights: bool,
    /// Not saved: the loading program chooses it.
    #[serde(skip)]
    offload: options::Offload,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Moments", rename_all = "lowercase")]
enum MomentsName {
    F32,
    Bf16,
    Int8,
}

/// Rejects a manifest from a newer release. It parses only `version`, since other fields may differ.
pub fn check_version(json: &str) -> Result<(), FileError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    match serde_json::from_str::<Versioned>(json).map_err(corrupt)?.version {
        1..=VERSION => Ok(()),
        0 => Err(corrupt("the format version must be at least 1, not 0")),
        found => Err(FileError::Checkpoint(CheckpointProblem::Newer { found, known: VERSION })),
    }
}

impl From<&Contents> for Manifest {
    fn from(Contents { settings, tensors, progress, metadata }: &Contents) -> Self {
        let to_saved = |tensor: &TensorRecord| SavedTensor {
            name: tensor.name.clone(),
            dtype: tensor.dtype.to_string(),
            len: tensor.len,
            shape: tensor.shape.clone(),
            group: tensor.group,
            frozen: tensor.frozen,
        };
        let to_pair = |ratio: &LrRatio| (ratio.group_lr, ratio.default_lr);
        Self {
            version: VERSION,
            seed: settings.seed,
            max_grad_norm: settings.max_grad_norm.map(|max_norm| max_norm.to_string()),
            max_tensor_norm: settings.max_tensor_norm.map(|max_norm| max_norm.to_string()),
            loss_scale: settings.loss_scale.map(SavedLossScale),
            progress: *progress,
            groups: settings.groups.iter().copied().map(SavedGroup).collect(),
            lr_shares: settings.lr_ratios.iter().map(to_pair).collect(),
            tensors: tensors.iter().map(to_saved).collect(),
            metadata: metadata.clone(),
        }
    }
}

/// Parses a manifest, and checks that every value is in its range.
pub fn parse(json: &str) -> Result<Contents, FileError> {
    let manifest: Manifest = serde_json::from_str(json).map_err(corrupt)?;
    let Manifest { seed, progress, metadata, lr_shares, .. } = manifest;
    let parse_norm =
        |text: Option<String>| text.as_deref().map(str::parse).transpose().map_err(corrupt);
    let max_grad_norm = parse_norm(manifest.max_grad_norm)?;
    let loss_scale = manifest.loss_scale.map(|scale| scale.0);
    validate_scaling(max_grad_norm, loss_scale).map_err(corrupt)?;
    let max_tensor_norm = parse_norm(manifest.max_tensor_norm)?;
    check_max_norm("max_tensor_norm", max_tensor_norm).map_err(corrupt)?;
    let scale = progress.loss_scale;
    if scale != 0.0 && !is_usable_scale(scale.into()) {
        return Err(corrupt(format!("loss_scale must be finite and above 0, not {scale}")));
    }

    let groups: Vec<_> = manifest.groups.into_iter().map(|group| group.0).collect();
    groups.iter().try_for_each(options::Group::validate).map_err(corrupt)?;
    let to_ratio = |(index, group): (usize, &options::Group)| {
        let (group_lr, default_lr) =
            lr_shares.get(index).copied().unwrap_or((group.lr, groups[0].lr));
        LrRatio { group_lr, default_lr: if index == 0 { group_lr } else { default_lr } }
    };
    let lr_ratios = groups.iter().enumerate().map(to_ratio).collect();

    let to_record = |SavedTensor { name, dtype, len, shape, group, frozen }| {
        let parsed = DType::ALL.into_iter().find(|candidate| candidate.to_string() == dtype);
        match parsed {
            None => Err(corrupt(format!("`{name}` has the unknown type {dtype}"))),
            _ if group >= groups.len() => Err(corrupt(format!(
                "`{name}` is in group {group}, but there are {} groups",
                groups.len()
            ))),
            _ if let Some(shape) = &shape
                && element_count(shape) != len =>
            {
                Err(corrupt(format!("`{name}` has the shape {shape:?}, but the length {len}")))
            }
            Some(dtype) => Ok(TensorRecord { name, dtype, len, shape, group, frozen }),
        }
    };
    let tensors = manifest.tensors.into_iter().map(to_record).collect::<Result<_, _>>()?;
    let settings = Settings { groups, lr_ratios, max_grad_norm, max_tensor_norm, loss_scale, seed };
    Ok(Contents { settings, tensors, progress, metadata })
}
