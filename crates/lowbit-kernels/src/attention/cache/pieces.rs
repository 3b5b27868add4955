//! The tokens of one decoding pass, and where their sequences lie in the cache.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

/// A sequence's first piece takes the tiled kernels if it is longer than this.
const SHORT: usize = 32;

/// The next tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Piece<'a> {
    /// Theirs. All earlier ones must be in the cache.
    pub positions: Range<usize>,
    /// The cache's pages for the sequence, from its first position on. No other may use them.
    pub pages: &'a [u32],
}

/// Pieces of several sequences, back to back. It serves every layer's
/// [`KeyValueCache`](crate::KeyValueCache).
#[derive(Clone, Debug)]
pub struct Pieces {
    positions: Arc<[u32]>,
    /// [`FIELDS`] numbers for each token, and then each piece's pages.
    pub(super) table: Tensor<1, Int>,
    pub(super) runs: Vec<Run>,
    /// One more than the highest page.
    pub(super) pages: usize,
}

/// A token's position, the place of its sequence's pages in the table, and the scores of one head
/// that come before its own in its [`Run`].
pub(super) const FIELDS: usize = 3;

/// Tokens that take attention together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub first: usize,
    pub tokens: usize,
    /// Whether they are one sequence from its start, and so need nothing from the cache.
    pub is_whole: bool,
    /// The scores of one head for them all.
    pub scores: usize,
    /// Those of the token that has the most.
    pub longest: usize,
}

impl Pieces {
    /// The positions in a page.
    pub const PAGE: usize = 16;

    /// # Panics
    /// If there is no piece, or one is empty or has too few pages.
    pub fn new(pieces: &[Piece], device: &Device) -> Self {
        assert!(!pieces.is_empty(), "a pass has tokens");
        let positions: Arc<[u32]> =
            pieces.iter().flat_map(|it| it.positions.clone()).map(|it| it as u32).collect();
        let (mut table, mut lists, mut runs) = (Vec::new(), Vec::new(), Vec::<Run>::new());
        for Piece { positions: own, pages } in pieces {
            let needed = own.end.div_ceil(Self::PAGE);
            assert!(!own.is_empty() && needed <= pages.len(), "{own:?} are not on {pages:?}");
            // By the piece alone, so that its results do not depend on the others.
            let is_whole = own.start == 0 && own.len() > SHORT;
            let first = table.len() / FIELDS;
            let mut run = (runs.pop_if(|last| !is_whole && !last.is_whole)).unwrap_or(Run {
                first,
                tokens: 0,
                is_whole,
                scores: 0,
                longest: 0,
            });
            for position in own.clone() {
                table.extend([position, FIELDS * positions.len() + lists.len(), run.scores]);
                run.scores += if is_whole { 0 } else { position + 1 };
            }
            (run.tokens, run.longest) = (run.tokens + own.len(), run.longest.max(own.end));
            runs.push(run);
            lists.extend(pages[..needed].iter().map(|&page| page as usize));
        }
        let pages = lists.iter().max().map_or(0, |page| page + 1);
        let narrow = |&number| i32::try_from(number).expect("a pass has fewer than 2^31 scores");
        let table: Vec<_> = table.iter().chain(&lists).map(narrow).collect();
        let data = TensorData::from(&table[..]);
        let table = Tensor::from_data(data, (&device.clone().inner(), DType::I32));
        Self { positions, table, runs, pages }
    }

    /// These `positions` of a sequence that has the cache to itself.
    pub fn alone(positions: Range<usize>, device: &Device) -> Self {
        let pages: Vec<_> = (0..positions.end.div_ceil(Self::PAGE) as u32).collect();
        Self::new(&[Piece { positions, pages: &pages }], device)
    }

    /// Each token's position in its sequence.
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }
}
