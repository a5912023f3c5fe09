//! Converts the addresses in a plan to pointers and slices.

use std::{ptr, slice};

use crate::{dtype::DType, math::weights::Values};

#[inline(always)]
pub fn to_ptr<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// # Safety
///
/// Unless `len` is 0, `address` must point to `len` values that nothing else accesses during `'a`.
pub unsafe fn to_slice<'a, T>(address: u64, len: u32) -> &'a mut [T] {
    match len {
        0 => &mut [],
        // SAFETY: the caller guarantees that the values are valid and not aliased.
        _ => unsafe { slice::from_raw_parts_mut(to_ptr(address), len as usize) },
    }
}

/// Returns a pointer to block `index` of `array`, for blocks of `N` elements.
#[inline(always)]
pub fn locate_block<T, const N: usize>(array: u64, index: usize) -> *mut [T; N] {
    to_ptr::<[T; N]>(array).wrapping_add(index)
}

/// # Safety
///
/// Block `i` of `array` must hold `N` initialized values of `dtype`, which nothing writes during `'a`.
#[inline(always)]
pub unsafe fn get_values<'a, const N: usize>(array: u64, dtype: DType, i: usize) -> Values<'a, N> {
    // SAFETY: the caller guarantees that the block is readable.
    unsafe {
        match dtype {
            DType::F32 => Values::F32(&*locate_block(array, i)),
            DType::F16 => Values::F16(&*locate_block(array, i)),
            DType::Bf16 => Values::Bf16(&*locate_block(array, i)),
        }
    }
}
