//! Causal softmax over one tile of attention scores.

mod cube;

use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Tensor};

use crate::attention::boundaries::{Extents, extents};
use crate::autodiff::raw;
use crate::{Boundaries, Dropout, Reach, Scoring};

/// Where a tile of FP32 scores, `[samples, heads, queries, keys]`, lies in the whole.
///
/// Its queries are the last of its keys, so each row holds all that the query may see.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScoreTile {
    /// What becomes of the products of queries and keys.
    pub scoring: Scoring,
    /// The keys that count.
    pub reach: Reach,
    /// The mask's row is (sample · heads + head) · positions + query, and its column the key.
    pub dropout: Dropout,
    /// sample · heads, for the tile's first sample.
    pub first_head: usize,
    /// The place in the sequence of the tile's first key.
    pub first_key: usize,
    /// The length of the whole sequence.
    pub positions: usize,
    /// The type of the results.
    pub dtype: DType,
}

#[backend_extension(Cube, Fusion)]
trait SoftmaxKernels: Backend {
    #[fusion(meta = |scores, _, tile| TensorSpec::new(scores.shape.clone(), tile.dtype))]
    fn causal_softmax(
        scores: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        tile: ScoreTile,
    ) -> FloatTensor<Self>;

    #[fusion(meta = |scores, _, _, tile| {
        let spec = TensorSpec::new(scores.shape.clone(), tile.dtype);
        (spec.clone(), spec)
    })]
    fn causal_softmax_gradient(
        scores: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        tile: ScoreTile,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);
}

impl ScoreTile {
    /// The tile that begins at the first head and the first key.
    pub fn new(
        scoring: Scoring,
        positions: usize,
        reach: Reach,
        dropout: Dropout,
        dtype: DType,
    ) -> Self {
        Self { scoring, reach, dropout, first_head: 0, first_key: 0, positions, dtype }
    }

    /// The attention weights, after dropout.
    pub fn weights(self, scores: Tensor<4>, boundaries: Option<&Boundaries>) -> Tensor<4> {
        Tensor::from_dispatch(Dispatch::causal_softmax(raw(scores), extents(boundaries), self))
    }

    /// The weights again, and the scores' gradient given the weights' FP32 gradient.
    pub fn weights_and_gradient(
        self,
        scores: Tensor<4>,
        grad: Tensor<4>,
        boundaries: Option<&Boundaries>,
    ) -> (Tensor<4>, Tensor<4>) {
        let (weights, grad) =
            Dispatch::causal_softmax_gradient(raw(scores), raw(grad), extents(boundaries), self);
        (Tensor::from_dispatch(weights), Tensor::from_dispatch(grad))
    }
}
