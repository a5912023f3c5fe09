//! The SIMD backends, and run-time dispatch to them. A new one needs a file, and an entry in each list
//! here.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod kernel;
#[cfg(target_arch = "aarch64")]
mod neon;

use std::{env, fmt, str::FromStr};

pub(crate) use self::kernel::Kernel;
use crate::error::{Error, Result};
use crate::math::scalar::Scalar;

/// An instruction set of the CPU backend. All give bitwise identical results.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Simd {
    /// x86-64 with AVX-512 F, BW, DQ and VL.
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// Any CPU.
    Scalar,
}

impl Simd {
    /// Every instruction set, fastest first.
    pub const ALL: &[Self] = &[Self::Avx512, Self::Avx2, Self::Neon, Self::Scalar];

    /// The one that the environment variable `FUSED_ADAM_SIMD` names (`avx512`, `avx2`, `neon` or
    /// `scalar`), or else the fastest that this CPU supports.
    pub fn detect() -> Result<Self> {
        match env::var_os("FUSED_ADAM_SIMD").filter(|name| !name.is_empty()) {
            Some(name) => name.to_string_lossy().parse(),
            None => Ok(*Self::ALL.iter().find(|s| s.is_available()).unwrap_or(&Self::Scalar)),
        }
    }

    /// Whether this CPU supports it.
    pub fn is_available(self) -> bool {
        Isa::new(self).is_ok()
    }

    fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Scalar => "scalar",
        }
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Simd {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let normalize = |name: &str| name.trim().replace('-', "").to_ascii_lowercase();
        let simd = Self::ALL.iter().find(|simd| normalize(simd.name()) == normalize(name));
        simd.copied().ok_or_else(|| {
            let (expected, value) = ("avx512, avx2, neon or scalar", format!("{name:?}"));
            Error::InvalidOption { name: "FUSED_ADAM_SIMD", expected, value }
        })
    }
}

/// A SIMD backend that this CPU supports.
#[derive(Clone, Copy)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Scalar,
}

impl Isa {
    pub fn new(simd: Simd) -> Result<Self> {
        let isa = match simd {
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512 => avx512::Avx512::new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2 => avx2::Avx2::new().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Simd::Neon => neon::Neon::new().map(Self::Neon),
            Simd::Scalar => Some(Self::Scalar),
            _ => None,
        };
        isa.ok_or_else(|| Error::Unavailable {
            backend: simd.name(),
            reason: "this CPU does not support it; unset FUSED_ADAM_SIMD to autodetect".into(),
        })
    }

    #[inline]
    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(token) => token.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(token) => token.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(token) => token.run(kernel),
            Self::Scalar => run_scalar(kernel),
        }
    }
}

/// Not inlined, so that callers do not each contain a copy of each kernel.
#[inline(never)]
fn run_scalar<K: Kernel>(kernel: K) -> K::Output {
    kernel.run(Scalar)
}
