//! A matrix in 8 bits, with a scale for each row, and products of two.

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::{Int8Kernels, MAX_INT8_DEPTH, Term, pitch};
use crate::autodiff::raw;
use crate::host::ranges;
use crate::optional::optional;
use crate::{Addends, Flat, Ranks, moved};

/// A matrix whose element `[i, j]` is `codes[i, j] * scales[i]`.
///
/// On its device the codes lie four to an `I32` word, the first in the low byte, and each row is
/// padded with zeros to a multiple of 64 codes. That is what every kernel loads.
#[derive(Clone, Debug)]
pub struct Int8Matrix {
    words: Tensor<2, Int>,
    scales: Tensor<1>,
    columns: usize,
}

impl Int8Matrix {
    /// Rounds each element to the nearest 127th of its row's largest magnitude. A row that holds an
    /// infinity or NaN gets a scale that is not finite.
    ///
    /// # Panics
    /// If `x` is empty.
    pub fn quantize(x: Tensor<2>) -> Self {
        Self::encode(x, None, Term::Whole, None)
    }

    /// The same, rounded up or down at random.
    pub(crate) fn dither(x: Tensor<2>) -> Self {
        Self::encode(x, None, Term::Dithered, None)
    }

    /// Each column of `x` is multiplied by its FP32 gain first. Any `sharers` have the rest of its rows,
    /// and all take the scales that whole rows would get.
    pub(super) fn encode(
        x: Tensor<2>,
        gains: Option<Tensor<1>>,
        term: Term,
        sharers: Option<&dyn Ranks>,
    ) -> Self {
        let [rows, columns] = x.dims();
        assert!(rows > 0 && columns > 0, "an empty matrix has no scales");
        let peaks = sharers.map(|ranks| {
            let own = Dispatch::row_peaks(raw(x.clone()), optional(gains.clone()), term);
            let all = ranks.gather(Tensor::<1>::from_dispatch(own)).reshape([ranks.size(), rows]);
            Tensor::<1>::from_dispatch(Dispatch::column_peaks(raw(all)))
        });
        let (words, scales) = Dispatch::encode_rows(raw(x), optional(gains), optional(peaks), term);
        Self { words: Tensor::from_dispatch(words), scales: Tensor::from_dispatch(scales), columns }
    }

    /// From `codes`, row by row, on the device of the FP32 `scales`.
    ///
    /// # Panics
    /// If there are no codes, or not as many for each scale.
    pub fn from_codes(codes: &[i8], scales: Tensor<1>) -> Self {
        let [rows] = scales.dims();
        assert!(!codes.is_empty() && codes.len().is_multiple_of(rows), "rows have one length");
        let columns = codes.len() / rows;
        let mut words = vec![0i32; rows * pitch(columns)];
        for (words, codes) in words.chunks_mut(pitch(columns)).zip(codes.chunks(columns)) {
            bytemuck::cast_slice_mut(words)[..columns].copy_from_slice(codes);
        }
        let words = TensorData::new(words, [rows, pitch(columns)]);
        let words = Tensor::from_data(words, (&scales.device().inner(), DType::I32));
        Self::from_words(words, scales, columns)
    }

    /// From what [`words`](Self::words) and [`scales`](Self::scales) gave.
    ///
    /// # Panics
    /// If their types or shapes are not those of a matrix of so many `columns`.
    pub fn from_words(words: Tensor<2, Int>, scales: Tensor<1>, columns: usize) -> Self {
        assert_eq!((words.dtype(), scales.dtype()), (DType::I32, DType::F32), "words and scales");
        assert_eq!(words.dims(), [scales.dims()[0], pitch(columns)], "the shape of the words");
        Self { words: words.inner(), scales: scales.inner(), columns }
    }

    /// The same matrix on `device`.
    #[must_use]
    pub fn moved_to(self, device: &Device) -> Self {
        let Self { words, scales, columns } = self;
        if scales.device() == device.clone().inner() {
            return Self { words, scales, columns };
        }
        let shape = words.shape();
        let words = Flat::from(words).moved_to(device).into_codes(shape);
        Self { words, scales: moved(scales, device), columns }
    }

    /// The bytes that a matrix of this shape takes.
    pub fn bytes([rows, columns]: [usize; 2]) -> usize {
        rows * size_of::<i32>() * (pitch(columns) + 1)
    }

    /// Its rows and columns.
    pub fn dims(&self) -> [usize; 2] {
        [self.scales.dims()[0], self.columns]
    }

