//! Converts between `f32` values and stored state in host memory.

use bytemuck::{cast_slice, cast_slice_mut, must_cast_mut, zeroed};
use half::{bf16, f16};

use super::{Format, Slot};
use crate::dtype::{DType, Moments};
use crate::error::{Error, Result, check_length, check_option};
use crate::math::{
    BLOCK,
    moments::{MomentBlock, MomentFormat, with_format},
    scalar::Scalar,
    simd::{F32Vector, Operand, Pair, U32Vector},
    weights::Weights,
};

impl Format {
    /// Decodes the `len` values of `stored`. It is an error for a count, and for a remainder, which
    /// [`join`] decodes.
    pub fn decode(self, stored: &[u8], len: usize) -> Result<Vec<f32>> {
        let moments = self.to_moments()?;
        check_length("stored moment", moments.bytes(len), stored.len()).map_err(Error::Argument)?;
        Ok(with_format!(moments, F => decode_as::<F>(self != Self::UnsignedInt8, stored, len)))
    }

    /// Encodes `values`, rounding to nearest. They must all be finite.
    pub fn encode(self, values: &[f32]) -> Result<Vec<u8>> {
        let moments = self.to_moments()?;
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            check_option(false, "a moment", "finite", value)?;
        }
        let mut stored = vec![0; moments.bytes(values.len())];
        with_format!(moments, F => encode_as::<F>(self != Self::UnsignedInt8, values, &mut stored));
        Ok(stored)
    }

    fn to_moments(self) -> Result<Moments> {
        match self {
            Self::F32 => Ok(Moments::F32),
            Self::Bf16 => Ok(Moments::Bf16),
            Self::SignedInt8 | Self::UnsignedInt8 => Ok(Moments::Int8),
            Self::Count | Self::Bf16Remainder | Self::F16Remainder => {
                let (name, expected) = ("the format", "F32, Bf16, SignedInt8 or UnsignedInt8");
                Err(Error::InvalidOption { name, expected, value: format!("{self:?}") })
            }
        }
    }
}

impl Slot {
    /// Encodes `values` as this moment, in the format `moments`. Rejects a negative second moment.
    pub(crate) fn encode(self, moments: Moments, values: &[f32]) -> Result<Vec<u8>> {
        let negative = values.iter().find(|&&value| self != Self::ExpAvg && value < 0.0);
        negative.map_or(Ok(()), |value| check_option(false, self.name(), "at least 0", value))?;
        self.format(moments, DType::F32).encode(values)
    }
}

/// Reconstructs f32 master weights from the bytes of `weight` and of its optional `remainder`.
pub fn join(dtype: DType, weight: &[u8], remainder: Option<&[u8]>) -> Result<Vec<f32>> {
    let len = weight.len() / dtype.size();
    check_length("weight", len * dtype.size(), weight.len()).map_err(Error::Argument)?;
    if let Some(remainder) = remainder {
        check_length("remainder", len * 2, remainder.len()).map_err(Error::Argument)?;
    }
    if dtype == DType::F32 {
        return Ok(bytemuck::pod_collect_to_vec(weight));
    }
    let mut values = Vec::with_capacity(len.next_multiple_of(BLOCK));
    for index in 0..len.div_ceil(BLOCK) {
        let mut low = remainder.map(|bytes| copy_block(bytes, index));
        let mut high = copy_block(weight, index);
        let block = match dtype {
            DType::F16 => Weights::F16(&mut high, low.as_mut()),
            _ => Weights::Bf16(&mut high, low.as_mut()),
        };
        values.extend(iter_values(|offset| block.load(Scalar, offset)));
    }
    values.truncate(len);
    Ok(values)
}

/// Splits `values` into the bytes of a `dtype` weight and of its remainder: the inverse of [`join`].
///
/// A 16-bit weight is rounded to nearest. With the remainder, bf16 preserves every bit, and f16
/// every bit worth at least 2^-39. An f32 weight has no remainder. A finite value that overflows
/// `dtype` is an error.
pub fn split(dtype: DType, values: &[f32]) -> Result<(Vec<u8>, Vec<u8>)> {
    if dtype == DType::F32 {
        return Ok((cast_slice(values).to_vec(), Vec::new()));
    }
    let (mut weight, mut remainder) = (Vec::with_capacity(values.len() * dtype.size()), Vec::new());
    let expected =
        if dtype == DType::F16 { "within the range of f16" } else { "within the range of bf16" };
    for values in values.chunks(BLOCK) {
        let (mut high, mut low) = ([0; BLOCK], [0; BLOCK]);
        let mut block = match dtype {
            DType::F16 => Weights::F16(&mut high, Some(&mut low)),
            _ => Weights::Bf16(&mut high, Some(&mut low)),
        };
        for &value in values {
            let fits = value.abs() <= block.max_finite() || !value.is_finite();
            check_option(fits, "a master weight", expected, value)?;
        }
        // Rounding would carry some NaNs' payloads into the sign.
        for (offset, pair) in iter_pairs(values, 0, |x| if x.is_nan() { f32::NAN } else { x }) {
            block.store(offset, pair, [U32Vector::splat(Scalar, 0); 2]);
        }
        weight.extend_from_slice(cast_slice(&high[..values.len()]));
        remainder.extend_from_slice(cast_slice(&low[..values.len()]));
    }
    Ok((weight, remainder))
}

