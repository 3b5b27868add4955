//! The forward kernel and the two backward ones. A cube takes some rows of one head.

use std::f32::consts::LOG2_E;

use super::fragment::{Matrix, Pair, column_of, pair, row_of, zeros};
use super::plan::{Pass, Plan};
use super::stage::{Own, Stage};
use super::turn::Turn;
use crate::Heads;
use crate::attention::reach::cube::Sight;
use crate::attention::scoring::cube::Cap;
use crate::cube::*;
use crate::random::cube::Mask;
use crate::special::{exp2, log2};

/// The score of a key that its query may not see. It is finite, so that no difference is NaN.
const HIDDEN: f32 = -1e30;
/// The lanes that share a row.
const QUAD: usize = 4;

/// A query's largest score, the binary logarithm of its sum, and output · gradient times the scale.
type Summary = Vector<f32, Const<4>>;

/// The parts of a token's row, in the order of [`Heads::columns`].
const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;

/// A `head` is one of queries, and counts on through the samples.
#[derive(CubeLaunch, CubeType)]
pub struct Work {
    positions: usize,
    scale: f32,
    cap: Cap,
    sight: Sight,
    #[cube(comptime)]
    heads: Heads,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl Work {
    /// The queries of `head` in `qkv`, or the keys or the values that it reads.
    fn inputs(&self, head: usize, #[comptime] part: usize) -> Matrix {
        let heads = comptime![self.heads];
        let (count, stride) = (comptime![heads.queries()], comptime![heads.width()]);
        let index = head % count / comptime![if part == QUERIES { 1 } else { heads.sharing() }];
        let column = index * comptime![heads.pitch()] + comptime![heads.columns(0)[part]];
        Matrix {
            start: head / count * self.positions * stride + column,
            stride,
            rows: self.positions,
        }
    }

    /// The matrix of `head` in the output, and in the output's gradient.
    fn outputs(&self, head: usize) -> Matrix {
        let (count, size) = (comptime![self.heads.queries()], comptime![self.heads.size()]);
        let start = (head / count * self.positions * count + head % count) * size;
        Matrix { start, stride: comptime![count * size], rows: self.positions }
    }

    fn sample(&self, head: usize) -> usize {
        head / comptime![self.heads.queries()]
    }

    /// A query's row in the statistics.
    fn row(&self, head: usize, query: usize) -> usize {
        head * self.positions + query
    }

    /// The first query of this cube. The last ones see the most keys, so they start first.
    fn first_query(&self) -> usize {
        let rows = comptime![self.plan.rows()];
        ((self.positions - 1) / rows - CUBE_POS_Y as usize) * rows
    }

    /// Whether to fetch the tile at `next`. Into registers, a branch costs more than a wasted load.
    fn fetches(&self, next: usize, end: usize) -> bool {
        comptime![!self.plan.is_grouped()] || next < end
    }

    /// The first key that each of this lane's two queries sees.
    fn first_keys(&self, head: usize, first_query: usize) -> Pair<u32> {
        let mut keys =
            Pair::<u32>::new(self.sight.first_key(head, first_query + row_of(0usize)) as u32);
        keys.insert(1usize, self.sight.first_key(head, first_query + row_of(2usize)) as u32);
        keys
    }

    /// The last query that sees each of this lane's two keys.
    fn last_queries(&self, head: usize, first_key: usize) -> Pair<u32> {
        let mut queries =
            Pair::<u32>::new(self.sight.last_query(head, first_key + row_of(0usize)) as u32);
        queries.insert(1usize, self.sight.last_query(head, first_key + row_of(2usize)) as u32);
        queries
    }

    /// Whether [`Self::reached`] does anything.
    fn alters_scores(&self) -> comptime_type!(bool) {
        comptime![self.sight.bounded || self.sight.alibi || self.cap.active]
    }

    /// A score after the cap and ALiBi, or [`HIDDEN`] if the window or an example's boundary cuts it
    /// off.
    fn reached(
        &self,
        product: f32,
        head: usize,
        query: usize,
        key: usize,
        is_cut_off: bool,
    ) -> f32 {
        let slope = self.sight.slope(head) / self.scale;
        let faded = self.sight.faded(self.cap.apply(product), slope, query, key);
        if comptime![self.sight.bounded] { select(is_cut_off, HIDDEN, faded) } else { faded }
    }

    /// `weight` times the cap's derivative. That is found from the [reached](Self::reached) score,
    /// since to keep it would take a register for each.
    fn through_cap(&self, weight: f32, score: f32, head: usize, query: usize, key: usize) -> f32 {
        let slope = self.sight.slope(head) / self.scale;
        self.cap.chain(weight, self.sight.faded(score, -slope, query, key))
    }

    /// Hides the keys that their query does not see, and applies the cap and ALiBi to the others.
    fn apply_sight(
        &self,
        scores: &mut Array<f32>,
        head: usize,
        first_query: usize,
        first_key: usize,
        limits: Pair<u32>,
    ) {
        let tile = comptime![self.plan.tile];
        if self.alters_scores() {
            #[unroll]
            for index in 0..comptime![tile / 2] {
                let (query, key) = (first_query + row_of(index), first_key + column_of(index));
                let is_cut_off = (key as u32) < limits.extract(comptime![index / 2 % 2]);
                scores[index] = self.reached(scores[index], head, query, key, is_cut_off);
            }
        }
        if first_key + tile > first_query {
            #[unroll]
            for index in 0..comptime![tile / 2] {
                let later = first_key + column_of(index) > first_query + row_of(index);
                scores[index] = select(later, HIDDEN, scores[index]);
            }
        }
    }

    /// A difference of scores as a power of two. Scaled apart, large scores would round it away.
    fn octaves(&self, difference: f32) -> f32 {
        difference * (self.scale * LOG2_E)
    }

    fn weight(&self, score: f32, statistics: Pair<f32>) -> f32 {
        exp2(self.octaves(score - statistics.extract(0usize)) - statistics.extract(1usize))
    }

    fn score_gradient(&self, weight: f32, grad_weight: f32, scaled_dot: f32) -> f32 {
        weight * (grad_weight * self.scale - scaled_dot)
    }
}

#[cube(launch, address_type = "dynamic")]
pub fn attend_kernel<X: Float, N: Size>(
    qkv: &mut [Vector<X, N>],
    output: &mut [Pair<X>],
    statistics: &mut [Pair<f32>],
    rotation: Turn,
    work: Work,
    mask: Mask,
    #[define(X)] _type: ElemType,
) {
    let (plan, tile) = (comptime![work.plan], comptime![work.plan.tile]);
    let (head, first) = (CUBE_POS_X as usize, work.first_query());
    let (key_rows, value_rows) = (work.inputs(head, KEYS), work.inputs(head, VALUES));
    let mut keys = Stage::<X, N>::new(plan);
    let mut values = Stage::<X, N>::new(plan);
    let query_rows = work.inputs(head, QUERIES);
    rotation.forth::<X, N>(qkv, &query_rows, work.sample(head), first, plan);
    let qkv = &*qkv;
    let queries = keys.own(qkv, &query_rows, first);
    let mut mixed = zeros(comptime![plan.head_size]);
    let mut largest = Pair::<f32>::new(HIDDEN);
    let mut sums = Pair::<f32>::new(0.0f32);

    let (first_key, limits) = (work.sight.first_key(head, first), work.first_keys(head, first));
    keys.fetch(qkv, &key_rows, first_key);
    values.fetch(qkv, &value_rows, first_key);
    let end = min(first + comptime![plan.rows()], work.positions);
    for key in range_stepped(first_key, end, tile) {
        keys.advance_with(&mut values);
        sync_cube();
        let mut scores = keys.scores(&queries);
        if work.fetches(key + tile, end) {
            keys.fetch(qkv, &key_rows, key + tile);
            values.fetch(qkv, &value_rows, key + tile);
        }
        keys.finish(&mut scores, tile, 0usize);
        work.apply_sight(&mut scores, head, first, key, limits);
        #[unroll]
        for half in 0..2usize {
            let mut top = largest.extract(half);
            #[unroll]
            for column in 0..comptime![tile / 4] {
                top = max(top, scores[column / 2 * 4 + 2 * half + column % 2]);
            }
            top = warp_max::<f32>(top, QUAD);
            let shrink = exp2(work.octaves(largest.extract(half) - top));
            let mut sum = sums.extract(half) * shrink;
            #[unroll]
            for column in 0..comptime![tile / 4] {
                let index = column / 2 * 4 + 2 * half + column % 2;
                let weight = exp2(work.octaves(scores[index] - top));
                sum += weight;
                let row = work.sight.mask_row(head, first + row_of(index));
                scores[index] = mask.apply(row, key + column_of(index), weight);
            }
            #[unroll]
            for column in 0..comptime![plan.head_size / 4] {
                mixed[column / 2 * 4 + 2 * half + column % 2] *= shrink;
            }
            largest.insert(half, top);
            sums.insert(half, sum);
        }
        values.mix(&scores, &mut mixed);
        values.finish(&mut mixed, comptime![plan.head_size], 0usize);
    }

    #[unroll]
    for half in 0..2usize {
        let sum = warp_sum::<f32>(sums.extract(half), QUAD);
        let share = 1.0f32 / sum;
        #[unroll]
        for column in 0..comptime![plan.head_size / 4] {
            mixed[column / 2 * 4 + 2 * half + column % 2] *= share;
        }
        let query = first + row_of(2 * half);
        if query < work.positions && column_of(0usize) == 0 {
            statistics[work.row(head, query)] = pair::<f32>(largest.extract(half), log2(sum));
        }
    }
    work.outputs(head).write::<X>(output, first, &mixed, plan);
}

/// The queries' gradient, and their summaries for the kernel that follows.
#[cube(launch, address_type = "dynamic")]
pub fn query_gradient_kernel<X: Float, N: Size>(
    qkv: &[Vector<X, N>],
    output: &[Vector<X, N>],
    grad: &[Vector<X, N>],
    statistics: &[Pair<f32>],
    summaries: &mut [Summary],
    grad_qkv: &mut [Pair<X>],
    rotation: Turn,
    work: Work,
    mask: Mask,
    #[define(X)] _type: ElemType,
) {
    let (plan, tile) = (comptime![work.plan], comptime![work.plan.tile]);
    let (head, first) = (CUBE_POS_X as usize, work.first_query());
    let (query_rows, output_rows) = (work.inputs(head, QUERIES), work.outputs(head));
    let (key_rows, value_rows) = (work.inputs(head, KEYS), work.inputs(head, VALUES));
    let mut keys = Stage::<X, N>::new(plan);
    let mut values = Stage::<X, N>::new(plan);
    let grads = values.own(grad, &output_rows, first);
    let queries = keys.own(qkv, &query_rows, first);
    let (first_key, limits) = (work.sight.first_key(head, first), work.first_keys(head, first));
    keys.fetch(qkv, &key_rows, first_key);
    values.fetch(qkv, &value_rows, first_key);

    let mut summary = Array::<Summary>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let query = first + row_of(2 * half);
        let (start, mut dot) = (output_rows.row_start(query), Floats::<N>::new(0.0f32));
        #[unroll]
        for step in 0..comptime![plan.vectors().div_ceil(QUAD)] {
            let vector = step * QUAD + UNIT_POS as usize % QUAD;
            if vector < comptime![plan.vectors()] {
                dot += widen(output[start + vector]) * widen(grad[start + vector]);
            }
        }
        let saved = statistics[work.row(head, min(query, work.positions - 1))];
        let mut entry = Summary::new(warp_sum::<f32>(total(dot), QUAD) * work.scale);
        entry.insert(0usize, saved.extract(0usize));
        entry.insert(1usize, saved.extract(1usize));
        summary[half] = entry;
        if query < work.positions && column_of(0usize) == 0 {
            summaries[work.row(head, query)] = entry;
        }
    }

