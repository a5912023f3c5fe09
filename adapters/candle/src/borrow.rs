//! Locks the storage of tensors and borrows their elements for the duration of a callback.

use std::time::Duration;

use candle_core::{StorageMutRef, StorageRef, Tensor};
use fused_adam::{Weight, WeightMut};

use crate::elements::{Elements, ElementsMut, dispatch};
use crate::error::Result;
use crate::variables::{Variable, Variables};

/// The elements of a variable's weight and of its optional 16-bit copy.
pub type VariableMut<'a> = (ElementsMut<'a>, Option<ElementsMut<'a>>);

/// Calls `callback` with the elements of `tensors`, which must be contiguous.
pub fn with_tensors<'t, T>(
    tensors: impl Iterator<Item = &'t Tensor>,
    callback: impl FnOnce(&[Elements<'_>]) -> Result<T>,
) -> Result<T> {
    let guards: Vec<_> = tensors.map(Tensor::storage_and_layout).collect();
    let borrowed = guards.iter().map(|(storage, layout)| Elements::new(storage, layout));
    callback(&borrowed.collect::<Result<Vec<_>, _>>()?)
}

/// Calls `callback` with the mutable elements of `variables` and their copies.
pub fn with_variables_mut<'v, T>(
    variables: impl Iterator<Item = &'v Variable> + Clone,
    callback: impl FnOnce(&mut [VariableMut<'_>]) -> Result<T>,
) -> Result<T> {
    let tensors: Vec<_> = variables.clone().flat_map(Variable::tensors).collect();
    let mut guards = acquire_write_locks(&tensors);
    let mut locked = guards.iter_mut().zip(&tensors);
    let mut borrow_next = || {
        let (storage, tensor) = locked.next().expect("each weight and copy was locked");
        ElementsMut::new(storage, tensor.layout())
    };
    let mut borrowed = Vec::with_capacity(tensors.len());
    for Variable { copy, .. } in variables {
        borrowed.push((borrow_next()?, copy.is_some().then(&mut borrow_next).transpose()?));
    }
    callback(&mut borrowed)
}

/// Calls `callback` with a [`Weight`] for each of `variables`.
pub fn with_weights<T>(
    variables: &Variables,
    callback: impl FnOnce(Vec<Weight<'_>>) -> fused_adam::Result<T>,
) -> Result<T> {
    with_tensors(variables.iter().map(|variable| &*variable.weight), |borrowed| {
        let pairs = variables.iter().zip(borrowed);
        let weights = pairs.map(|(variable, w)| dispatch!(&w => variable.param.weight(w)));
        Ok(callback(weights.collect())?)
    })
}

/// Calls `callback` with a [`WeightMut`] for each of `variables`, including its copy.
pub fn with_weights_mut<'v, T>(
    variables: impl Iterator<Item = &'v Variable> + Clone,
    callback: impl FnOnce(Vec<WeightMut<'_>>) -> fused_adam::Result<T>,
) -> Result<T> {
    with_variables_mut(variables.clone(), |borrowed| {
        let weights = variables.zip(borrowed).map(|(variable, (weight, copy))| {
            let weight = dispatch!(&mut weight => variable.param.weight_mut(weight));
            match copy {
                Some(copy) => dispatch!(&mut copy => weight.copy_to(copy)),
                None => weight,
            }
        });
        Ok(callback(weights.collect())?)
    })
}

/// Returns a write guard for each of `tensors`, in order. They must not share storage, and the calling
/// thread must hold none of their locks.
///
/// An operator on another thread may acquire the same locks in a different order. To avoid a deadlock,
/// if a lock is not acquired within `timeout`, this releases all locks, doubles `timeout` and retries.
pub fn acquire_write_locks<'a>(tensors: &[&'a Tensor]) -> Vec<StorageMutRef<'a>> {
    // candle exposes only read guards, but a guard gives access to its `RwLock`.
    let get_lock = |tensor: &&'a Tensor| StorageRef::rwlock(&tensor.storage_and_layout().0);
    let locks: Vec<_> = tensors.iter().map(get_lock).collect();
    let mut timeout = Duration::from_millis(1);
    loop {
        let mut guards = Vec::with_capacity(locks.len());
        guards.extend(locks.iter().map_while(|lock| lock.try_write_for(timeout)));
        if guards.len() == locks.len() {
            return guards;
        }
        timeout *= 2;
    }
}
