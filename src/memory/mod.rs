//! Host and GPU memory: allocation, borrowed arrays, and copies to and from the host.

mod arena;
mod buffer;
mod copy;
mod gpu_array;
mod host;
mod raw;
mod storage;
mod view;

pub use self::arena::{Arena, MIN_CHUNK_BYTES, MemoryKind, Snapshot};
pub use self::buffer::Buffer;
pub use self::copy::{read, write};
pub use self::host::{ALIGNMENT, allocate_zeroed};
pub use self::raw::{Raw, Untyped};
pub use self::storage::{ArrayRef, Storage, StorageMut};
pub use self::view::{View, ViewMut};