    let mut grad_queries = zeros(comptime![plan.head_size]);
    let end = min(first + comptime![plan.rows()], work.positions);
    for key in range_stepped(first_key, end, tile) {
        keys.advance_with(&mut values);
        sync_cube();
        let mut scores = keys.scores(&queries);
        let mut grad_weights = values.scores(&grads);
        if work.fetches(key + tile, end) {
            keys.fetch(qkv, &key_rows, key + tile);
            values.fetch(qkv, &value_rows, key + tile);
        }
        keys.finish(&mut scores, tile, 1usize);
        work.apply_sight(&mut scores, head, first, key, limits);
        #[unroll]
        for index in 0..comptime![tile / 2] {
            let entry = summary[index / 2 % 2];
            let (score, statistics) =
                (scores[index], pair::<f32>(entry.extract(0usize), entry.extract(1usize)));
            let (query, seen) = (first + row_of(index), key + column_of(index));
            scores[index] =
                work.through_cap(work.weight(score, statistics), score, head, query, seen);
        }
        values.finish(&mut grad_weights, tile, 0usize);
        #[unroll]
        for index in 0..comptime![tile / 2] {
            let (row, dot) = (
                work.sight.mask_row(head, first + row_of(index)),
                summary[index / 2 % 2].extract(2usize),
            );
            let kept = mask.apply(row, key + column_of(index), grad_weights[index]);
            scores[index] = work.score_gradient(scores[index], kept, dot);
        }
        keys.mix(&scores, &mut grad_queries);
        keys.finish(&mut grad_queries, comptime![plan.head_size], 0usize);
    }
    rotation.back(&mut grad_queries, work.sample(head), first, work.positions - 1);
    query_rows.write::<X>(grad_qkv, first, &grad_queries, plan);
}

