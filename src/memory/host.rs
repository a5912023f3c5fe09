//! Fallible allocation of zero-initialized host memory.

use std::io;

use crate::address::Address;
use crate::error::{Error, Result};

/// The alignment of state arrays in bytes: a GPU cache line.
pub const ALIGNMENT: usize = 128;

/// Allocates `len` zeros. Unlike `vec!`, it returns an error if allocation fails.
pub fn allocate_zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let (bytes, cause) = (len.saturating_mul(size_of::<T>()), io::ErrorKind::OutOfMemory);
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory { bytes, cause: cause.into() })
}

/// Zero-initialized host memory at a fixed address, aligned to [`ALIGNMENT`].
pub struct Pages {
    /// The OS zeroes each page on first touch, on the NUMA node of the thread that touches it.
    #[cfg(any(unix, windows))]
    _memory: memmap2::MmapRaw,
    /// WebAssembly has no `mmap`.
    #[cfg(not(any(unix, windows)))]
    _memory: Vec<u8>,
    pub address: Address,
}

impl Pages {
    #[cfg(any(unix, windows))]
    pub fn zeros(bytes: usize) -> Result<Self> {
        let map = memmap2::MmapMut::map_anon(bytes)
            .map_err(|cause| Error::OutOfMemory { bytes, cause })?;
        // Page faults dominate the first step. If the hint fails, only speed is affected.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let map = memmap2::MmapRaw::from(map);
        Ok(Self { address: map.as_mut_ptr().expose_provenance(), _memory: map })
    }

    #[cfg(not(any(unix, windows)))]
    pub fn zeros(bytes: usize) -> Result<Self> {
        let mut memory: Vec<u8> = allocate_zeroed(bytes.saturating_add(ALIGNMENT))?;
        let address = memory.as_mut_ptr().expose_provenance().next_multiple_of(ALIGNMENT);
        Ok(Self { _memory: memory, address })
    }
}
