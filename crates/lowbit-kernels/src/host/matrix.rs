//! Rectangles of FP32, FP16 or BF16 values, or of codes, inside a buffer.

use std::marker::PhantomData;
use std::ops::Range;

use burn::tensor::DType;
use burn_flex::FlexTensor;

use super::elements::{Decoder, Elements};
use super::prefetch::{Lines, Prefetch};
use super::{Floats, FloatsMut, ranges};

/// A matrix whose rows or whose columns are dense.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(super) data: Elements<'a>,
    pub(super) offset: usize,
    pub(super) strides: [usize; 2],
    shape: [usize; 2],
}

impl<'a> Matrix<'a> {
    /// All of `data`, in rows of `columns`.
    pub fn new(data: Floats<'a>, columns: usize) -> Self {
        let shape = [data.len() / columns, columns];
        Self { data: Elements::Floats(data), offset: 0, strides: [columns, 1], shape }
    }

    /// Rows that start `pitch` codes apart. It can be the right operand of a product.
    pub fn of_codes(codes: &'a dyn Decoder, shape: [usize; 2], pitch: usize) -> Self {
        Self { data: Elements::Codes(codes), offset: 0, strides: [pitch, 1], shape }
    }

    /// One matrix of a tensor, whose leading dimensions count as one. No stride may be negative,
    /// and one of the last two must be 1.
    pub fn in_batch(tensor: &'a FlexTensor, index: usize) -> Self {
        let layout = tensor.layout();
        let (shape, strides) = (layout.shape(), layout.strides());
        let axes = [strides.len() - 2, strides.len() - 1];
        let (mut offset, mut rest) = (layout.start_offset(), index);
        for axis in (0..axes[0]).rev() {
            offset += rest % shape[axis] * strides[axis] as usize;
            rest /= shape[axis];
        }
        Self {
            data: Elements::Floats(Floats::storage(tensor)),
            offset,
            strides: axes.map(|axis| strides[axis] as usize),
            shape: axes.map(|axis| shape[axis]),
        }
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    #[inline]
    pub fn transposed(mut self) -> Self {
        self.strides.reverse();
        self.shape.reverse();
        self
    }

    #[inline]
    pub fn rows(mut self, range: Range<usize>) -> Self {
        assert!(range.end <= self.shape[0]);
        self.offset += range.start * self.strides[0];
        self.shape[0] = range.len();
        self
    }

    #[inline]
    pub fn columns(self, range: Range<usize>) -> Self {
        self.transposed().rows(range).transposed()
    }

    pub fn has_dense_rows(&self) -> bool {
        self.strides[1] == 1
    }

    /// Fills `out` with a row, which must be dense.
    #[inline]
    pub fn widen_row(&self, row: usize, out: &mut [f32]) {
        assert!(out.len() == self.shape[1] && (self.has_dense_rows() || out.len() == 1));
        self.data.widen(self.offset + row * self.strides[0], out);
    }

    /// Such a row of floats.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Floats<'a> {
        Floats::new(self.row_bytes(row), self.data.dtype().expect("it has no codes"))
    }

    /// The same as it is stored.
    #[inline(always)]
    pub fn row_bytes(&self, row: usize) -> &'a [u8] {
        assert!(row < self.shape[0] && (self.has_dense_rows() || self.shape[1] == 1));
        let size = self.data.size(1);
        &self.data.bytes()[(self.offset + row * self.strides[0]) * size..][..self.shape[1] * size]
    }

    /// The cache lines of its dense rows.
    #[inline]
    pub(super) fn lines(self) -> Lines {
        let Self { data, offset, strides: [pitch, _], shape: [runs, length] } = self;
        let first = data.bytes().as_ptr().wrapping_add(data.size(offset));
        Lines::new(first, data.size(length), data.size(pitch), runs)
    }

    /// Asks the cache for such a row, which need not exist.
    #[inline]
    pub fn prefetch_row(&self, row: usize) {
        self.data.prefetch(self.offset + row * self.strides[0], self.shape[1]);
    }

    /// The same for as many rows again, which need not exist.
    #[inline]
    pub(super) fn prefetch_following(self, turns: usize) -> Prefetch {
        Self { offset: self.offset + self.shape[0] * self.strides[0], ..self }.prefetch(turns)
    }

    #[inline]
    pub(super) fn prefetch(self, turns: usize) -> Prefetch {
        let Self { data, offset, strides: [pitch, _], shape: [runs, length] } =
            if self.has_dense_rows() { self } else { self.transposed() };
        let first = data.bytes().as_ptr().wrapping_add(data.size(offset));
        Prefetch::new(first, data.size(length), data.size(pitch), runs, turns)
    }
}