/// Rounds the f32 values in `weight` to the bytes of an f16 or bf16 copy, as a step does.
pub(crate) fn round_to_16_bits(dtype: DType, weight: &[u8]) -> Vec<u8> {
    let values = weight.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    let round = |value| match dtype {
        DType::F16 => f16::from_f32(value).to_le_bytes(),
        _ => bf16::from_f32(value).to_le_bytes(),
    };
    values.flat_map(round).collect()
}

/// Returns an aligned copy of block `index` of `bytes`, zero-padded past their end.
fn copy_block<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> [T; BLOCK] {
    let mut block: [T; BLOCK] = zeroed();
    let destination: &mut [u8] = cast_slice_mut(&mut block);
    let source = bytes.chunks(destination.len()).nth(index).unwrap_or_default();
    destination[..source.len()].copy_from_slice(source);
    block
}

/// Yields each pair in block `index` of `values` with its offset in the block, mapped by `adjust`.
fn iter_pairs(
    values: &[f32],
    index: usize,
    adjust: impl Fn(f32) -> f32,
) -> impl Iterator<Item = (usize, Pair<F32Vector<Scalar>>)> {
    let block =
        copy_block::<f32>(cast_slice(values), index).map(|x| F32Vector::splat(Scalar, adjust(x)));
    (0..BLOCK).step_by(2).map(move |offset| (offset, [block[offset], block[offset + 1]]))
}

/// Yields the values of a block, given a function that loads the pair at an offset.
fn iter_values(load: impl Fn(usize) -> Pair<F32Vector<Scalar>>) -> impl Iterator<Item = f32> {
    (0..BLOCK).step_by(2).flat_map(load).map(|x| f32::from_bits(x.to_register(Scalar)))
}

fn decode_as<F: MomentFormat>(is_signed: bool, stored: &[u8], len: usize) -> Vec<f32> {
    let block_count = len.div_ceil(BLOCK);
    let (codes, scales) = stored.split_at(stored.len() - 2 * F::SCALES * block_count);
    let mut values = Vec::with_capacity(block_count * BLOCK);
    for index in 0..block_count {
        let (mut codes, mut scale) = (copy_block(codes, index), [0u16]);
        let scale_bytes: &mut [u8; 2] = must_cast_mut(&mut scale);
        scale_bytes[..2 * F::SCALES]
            .copy_from_slice(&scales[2 * F::SCALES * index..][..2 * F::SCALES]);
        let scratch = &mut [0; BLOCK];
        let block = MomentBlock { codes: &mut codes, scales: &mut scale, is_signed, scratch };
        values.extend(iter_values(|offset| F::load(&block, Scalar, offset)));
    }
    values.truncate(len);
    values
}

fn encode_as<F: MomentFormat>(is_signed: bool, values: &[f32], stored: &mut [u8]) {
    let block_count = values.len().div_ceil(BLOCK);
    let (all_codes, scales) = stored.split_at_mut(stored.len() - 2 * F::SCALES * block_count);
    let round_to_nearest = U32Vector::splat(Scalar, 0x8000);
    for (index, destination) in all_codes.chunks_mut(size_of::<[F::Code; BLOCK]>()).enumerate() {
        let (mut codes, mut scale) = (zeroed(), [0u16]);
        let scratch = &mut [0; BLOCK];
        let mut block = MomentBlock { codes: &mut codes, scales: &mut scale, is_signed, scratch };
        for (offset, pair) in iter_pairs(values, index, |x| x.clamp(-F::MAX_FINITE, F::MAX_FINITE))
        {
            F::store(&mut block, offset, pair, [round_to_nearest; 2]);
        }
        F::finish_block(&mut block, Scalar);
        destination.copy_from_slice(&cast_slice(&codes)[..destination.len()]);
        scales[2 * F::SCALES * index..][..2 * F::SCALES]
            .copy_from_slice(cast_slice(&scale[..F::SCALES]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn representable_values_round_trip() {
        let values: Vec<f32> = (0..70).map(|i| (i % 15 - 7) as f32 / 4.0).collect();
        for format in [Format::F32, Format::Bf16, Format::SignedInt8] {
            let stored = format.encode(&values).unwrap();
            assert_eq!(format.decode(&stored, 70).unwrap(), values);
            assert!(format.decode(&stored[1..], 70).is_err());
        }
    }

    #[test]
    fn join_inverts_split() {
        let values = [0.999, -1.0 / 3.0, 1e-3, -0.0, f32::NEG_INFINITY].repeat(9);
        for (dtype, tolerance) in [(DType::F32, 0.0), (DType::Bf16, 0.0), (DType::F16, 1e-7)] {
            let (weight, remainder) = split(dtype, &values).unwrap();
            let remainder = (dtype != DType::F32).then_some(&remainder[..]);
            let joined = join(dtype, &weight, remainder).unwrap();
            assert_eq!(joined.len(), values.len());
            for (actual, &value) in joined.into_iter().zip(&values) {
                assert!(actual == value || (actual / value - 1.0).abs() <= tolerance, "{actual}");
            }
        }
        assert!(split(DType::F16, &[7e4]).is_err());
    }

    #[test]
    fn encode_rejects_non_finite_values() {
        let error = Format::SignedInt8.encode(&[1.0, f32::NAN]).unwrap_err();
        assert_eq!(error.to_string(), "a moment must be finite, not NaN");
    }
}
