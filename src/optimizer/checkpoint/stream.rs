//! Streaming I/O of a safetensors file. In a checkpoint, the last array is the checksum of all the
//! bytes before it.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::{collections::HashMap, fs::File, path::Path};

use safetensors::Dtype;
use safetensors::tensor::{Metadata as Header, TensorInfo};
use xxhash_rust::xxh3::Xxh3Default;

use super::atomic_file::{AtomicFile, check_regular};
use super::error::{FileError, corrupt};
use crate::memory;

pub const CHECKSUM_KEY: &str = "checksum";
pub const CHECKSUM_BYTES: usize = size_of::<u64>();

/// The I/O unit. A chunk stays in cache across the copy, the hash and the system call.
pub const CHUNK_BYTES: usize = 1 << 19;

/// The largest header that is read from a file with a wrong checksum.
const MAX_UNTRUSTED_HEADER_BYTES: u64 = 16 << 20;

/// The type and shape of an array.
type ArraySpec = (Dtype, Vec<usize>);

/// The size of an array in bytes.
pub fn array_bytes((dtype, shape): &ArraySpec) -> usize {
    shape.iter().product::<usize>() * (dtype.bitsize() / 8)
}

/// Builds a header with one metadata entry, and with `arrays` in their given order.
pub fn build_header(
    (key, value): (&str, String),
    arrays: impl Iterator<Item = (String, ArraySpec)>,
) -> io::Result<Header> {
    let mut end = 0;
    let arrays = arrays.map(|(name, spec)| {
        let start = end;
        end += array_bytes(&spec);
        (name, TensorInfo { dtype: spec.0, shape: spec.1, data_offsets: (start, end) })
    });
    Header::new(Some(HashMap::from([(key.into(), value)])), arrays.collect())
        .map_err(io::Error::other)
}

pub struct Writer {
    file: BufWriter<AtomicFile>,
    hash: Xxh3Default,
}

impl Writer {
    /// `path` is unchanged until [`commit`](Self::commit).
    pub fn create(path: &Path, header: &Header) -> io::Result<Self> {
        let file = BufWriter::with_capacity(CHUNK_BYTES, AtomicFile::new(path)?);
        let mut writer = Self { file, hash: Xxh3Default::new() };
        let mut json = serde_json::to_vec(header)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        writer.write(&(json.len() as u64).to_le_bytes())?;
        writer.write(&json)?;
        Ok(writer)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.file.write_all(bytes)
    }

    pub fn write_checksum(&mut self) -> io::Result<()> {
        self.file.write_all(&self.hash.digest().to_le_bytes())
    }

    pub fn commit(self) -> io::Result<()> {
        self.file.into_inner()?.commit()
    }
}

pub struct Reader {
    file: BufReader<File>,
    hash: Xxh3Default,
    /// The bytes between the current position and the checksum.
    pub remaining_bytes: u64,
    checksum_bytes: u64,
    /// The file offset of the first array, once the header has been read.
    data_offset: u64,
}

impl Reader {
    pub fn open(path: &Path, checksum_bytes: usize) -> Result<Self, FileError> {
        // Opening a FIFO would block until it has a writer.
        check_regular(&path.metadata()?)?;
        let file = BufReader::with_capacity(CHUNK_BYTES, File::open(path)?);
        let (hash, checksum_bytes) = (Xxh3Default::new(), checksum_bytes as u64);
        let mut reader = Self { file, hash, remaining_bytes: 0, checksum_bytes, data_offset: 0 };
        reader.rewind()?;
        Ok(reader)
    }

    pub fn rewind(&mut self) -> Result<(), FileError> {
        self.file.rewind()?;
        self.hash.reset();
        self.remaining_bytes =
            self.file.get_ref().metadata()?.len().saturating_sub(self.checksum_bytes);
        Ok(())
    }

    pub fn read(&mut self, bytes: &mut [u8]) -> Result<(), FileError> {
        self.remaining_bytes =
            self.remaining_bytes.checked_sub(bytes.len() as u64).ok_or_else(truncated_error)?;
        self.file.read_exact(bytes)?;
        self.hash.update(bytes);
        Ok(())
    }

    /// Reads the header, at the start of the file. Unless `is_trusted`, its size is limited.
    pub fn read_header(&mut self, is_trusted: bool) -> Result<Header, FileError> {
        let mut length = [0; 8];
        self.read(&mut length)?;
        let length = u64::from_le_bytes(length);
        // In another file format, such as PyTorch's zip, `length` is meaningless.
        let first = self.file.fill_buf()?.first();
        if first.is_some_and(|&byte| byte != b'{' && !byte.is_ascii_whitespace()) {
            return Err(corrupt("the file has no safetensors header"));
        }
        if length > self.remaining_bytes {
            return Err(truncated_error());
        }
        if length > MAX_UNTRUSTED_HEADER_BYTES && !is_trusted {
            return Err(checksum_error());
        }
        let mut json = memory::allocate_zeroed(length as usize)?;
        self.read(&mut json)?;
        self.data_offset = size_of::<u64>() as u64 + length;
        serde_json::from_slice(&json).map_err(|error| corrupt(format!("invalid header: {error}")))
    }

    /// Reads one array by its offsets in the header. Rewind before the next sequential read.
    pub fn read_array(&mut self, (start, end): (usize, usize)) -> Result<Vec<u8>, FileError> {
        let mut bytes = memory::allocate_zeroed(end - start)?;
        self.file.seek(SeekFrom::Start(self.data_offset + start as u64))?;
        // Bypass the buffer, which would read far past a small array.
        self.file.get_mut().read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Rewinds, and then reads up to the first array.
    pub fn rewind_to_arrays(&mut self) -> Result<(), FileError> {
        self.rewind()?;
        self.skip(self.data_offset)
    }

    fn skip(&mut self, bytes: u64) -> Result<(), FileError> {
        let mut chunk = vec![0; bytes.min(CHUNK_BYTES as u64) as usize];
        let mut offsets = (0..bytes).step_by(CHUNK_BYTES);
        offsets.try_for_each(|offset| {
            self.read(&mut chunk[..(bytes - offset).min(CHUNK_BYTES as u64) as usize])
        })
    }

    /// Reads to the end, and returns whether the checksum matches.
    pub fn verify_checksum(&mut self) -> Result<bool, FileError> {
        self.skip(self.remaining_bytes)?;
        let mut checksum = Vec::new();
        (&mut self.file).take(CHECKSUM_BYTES as u64).read_to_end(&mut checksum)?;
        Ok(checksum == self.hash.digest().to_le_bytes())
    }
}

pub fn truncated_error() -> FileError {
    corrupt("the file is shorter than its header declares")
}

pub fn checksum_error() -> FileError {
    corrupt("checksum mismatch")
}
