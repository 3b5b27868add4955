//! A matrix in 4.13 bits an element.

use std::ops::Range;

use burn::backend::{Dispatch, DispatchTensor, Flex};
use burn::tensor::{DType, Int, Tensor, TensorData};

use super::host::Blocks;
use super::{BLOCK, Nf4Kernels, WORDS};
use crate::autodiff::{primitive, raw};
use crate::host::{Matrix, dense};
use crate::{BLOCK_SIZE, DynamicMap, Quantized, column_sums, quantize};

/// Two codes of zero.
const PADDING: u8 = 0x77;

/// A matrix whose element i, counted row by row, is `NF4_LEVELS[codes[i]] * (scales[i / 64] + offset)`.
///
/// The scales are quantised in turn, to the signed [`DynamicMap`]. Two codes share a byte, the first in
/// its high half. All that is as in bitsandbytes with `compress_statistics`. On the device the bytes
/// lie four to an `I32` word, and are padded to a whole block.
#[derive(Clone, Debug)]
pub struct Nf4Matrix {
    words: Tensor<1, Int>,
    scales: Quantized,
    offset: Tensor<1>,
    /// Those of the stored rows that it consists of. Only this crate ever takes fewer than all.
    rows: Range<usize>,
    columns: usize,
}

impl Nf4Matrix {
    /// Rounds each element to the nearest level times its block's largest magnitude. An infinity or NaN
    /// leaves no value of the matrix finite.
    ///
    /// # Panics
    /// If `x` is empty.
    pub fn quantize(x: Tensor<2>) -> Self {
        let dims = x.dims();
        assert!(!dims.contains(&0), "an empty matrix has no scales");
        let (words, peaks) = Dispatch::encode_nf4(raw(x));
        let (peaks, blocks) = (Tensor::<1>::from_dispatch(peaks), Self::blocks(dims));
        // Peaks are all positive. Less their mean, they use both halves of the map.
        let offset = column_sums(peaks.clone().reshape([blocks, 1]), DType::F32) / blocks as f32;
        let scales = quantize(peaks - offset.clone(), DynamicMap::Signed);
        Self::from_words(Tensor::from_dispatch(words), scales, offset, dims)
    }

    /// From what [`packed`](Self::packed), [`scales`](Self::scales) and [`offset`](Self::offset) gave, on
    /// the device of the last.
    ///
    /// # Panics
    /// If their types or lengths are not those of a matrix of this shape.
    pub fn from_packed(
        packed: &[u8],
        scales: Quantized,
        offset: Tensor<1>,
        dims: [usize; 2],
    ) -> Self {
        assert_eq!(packed.len(), (dims[0] * dims[1]).div_ceil(2), "a byte holds two codes");
        let len = Self::blocks(dims) * WORDS;
        let mut words = vec![i32::from_le_bytes([PADDING; 4]); len];
        bytemuck::cast_slice_mut(&mut words)[..packed.len()].copy_from_slice(packed);
        let words = TensorData::new(words, [len]);
        let words = Tensor::from_data(words, (&offset.device().inner(), DType::I32));
        Self::from_words(words, scales, offset, dims)
    }

    /// The same from [`words`](Self::words).
    ///
    /// # Panics
    /// As [`from_packed`](Self::from_packed) does.
    pub fn from_words(
        words: Tensor<1, Int>,
        Quantized { codes, scales, map }: Quantized,
        offset: Tensor<1>,
        dims: [usize; 2],
    ) -> Self {
        let blocks = Self::blocks(dims);
        assert!(blocks > 0 && map == DynamicMap::Signed, "it has scales, in the signed map");
        assert_eq!(
            [words.dtype(), codes.dtype(), scales.dtype(), offset.dtype()],
            [DType::I32, DType::U8, DType::F32, DType::F32],
            "the types of the words, the scales and their offset"
        );
        assert_eq!(
            [words.dims(), codes.dims(), scales.dims(), offset.dims()],
            [[blocks * WORDS], [blocks], [blocks.div_ceil(BLOCK_SIZE)], [1]],
            "the lengths of the words, the scales and their offset"
        );
        let scales = Quantized { codes: codes.inner(), scales: scales.inner(), map };
        let (words, offset) = (words.inner(), offset.inner());
        Self { words, scales, offset, rows: 0..dims[0], columns: dims[1] }
    }

    fn blocks([rows, columns]: [usize; 2]) -> usize {
        (rows * columns).div_ceil(BLOCK)
    }

    /// The bytes that a matrix of this shape takes.
    pub fn bytes(dims: [usize; 2]) -> usize {
        let blocks = Self::blocks(dims);
        blocks * (BLOCK / 2 + 1) + size_of::<f32>() * (blocks.div_ceil(BLOCK_SIZE) + 1)
    }

    /// Its rows and columns.
    pub fn dims(&self) -> [usize; 2] {
        [self.rows.len(), self.columns]
    }

    /// The codes as they lie on the device.
    pub fn words(&self) -> Tensor<1, Int> {
        self.words.clone()
    }

    /// The codes, two to a byte.
    pub fn packed(&self) -> Vec<u8> {
        self.words.to_data().as_bytes()[..(self.rows.len() * self.columns).div_ceil(2)].to_vec()
    }

    /// Each block's largest magnitude, less the [`offset`](Self::offset).
    pub fn scales(&self) -> Quantized {
        self.scales.clone()
    }

    /// The mean of those magnitudes, as one `F32`.
    pub fn offset(&self) -> Tensor<1> {
        self.offset.clone()
    }

    /// The values that it stands for.
    pub fn dequantize(&self, dtype: DType) -> Tensor<2> {
        let rows: Vec<_> = self.rows.clone().map(|row| row as i32).collect();
        self.select(Tensor::from_data(&rows[..], (&self.words.device(), DType::I32)), dtype)
    }

    /// The values of some of the stored rows.
    pub(crate) fn select(&self, rows: Tensor<1, Int>, dtype: DType) -> Tensor<2> {
        let [words, codes, peaks, offset] = self.parts();
        let values =
            Dispatch::decode_nf4(words, codes, peaks, offset, raw(rows), self.columns, dtype);
        Tensor::from_dispatch(values)
    }

    /// Blocks may span rows, so this shares all of them.
    pub(crate) fn rows(&self, run: &Range<usize>) -> Self {
        Self { rows: self.rows.start + run.start..self.rows.start + run.end, ..self.clone() }
    }

    /// Shows `body` its values. It must be on Flex.
    pub(crate) fn on_host(&self, body: impl FnOnce(Matrix)) {
        let parts = self.parts().map(|part| dense(primitive::<Flex, _>(part)));
        let (blocks, shape) = (Blocks::new(&parts), [self.rows.end, self.columns]);
        body(Matrix::of_codes(&blocks, shape, self.columns).rows(self.rows.clone()));
    }

    fn parts(&self) -> [DispatchTensor; 4] {
        let Quantized { codes, scales, .. } = self.scales();
        [raw(self.words()), raw(codes), raw(scales), raw(self.offset())]
    }
}
