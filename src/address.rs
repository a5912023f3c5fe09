//! The address type that all layers share.

/// An address in host or GPU memory. Convert a pointer with `expose_provenance` or `as`.
pub type Address = usize;
