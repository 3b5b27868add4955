//! Attention over the keys and values of positions that have already been read.
//!
//! They lie in pages, as in Kwon et al.'s PagedAttention, so that sequences of any lengths share one
//! tensor and one kernel. That tensor is `[page][head of keys][key, value][position][head size]`,
//! and flat, because CUDA would pad its rows.

#[cfg(feature = "cubecl")]
mod cube;
mod host;
mod pieces;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;

use super::setup::Setup;
use super::{AttentionTiles, Heads, Reach, Scoring, causal_attention};
use crate::Dropout;
use crate::autodiff::raw;
use pieces::Run;
pub use pieces::{Piece, Pieces};

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait CacheKernels: Backend {
    /// Arbitrary values, in the type of `like`.
    #[fusion(meta = |like, len| TensorSpec::new([*len].into(), like.dtype))]
    fn blank_entries(like: FloatTensor<Self>, len: usize) -> FloatTensor<Self>;

    /// Copies each token's keys and values to their page, in place.
    #[fusion(dtype = entries, shape = entries)]
    fn store_entries(
        entries: FloatTensor<Self>,
        qkv: FloatTensor<Self>,
        table: IntTensor<Self>,
        heads: Heads,
    ) -> FloatTensor<Self>;

    /// The output for the tokens of `run`, whose own keys and values have been stored.
    #[fusion(meta = |_, qkv, _, run, setup| {
        TensorSpec::new([run.tokens, setup.heads.queries() * setup.heads.size()].into(), qkv.dtype)
    })]
    fn attend_to_entries(
        entries: FloatTensor<Self>,
        qkv: FloatTensor<Self>,
        table: IntTensor<Self>,
        run: Run,
        setup: Setup,
    ) -> FloatTensor<Self>;
}

/// One layer's keys and values for any number of sequences, so that a further position costs only
/// its own work. A key that several queries share is kept once. Not differentiable.
#[derive(Clone, Debug)]
pub struct KeyValueCache {
    setup: Setup,
    entries: Option<Tensor<1>>,
    next_size: Option<usize>,
}

impl KeyValueCache {
    /// An empty cache. When it runs out of pages, it grows to twice what is needed.
    pub fn new(heads: Heads, scoring: Scoring, reach: Reach) -> Self {
        let setup = Setup { heads, scoring, reach, dropout: Dropout::NONE };
        Self { setup, entries: None, next_size: None }
    }

    /// Makes it grow to so many `pages` instead, or to those that are needed if they are more.
    pub fn plan_for(&mut self, pages: usize) {
        self.next_size = Some(pages);
    }

    /// The numbers in a page.
    pub fn page_elements(&self) -> usize {
        self.setup.heads.keys() * 2 * Pieces::PAGE * self.setup.heads.size()
    }

    /// [`causal_attention`] for the tokens of `pieces`, each of which sees its own sequence. `qkv`
    /// has a row for each. A token's result does not depend on the other pieces.
    pub fn attend(&mut self, qkv: Tensor<2>, pieces: &Pieces) -> Tensor<2> {
        let (qkv, setup @ Setup { heads, scoring, reach, dropout }) = (qkv.inner(), self.setup);
        assert_eq!(qkv.dims(), [pieces.positions().len(), heads.width()], "a row for each token");
        let (rows, table) = (|| raw(qkv.clone()), || raw(pieces.table.clone()));
        let entries = self.take_with_room(pieces.pages, &qkv);
        let entries = Dispatch::store_entries(raw(entries), rows(), table(), heads);
        self.entries = Some(Tensor::from_dispatch(entries.clone()));
        let output = |&run: &Run| -> Tensor<2> {
            if !run.is_whole {
                let entries = entries.clone();
                let output = Dispatch::attend_to_entries(entries, rows(), table(), run, setup);
                return Tensor::from_dispatch(output);
            }
            let own = qkv.clone().narrow(0, run.first, run.tokens).unsqueeze();
            let tiles = AttentionTiles::default();
            causal_attention(own, heads, scoring, reach, None, dropout, tiles).squeeze_dim(0)
        };
        match &pieces.runs[..] {
            [run] => output(run),
            runs => Tensor::cat(runs.iter().map(output).collect(), 0),
        }
    }

    fn take_with_room(&mut self, pages: usize, qkv: &Tensor<2>) -> Tensor<1> {
        let (old, page) = (self.entries.take(), self.page_elements());
        assert!(old.iter().all(|old| old.dtype() == qkv.dtype()), "a cache holds one type");
        match old {
            Some(entries) if entries.dims()[0] >= pages * page => entries,
            old => {
                let len = self.next_size.unwrap_or(2 * pages).max(pages) * page;
                let room = Tensor::from_dispatch(Dispatch::blank_entries(raw(qkv.clone()), len));
                old.into_iter()
                    .fold(room, |room: Tensor<1>, old| room.slice_assign(0..old.dims()[0], old))
            }
        }
    }
}
