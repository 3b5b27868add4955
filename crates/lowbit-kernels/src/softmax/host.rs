use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{ScoreTile, SoftmaxKernels};
use crate::host::{Floats, Rows, by_rows, dense, empty_like, math};

/// One row of a tile.
struct Query {
    /// The keys that it may see.
    visible: usize,
    mask_row: usize,
}

impl Query {
    #[inline(always)]
    fn new(row: usize, queries: usize, keys: usize, tile: &ScoreTile) -> Self {
        let position = keys - queries + row % queries;
        let head = tile.first_head + row / queries;
        Self { visible: position + 1, mask_row: head * tile.positions + position }
    }

    /// Zeroes the hidden part of a row, and returns the rest.
    #[inline(always)]
    fn visible_part<'a>(&self, row: &'a mut [f32]) -> &'a mut [f32] {
        let (visible, hidden) = row.split_at_mut(self.visible);
        hidden.fill(0.0);
        visible
    }
}

#[inline(always)]
fn softmax(scores: &[f32], scale: f32, weights: &mut [f32]) {
    let (_, sum) = math::exponentiate(&scores[..weights.len()], scale, weights);
    math::multiply(weights, 1.0 / sum);
}

impl SoftmaxKernels for Flex {
    fn causal_softmax(scores: FlexTensor, tile: ScoreTile) -> FlexTensor {
        let [_, _, queries, keys] = scores.layout().shape().dims();
        let (mut output, scores) = (empty_like(&scores, tile.dtype), dense(scores));
        let scores: &[f32] = scores.as_slice().expect("scores are dense FP32");
        by_rows(
            [Rows::write(&mut output, keys)],
            #[inline(always)]
            |row, [weights], _| {
                let query = Query::new(row, queries, keys, &tile);
                let weights = query.visible_part(weights);
                softmax(&scores[row * keys..], tile.scale, weights);
                tile.dropout.apply(query.mask_row, weights);
            },
        );
        output
    }

    fn causal_softmax_gradient(
        scores: FlexTensor,
        grad: FlexTensor,
        tile: ScoreTile,
    ) -> (FlexTensor, FlexTensor) {
        let [_, _, queries, keys] = scores.layout().shape().dims();
        let [mut output, mut grad_scores] = [(); 2].map(|()| empty_like(&scores, tile.dtype));
        let (scores, grad) = (dense(scores), dense(grad));
        let scores: &[f32] = scores.as_slice().expect("scores are dense FP32");
        let grad = Floats::of(&grad);
        by_rows(
            [Rows::write(&mut output, keys), Rows::write(&mut grad_scores, keys)],
            #[inline(always)]
            |row, [weights, grads], _| {
                let query = Query::new(row, queries, keys, &tile);
                let (weights, grads) = (query.visible_part(weights), query.visible_part(grads));
                grad.widen(row * keys, grads);
                softmax(&scores[row * keys..], tile.scale, weights);
                tile.dropout.apply(query.mask_row, grads);
                let mean = math::dot(weights, grads);
                for (grad, weight) in grads.iter_mut().zip(&*weights) {
                    *grad = weight * (*grad - mean) * tile.scale;
                }
                tile.dropout.apply(query.mask_row, weights);
            },
        );
        (output, grad_scores)
    }
}
