//! The kernel trait, and the macros that implement a SIMD backend.

use crate::math::simd::SimdBackend;

/// A loop that is generic over the SIMD backend. `run` must be `inline(always)`, to inherit the
/// backend's target features.
pub(crate) trait Kernel {
    type Output;
    fn run<S: SimdBackend>(self, simd: S) -> Self::Output;
}

/// Declares a token type, whose values prove that the CPU has the target features. Its `run` is the
/// only function that enables them for a kernel.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! feature_token {
    ($name:ident, $is_detected:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn new() -> Option<Self> {
                ($(std::arch::$is_detected!($feature))&&*).then_some(Self(()))
            }

            #[inline]
            pub fn run<K: super::kernel::Kernel>(self, kernel: K) -> K::Output {
                $(#[target_feature(enable = $feature)])*
                fn with_features<K: super::kernel::Kernel>(simd: $name, kernel: K) -> K::Output {
                    kernel.run(simd)
                }
                // SAFETY: `new`, the only constructor, has detected these features.
                unsafe { with_features(self, kernel) }
            }
        }
    };
}

/// Expands each `name(arguments) -> Output = body;` to a method of [`SimdBackend`].
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: `self` proves that the CPU has the instruction set. Each load and store
            // bounds-checks its slice first, and requires no alignment.
            unsafe { $body }
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use {feature_token, intrinsics};
