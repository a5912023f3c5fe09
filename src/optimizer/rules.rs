//! Rules that derive a tensor's options from its name and shape.

use std::{fmt, sync::Arc};

use crate::error::{Result, check_option};
use crate::{dtype::DType, options::Group};

/// The properties of a tensor that a rule can inspect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo<'a> {
    /// Its name.
    pub name: &'a str,
    /// The type of its weights.
    pub dtype: DType,
    /// Its dimensions. A tensor that was added with only a length is one-dimensional.
    pub shape: &'a [usize],
}

impl TensorInfo<'_> {
    /// The number of dimensions. Biases and normalization gains have fewer than two.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The first dot-separated part of the name that is a number: 3 for `encoder.layer.3.fc.bias`.
    pub fn layer(&self) -> Option<usize> {
        self.name.split('.').find_map(|part| part.parse().ok())
    }
}

/// The number of elements in `shape`, or `usize::MAX` if that overflows.
pub(crate) fn element_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

type Predicate = dyn Fn(&TensorInfo<'_>) -> bool + Send + Sync;
type Transform = dyn Fn(&TensorInfo<'_>, Group) -> Group + Send + Sync;

/// Determines each tensor's options, for [`Adam::with_rules`](crate::Adam::with_rules).
///
/// A tensor starts with the options of the [`Config`](crate::Config). Every rule that matches it
/// then transforms them, in order. Tensors that end with equal options share a group.
///
/// ```
/// use fused_adam::{Adam, Config, DType, Device, Rules};
///
/// let rules = Rules::new()
///     .when(|tensor| tensor.rank() < 2, |group| group.weight_decay(0.0))
///     .each(|tensor, group| match tensor.layer() {
///         Some(layer) => group.lr(group.lr * 0.5f64.powi(12 - layer as i32)),
///         None => group,
///     });
/// let mut adam = Adam::with_rules(&Device::cpu(), Config::adamw(1.0), rules)?;
/// let bias = adam.add_shaped(adam.default_group(), "blocks.10.bias", DType::F32, &[8])?;
/// let group = adam.group(adam.group_of(bias)?)?;
/// assert_eq!((group.lr, group.weight_decay), (0.25, 0.0));
/// # Ok::<(), fused_adam::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Rules(Vec<(Arc<Predicate>, Arc<Transform>)>);

impl Rules {
    /// No rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a rule for the tensors that `predicate` accepts. It is not an error if there are none.
    pub fn when(
        mut self,
        predicate: impl Fn(&TensorInfo<'_>) -> bool + Send + Sync + 'static,
        transform: impl Fn(Group) -> Group + Send + Sync + 'static,
    ) -> Self {
        self.0.push((Arc::new(predicate), Arc::new(move |_, group| transform(group))));
        self
    }

    /// Adds a rule for every tensor, whose `transform` also receives the tensor.
    pub fn each(
        mut self,
        transform: impl Fn(&TensorInfo<'_>, Group) -> Group + Send + Sync + 'static,
    ) -> Self {
        self.0.push((Arc::new(|_| true), Arc::new(transform)));
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The predicate of each rule.
    pub(crate) fn predicates(&self) -> impl Iterator<Item = &Predicate> {
        self.0.iter().map(|(predicate, _)| &**predicate)
    }

    /// Returns the options of `tensor`, starting from `base`.
    pub(crate) fn apply(&self, tensor: &TensorInfo<'_>, base: Group) -> Result<Group> {
        let apply_to = |start: Group| {
            let matching = self.0.iter().filter(|(predicate, _)| predicate(tensor));
            matching.fold(start, |group, (_, transform)| transform(tensor, group))
        };
        // Scaling an `lr` of 0 gives 0, which would lose the lr ratio that a schedule needs.
        let keeps_ratio = base.lr != 0.0 || apply_to(base.lr(1.0)).lr == 1.0;
        let expected = "above 0 in the `Config` of an optimizer whose rules change it";
        check_option(keeps_ratio, "lr", expected, base.lr)?;
        Ok(apply_to(base))
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules").field("len", &self.0.len()).finish()
    }
}
