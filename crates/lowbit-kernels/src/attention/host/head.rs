//! One head's attention on one thread, a tile of queries at a time.

use std::cell::RefCell;
use std::ops::Range;

use burn::tensor::DType;
use bytemuck::cast_slice_mut;

use crate::host::product::{Packed, Product, Start};
use crate::host::{Floats, FloatsMut, Matrix, MatrixMut, math, ranges, vectorized};
use crate::{Dropout, Reach, Scoring};

/// Queries in a tile, and what a tile's first key is a multiple of. More would compute more scores above
/// the diagonal.
pub const QUERIES: usize = Packed::GRAIN;

thread_local! {
    /// A tile's weights, their gradient, and the cap's derivatives or either of those two rounded.
    static TILES: RefCell<[Vec<f32>; 3]> = RefCell::default();
}

fn with_tiles(len: usize, body: impl FnOnce([&mut [f32]; 3])) {
    TILES.with_borrow_mut(|tiles| {
        body(tiles.each_mut().map(|tile| {
            tile.resize(len.max(tile.len()), 0.0);
            &mut tile[..len]
        }));
    });
}

/// A run of a head's keys or values, packed once for all its tiles.
pub struct Run<'a> {
    packed: Packed<'a>,
    first: usize,
}

impl Run<'_> {
    /// Fills `out` with `lhs` times each of `keys`.
    fn dots(&self, lhs: Matrix, keys: &Range<usize>, out: &mut [f32]) {
        self.packed.multiply(lhs, [0, keys.start - self.first], MatrixMut::of_f32(out, keys.len()));
    }

    /// Sums `keys` by their `weights`.
    fn mix(&self, weights: Matrix, keys: &Range<usize>, output: MatrixMut) {
        self.packed.multiply(weights, [keys.start - self.first, 0], output);
    }
}

/// What the softmax of a query and its gradient need to know of the whole row.
///
/// The largest score stays apart from the sum: their log-sum-exp would round to 1/64 at the
/// scores of trained models.
#[derive(Clone, Copy, Default)]
pub struct RowSums {
    max: f32,
    inverse_total: f32,
    /// Σ weight · its gradient.
    alignment: f32,
}

/// Whether a pass sees whole rows and finds their sums, or sees parts and is given them.
pub enum Sums<'a> {
    Find(&'a mut [RowSums]),
    Given(&'a [RowSums]),
}

/// Each matrix is `[positions, head size]`.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub queries: Matrix<'a>,
    pub keys: Matrix<'a>,
    pub values: Matrix<'a>,
    pub dtype: DType,
    pub scoring: Scoring,
    pub reach: Reach,
    /// For each position, the first and the last of its example, in a sample of several.
    pub extents: Option<&'a [[i32; 2]]>,
    /// This head's, for ALiBi.
    pub slope: f32,
    pub dropout: Dropout,
    pub first_mask_row: usize,
}

/// One head's share in the gradients of some keys, and of their values.
pub type Shares = [Vec<f32>; 2];

/// The gradients that a pass finds.
pub struct Wanted<'a> {
    /// Where to write that of its queries.
    pub queries: Option<MatrixMut<'a>>,
    pub shares: bool,
}

