//! An [`Int8Matrix`] as the operand of a product of floats.

use burn::backend::Flex;

use crate::Int8Matrix;
use crate::autodiff::{primitive, raw};
use crate::host::{Decoder, Matrix, dense, row_length, vectorized};

struct Rows<'a> {
    codes: &'a [i8],
    pitch: usize,
    scales: &'a [f32],
}

impl Decoder for Rows<'_> {
    fn bits(&self) -> usize {
        8
    }

    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self.codes)
    }

    fn decode(&self, start: usize, out: &mut [f32]) {
        let (codes, scale) = (&self.codes[start..][..out.len()], self.scales[start / self.pitch]);
        vectorized(
            #[inline(always)]
            || {
                for (out, &code) in out.iter_mut().zip(codes) {
                    *out = f32::from(code) * scale;
                }
            },
        );
    }
}

impl Int8Matrix {
    /// Shows `body` its values. It must be on Flex.
    pub(crate) fn on_host(&self, body: impl FnOnce(Matrix)) {
        let [words, scales] =
            [raw(self.words()), raw(self.scales())].map(|it| dense(primitive::<Flex, _>(it)));
        let rows = Rows {
            codes: bytemuck::cast_slice(words.as_slice::<i32>().expect("words are dense I32")),
            pitch: size_of::<i32>() * row_length(&words),
            scales: scales.as_slice().expect("scales are dense F32"),
        };
        body(Matrix::of_codes(&rows, self.dims(), rows.pitch));
    }
}
