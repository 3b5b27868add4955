//! The formats, and the sizes that follow from them.

use std::fmt;
use std::ops::RangeInclusive;

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::Moments;

/// A block size is a power of two in this range. A GPU holds a block's moments in the registers of
/// one plane, and more would not fit.
pub const BLOCK_SIZES: RangeInclusive<usize> = GROUP..=1024;

/// State is padded to a multiple of this many elements, so that no kernel loop has a remainder.
pub(super) const GROUP: usize = 32;

/// How an optimizer's moments are stored. The sizes are Adam's, in blocks of 256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StateFormat {
    /// FP32: 8 bytes a parameter.
    Float32,
    /// bitsandbytes' dynamic maps, rounded to the nearest: 2.03 bytes a parameter.
    Dynamic8,
    /// The second moment on a logarithmic scale between its block's extremes, and the first as a
    /// ratio to it, both rounded stochastically: 2.05 bytes a parameter.
    #[default]
    LogSpan8,
    /// The same in four bits: 1.05 bytes a parameter. That is too coarse for AdEMAMix.
    LogSpan4,
}

/// How a 16-bit weight takes updates that are smaller than its last place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightFormat {
    /// An FP32 copy takes them: 4 more bytes. An FP32 weight is its own master.
    Master,
    /// One more byte extends the mantissa by eight bits, and is rounded stochastically.
    Corrected,
    /// The weight itself is rounded stochastically: no more bytes. For BF16 only.
    Stochastic,
}

impl fmt::Display for StateFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl StateFormat {
    /// Bits per moment and element.
    pub const fn bits(self) -> u32 {
        match self {
            Self::Float32 => 32,
            Self::Dynamic8 | Self::LogSpan8 => 8,
            Self::LogSpan4 => 4,
        }
    }

    /// One for each moment, and another for the far end of a log span.
    pub(super) fn scales_per_block(self, moments: Moments) -> usize {
        match self {
            Self::Float32 => 0,
            _ => moments.count() + usize::from(self.is_log_span() && moments.second),
        }
    }

    /// Whether it is fine enough for these moments. In 4 bits, rounding drowns a slow mean.
    pub fn suits(self, moments: Moments) -> bool {
        !moments.slow || self.bits() >= 8
    }

    pub(super) fn is_log_span(self) -> bool {
        matches!(self, Self::LogSpan8 | Self::LogSpan4)
    }
}

/// All that decides what a parameter's state holds and means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The weight's number of elements.
    pub len: usize,
    /// The weight's type: FP32, FP16 or BF16.
    pub dtype: DType,
    /// The moments that the rule keeps.
    pub moments: Moments,
    /// How they are stored, in a format that [suits](StateFormat::suits) them.
    pub state: StateFormat,
    /// Elements that share scales; see [`BLOCK_SIZES`].
    pub block_size: usize,
    /// How the weight is stored.
    pub weights: WeightFormat,
}

/// The tensors that state may have. All are flat: CUDA pads the rows of anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Master,
    Corrections,
    Moments,
    Codes,
    Scales,
}

impl Part {
    pub const ALL: [Self; 5] =
        [Self::Master, Self::Corrections, Self::Moments, Self::Codes, Self::Scales];

    pub fn name(self) -> &'static str {
        match self {
            Self::Master => "master",
            Self::Corrections => "corrections",
            Self::Moments => "moments",
            Self::Codes => "codes",
            Self::Scales => "scales",
        }
    }

    pub fn dtype(self) -> DType {
        if matches!(self, Self::Corrections | Self::Codes) { DType::U8 } else { DType::F32 }
    }
}

/// Where a tensor of state keeps what belongs to a run of the weight's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grain {
    /// It is so many equal planes end to end, each of which covers the whole weight.
    pub planes: usize,
    /// The fewest elements that can be moved on their own.
    pub elements: usize,
    /// What those take in each plane.
    pub bytes: usize,
}

impl Layout {
    /// The [`Grain`] of each of [`tensors`](Self::tensors), in their order.
    pub fn grains(&self) -> impl Iterator<Item = Grain> {
        self.parts().map(|(part, _)| {
            let (moments, size) = (self.moments.count(), part.dtype().size());
            let (planes, elements, bytes) = match part {
                Part::Master | Part::Corrections => (1, 1, size),
                Part::Moments => (moments, 1, size),
                Part::Codes => (moments, GROUP, GROUP / 8 * self.state.bits() as usize),
                Part::Scales => {
                    (1, self.block_size, size * self.state.scales_per_block(self.moments))
                }
            };
            Grain { planes, elements, bytes }
        })
    }

    /// The name, type and length of each tensor of the state.
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, DType, usize)> {
        self.parts().map(|(part, len)| (part.name(), part.dtype(), len))
    }

    /// The size of the moments, with their scales.
    pub fn moment_bytes(&self) -> usize {
        self.bytes_of(&Part::ALL[2..])
    }

    /// The size of the master copy or the corrections.
    pub fn remainder_bytes(&self) -> usize {
        self.bytes_of(&Part::ALL[..2])
    }

    fn bytes_of(&self, parts: &[Part]) -> usize {
        parts.iter().map(|&part| self.len_of(part) * part.dtype().size()).sum()
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = (Part, usize)> {
        Part::ALL.into_iter().map(|part| (part, self.len_of(part))).filter(|&(_, len)| len > 0)
    }

    pub(super) fn padded_len(&self) -> usize {
        self.len.next_multiple_of(GROUP)
    }

    pub(super) fn len_of(&self, part: Part) -> usize {
        let (padded, quantized) = (self.padded_len(), self.state != StateFormat::Float32);
        match part {
            Part::Master if self.weights == WeightFormat::Master && self.dtype != DType::F32 => {
                padded
            }
            Part::Corrections if self.weights == WeightFormat::Corrected => padded,
            Part::Moments if !quantized => self.moments.count() * padded,
            Part::Codes if quantized => {
                self.moments.count() * (padded / 8 * self.state.bits() as usize)
            }
            Part::Scales => {
                self.len.div_ceil(self.block_size) * self.state.scales_per_block(self.moments)
            }
            _ => 0,
        }
    }

    /// The kernels index by these sizes.
    pub(super) fn check(&self) {
        let Self { len, dtype, block_size, weights, .. } = *self;
        assert!(len > 0, "an empty weight has no state");
        assert!(
            block_size.is_power_of_two() && BLOCK_SIZES.contains(&block_size),
            "{block_size} is not a block size"
        );
        assert!(self.state.suits(self.moments), "{} cannot hold a slow mean", self.state);
        assert!(weights.suits(dtype), "{dtype:?} weights cannot be {weights}");
    }
}

impl WeightFormat {
    /// Whether weights of `dtype` can be stored so.
    pub fn suits(self, dtype: DType) -> bool {
        match self {
            Self::Master => matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
            Self::Corrected => matches!(dtype, DType::F16 | DType::BF16),
            Self::Stochastic => dtype == DType::BF16,
        }
    }
}