impl<'a> Head<'a> {
    pub fn packed_for_dots(&self, matrix: Matrix<'a>, keys: &Range<usize>) -> Run<'a> {
        Run {
            packed: Packed::new(matrix.rows(keys.clone()).transposed(), self.dtype),
            first: keys.start,
        }
    }

    pub fn packed_for_mix(&self, matrix: Matrix<'a>, keys: &Range<usize>) -> Run<'a> {
        Run { packed: Packed::new(matrix.rows(keys.clone()), self.dtype), first: keys.start }
    }

    /// Those of `keys` that `queries` see, from the start of a tile on.
    fn seen(&self, queries: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        keys.start.max(self.first_key(queries.start) / QUERIES * QUERIES)..keys.end.min(queries.end)
    }

    /// The first key that `query` sees. It never falls as the query rises.
    #[inline(always)]
    fn first_key(&self, query: usize) -> usize {
        let example = self.extents.map_or(0, |extents| extents[query][0] as usize);
        self.reach.first_key(query).max(example)
    }

    /// The queries that see any of `keys`.
    pub fn queries_of(&self, keys: &Range<usize>) -> Range<usize> {
        let positions = self.queries.shape()[0];
        let example = self.extents.map_or(positions, |it| it[keys.end - 1][1] as usize + 1);
        keys.start..example.min(keys.end + self.reach.span(positions))
    }

    /// Also fills as much as there is of `derivatives` with those of the cap, if there is one.
    fn scores(
        &self,
        queries: &Range<usize>,
        (keys, run): (&Range<usize>, &Run),
        out: &mut [f32],
        derivatives: &mut [f32],
    ) {
        run.dots(self.queries.rows(queries.clone()), keys, out);
        vectorized(
            #[inline(always)]
            || {
                self.scoring.apply_cap(out);
                self.scoring.cap_derivatives(out, derivatives);
            },
        );
        if self.reach.alibi {
            let slope = self.slope / self.scoring.scale;
            for (query, row) in queries.clone().zip(out.chunks_exact_mut(keys.len())) {
                let lead = keys.start as f32 - query as f32;
                for (score, index) in row.iter_mut().zip(0i32..) {
                    *score += slope * (lead + index as f32);
                }
            }
        }
    }

    /// The inputs of a product have the run's precision, as on every other backend.
    fn rounded<'r>(&self, values: &[f32], columns: usize, room: &'r mut [f32]) -> Matrix<'r> {
        let bytes = &mut cast_slice_mut(room)[..values.len() * self.dtype.size()];
        FloatsMut::new(bytes, self.dtype).narrow(0, values);
        Matrix::new(Floats::new(bytes, self.dtype), columns)
    }

    /// The output for one tile of queries.
    pub fn forward(
        &self,
        queries: Range<usize>,
        [of_keys, of_values]: &[Run; 2],
        output: MatrixMut,
    ) {
        let (keys, scale) = (self.seen(&queries, &(0..queries.end)), self.scoring.scale);
        with_tiles(queries.len() * keys.len(), |[weights, _, spare]| {
            self.scores(&queries, (&keys, of_keys), weights, &mut []);
            vectorized(
                #[inline(always)]
                || {
                    for (query, row) in queries.zip(weights.chunks_exact_mut(keys.len())) {
                        let (first_key, row) = self.visible(row, query, &keys);
                        softmax(row, scale);
                        self.dropout.apply(self.first_mask_row + query, first_key, row);
                    }
                },
            );
            of_values.mix(self.rounded(weights, keys.len(), spare), &keys, output);
        });
    }

