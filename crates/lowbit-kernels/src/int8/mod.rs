//! Products of 8-bit codes with 32-bit sums, with quantising before them and rescaling after.

#[cfg(feature = "cubecl")]
pub(crate) mod cube;
mod frozen;
mod host;
mod matrix;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, ExtensionType, backend_extension};
use burn::tensor::{DType, Int, Tensor};

use crate::autodiff::raw;
use crate::host::ranges;
pub use frozen::frozen_linear;
pub use matrix::Int8Matrix;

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
fn pitch(depth: usize) -> usize {
    depth.next_multiple_of(PADDING) / 4
}

/// The magnitude from which a value is left out of its row's codes, if there is one. So is a NaN.
#[derive(Clone, Copy, Debug)]
struct Outliers(Option<f32>);

/// `backend_extension` takes no `Option`.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
enum Optional<B: Backend> {
    Absent,
    Present(FloatTensor<B>),
}

impl<B: Backend> Optional<B> {
    fn get(self) -> Option<FloatTensor<B>> {
        if let Self::Present(tensor) = self { Some(tensor) } else { None }
    }
}

fn optional<const D: usize>(tensor: Option<Tensor<D>>) -> Optional<Dispatch> {
    tensor.map_or(Optional::Absent, |tensor| Optional::Present(raw(tensor)))
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait Int8Kernels: Backend {
    /// The largest magnitude in each column. NaN is larger than all.
    #[fusion(meta = |x| TensorSpec::new([x.shape[1]].into(), DType::F32))]
    fn column_peaks(x: FloatTensor<Self>) -> FloatTensor<Self>;

    /// The words and scales of an [`Int8Matrix`], in which outliers count as zeros.
    #[fusion(meta = |x, _| (
        TensorSpec::new([x.shape[0], pitch(x.shape[1])].into(), DType::I32),
        TensorSpec::new([x.shape[0]].into(), DType::F32),
    ))]
    fn encode_rows(
        x: FloatTensor<Self>,
        outliers: Outliers,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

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

    /// The same times both scales, plus a `bias` for each column and an FP32 `addend`.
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

impl Int8Matrix {
    /// The codes of `self` times the transposed codes of `other`, exactly, as `I32`.
    ///
    /// # Panics
    /// If their rows differ in length, or are longer than [`MAX_INT8_DEPTH`].
    pub fn integer_product(&self, other: &Self) -> Tensor<2, Int> {
        self.check_depth(other);
        Tensor::from_dispatch(Dispatch::integer_product(raw(self.words()), raw(other.words())))
    }

    /// `self · otherᵀ + bias + addend`, rounded once to `dtype`.
    fn product(
        &self,
        other: &Self,
        bias: Option<Tensor<1>>,
        addend: Option<Tensor<2>>,
        dtype: DType,
    ) -> Tensor<2> {
        self.check_depth(other);
        let fits = |bias: &Tensor<1>| bias.dims() == [other.dims()[0]];
        assert!(bias.as_ref().is_none_or(fits), "a bias has one value per column");
        Tensor::from_dispatch(Dispatch::rescaled_product(
            raw(self.words()),
            raw(other.words()),
            raw(self.scales()),
            raw(other.scales()),
            optional(bias),
            optional(addend),
            dtype,
        ))
    }

    fn check_depth(&self, other: &Self) {
        let (left, right) = (self.dims(), other.dims());
        assert!(left[1] == right[1], "cannot multiply {left:?} by the transpose of {right:?}");
        assert!(left[1] <= MAX_INT8_DEPTH, "a sum of {} products may overflow 32 bits", left[1]);
    }
}

/// `[m, k] × [k, n]` plus `bias`, as a tensor of `dtype`, through INT8. Not differentiable.
///
/// Each row of `lhs` and each column of `rhs` gets a scale of its own. An infinity or NaN makes
/// that scale non-finite, and so every result that it has a part in.
pub fn int8_matmul(
    lhs: Tensor<2>,
    rhs: Tensor<2>,
    bias: Option<Tensor<1>>,
    dtype: DType,
) -> Tensor<2> {
    let (left, right) = (lhs.dims(), rhs.dims());
    assert!(left[1] == right[0], "cannot multiply {left:?} by {right:?}");
    let operands = [lhs, rhs.transpose()];
    let quantized = |part: std::ops::Range<usize>| {
        operands.clone().map(|x| match part.len() == left[1] {
            true => Int8Matrix::quantize(x),
            false => Int8Matrix::quantize(x.narrow(1, part.start, part.len())),
        })
    };
    // A longer sum goes in parts, which are added up in FP32.
    let last = left[1].saturating_sub(1) / MAX_INT8_DEPTH * MAX_INT8_DEPTH;
    let earlier = ranges(last, MAX_INT8_DEPTH)
        .map(quantized)
        .fold(None, |total, [lhs, rhs]| Some(lhs.product(&rhs, None, total, DType::F32)));
    let [lhs, rhs] = quantized(last..left[1]);
    lhs.product(&rhs, bias, earlier, dtype)
}