/// Sole access to a rectangle with dense rows.
///
/// Rectangles that lie side by side interleave in memory, so they cannot be slices. A value of
/// this type stands for an exclusive borrow of `shape[0]` runs of `shape[1]` elements, `pitch`
/// bytes apart. It is made from such a borrow, and only ever cut into parts that do not overlap.
pub struct MatrixMut<'a> {
    first: *mut u8,
    pitch: usize,
    shape: [usize; 2],
    dtype: DType,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for exclusive borrows of bytes, which may move between threads.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    /// All of `data`, in rows of `columns`.
    pub fn new(data: FloatsMut<'a>, columns: usize) -> Self {
        let (shape, dtype) = ([data.len() / columns, columns], data.dtype());
        let first = data.into_bytes().as_mut_ptr();
        Self { first, pitch: columns * dtype.size(), shape, dtype, borrow: PhantomData }
    }

    pub fn of_f32(values: &'a mut [f32], columns: usize) -> Self {
        Self::new(FloatsMut::new(bytemuck::cast_slice_mut(values), DType::F32), columns)
    }

    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Lends some of its rows.
    #[inline]
    pub fn rows(&mut self, range: Range<usize>) -> MatrixMut<'_> {
        let mut rest = MatrixMut { ..*self };
        rest.take_rows(range.start);
        rest.take_rows(range.len())
    }

    /// Cuts off the first `count` rows, and keeps the rest.
    pub fn take_rows(&mut self, count: usize) -> Self {
        self.take(0, count, self.pitch)
    }

    /// Cuts off the first `count` columns, and keeps the rest.
    pub fn take_columns(&mut self, count: usize) -> Self {
        self.take(1, count, self.dtype.size())
    }

    /// Cuts it into tiles of at most this shape, a band of rows at a time. Each comes with its rows
    /// and columns.
    pub fn tiles(
        mut self,
        [height, width]: [usize; 2],
    ) -> impl Iterator<Item = (Self, [Range<usize>; 2])> {
        let [rows, columns] = self.shape;
        ranges(rows, height).flat_map(move |rows| {
            let mut band = self.take_rows(rows.len());
            ranges(columns, width).map(move |at| (band.take_columns(at.len()), [rows.clone(), at]))
        })
    }

    fn take(&mut self, axis: usize, count: usize, stride: usize) -> Self {
        assert!(count <= self.shape[axis]);
        let mut taken = Self { ..*self };
        taken.shape[axis] = count;
        self.shape[axis] -= count;
        self.first = self.first.wrapping_add(count * stride);
        taken
    }

    #[inline]
    pub fn row(&mut self, index: usize) -> FloatsMut<'_> {
        assert!(index < self.shape[0]);
        let (start, len) = (self.first.wrapping_add(index * self.pitch), self.row_bytes());
        // SAFETY: the run is one of this rectangle's, and `self` stays borrowed while it lives.
        FloatsMut::new(unsafe { std::slice::from_raw_parts_mut(start, len) }, self.dtype)
    }

    /// Asks the cache for a row, which need not exist.
    #[inline]
    pub fn prefetch_row(&self, row: usize) {
        self.prefetch(row..row + 1, 1).advance();
    }

    fn row_bytes(&self) -> usize {
        self.shape[1] * self.dtype.size()
    }

    #[inline]
    pub(super) fn prefetch(&self, rows: Range<usize>, turns: usize) -> Prefetch {
        let first = self.first.wrapping_add(rows.start * self.pitch);
        Prefetch::new(first, self.row_bytes(), self.pitch, rows.len(), turns)
    }
}