    /// Takes the output's gradient back through the scores of `queries` and `keys`. `queries`
    /// starts on a tile, and `sums` has an entry for each.
    pub fn backward(
        &self,
        grad: Matrix,
        [queries, keys]: [Range<usize>; 2],
        mut sums: Sums,
        wanted: Wanted,
    ) -> Shares {
        let size = grad.shape()[1];
        let kept = if wanted.shares { keys.len() * size } else { 0 };
        let mut totals = [vec![0.0; kept], vec![0.0; kept]];
        let all = self.seen(&queries, &keys);
        let [of_keys, of_values] =
            [self.keys, self.values].map(|it| self.packed_for_dots(it, &all));
        let mut for_queries =
            wanted.queries.map(|output| (output, self.packed_for_mix(self.keys, &all)));
        for places in ranges(queries.len(), QUERIES) {
            let tile = queries.start + places.start..queries.start + places.end;
            let seen = self.seen(&tile, &keys);
            let sums = match &mut sums {
                Sums::Find(sums) => Sums::Find(&mut sums[places]),
                Sums::Given(sums) => Sums::Given(&sums[places]),
            };
            with_tiles(tile.len() * seen.len(), |[weights, grads, spare]| {
                let grad = grad.rows(tile.clone());
                self.scores(&tile, (&seen, &of_keys), weights, spare);
                of_values.dots(grad, &seen, grads);
                self.softmax_backward(&tile, &seen, sums, weights, grads);
                if self.scoring.cap.is_some() {
                    for (grad, derivative) in grads.iter_mut().zip(&*spare) {
                        *grad *= derivative;
                    }
                }

                let grad_scores = self.rounded(grads, seen.len(), spare);
                if let Some((output, keys)) = &mut for_queries {
                    keys.mix(grad_scores, &seen, output.take_rows(tile.len()));
                }
                if wanted.shares {
                    let weights = self.rounded(weights, seen.len(), grads);
                    let factors = [(grad_scores, self.queries.rows(tile.clone())), (weights, grad)];
                    for ((lhs, rhs), total) in factors.into_iter().zip(&mut totals) {
                        let rows =
                            &mut total[(seen.start - keys.start) * size..][..seen.len() * size];
                        let output = MatrixMut::of_f32(rows, size);
                        Product { lhs: lhs.transposed(), rhs, start: Start::Output, output }.run();
                    }
                }
            });
        }
        totals
    }

    /// Turns scores into weights after dropout, and those weights' gradient into the scores'.
    fn softmax_backward(
        &self,
        queries: &Range<usize>,
        keys: &Range<usize>,
        mut sums: Sums,
        weights: &mut [f32],
        grads: &mut [f32],
    ) {
        let scale = self.scoring.scale;
        let rows = weights.chunks_exact_mut(keys.len()).zip(grads.chunks_exact_mut(keys.len()));
        vectorized(
            #[inline(always)]
            || {
                for (index, (query, (weights, grads))) in queries.clone().zip(rows).enumerate() {
                    let (first_key, weights) = self.visible(weights, query, keys);
                    let (_, grads) = self.visible(grads, query, keys);
                    let mask_row = self.first_mask_row + query;
                    self.dropout.apply(mask_row, first_key, grads);
                    let alignment = match &mut sums {
                        Sums::Find(sums) => {
                            let (max, inverse_total) = softmax(weights, scale);
                            let alignment = math::dot(weights, grads);
                            sums[index] = RowSums { max, inverse_total, alignment };
                            alignment
                        }
                        Sums::Given(sums) => {
                            exponentiate(weights, sums[index].max, scale);
                            math::multiply(weights, sums[index].inverse_total);
                            sums[index].alignment
                        }
                    };
                    for (grad, weight) in grads.iter_mut().zip(&*weights) {
                        *grad = weight * (*grad - alignment) * scale;
                    }
                    self.dropout.apply(mask_row, first_key, weights);
                }
            },
        );
    }

    /// Zeroes the keys that `query` does not see, and returns the rest with the first one's number.
    #[inline(always)]
    fn visible<'r>(
        &self,
        row: &'r mut [f32],
        query: usize,
        keys: &Range<usize>,
    ) -> (usize, &'r mut [f32]) {
        let [start, end] = [self.first_key(query), query + 1]
            .map(|key| key.clamp(keys.start, keys.end) - keys.start);
        row[..start].fill(0.0);
        row[end..].fill(0.0);
        (keys.start + start, &mut row[start..end])
    }
}

#[inline(always)]
fn exponentiate(scores: &mut [f32], max: f32, scale: f32) {
    for score in scores {
        *score = math::exp_nonpositive((*score - max) * scale);
    }
}

/// Returns the largest score, and the factor that made the weights sum to 1.
#[inline(always)]
fn softmax(scores: &mut [f32], scale: f32) -> (f32, f32) {
    let max = math::max(scores);
    exponentiate(scores, max, scale);
    let inverse_total = math::sum(scores).recip();
    math::multiply(scores, inverse_total);
    (max, inverse_total)
}