    /// The codes as they lie on the device.
    pub fn words(&self) -> Tensor<2, Int> {
        self.words.clone()
    }

    /// Those and the scales, of which these are then the only handles.
    pub fn into_words_and_scales(self) -> (Tensor<2, Int>, Tensor<1>) {
        (self.words, self.scales)
    }

    /// Whether an update can overwrite it, with no copy.
    pub fn is_unshared(&self) -> bool {
        self.words.can_mut() && self.scales.can_mut()
    }

    /// One `F32` for each row.
    pub fn scales(&self) -> Tensor<1> {
        self.scales.clone()
    }

    /// The codes, row by row.
    pub fn codes(&self) -> Vec<i8> {
        let words = self.words.to_data();
        let rows = bytemuck::cast_slice(words.as_bytes()).chunks(4 * pitch(self.columns));
        rows.map(|row: &[i8]| &row[..self.columns]).collect::<Vec<_>>().concat()
    }

    /// The values that it stands for.
    pub fn dequantize(&self, dtype: DType) -> Tensor<2> {
        self.decode(self.indices(0..self.columns), dtype)
    }

    pub(super) fn indices(&self, columns: impl Iterator<Item = usize>) -> Tensor<1, Int> {
        let columns: Vec<_> = columns.map(|column| column as i32).collect();
        Tensor::from_data(&columns[..], (&self.words.device(), DType::I32))
    }

    /// The values of some columns.
    pub(super) fn decode(&self, columns: Tensor<1, Int>, dtype: DType) -> Tensor<2> {
        let (words, scales) = (raw(self.words()), raw(self.scales()));
        Tensor::from_dispatch(Dispatch::decode_columns(words, scales, raw(columns), dtype))
    }

    pub(crate) fn select(&self, rows: Tensor<1, Int>) -> Self {
        let words = self.words().select(0, rows.clone());
        Self { words, scales: self.scales().select(0, rows), ..*self }
    }

    pub(crate) fn rows(&self, first: usize, count: usize) -> Self {
        let words = self.words().narrow(0, first, count);
        Self { words, scales: self.scales().narrow(0, first, count), ..*self }
    }

    /// The codes of `self` times the transposed codes of `other`, exactly, as `I32`.
    ///
    /// # Panics
    /// If their rows differ in length, or are longer than [`MAX_INT8_DEPTH`].
    pub fn integer_product(&self, other: &Self) -> Tensor<2, Int> {
        self.check_depth(other);
        Tensor::from_dispatch(Dispatch::integer_product(raw(self.words()), raw(other.words())))
    }

    /// `self · otherᵀ + bias + addend`, rounded once to `dtype`.
    pub(crate) fn product(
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

/// `[m, k] × [k, n]` plus any `addends`, as a tensor of `dtype`, through INT8. Not differentiable.
///
/// Each row of `lhs` and each column of `rhs` gets a scale of its own. An infinity or NaN makes
/// that scale non-finite, and so every result that it has a part in.
pub fn int8_matmul(
    lhs: Tensor<2>,
    rhs: Tensor<2>,
    addends: impl Into<Addends>,
    dtype: DType,
) -> Tensor<2> {
    int8_term([lhs, rhs], addends.into(), dtype, None)
}

/// The same, or this rank's term of it if `sharers` have other runs of `k`.
pub(crate) fn int8_term(
    [lhs, rhs]: [Tensor<2>; 2],
    Addends { bias, matrix }: Addends,
    dtype: DType,
    sharers: Option<&dyn Ranks>,
) -> Tensor<2> {
    let (left, right) = (lhs.dims(), rhs.dims());
    assert!(left[1] == right[0], "cannot multiply {left:?} by {right:?}");
    let operands = [lhs, rhs.transpose()];
    let quantized = |part: std::ops::Range<usize>| {
        operands.clone().map(|x| {
            let x = if part.len() == left[1] { x } else { x.narrow(1, part.start, part.len()) };
            Int8Matrix::encode(x, None, Term::Whole, sharers)
        })
    };
    // A longer sum goes in parts, which are added up in FP32.
    let last = left[1].saturating_sub(1) / MAX_INT8_DEPTH * MAX_INT8_DEPTH;
    let earlier = ranges(last, MAX_INT8_DEPTH)
        .map(quantized)
        .fold(matrix, |total, [lhs, rhs]| Some(lhs.product(&rhs, None, total, DType::F32)));
    let [lhs, rhs] = quantized(last..left[1]);
    lhs.product(&rhs, bias, earlier, dtype)
}
