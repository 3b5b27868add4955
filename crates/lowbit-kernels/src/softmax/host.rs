//! Only decoding comes this way: in training, the host's attention has its softmax built in.

use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{ScoreTile, SoftmaxKernels};
use crate::attention::boundaries::Extents;
use crate::host::{Floats, Rows, by_rows, dense, empty_like, math};

impl SoftmaxKernels for Flex {
    fn causal_softmax(scores: FlexTensor, extents: Extents<Self>, tile: ScoreTile) -> FlexTensor {
        let is_whole = matches!(extents, Extents::WholeSamples) && tile.first_key == 0;
        assert!(is_whole, "a decoder reads one sequence");
        let [_, heads, queries, keys] = scores.layout().shape().dims();
        let (mut weights, scores) = (empty_like(&scores, tile.dtype), dense(scores));
        let scores = Floats::of(&scores);
        by_rows(
            [Rows::write(&mut weights, keys)],
            #[inline(always)]
            |row, [weights], scratch| {
                let (head, query) =
                    (tile.first_head + row / queries, keys - queries + row % queries);
                let seen = tile.reach.first_key(query)..query + 1;
                let visible = &mut scratch[seen.clone()];
                scores.widen(row * keys + seen.start, visible);
                tile.scoring.apply_cap(visible);
                let slope = tile.reach.slope(head % heads, heads) / tile.scoring.scale;
                for (score, gap) in visible.iter_mut().rev().zip(0i32..) {
                    *score -= slope * gap as f32;
                }
                weights.fill(0.0);
                let (_, sum) = math::exponentiate(visible, tile.scoring.scale, &mut weights[seen]);
                math::multiply(weights, sum.recip());
                tile.dropout.apply(head * tile.positions + query, 0, weights);
            },
        );
        weights
    }
}
