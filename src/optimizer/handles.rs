//! Handles to an optimizer's tensors and groups, and the types that pair a handle with borrowed memory.

use std::fmt;

use crate::memory::{ArrayRef, Storage, StorageMut};

/// A handle to a tensor of an [`Adam`](crate::Adam). [`with`](Self::with) pairs it with its memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Param {
    pub(super) optimizer: u32,
    pub(super) index: u32,
}

/// A handle to a parameter group of an [`Adam`](crate::Adam).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupId {
    pub(super) optimizer: u32,
    pub(super) index: u32,
}

/// A tensor's weights and gradient, borrowed for one step. [`Param::with`] creates one.
#[must_use = "pass it to `Adam::step`"]
pub struct Update<'a>(pub(super) Operands<'a, 'a>);

/// The arrays of one tensor in a step. An accumulated gradient has a shorter lifetime than its weight.
pub(super) struct Operands<'w, 'g> {
    pub param: Param,
    pub weight: ArrayRef<'w>,
    pub grad: ArrayRef<'g>,
    pub copy: Option<ArrayRef<'w>>,
}

/// A tensor's gradient, borrowed for [`Adam::accumulate`](crate::Adam::accumulate).
/// [`Param::grad`] creates one.
#[must_use]
pub struct Grad<'a> {
    pub(super) param: Param,
    pub(super) array: ArrayRef<'a>,
}

/// A tensor's weights, borrowed to be saved or exported. [`Param::weight`] creates one.
#[must_use]
pub struct Weight<'a> {
    pub(super) param: Param,
    pub(super) array: ArrayRef<'a>,
}

/// A tensor's weights, borrowed to be loaded or stepped. [`Param::weight_mut`] creates one.
#[must_use]
pub struct WeightMut<'a> {
    pub(super) param: Param,
    pub(super) array: ArrayRef<'a>,
    pub(super) copy: Option<ArrayRef<'a>>,
}

impl Param {
    /// Pairs this tensor with its weights and its gradient, whose types may differ.
    ///
    /// Both must be on the optimizer's device. In a group with [`Offload::Cpu`](crate::Offload::Cpu),
    /// both may instead be on the host.
    #[inline]
    pub fn with<'a>(
        self,
        weight: &'a mut (impl StorageMut + ?Sized),
        grad: &'a (impl Storage + ?Sized),
    ) -> Update<'a> {
        let (weight, grad) = (weight.as_array_mut().0, grad.as_array_ref());
        Update(Operands { param: self, weight, grad, copy: None })
    }

    /// Pairs this tensor with one micro-batch's gradient.
    #[inline]
    pub fn grad(self, grad: &(impl Storage + ?Sized)) -> Grad<'_> {
        Grad { param: self, array: grad.as_array_ref() }
    }

    /// Pairs this tensor with its weights, for reading.
    #[inline]
    pub fn weight(self, weight: &(impl Storage + ?Sized)) -> Weight<'_> {
        Weight { param: self, array: weight.as_array_ref() }
    }

    /// Pairs this tensor with its weights, for writing.
    #[inline]
    pub fn weight_mut(self, weight: &mut (impl StorageMut + ?Sized)) -> WeightMut<'_> {
        WeightMut { param: self, array: weight.as_array_mut().0, copy: None }
    }
}

impl<'a> Update<'a> {
    /// Also writes the new f32 weights to `copy`, rounded to the nearest f16 or bf16, in the same pass.
    ///
    /// In a group with [`Offload::Cpu`](crate::Offload::Cpu), weights on the host may have their copy
    /// on the GPU. A skipped step leaves `copy` unchanged.
    pub fn copy_to(self, copy: &'a mut (impl StorageMut + ?Sized)) -> Self {
        Self(Operands { copy: Some(copy.as_array_mut().0), ..self.0 })
    }
}

impl<'a> WeightMut<'a> {
    /// Also writes the new f32 weights to `copy`, as [`Update::copy_to`] does.
    #[inline]
    pub fn copy_to(self, copy: &'a mut (impl StorageMut + ?Sized)) -> Self {
        Self { copy: Some(copy.as_array_mut().0), ..self }
    }
}

macro_rules! impl_debug {
    ($($type:ident: $($param:tt).+),*) => {$(
        impl fmt::Debug for $type<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let param = &self.$($param).+;
                f.debug_struct(stringify!($type)).field("param", param).finish_non_exhaustive()
            }
        }
    )*};
}
impl_debug!(Update: 0 .param, Grad: param, Weight: param, WeightMut: param);
