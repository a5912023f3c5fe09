//! Writes a checkpoint, one chunk at a time.

use std::{cmp::Reverse, io, path::Path};

use safetensors::Dtype;

use super::contents::{ArrayId, Contents};
use super::error::FileError;
use super::manifest::{self, Manifest};
use super::stream::{self, CHECKSUM_BYTES, CHECKSUM_KEY, CHUNK_BYTES, Writer};
use crate::error::Result;

/// Writes `contents` and `arrays` to `path`. `read` fills a chunk with an array's bytes at an offset.
pub fn save(
    path: &Path,
    contents: &Contents,
    mut arrays: Vec<ArrayId>,
    read: impl Fn(ArrayId, usize, &mut [u8]) -> Result<()>,
) -> Result<(), FileError> {
    // Widest type first, so that every array is aligned for readers that memory-map the file.
    arrays.sort_by_cached_key(|&array| Reverse(contents.array_spec(array).0.bitsize()));
    let key = |(tensor, field): ArrayId| {
        format!("{}.{}", contents.tensors[tensor].name, field.key_suffix())
    };
    let specs = arrays.iter().map(|&array| (key(array), contents.array_spec(array)));
    let checksum = (CHECKSUM_KEY.into(), (Dtype::U8, vec![CHECKSUM_BYTES]));
    let manifest = serde_json::to_string(&Manifest::from(contents)).map_err(io::Error::from)?;
    let header = stream::build_header((manifest::KEY, manifest), specs.chain([checksum]))?;

    let mut writer = Writer::create(path, &header)?;
    let mut buffer = vec![0; CHUNK_BYTES];
    for array in arrays {
        let bytes = stream::array_bytes(&contents.array_spec(array));
        for offset in (0..bytes).step_by(CHUNK_BYTES) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(bytes - offset)];
            read(array, offset, chunk)?;
            writer.write(chunk)?;
        }
    }
    writer.write_checksum()?;
    Ok(writer.commit()?)
}
