//! Products of 8-bit codes with 32-bit sums, with quantising before them and rescaling after.

#[cfg(feature = "cubecl")]
pub(crate) mod cube;
mod frozen;
mod host;
mod matrix;
mod trained;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn::tensor::DType;

use crate::optional::Optional;
pub use frozen::frozen_linear;
pub(crate) use matrix::int8_term;
pub use matrix::{Int8Matrix, int8_matmul};

/// The code of a row's largest magnitude.
const TOP: f32 = 127.0;
/// A peak below this has no finite inverse, and its row is stored as zeros.
const LEAST_PEAK: f32 = TOP * f32::MIN_POSITIVE;
/// Adding this rounds to the nearest integer, which is then the low byte of the sum's bits.
const ROUNDER: f32 = 12_582_912.0;
/// Rows are padded with zeros to a multiple of this many codes: the widest load of any kernel.
const PADDING: usize = 64;

/// The longest rows whose sum of products fits 32 bits, whatever their codes.
pub const MAX_INT8_DEPTH: usize = (1 << 17) - PADDING;

/// The words that hold a row of `depth` codes.
pub(crate) fn pitch(depth: usize) -> usize {
    depth.next_multiple_of(PADDING) / 4
}

/// A code's step is so many steps of its remainder's code, which so has the same range.
const FINER: f32 = 2.0 * TOP;

/// 2³² over the golden ratio. Its multiples fall as evenly as any. A row's dither takes those in turn, from a
/// start that its peak decides, and so is the same wherever the row lies.
const GOLDEN: u32 = 0x9e37_79b9;
/// Turns 32 signed bits into a dither within half a step.
const PER_BIT: f32 = 1.0 / 4_294_967_296.0;

/// What of its values a row's codes stand for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Term {
    Whole,
    /// The same, rounded up or down at random, so that the many values below a step still add up to their sum.
    Dithered,
    /// Those whose magnitude is below this. The others, and any NaN, count as zeros.
    Below(f32),
    /// What the codes of the whole leave out.
    Remainder,
}

impl Term {
    /// Whether it can be taken of a matrix that is stored by columns.
    fn suits_columns(self) -> bool {
        matches!(self, Self::Whole | Self::Dithered)
    }

    fn threshold(self) -> Option<f32> {
        if let Self::Below(threshold) = self { Some(threshold) } else { None }
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait Int8Kernels: Backend {
    /// The largest magnitude in each column. NaN is larger than all.
    #[fusion(meta = |x| TensorSpec::new([x.shape[1]].into(), DType::F32))]
    fn column_peaks(x: FloatTensor<Self>) -> FloatTensor<Self>;

    /// The largest magnitude in each row of that `term`, after each column is multiplied by any `gains`.
    #[fusion(meta = |x, _, _| TensorSpec::new([x.shape[0]].into(), DType::F32))]
    fn row_peaks(
        x: FloatTensor<Self>,
        #[extension_type] gains: Optional<Self>,
        term: Term,
    ) -> FloatTensor<Self>;

    /// The words and scales of an [`Int8Matrix`] of the same. Any `peaks` take the place of the rows' own,
    /// and are no smaller.
    #[fusion(meta = |x, _, _, _| (
        TensorSpec::new([x.shape[0], pitch(x.shape[1])].into(), DType::I32),
        TensorSpec::new([x.shape[0]].into(), DType::F32),
    ))]
    fn encode_rows(
        x: FloatTensor<Self>,
        #[extension_type] gains: Optional<Self>,
        #[extension_type] peaks: Optional<Self>,
        term: Term,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    /// The words of the same codes, with each of their `columns` as a row.
    #[fusion(meta = |words, columns| {
        TensorSpec::new([*columns, pitch(words.shape[0])].into(), DType::I32)
    })]
    fn transpose_codes(words: IntTensor<Self>, columns: usize) -> IntTensor<Self>;

    #[fusion(meta = |words, _, columns, dtype| {
        TensorSpec::new([words.shape[0], columns.shape[0]].into(), *dtype)
    })]
    fn decode_columns(
        words: IntTensor<Self>,
        scales: FloatTensor<Self>,
        columns: IntTensor<Self>,
        dtype: DType,
    ) -> FloatTensor<Self>;

    #[fusion(meta = |lhs, rhs| TensorSpec::new([lhs.shape[0], rhs.shape[0]].into(), DType::I32))]
    fn integer_product(lhs: IntTensor<Self>, rhs: IntTensor<Self>) -> IntTensor<Self>;

    /// The same times both scales, plus a `bias` for each column and an `addend`. That is FP32, or has the
    /// type of the result and of any bias. On the host, the result takes the place of one of its own type.
    #[fusion(meta = |lhs, rhs, _, _, _, _, dtype| {
        TensorSpec::new([lhs.shape[0], rhs.shape[0]].into(), *dtype)
    })]
    fn rescaled_product(
        lhs: IntTensor<Self>,
        rhs: IntTensor<Self>,
        lhs_scales: FloatTensor<Self>,
        rhs_scales: FloatTensor<Self>,
        #[extension_type] bias: Optional<Self>,
        #[extension_type] addend: Optional<Self>,
        dtype: DType,
    ) -> FloatTensor<Self>;
}
