use burn::backend::Flex;
use burn::tensor::Shape;
use burn_flex::FlexTensor;

use super::EmbeddingKernels;
use crate::host::{Floats, FloatsMut, dense, math, zeros};

impl EmbeddingKernels for Flex {
    /// Visits the tokens id by id, so that FP32 sums exist for one row at a time.
    fn sum_by_id(grad: FlexTensor, ids: FlexTensor, table: Shape) -> FlexTensor {
        let (width, grad, ids) = (table[1], dense(grad), dense(ids));
        let ids: &[i32] = ids.as_slice().expect("ids are dense I32");
        let mut tokens: Vec<usize> = (0..ids.len()).collect();
        tokens.sort_by_key(|&token| ids[token]);

        let mut table = zeros(table, grad.dtype());
        let (grad, mut rows) = (Floats::of(&grad), FloatsMut::of(&mut table));
        let (mut sum, mut term) = (vec![0.0; width], vec![0.0; width]);
        for same_id in tokens.chunk_by(|&a, &b| ids[a] == ids[b]) {
            sum.fill(0.0);
            for token in same_id {
                grad.widen(token * width, &mut term);
                math::add(&mut sum, &term);
            }
            rows.narrow(ids[same_id[0]] as usize * width, &sum);
        }
        table
    }
}
