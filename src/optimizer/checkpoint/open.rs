//! Reads a checkpoint twice: once to validate it, and once to restore it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata as Header;

use super::contents::{ArrayId, Contents, Field};
use super::error::{FileError, conversion_error, corrupt};
use super::manifest;
use super::stream::{
    CHECKSUM_BYTES, CHECKSUM_KEY, CHUNK_BYTES, Reader, checksum_error, truncated_error,
};
use crate::error::{Error, Result};
use crate::options::Offload;
use crate::state::{Layout, Slot};

/// An array's start and end offsets, relative to the end of the header.
type Offsets = (usize, usize);

/// An open checkpoint whose checksum matches and whose arrays agree with its manifest.
pub struct Checkpoint {
    pub contents: Contents,
    /// The saved state fields of each tensor.
    pub layouts: Vec<Layout>,
    arrays: HashMap<ArrayId, Offsets>,
    /// [`stream`](Self::stream) takes it.
    reader: Option<Reader>,
    path: PathBuf,
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self> {
        Self::validate(path).map_err(|error| error.with_path(path))
    }

    pub fn contains(&self, array: ArrayId) -> bool {
        self.arrays.contains_key(&array)
    }

    /// Reads an entire array, if the file has it.
    pub fn read(&mut self, array: ArrayId) -> Result<Option<Vec<u8>>> {
        let source = self.reader.as_mut().zip(self.arrays.get(&array));
        let bytes = source.map(|(reader, &offsets)| reader.read_array(offsets));
        bytes.transpose().map_err(|error| error.with_path(&self.path))
    }

    /// Calls `consume` with every chunk of every array and its offset in the array. Then verifies
    /// the checksum again, in case the file changed after it was opened.
    pub fn stream(
        &mut self,
        consume: impl FnMut(&Self, ArrayId, usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let reader = self.reader.take().expect("`stream` is called once");
        self.read_all(reader, consume).map_err(|error| error.with_path(&self.path))
    }

    /// The error for a tensor whose values the optimizer's format or type cannot represent.
    pub fn conversion_error(&self, tensor: usize, cause: Error) -> Error {
        conversion_error(&self.path, &self.contents.tensors[tensor].name, cause)
    }

    fn validate(path: &Path) -> Result<Self, FileError> {
        let mut reader = Reader::open(path, CHECKSUM_BYTES)?;
        let is_intact = reader.verify_checksum()?;
        reader.rewind()?;
        // A checksum mismatch is reported last, since the header may reveal a more specific cause.
        let header = reader.read_header(is_intact)?;
        let json = header.metadata().as_ref().and_then(|metadata| metadata.get(manifest::KEY));
        let json = json.ok_or_else(|| corrupt("the safetensors file has no optimizer manifest"))?;
        manifest::check_version(json)?;
        match (header.data_len() as u64).checked_sub(reader.remaining_bytes) {
            Some(excess) if excess > CHECKSUM_BYTES as u64 => return Err(truncated_error()),
            Some(excess) if excess == CHECKSUM_BYTES as u64 && is_intact => {}
            _ => return Err(checksum_error()),
        }

        let contents = manifest::parse(json)?;
        let arrays = identify_arrays(&contents, &header)?;
        let layouts = derive_layouts(&contents, &arrays)?;
        Ok(Self { contents, layouts, arrays, reader: Some(reader), path: path.into() })
    }

    fn read_all(
        &self,
        mut reader: Reader,
        mut consume: impl FnMut(&Self, ArrayId, usize, &[u8]) -> Result<()>,
    ) -> Result<(), FileError> {
        let mut arrays: Vec<_> = self.arrays.iter().collect();
        arrays.sort_by_key(|&(_, offsets)| offsets);
        reader.rewind_to_arrays()?;
        let mut buffer = vec![0; CHUNK_BYTES];
        for (&array, (start, end)) in arrays {
            for offset in (0..end - start).step_by(CHUNK_BYTES) {
                let chunk = &mut buffer[..CHUNK_BYTES.min(end - start - offset)];
                reader.read(chunk)?;
                consume(self, array, offset, chunk)?;
            }
        }
        reader.verify_checksum()?.ok_or_else(|| corrupt("the file changed during the load"))
    }
}

/// Maps each array to its offsets. Each must have the type and shape that the manifest implies.
fn identify_arrays(
    contents: &Contents,
    header: &Header,
) -> Result<HashMap<ArrayId, Offsets>, FileError> {
    let index_by_name: HashMap<_, _> =
        contents.tensors.iter().map(|tensor| &*tensor.name).zip(0..).collect();
    if index_by_name.len() != contents.tensors.len() {
        return Err(corrupt("two tensors have the same name"));
    }
    let identify = |key: &str| {
        let (name, suffix) = key.rsplit_once('.')?;
        let mut fields = Slot::ALL.into_iter().map(Field::State).chain([Field::Weights]);
        let array = (*index_by_name.get(name)?, fields.find(|field| field.key_suffix() == suffix)?);
        let (info, (dtype, shape)) = (header.info(key)?, contents.array_spec(array));
        (info.dtype == dtype && info.shape == shape).then_some((array, info.data_offsets))
    };
    let keys = header.offset_keys();
    let is_checksum = |key: &str| {
        let bytes = header.info(key).map(|info| info.data_offsets.1 - info.data_offsets.0);
        key == CHECKSUM_KEY && bytes == Some(CHECKSUM_BYTES)
    };
    let Some((_, keys)) = keys.split_last().filter(|(last, _)| is_checksum(last)) else {
        return Err(corrupt("the last array is not the checksum"));
    };
    let unexpected = |key| corrupt(format!("the array `{key}` matches no tensor in the manifest"));
    keys.iter().map(|key| identify(key).ok_or_else(|| unexpected(key))).collect()
}

/// Derives each tensor's layout, and checks that its state is complete, absent, or only a remainder.
fn derive_layouts(
    contents: &Contents,
    arrays: &HashMap<ArrayId, Offsets>,
) -> Result<Vec<Layout>, FileError> {
    let Contents { tensors, settings, .. } = contents;
    let mut layouts: Vec<_> =
        tensors.iter().map(|tensor| Layout::empty(tensor.len, Offload::None)).collect();
    for &(index, field) in arrays.keys() {
        let Field::State(slot) = field else { continue };
        let moments = settings.groups[tensors[index].group].moments;
        layouts[index].set(slot, Some(slot.format(moments, tensors[index].dtype)));
    }
    for (tensor, saved) in tensors.iter().zip(&layouts) {
        let group_layout = Layout::of(&settings.groups[tensor.group], tensor.dtype, tensor.len);
        // A remainder may be saved alone. Any other field requires all mandatory fields.
        let is_implied =
            |slot| saved.slots().any(|(other, _)| other == slot || other != Slot::Remainder);
        let is_required = |slot: Slot| match slot.option() {
            None => group_layout.format(slot).is_some() && is_implied(slot),
            option => saved.slots().any(|(other, _)| other.option() == option),
        };
        if let Some(slot) =
            Slot::ALL.into_iter().find(|&slot| is_required(slot) != saved.format(slot).is_some())
        {
            let (name, array) = (&tensor.name, slot.name());
            return Err(corrupt(match is_required(slot) {
                true => format!("the state of `{name}` is incomplete: `{array}` is missing"),
                false => format!("`{name}` has a `{array}`, which its options do not use"),
            }));
        }
    }
    Ok(layouts)
}
