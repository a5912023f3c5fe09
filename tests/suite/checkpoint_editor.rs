//! Edits a checkpoint independently of the crate's writer, and recomputes its checksum.

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

pub struct Checkpoint {
    pub manifest: Value,
    /// The name, dtype, shape and data of each array except the checksum.
    pub arrays: Vec<(String, Dtype, Vec<usize>, Vec<u8>)>,
}

impl Checkpoint {
    pub fn parse(bytes: &[u8]) -> Self {
        let header = SafeTensors::read_metadata(bytes).unwrap().1;
        let manifest = serde_json::from_str(&header.metadata().as_ref().unwrap()["fused_adam"]);
        let mut arrays = SafeTensors::deserialize(bytes).unwrap().tensors();
        arrays.retain(|(name, _)| name != "checksum");
        arrays.sort_by(|a, b| a.0.cmp(&b.0));
        let arrays = arrays
            .into_iter()
            .map(|(name, a)| (name, a.dtype(), a.shape().into(), a.data().into()));
        Self { manifest: manifest.unwrap(), arrays: arrays.collect() }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut header = json!({"__metadata__": {"fused_adam": self.manifest.to_string()}});
        let mut data = Vec::new();
        let checksum = ("checksum".into(), Dtype::U8, vec![8], vec![0; 8]);
        for (name, dtype, shape, bytes) in self.arrays.iter().chain([&checksum]) {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            data.extend_from_slice(bytes);
        }
        let header = header.to_string();
        update_checksum([&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat())
    }
}

/// Recomputes the checksum in the last 8 bytes.
pub fn update_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    let checksum_offset = bytes.len() - 8;
    let checksum = xxhash_rust::xxh3::xxh3_64(&bytes[..checksum_offset]);
    bytes[checksum_offset..].copy_from_slice(&checksum.to_le_bytes());
    bytes
}
