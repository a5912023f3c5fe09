//! Per-group and optimizer-wide options. Names and defaults follow PyTorch.

use std::str::FromStr;

use crate::dtype::Moments;
use crate::error::{Error, Result, check_option};

/// The argument type of a setter: the field's type, unless an override is given.
macro_rules! setter_argument {
    ($field:ty, $override:ty) => {
        $override
    };
    ($field:ty) => {
        $field
    };
}

/// Declares each option once: as a field of `Group`, and as a setter of both `Group` and `Config`.
macro_rules! group_options {
    ($($(#[$doc:meta])* $name:ident: $type:ty $(as $setter_argument:ty)? = $default:expr,)*) => {
        /// The options of a parameter group.
        ///
        /// All may change between steps. `moments`, `master_weights` and `offload` determine how
        /// the state is stored, so changing one of them converts the state.
        #[derive(Debug, Clone, Copy, PartialEq)]
        #[non_exhaustive]
        pub struct Group {
            $($(#[$doc])* pub $name: $type,)*
        }

        /// The defaults of `torch.optim.AdamW`.
        impl Default for Group {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Group {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(self, $name: setter_argument!($type $(, $setter_argument)?)) -> Self {
                    Self { $name: $name.into(), ..self }
                }
            )*
        }

        /// The options of the default group.
        impl Config {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(self, $name: setter_argument!($type $(, $setter_argument)?)) -> Self {
                    Self { group: self.group.$name($name), ..self }
                }
            )*
        }
    };
}

group_options! {
    /// The learning rate.
    lr: f64 = 1e-3,
    /// The decay rates of the two moments. Default (0.9, 0.999).
    betas: (f64, f64) = (0.9, 0.999),
    /// Added to the denominator, after the square root and the bias correction. Default 1e-8.
    eps: f64 = 1e-8,
    /// The weight decay. Default 0.01 for AdamW and 0 for Adam.
    weight_decay: f64 = 0.01,
    /// Whether decay shrinks the weight itself (AdamW) or is added to the gradient (Adam).
    decoupled_weight_decay: bool = true,
    /// Whether to apply bias correction to the moments. Default true.
    bias_correction: bool = true,
    /// Whether to divide by the running maximum of the second moment. Default false.
    amsgrad: bool = false,
    /// Whether to maximize the objective (gradient ascent). Default false.
    maximize: bool = false,
    /// The decay of an exponential moving average (EMA) of the f32 weights, such as `Some(0.999)`.
    /// Each step updates the EMA in the same pass. Default `None`.
    ema: Option<f64> = None,
    /// The storage format of the moments. Default f32.
    moments: Moments = Moments::F32,
    /// Whether 16-bit weights keep f32 precision, in a 16-bit remainder. Without one they are
    /// rounded stochastically. Default true.
    master_weights: bool = true,
    /// Whether the state of GPU tensors is stored in host memory. `true` converts to
    /// [`Offload::Cpu`]. A CPU device ignores it. Default [`Offload::None`].
    offload: Offload as impl Into<Offload> = Offload::None,
}

/// Where the state of GPU tensors is stored, and which processor updates it. All modes give bitwise
/// identical results.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Offload {
    /// The state is in GPU memory.
    #[default]
    None,
    /// The state is in host memory, and the CPU updates it. Weights and gradients are copied to the
    /// host, and the step blocks on those copies.
    Cpu,
    /// The state is in pinned host memory, and the GPU kernel updates it in place over PCIe. The
    /// host does no work, and the step can be captured in a graph.
    Mapped,
}

impl From<bool> for Offload {
    fn from(offload: bool) -> Self {
        if offload { Self::Cpu } else { Self::None }
    }
}

impl Group {
    /// Checks that every option is in its range.
    ///
    /// `lr` and `weight_decay` may be negative, since a linear schedule can end just below zero. As
    /// in PyTorch, only the constructor rejects that: see [`Config::validate`].
    pub fn validate(&self) -> Result<()> {
        // The Adam update casts these to f32.
        let in_range = |value: f64| (0.0..=f64::from(f32::MAX)).contains(&value);
        for (name, value) in [("lr", self.lr), ("weight_decay", self.weight_decay)] {
            check_option(in_range(value.abs()), name, "finite", value)?;
        }
        check_option(in_range(self.eps), "eps", "finite and at least 0", self.eps)?;
        if let Some(decay) = self.ema {
            check_option((0.0..=1.0).contains(&decay), "ema", "from 0 to 1", decay)?;
        }
        let betas_valid = [self.betas.0, self.betas.1].iter().all(|beta| (0.0..1.0).contains(beta));
        check_option(betas_valid, "betas", "at least 0 and below 1", self.betas)
    }
}

impl FromStr for Moments {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.to_string() == name).ok_or_else(|| {
            let value = format!("{name:?}");
            Error::InvalidOption { name: "moments", expected: "f32, bf16 or int8", value }
        })
    }
}

/// The factor that the loss was multiplied by. A step divides the gradients by it, and is skipped
/// if they overflowed.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// A constant scale.
    Fixed(f64),
    /// A scale that the optimizer adjusts, on the device.
    Dynamic(LossScaler),
}