/// The gradients of keys, of values, or of both. Its scores are transposed: a row is a key.
/// The sums run on through the heads that share the key, in their order.
#[cube(launch, address_type = "dynamic")]
pub fn key_gradient_kernel<X: Float, N: Size>(
    qkv: &[Vector<X, N>],
    grad: &[Vector<X, N>],
    summaries: &[Summary],
    grad_qkv: &mut [Pair<X>],
    rotation: Turn,
    work: Work,
    mask: Mask,
    #[define(X)] _type: ElemType,
) {
    let (plan, tile) = (comptime![work.plan], comptime![work.plan.tile]);
    let (for_keys, for_values) =
        (comptime![plan.pass != Pass::Values], comptime![plan.pass != Pass::Keys]);
    let first = CUBE_POS_Y as usize * comptime![plan.rows()];
    let sharing = comptime![work.heads.sharing()];
    let first_head = CUBE_POS_X as usize * sharing;
    let last = work.sight.last_query(first_head, first + comptime![plan.rows() - 1]);
    // The last tile may run on into another example, which is not read.
    let end = last + 1;
    let query_rows = work.inputs(first_head, QUERIES).up_to(end);
    let output_rows = work.outputs(first_head).up_to(end);
    let (key_rows, value_rows) = (work.inputs(first_head, KEYS), work.inputs(first_head, VALUES));
    let mut queries = Stage::<X, N>::new(plan);
    let mut grads = Stage::<X, N>::new(plan);
    // The summaries of two tiles in turn.
    let mut statistics = Shared::<[Pair<f32>]>::new_aligned_slice(comptime![2 * tile], 16usize);
    let mut dots = Shared::<[f32]>::new_aligned_slice(comptime![2 * tile], 16usize);
    let keys = queries.own(qkv, &key_rows, first);
    // Only the keys' gradient needs the values.
    let values =
        if for_keys { grads.own(qkv, &value_rows, first) } else { Own::<X, N>::none(plan) };
    let mut grad_keys = zeros(comptime![plan.head_size]);
    let mut grad_values = zeros(comptime![plan.head_size]);

    let mine = UNIT_POS as usize % tile;
    queries.fetch(qkv, &query_rows, first);
    grads.fetch(grad, &output_rows, first);
    let mut ahead = summaries[work.row(first_head, min(first + mine, last))];
    let limits = work.last_queries(first_head, first);
    // One loop takes the tiles of all heads, so that each is fetched during the one before. Out of a
    // loop around it, LLVM would hoist more addresses than there are registers for.
    let stop = end + comptime![sharing - 1] * ((last - first) / tile + 1) * tile;
    let mut member = 0usize;
    let mut query = first;
    for place in range_stepped(first, stop, tile) {
        let (head, turn) = (first_head + member, place / tile % 2 * tile);
        if (UNIT_POS as usize) < tile {
            statistics[turn + mine] = pair::<f32>(ahead.extract(0usize), ahead.extract(1usize));
            dots[turn + mine] = ahead.extract(2usize);
        }
        queries.advance_with(&mut grads);
        sync_cube();
        let mut scores = queries.scores(&keys);
        let mut grad_scores = if for_keys { grads.scores(&values) } else { zeros(tile) };
        let mut next = query + tile;
        if comptime![sharing > 1] {
            let changes_head = next >= end && place + tile < stop;
            member += usize::cast_from(changes_head);
            next = select(changes_head, first, next);
        }
        if work.fetches(place + tile, stop) {
            queries.fetch(qkv, &query_rows.beside(member * comptime![work.heads.pitch()]), next);
            grads.fetch(grad, &output_rows.beside(member * comptime![plan.head_size]), next);
            ahead = summaries[work.row(first_head + member, min(next + mine, last))];
        }

        queries.finish(&mut scores, tile, comptime![usize::from(for_keys)]);
        if work.alters_scores() {
            #[unroll]
            for index in 0..comptime![tile / 2] {
                let (position, key) = (query + column_of(index), first + row_of(index));
                let is_cut_off = position as u32 > limits.extract(comptime![index / 2 % 2]);
                scores[index] = work.reached(scores[index], head, position, key, is_cut_off);
            }
        }
        if query < first + comptime![plan.rows()] || query + tile > work.positions {
            #[unroll]
            for index in 0..comptime![tile / 2] {
                let position = query + column_of(index);
                let unseen = position < first + row_of(index) || position > last;
                scores[index] = select(unseen, HIDDEN, scores[index]);
            }
        }
        let mut kept = zeros(tile);
        #[unroll]
        for index in 0..comptime![tile / 2] {
            let (position, key) = (query + column_of(index), first + row_of(index));
            let weight = work.weight(scores[index], statistics[turn + column_of(index)]);
            kept[index] = mask.apply(work.sight.mask_row(head, position), key, weight);
            scores[index] = work.through_cap(weight, scores[index], head, position, key);
        }
        if for_values {
            grads.mix(&kept, &mut grad_values);
        }
        if for_keys {
            grads.finish(&mut grad_scores, tile, comptime![usize::from(for_values)]);
            #[unroll]
            for index in 0..comptime![tile / 2] {
                let (row, key) =
                    (work.sight.mask_row(head, query + column_of(index)), first + row_of(index));
                let grad_weight = mask.apply(row, key, grad_scores[index]);
                scores[index] =
                    work.score_gradient(scores[index], grad_weight, dots[turn + column_of(index)]);
            }
            queries.mix(&scores, &mut grad_keys);
            queries.finish(&mut grad_keys, comptime![plan.head_size], 0usize);
        }
        if for_values {
            grads.finish(&mut grad_values, comptime![plan.head_size], 0usize);
        }
        query = next;
    }
    if for_keys {
        rotation.back(&mut grad_keys, work.sample(first_head), first, work.positions - 1);
        key_rows.write::<X>(grad_qkv, first, &grad_keys, plan);
    }
    if for_values {
        value_rows.write::<X>(grad_qkv, first, &grad_values, plan);
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(super::launch::try_on);
