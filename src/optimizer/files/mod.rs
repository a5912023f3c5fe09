//! `Adam`'s methods that save, load and export. [`checkpoint`](super::checkpoint) has the formats.

mod load;
mod matching;
mod save;
mod weights;

pub use self::matching::{LoadOptions, Loaded};
