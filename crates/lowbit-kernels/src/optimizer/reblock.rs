//! Takes stored state to smaller blocks, and loses no digit of it.

use burn::tensor::TensorData;
use lowbit_spec::StateFormat;

use super::decoded::decode;
use super::layout::{Part, scales_per_block};
use super::{Layout, Step};

impl Layout {
    /// Its [`tensors`](Self::tensors) as those of `finer`, which differs only in having smaller blocks or
    /// 32-bit moments. `next` is the update that they are about to get.
    ///
    /// # Panics
    /// If the tensors do not fit it, or it goes by rows.
    pub fn refine(
        &self,
        mut tensors: Vec<TensorData>,
        finer: &Self,
        next: &Step,
    ) -> Vec<TensorData> {
        if self == finer || self.len_of(Part::Codes) == 0 {
            return tensors;
        }
        assert!(!self.is_by_rows(), "the state of a whole matrix is never split");
        let scales = tensors.pop().expect("scales come last");
        let scales: &[f32] = scales.as_slice().expect("scales are FP32");
        let values: Vec<f32> = if finer.state == StateFormat::Float32 {
            let (codes, moments) = (tensors.pop().expect("codes come before"), self.moments);
            let planes = decode(self, codes.as_bytes(), scales, next.factors().last_epsilon);
            let mut values = Vec::new();
            for (plane, is_kept) in planes.iter().zip([moments.first, moments.slow, moments.second])
            {
                values.extend(plane.iter().filter(|_| is_kept));
                values.resize(values.len().next_multiple_of(self.padded_len()), 0.0);
            }
            values
        } else {
            // The codes stay, and each part of a block has the scales that the whole had.
            let blocks = scales.chunks(scales_per_block(self.state, self.moments));
            let parts = blocks.flat_map(|it| it.repeat(self.block_size / finer.block_size));
            parts.take(finer.len_of(Part::Scales)).collect()
        };
        let shape = [values.len()];
        tensors.push(TensorData::new(values, shape));
        tensors
    }
}
