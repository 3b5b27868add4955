//! The types that a GGUF file's tensors have, and ggml's two simplest quantisers.

use std::fmt;

use gguf_rs_lib::tensor::TensorType;
use half::f16;

use crate::{Dtype, Tensor};

/// The values that share one FP16 scale. They lie in one row.
pub(super) const BLOCK: usize = 32;

/// How a tensor's values are stored in a GGUF file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgmlType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an FP32 number.
    BF16,
    /// Blocks of 32 signed bytes and a scale.
    Q8_0,
    /// Blocks of 32 four-bit codes and a scale.
    Q4_0,
}

impl GgmlType {
    /// The type of each value, unless they are stored in blocks.
    pub fn dtype(self) -> Option<Dtype> {
        match self {
            Self::F32 => Some(Dtype::F32),
            Self::F16 => Some(Dtype::F16),
            Self::BF16 => Some(Dtype::BF16),
            Self::Q8_0 | Self::Q4_0 => None,
        }
    }

    /// As the type of a tensor, and as the number in `general.file_type`.
    pub(super) fn codes(self) -> (TensorType, u32) {
        match self {
            Self::F32 => (TensorType::F32, 0),
            Self::F16 => (TensorType::F16, 1),
            Self::BF16 => (TensorType::BF16, 32),
            Self::Q8_0 => (TensorType::Q8_0, 7),
            Self::Q4_0 => (TensorType::Q4_0, 2),
        }
    }

    /// `None` if a value would not be finite.
    pub(super) fn encode(self, tensor: Tensor) -> Option<Vec<u8>> {
        if let Some(dtype) = self.dtype() {
            let tensor = tensor.cast(dtype);
            return tensor.is_finite().then_some(tensor.bytes);
        }
        let mut bytes = Vec::new();
        for values in tensor.chunks() {
            for block in values.as_chunks().0 {
                match self {
                    Self::Q8_0 => q8_0(block, &mut bytes)?,
                    _ => q4_0(block, &mut bytes)?,
                }
            }
        }
        Some(bytes)
    }
}

/// ggml's name for the type.
impl fmt::Display for GgmlType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

fn q8_0(block: &[f32; BLOCK], bytes: &mut Vec<u8>) -> Option<()> {
    let inverse = put_scale(extreme(block)?.abs() / 127.0, bytes)?;
    bytes.extend(block.map(|value| (value * inverse).round() as i8 as u8));
    Some(())
}

/// Codes stand for -8 to 7, so the scale takes the sign that makes the extreme value -8.
fn q4_0(block: &[f32; BLOCK], bytes: &mut Vec<u8>) -> Option<()> {
    let inverse = put_scale(extreme(block)? / -8.0, bytes)?;
    let codes = block.map(|value| ((value * inverse + 8.5) as u8).min(15));
    let (low, high) = codes.split_at(BLOCK / 2);
    bytes.extend(low.iter().zip(high).map(|(low, high)| low | high << 4));
    Some(())
}

/// The first value of the greatest magnitude, if all are finite.
fn extreme(block: &[f32; BLOCK]) -> Option<f32> {
    let greater = |best: f32, &value: &f32| if value.abs() > best.abs() { value } else { best };
    block.iter().all(|value| value.is_finite()).then(|| block.iter().fold(block[0], greater))
}

/// Stores a scale that FP16 holds, and gives its inverse. As in ggml, that is taken before rounding.
fn put_scale(scale: f32, bytes: &mut Vec<u8>) -> Option<f32> {
    let stored = f16::from_f32(scale);
    bytes.extend(stored.to_le_bytes());
    stored.is_finite().then(|| if scale == 0.0 { 0.0 } else { scale.recip() })
}
