//! A tensor on the host, as plain bytes.

use std::fmt;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Values are converted this many at a time, so that no whole FP32 copy is made on the way.
const CHUNK: usize = 1 << 14;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an FP32 number.
    BF16,
    /// The codes of optimizer state, or of a weight that is frozen in NF4.
    U8,
    /// The codes of a weight that is frozen in INT8, which mean nothing without their scales.
    I8,
}

impl Dtype {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 | Self::I8 => 1,
        }
    }

    /// Whether it is a type of weights, and not of codes.
    pub fn is_float(self) -> bool {
        self.size() > 1
    }

    fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => pod_collect_to_vec(bytes),
            Self::F16 => widen::<f16>(bytes),
            Self::BF16 => widen::<bf16>(bytes),
            Self::U8 => bytes.iter().copied().map(f32::from).collect(),
            Self::I8 => bytes.iter().map(|&byte| f32::from(byte as i8)).collect(),
        }
    }

    fn encode(self, values: &[f32], bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend_from_slice(cast_slice(values)),
            Self::F16 => narrow::<f16>(values, bytes),
            Self::BF16 => narrow::<bf16>(values, bytes),
            Self::U8 => bytes.extend(values.iter().map(|&value| value as u8)),
            Self::I8 => bytes.extend(values.iter().map(|&value| value as i8 as u8)),
        }
    }
}

/// PyTorch's name for the type.
impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::U8 => "uint8",
            Self::I8 => "int8",
        })
    }
}

fn widen<T: Pod>(bytes: &[u8]) -> Vec<f32>
where
    [T]: HalfFloatSliceExt,
{
    let halves = pod_collect_to_vec::<u8, T>(bytes);
    let mut values = vec![0.0; halves.len()];
    halves.convert_to_f32_slice(&mut values);
    values
}

fn narrow<T: Pod>(values: &[f32], bytes: &mut Vec<u8>)
where
    [T]: HalfFloatSliceExt,
{
    let mut halves = vec![T::zeroed(); values.len()];
    halves.convert_from_f32_slice(values);
    bytes.extend_from_slice(cast_slice(&halves));
}

/// A dense tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its extents, outermost first.
    pub shape: Vec<usize>,
    /// Its elements, little-endian and row by row.
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// Rounds `values`, which must fill `shape`, to the nearest of `dtype`.
    pub fn from_values(values: &[f32], shape: &[usize], dtype: Dtype) -> Self {
        let mut bytes = Vec::with_capacity(values.len() * dtype.size());
        dtype.encode(values, &mut bytes);
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    /// Its elements in FP32, which holds each of them exactly.
    pub fn values(&self) -> Vec<f32> {
        self.dtype.decode(&self.bytes)
    }

    /// Rounds each element to the nearest of `dtype`. What is too large becomes infinite.
    pub fn cast(self, dtype: Dtype) -> Self {
        if dtype == self.dtype {
            return self;
        }
        let mut bytes = Vec::with_capacity(self.bytes.len() / self.dtype.size() * dtype.size());
        self.chunks().for_each(|values| dtype.encode(&values, &mut bytes));
        Self { dtype, shape: self.shape, bytes }
    }

    /// Rounds each element up or down at random, so that on average it keeps its value. `uniform`
    /// gives a number from 0 to 1 for each place.
    pub fn cast_unbiased(self, dtype: Dtype, uniform: impl Fn(u64) -> f32) -> Self {
        let widen: fn(u16) -> f32 = match dtype {
            Dtype::F16 => |bits| f16::from_bits(bits).to_f32(),
            Dtype::BF16 => |bits| bf16::from_bits(bits).to_f32(),
            _ => return self.cast(dtype),
        };
        let mut bytes = Vec::with_capacity(self.bytes.len() / self.dtype.size() * dtype.size());
        for values in self.chunks() {
            let first = bytes.len();
            dtype.encode(&values, &mut bytes);
            let places = (first as u64 / 2..).zip(values);
            for (element, (place, exact)) in bytes[first..].as_chunks_mut().0.iter_mut().zip(places)
            {
                let bits = u16::from_le_bytes(*element);
                // In sign and magnitude, the next number outwards has the next bits.
                let is_inside = exact.abs() < widen(bits).abs();
                let other = if is_inside { bits - 1 } else { bits.wrapping_add(1) };
                if uniform(place) < (exact - widen(bits)) / (widen(other) - widen(bits)) {
                    *element = other.to_le_bytes();
                }
            }
        }
        Self { dtype, shape: self.shape, bytes }
    }

    /// The bytes of one step along its first axis.
    pub(crate) fn row_len(&self) -> usize {
        self.shape[1..].iter().product::<usize>() * self.dtype.size()
    }

    /// These runs along its first axis, end to end.
    pub(crate) fn rows(&self, runs: &[Range<usize>]) -> Self {
        let (len, mut shape) = (self.row_len(), self.shape.clone());
        shape[0] = runs.iter().map(Range::len).sum();
        let runs: Vec<_> =
            runs.iter().map(|run| &self.bytes[run.start * len..run.end * len]).collect();
        Self { dtype: self.dtype, shape, bytes: runs.concat() }
    }

    /// For a matrix.
    pub(crate) fn transposed(&self) -> Self {
        let (size, row_len) = (self.dtype.size(), self.row_len());
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for column in (0..row_len).step_by(size) {
            for row in self.bytes.chunks_exact(row_len) {
                bytes.extend_from_slice(&row[column..column + size]);
            }
        }
        Self { dtype: self.dtype, shape: vec![self.shape[1], self.shape[0]], bytes }
    }

    pub(crate) fn is_finite(&self) -> bool {
        self.chunks().all(|values| values.iter().all(|value| value.is_finite()))
    }

    pub(crate) fn chunks(&self) -> impl Iterator<Item = Vec<f32>> {
        self.bytes.chunks(CHUNK * self.dtype.size()).map(|bytes| self.dtype.decode(bytes))
    }
}
