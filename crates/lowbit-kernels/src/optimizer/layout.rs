//! The sizes that follow from a parameter's formats.

use burn::tensor::DType;
use lowbit_spec::rules::Moments;
use lowbit_spec::{BLOCK_SIZES, StateFormat, WeightFormat};

use crate::int8::{Int8Matrix, pitch};

/// State is padded to a multiple of this many elements, so that no kernel loop has a remainder.
pub(super) const GROUP: usize = *BLOCK_SIZES.start();

/// Whether a format holds the second moment's root, and the other moments as ratios to that. In any
/// other, each moment stands alone.
pub(super) fn holds_ratios(state: StateFormat, moments: Moments) -> bool {
    matches!(state, StateFormat::LogSpan8 | StateFormat::LogSpan4) && moments.second
}

/// One for each moment, and another for the far end of a log span.
pub(super) fn scales_per_block(state: StateFormat, moments: Moments) -> usize {
    match state {
        StateFormat::Float32 => 0,
        _ => moments.count() + usize::from(holds_ratios(state, moments)),
    }
}

/// One of a parameter's moments, as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Moment {
    pub state: StateFormat,
    /// All that the parameter has.
    pub moments: Moments,
    /// Its place among those, and so among a block's scales.
    pub index: usize,
}

impl Moment {
    pub fn is_second(self) -> bool {
        self.index == self.moments.signed()
    }
}

/// All that decides what a parameter's state holds and means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The weight's number of elements.
    pub len: usize,
    /// The weight's type, or the one that an INT8 weight computes in: FP32, FP16 or BF16.
    pub dtype: DType,
    /// The moments that are kept for each element: the rule's, unless the second is factored.
    pub moments: Moments,
    /// How they are stored, in a format that [suits](StateFormat::suits) them.
    pub state: StateFormat,
    /// Elements that share scales; see [`BLOCK_SIZES`].
    pub block_size: usize,
    /// How the weight is stored.
    pub weights: WeightFormat,
    /// Whether a second moment is kept by row and by column.
    pub factored: bool,
    /// The length of the weight's rows if it is INT8 or factored, and otherwise 0.
    pub columns: usize,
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

/// The tensors that state has for a matrix as a whole, after the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MatrixPart {
    /// The mean square of each row, of each column, and of all.
    Marginals,
    /// Signed bytes, in rows that are padded as the weight's are.
    Carry,
    CarryScales,
}

impl MatrixPart {
    fn name(self) -> &'static str {
        match self {
            Self::Marginals => "marginals",
            Self::Carry => "carry",
            Self::CarryScales => "carry_scales",
        }
    }

    fn dtype(self) -> DType {
        if self == Self::Carry { DType::U8 } else { DType::F32 }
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
        let whole = |(part, len): (MatrixPart, usize)| Grain {
            planes: 1,
            elements: self.len,
            bytes: len * part.dtype().size(),
        };
        let grains = self.parts().map(|(part, _)| {
            let (moments, size) = (self.moments.count(), part.dtype().size());
            let (planes, elements, bytes) = match part {
                Part::Master | Part::Corrections => (1, 1, size),
                Part::Moments => (moments, 1, size),
                Part::Codes => (moments, GROUP, GROUP / 8 * self.state.bits() as usize),
                Part::Scales => {
                    (1, self.block_size, size * scales_per_block(self.state, self.moments))
                }
            };
            Grain { planes, elements, bytes }
        });
        grains.chain(self.matrix_parts().map(whole))
    }

    /// The name, type and length of each tensor of the state.
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, DType, usize)> {
        let of_matrix = self.matrix_parts().map(|(part, len)| (part.name(), part.dtype(), len));
        self.parts().map(|(part, len)| (part.name(), part.dtype(), len)).chain(of_matrix)
    }

    /// Whether one of [`tensors`](Self::tensors) only adds digits to the weight: a master copy, corrections,
    /// or a carry that is not the momentum too.
    pub fn is_remainder(&self, name: &str) -> bool {
        let carry = [MatrixPart::Carry, MatrixPart::CarryScales].map(MatrixPart::name);
        [Part::Master, Part::Corrections].map(Part::name).contains(&name)
            || carry.contains(&name) && !self.carries_momentum()
    }

    /// The size of the moments, with their scales.
    pub fn moment_bytes(&self) -> usize {
        self.bytes_of(false)
    }

    /// The size of the [remainder](Self::is_remainder).
    pub fn remainder_bytes(&self) -> usize {
        self.bytes_of(true)
    }

    /// The size of the weight itself, which has `len` elements with those of other replicas.
    pub fn weight_bytes(&self, len: usize) -> usize {
        match self.weights {
            WeightFormat::Int8 => Int8Matrix::bytes(self.dims()) + self.columns * self.dtype.size(),
            _ => len * self.dtype.size(),
        }
    }

    /// Whether an update goes by rows, and so cannot take a part of the weight.
    pub fn is_by_rows(&self) -> bool {
        self.columns > 0
    }

    fn bytes_of(&self, remainder: bool) -> usize {
        let tensors = self.tensors().filter(|(name, ..)| self.is_remainder(name) == remainder);
        tensors.map(|(_, dtype, len)| len * dtype.size()).sum()
    }

    fn dims(&self) -> [usize; 2] {
        [self.len.checked_div(self.columns).unwrap_or(0), self.columns]
    }

    /// Whether the carry of an INT8 weight is its momentum too.
    pub(super) fn carries_momentum(&self) -> bool {
        self.factored && self.moments.count() == 0
    }

    /// That of the fused update, which sees an INT8 weight as FP32.
    pub(super) fn by_elements(&self) -> Self {
        let state = if self.moments.count() == 0 { StateFormat::Float32 } else { self.state };
        let plain = Self { state, factored: false, columns: 0, ..*self };
        match self.weights {
            WeightFormat::Int8 => {
                Self { dtype: DType::F32, weights: WeightFormat::Master, ..plain }
            }
            _ => plain,
        }
    }

    pub(super) fn matrix_parts(&self) -> impl Iterator<Item = (MatrixPart, usize)> + use<> {
        let ([rows, columns], is_int8) = (self.dims(), self.weights == WeightFormat::Int8);
        let parts = [
            self.factored.then_some((MatrixPart::Marginals, rows + columns + 1)),
            is_int8.then_some((MatrixPart::Carry, rows * 4 * pitch(columns))),
            is_int8.then_some((MatrixPart::CarryScales, rows)),
        ];
        parts.into_iter().flatten()
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = (Part, usize)> {
        Part::ALL.into_iter().map(|part| (part, self.len_of(part))).filter(|&(_, len)| len > 0)
    }

    /// Calls `f` with each part that it has and its length. The results are in the order of
    /// [`Part::ALL`].
    pub(super) fn map_parts<T>(
        &self,
        mut f: impl FnMut(Part, usize) -> T,
    ) -> [Option<T>; Part::ALL.len()] {
        Part::ALL.map(|part| Some(self.len_of(part)).filter(|&len| len > 0).map(|len| f(part, len)))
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
                self.len.div_ceil(self.block_size) * scales_per_block(self.state, self.moments)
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
        let [rows, columns] = self.dims();
        let is_matrix = self.factored || weights == WeightFormat::Int8;
        assert_eq!(rows * columns, if is_matrix { len } else { 0 }, "a matrix has whole rows");
    }
}
