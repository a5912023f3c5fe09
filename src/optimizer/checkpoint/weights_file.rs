//! Safetensors files that hold only weights, with no manifest and no checksum.

use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata as Header, TensorInfo};

use super::contents::{Metadata, to_file_dtype};
use super::error::{FileError, conversion_error, corrupt};
use super::manifest;
use super::stream::{self, Reader, Writer, truncated_error};
use crate::error::{CheckpointProblem, Error, Result};
use crate::{dtype::DType, state::codec};

/// Writes f32 tensors. Each is a name, a shape and a function that produces its values on demand.
pub fn write_weights(
    path: &Path,
    tensors: Vec<(&str, &[usize], impl FnOnce() -> Result<Vec<f32>>)>,
) -> Result<(), FileError> {
    let specs = tensors.iter().map(|&(name, shape, _)| (name.into(), (Dtype::F32, shape.into())));
    // Hugging Face's loaders look for this entry.
    let mut writer = Writer::create(path, &stream::build_header(("format", "pt".into()), specs)?)?;
    for (_, _, values) in tensors {
        writer.write(bytemuck::cast_slice(&values()?))?;
    }
    Ok(writer.commit()?)
}

/// An open file whose length matches its header.
pub struct WeightsFile {
    header: Header,
    /// The tensors' names, in the file's order.
    names: Vec<String>,
    reader: Reader,
    path: PathBuf,
}

impl WeightsFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::validate(path).map_err(|error| error.with_path(path))
    }

    /// Each tensor's name, length and shape.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, usize, Option<&[usize]>)> {
        self.names.iter().enumerate().map(|(index, name)| {
            let shape = &self.info(index).shape[..];
            (name.as_str(), shape.iter().product(), Some(shape))
        })
    }

    pub fn metadata(&self) -> Metadata {
        self.header.metadata().clone().into_iter().flatten().collect()
    }

    /// The type of tensor `index`. It is an error unless that is a supported weight type.
    pub fn dtype(&self, index: usize) -> Result<DType> {
        let actual = self.info(index).dtype;
        let supported = DType::ALL.into_iter().find(|&dtype| to_file_dtype(dtype) == actual);
        supported.ok_or_else(|| {
            self.conversion_error(index, format!("the type is {actual}, not F32, F16 or BF16"))
        })
    }

    pub fn read_values(&mut self, index: usize) -> Result<Vec<f32>> {
        let bytes = self.reader.read_array(self.info(index).data_offsets);
        codec::join(self.dtype(index)?, &bytes.map_err(|error| error.with_path(&self.path))?, None)
    }

    pub fn conversion_error(&self, index: usize, cause: impl std::fmt::Display) -> Error {
        conversion_error(&self.path, &self.names[index], cause)
    }

    fn info(&self, index: usize) -> &TensorInfo {
        self.header.info(&self.names[index]).expect("`names` comes from the header")
    }

    fn validate(path: &Path) -> Result<Self, FileError> {
        let mut reader = Reader::open(path, 0)?;
        let header = reader.read_header(true)?;
        if header.metadata().as_ref().is_some_and(|metadata| metadata.contains_key(manifest::KEY)) {
            let cause = "the file is an optimizer checkpoint, which `load_model` reads".into();
            return Err(FileError::Checkpoint(CheckpointProblem::Mismatch(cause)));
        }
        match reader.remaining_bytes.checked_sub(header.data_len() as u64) {
            Some(0) => Ok(Self { names: header.offset_keys(), header, reader, path: path.into() }),
            Some(_) => Err(corrupt("the file is longer than its header declares")),
            None => Err(truncated_error()),
        }
    }
}