/// Dynamic loss scaling, as in `torch.amp.GradScaler`: keeps the scale just below the value at
/// which f16 gradients overflow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LossScaler {
    /// The scale of the first step. Default 65,536.
    pub init_scale: f32,
    /// Multiplies the scale after `growth_interval` steps without a skip. Default 2.
    pub growth_factor: f32,
    /// Multiplies the scale after a skipped step. Default 0.5.
    pub backoff_factor: f32,
    /// The number of consecutive unskipped steps after which the scale grows. Default 2,000.
    pub growth_interval: u64,
    /// The lower bound of the scale, or `init_scale` if that is lower. Without a bound, consecutive
    /// bad batches would reduce the scale until all f16 gradients underflow. Default 1.
    pub min_scale: f32,
}

impl Default for LossScaler {
    fn default() -> Self {
        Self {
            init_scale: 65536.0,
            growth_factor: 2.0,
            backoff_factor: 0.5,
            growth_interval: 2000,
            min_scale: 1.0,
        }
    }
}

impl From<f64> for LossScale {
    fn from(scale: f64) -> Self {
        Self::Fixed(scale)
    }
}

impl From<LossScaler> for LossScale {
    fn from(scaler: LossScaler) -> Self {
        Self::Dynamic(scaler)
    }
}

/// Whether `scale` is positive, and both it and its reciprocal are finite as f32.
pub(crate) fn is_usable_scale(scale: f64) -> bool {
    (f64::from(f32::MIN_POSITIVE)..=f64::from(f32::MAX)).contains(&scale)
}

impl LossScale {
    /// The scale of the first step.
    pub(crate) fn initial(&self) -> f64 {
        match *self {
            Self::Fixed(scale) => scale,
            Self::Dynamic(scaler) => scaler.init_scale.into(),
        }
    }

    fn validate(&self) -> Result<()> {
        let scale = self.initial();
        check_option(is_usable_scale(scale), "loss_scale", "finite and above 0", scale)?;
        let Self::Dynamic(scaler) = self else { return Ok(()) };
        let LossScaler { growth_factor, backoff_factor, min_scale, .. } = *scaler;
        let is_valid_growth = growth_factor >= 1.0 && growth_factor.is_finite();
        check_option(is_valid_growth, "growth_factor", "finite and at least 1", growth_factor)?;
        let is_valid_backoff = backoff_factor > 0.0 && backoff_factor < 1.0;
        check_option(is_valid_backoff, "backoff_factor", "above 0 and below 1", backoff_factor)?;
        let is_valid_minimum = is_usable_scale(min_scale.into());
        check_option(is_valid_minimum, "min_scale", "finite and above 0", min_scale)?;
        check_option(scaler.growth_interval > 0, "growth_interval", "at least 1", 0)
    }
}

/// The options of an [`Adam`](crate::Adam): the default group's, and the optimizer-wide ones.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The default group, which supplies the initial options of other groups.
    pub group: Group,
    /// See [`max_grad_norm`](Self::max_grad_norm()).
    pub max_grad_norm: Option<f64>,
    /// See [`max_tensor_norm`](Self::max_tensor_norm()).
    pub max_tensor_norm: Option<f64>,
    /// See [`loss_scale`](Self::loss_scale()).
    pub loss_scale: Option<LossScale>,
    /// See [`seed`](Self::seed()).
    pub seed: u64,
}

impl Config {
    /// AdamW, with a weight decay of 0.01.
    pub fn adamw(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    /// Adam, with no weight decay. If `weight_decay` is set, it is added to the gradient (L2).
    pub fn adam(lr: f64) -> Self {
        Self::adamw(lr).weight_decay(0.0).decoupled_weight_decay(false)
    }

    /// Clips the global 2-norm of the gradients to `max_norm`, and skips a step whose norm is not
    /// finite. An infinite `max_norm` computes the norm without clipping.
    #[must_use]
    pub fn max_grad_norm(self, max_norm: f64) -> Self {
        Self { max_grad_norm: Some(max_norm), ..self }
    }

    /// Clips the 2-norm of each tensor's gradient to `max_norm`, and skips a tensor whose norm is
    /// not finite. An infinite `max_norm` computes the norms without clipping.
    #[must_use]
    pub fn max_tensor_norm(self, max_norm: f64) -> Self {
        Self { max_tensor_norm: Some(max_norm), ..self }
    }

    /// Declares that the loss is multiplied by `scale`: a number, or a [`LossScaler`].
    #[must_use]
    pub fn loss_scale(self, scale: impl Into<LossScale>) -> Self {
        Self { loss_scale: Some(scale.into()), ..self }
    }

    /// Seeds stochastic rounding. The default is 0, so that replicas stay equal.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Checks that every option is in its range, and that `lr` and `weight_decay` are not negative.
    pub fn validate(&self) -> Result<()> {
        self.group.validate()?;
        for (name, value) in [("lr", self.group.lr), ("weight_decay", self.group.weight_decay)] {
            check_option(value >= 0.0, name, "at least 0", value)?;
        }
        check_max_norm("max_tensor_norm", self.max_tensor_norm)?;
        validate_scaling(self.max_grad_norm, self.loss_scale)
    }
}

/// Validates the optimizer-wide clipping and loss scaling options.
pub(crate) fn validate_scaling(max_grad_norm: Option<f64>, scale: Option<LossScale>) -> Result<()> {
    check_max_norm("max_grad_norm", max_grad_norm)?;
    scale.map_or(Ok(()), |scale| scale.validate())
}

/// Checks that the option `name`, a maximum norm, is positive if it is set.
pub(crate) fn check_max_norm(name: &'static str, max_norm: Option<f64>) -> Result<()> {
    max_norm.map_or(Ok(()), |max_norm| check_option(max_norm > 0.0, name, "above 0", max_norm))
}
