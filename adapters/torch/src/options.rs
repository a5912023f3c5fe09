//! Parses the options of a parameter group.

use fused_adam::{Config, Group, Moments, Offload};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::to_python_error;

/// A parameter group, with the optimizer's defaults for missing keys. Groups from wrappers and from other
/// optimizers' checkpoints lack this package's keys.
pub struct GroupOptions<'a, 'py> {
    pub group: &'a Bound<'py, PyDict>,
    pub defaults: &'a Bound<'py, PyDict>,
}

impl<'py> GroupOptions<'_, 'py> {
    pub fn get(&self, key: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.group
            .get_item(key)?
            .map_or_else(|| self.defaults.get_item(key), |value| Ok(Some(value)))
    }

    /// Parses every option except `lr`, which may be a GPU tensor that a step must not wait for.
    pub fn parse_without_lr(&self) -> PyResult<Group> {
        let py = self.group.py();
        let mut group = Group::default();
        macro_rules! parse {
            ($($name:ident),* => $convert:expr) => {$(
                if let Some(value) = self.get(intern!(py, stringify!($name)))? {
                    group.$name = convert_option(stringify!($name), &value, $convert)?;
                }
            )*};
        }
        parse!(ema => convert_ema_decay);
        parse!(eps, weight_decay => |value| value.extract());
        parse!(betas => |value| value.extract::<[f64; 2]>().map(Into::into));
        parse!(moments => convert_moments);
        parse!(decoupled_weight_decay, bias_correction, amsgrad, maximize, master_weights
            => |value| value.is_truthy());
        parse!(offload => convert_offload);
        Ok(group)
    }

    /// Parses every option. It synchronizes if `lr` is on a GPU.
    fn parse(&self) -> PyResult<Group> {
        let mut group = self.parse_without_lr()?;
        if let Some(lr) = self.get(intern!(self.group.py(), "lr"))? {
            group.lr = convert_option("lr", &lr, |lr| lr.extract())?;
        }
        Ok(group)
    }
}

/// Replaces int8 moments by bf16, for a `DTensor` whose shards could split a quantization block.
pub fn disable_quantization(group: Group) -> Group {
    if group.moments == Moments::Int8 { group.moments(Moments::Bf16) } else { group }
}

/// Rejects `True`, which would convert to a decay of 1, at which the EMA never changes.
fn convert_ema_decay(value: &Bound<'_, PyAny>) -> PyResult<Option<f64>> {
    match value.extract::<bool>() {
        Ok(true) => Err(PyTypeError::new_err("it must be a decay, such as 0.999, or None")),
        Ok(false) => Ok(None),
        Err(_) => value.extract(),
    }
}

fn convert_offload(value: &Bound<'_, PyAny>) -> PyResult<Offload> {
    let Ok(name) = value.cast::<PyString>() else { return value.is_truthy().map(Into::into) };
    match name.to_str()?.to_lowercase().as_str() {
        "cpu" => Ok(Offload::Cpu),
        "mapped" => Ok(Offload::Mapped),
        _ => Err(PyValueError::new_err(format!(
            "offload must be False, True or 'mapped', not {value:?}"
        ))),
    }
}

/// Accepts the crate's name for a moment format, a dtype, or a dtype's name.
fn convert_moments(value: &Bound<'_, PyAny>) -> PyResult<Moments> {
    let text = value.cast::<PyString>().cloned().or_else(|_| value.str())?;
    match text.to_str()?.trim_prefix("torch.") {
        "float32" | "fp32" => Ok(Moments::F32),
        "bfloat16" => Ok(Moments::Bf16),
        name => name.parse().map_err(to_python_error),
    }
}

/// Returns the canonical name of a moment format: "f32", "bf16" or "int8".
#[pyfunction]
pub fn parse_moments(value: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(convert_moments(value)?.to_string())
}

/// Calls `convert`, and adds the option's `name` and `value` to any `TypeError`.
pub fn convert_option<'py, T>(
    name: &str,
    value: &Bound<'py, PyAny>,
    convert: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<T> {
    convert(value).map_err(|cause| {
        if !cause.is_instance_of::<PyTypeError>(value.py()) {
            return cause;
        }
        PyTypeError::new_err(format!("{name} cannot be {value:?}: {}", cause.value(value.py())))
    })
}

/// Raises unless a step can use the group's options.
#[pyfunction]
pub fn validate_group(group: &Bound<'_, PyDict>, defaults: &Bound<'_, PyDict>) -> PyResult<()> {
    GroupOptions { group, defaults }.parse()?.validate().map_err(to_python_error)
}

/// As `validate_group`, for a new optimizer. A scheduler may make `lr` negative, but a negative initial
/// `lr` is an error.
#[pyfunction]
pub fn validate_initial_group(
    group: &Bound<'_, PyDict>,
    defaults: &Bound<'_, PyDict>,
) -> PyResult<()> {
    let mut config = Config::default();
    config.group = GroupOptions { group, defaults }.parse()?;
    config.validate().map_err(to_python_error)
}
