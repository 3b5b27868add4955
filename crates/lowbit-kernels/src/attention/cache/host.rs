//! A task is one token's queries that share a key, so each key and value is read once for them all.

use std::ops::Range;

use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::CacheKernels;
use super::pieces::{FIELDS, Pieces, Run};
use crate::attention::Heads;
use crate::attention::setup::Setup;
use crate::host::{Floats, FloatsMut, TASK, dense, empty, math};

const PAGE: usize = Pieces::PAGE;

/// Where the keys and values of one head of a token's sequence lie.
#[derive(Clone, Copy)]
struct Places<'a> {
    position: usize,
    pages: &'a [i32],
    heads: Heads,
    group: usize,
}

impl<'a> Places<'a> {
    fn new(table: &'a [i32], token: usize, heads: Heads, group: usize) -> Self {
        let [position, pages] = [0, 1].map(|field| table[FIELDS * token + field] as usize);
        Self { position, pages: &table[pages..], heads, group }
    }

    /// The first element of the key at `position`, and that of its value.
    #[inline(always)]
    fn at(self, position: usize) -> [usize; 2] {
        let block = self.pages[position / PAGE] as usize * self.heads.keys() + self.group;
        let key = (2 * block * PAGE + position % PAGE) * self.heads.size();
        [key, key + PAGE * self.heads.size()]
    }
}

impl CacheKernels for Flex {
    fn blank_entries(like: FlexTensor, len: usize) -> FlexTensor {
        empty([len].into(), like.dtype())
    }

    fn store_entries(
        entries: FlexTensor,
        qkv: FlexTensor,
        table: FlexTensor,
        heads: Heads,
    ) -> FlexTensor {
        let (mut entries, qkv, table) = (dense(entries), dense(qkv), dense(table));
        let table: &[i32] = table.as_slice().expect("the table is dense I32");
        let (bytes, unit) = (FloatsMut::of(&mut entries).into_bytes(), qkv.dtype().size());
        let (rows, len) = (Floats::of(&qkv).bytes(), heads.size() * unit);
        for (token, row) in rows.chunks_exact(heads.width() * unit).enumerate() {
            for group in 0..heads.keys() {
                let places = Places::new(table, token, heads, group);
                let [_, columns @ ..] = heads.columns(group * heads.sharing());
                for (to, from) in places.at(places.position).into_iter().zip(columns) {
                    bytes[to * unit..][..len].copy_from_slice(&row[from * unit..][..len]);
                }
            }
        }
        entries
    }

    fn attend_to_entries(
        entries: FlexTensor,
        qkv: FlexTensor,
        table: FlexTensor,
        run: Run,
        setup: Setup,
    ) -> FlexTensor {
        let (entries, qkv, table, heads) = (dense(entries), dense(qkv), dense(table), setup.heads);
        let table: &[i32] = table.as_slice().expect("the table is dense I32");
        let (size, sharing) = (heads.size(), heads.sharing());
        let mut output = empty([run.tokens, heads.queries() * size].into(), qkv.dtype());
        let tasks: Vec<_> = FloatsMut::of(&mut output).chunks(sharing * size).collect();
        let least = TASK.div_ceil(2 * run.longest * sharing * size);
        let tasks = tasks.into_par_iter().enumerate().with_min_len(least).with_max_len(8 * least);
        tasks.for_each_init(Scratch::default, |scratch, (task, mut output)| {
            let (token, group) = (run.first + task / heads.keys(), task % heads.keys());
            scratch.queries.resize(sharing * size, 0.0);
            for (head, query) in (group * sharing..).zip(scratch.queries.chunks_exact_mut(size)) {
                Floats::of(&qkv).widen(token * heads.width() + heads.columns(head)[0], query);
            }
            let (entries, places) = (Floats::of(&entries), Places::new(table, token, heads, group));
            pulp::Arch::new().dispatch(Task { entries, places, setup, scratch });
            output.narrow(0, &scratch.sums);
        });
        output
    }
}

/// All but `page` have a row for each query.
#[derive(Default)]
struct Scratch {
    queries: Vec<f32>,
    scores: Vec<f32>,
    sums: Vec<f32>,
    page: Vec<f32>,
}

struct Task<'a> {
    entries: Floats<'a>,
    places: Places<'a>,
    setup: Setup,
    scratch: &'a mut Scratch,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { entries, places, setup: Setup { heads, scoring, reach, .. }, scratch } = self;
        let Scratch { queries, scores, sums, page } = scratch;
        let (size, seen) = (heads.size(), reach.first_key(places.position)..places.position + 1);
        scores.resize(heads.sharing() * seen.len(), 0.0);
        for part in by_page(&seen) {
            let keys = widened(entries, places.at(part.start)[0], part.len() * size, page);
            for (position, key) in part.zip(keys.chunks_exact(size)) {
                // The next page may lie anywhere, so the CPU cannot foresee it.
                if position + PAGE < seen.end {
                    entries.prefetch(places.at(position + PAGE)[0], size);
                }
                entries.prefetch(places.at(position)[1], size);
                for (index, query) in queries.chunks_exact(size).enumerate() {
                    scores[index * seen.len() + position - seen.start] = dot(simd, query, key);
                }
            }
        }

        for (head, row) in (places.group * heads.sharing()..).zip(scores.chunks_mut(seen.len())) {
            scoring.apply_cap(row);
            if reach.alibi {
                let slope = reach.slope(head, heads.queries()) / scoring.scale;
                for (score, distance) in row.iter_mut().rev().zip(0i32..) {
                    *score -= slope * distance as f32;
                }
            }
            let max = math::max(row);
            for score in row.iter_mut() {
                *score = math::exp_nonpositive((*score - max) * scoring.scale);
            }
            let total = math::sum(row);
            math::multiply(row, total.recip());
        }

        sums.clear();
        sums.resize(queries.len(), 0.0);
        for part in by_page(&seen) {
            let values = widened(entries, places.at(part.start)[1], part.len() * size, page);
            for (sums, weights) in sums.chunks_exact_mut(size).zip(scores.chunks(seen.len())) {
                add_weighted(simd, &weights[part.start - seen.start..][..part.len()], values, sums);
            }
        }
    }
}

/// Cuts `positions` where a page ends.
#[inline(always)]
fn by_page(positions: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = *positions;
    (start / PAGE..end.div_ceil(PAGE))
        .map(move |page| start.max(page * PAGE)..end.min((page + 1) * PAGE))
}

/// `len` entries from `first` on: where they lie if they are FP32, and otherwise in `room`.
#[inline(always)]
fn widened<'a>(entries: Floats<'a>, first: usize, len: usize, room: &'a mut Vec<f32>) -> &'a [f32] {
    if entries.dtype() == DType::F32 {
        return &bytemuck::cast_slice(entries.bytes())[first..][..len];
    }
    room.resize(len.max(room.len()), 0.0);
    entries.widen(first, &mut room[..len]);
    &room[..len]
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (S::as_simd_f32s(a), S::as_simd_f32s(b));
    let mut sums = simd.splat_f32s(0.0);
    for (&a, &b) in a.iter().zip(b) {
        sums = simd.mul_add_e_f32s(a, b, sums);
    }
    a_tail.iter().zip(b_tail).fold(simd.reduce_sum_f32s(sums), |sum, (a, b)| sum + a * b)
}

/// Adds each of `rows`, times its weight, to `sums`.
#[inline(always)]
fn add_weighted<S: Simd>(simd: S, weights: &[f32], rows: &[f32], sums: &mut [f32]) {
    /// Vectors that stay in the registers, so that no sum waits for the one before it.
    const HELD: usize = 4;
    let size = sums.len();
    let (held, rest) = sums.split_at_mut(size - size % (HELD * S::F32_LANES));
    for (index, held) in
        S::as_mut_simd_f32s(held).0.as_chunks_mut::<HELD>().0.iter_mut().enumerate()
    {
        let mut sums = *held;
        for (&weight, row) in weights.iter().zip(rows.chunks_exact(size)) {
            let values = &S::as_simd_f32s(row).0.as_chunks::<HELD>().0[index];
            for (sum, &value) in sums.iter_mut().zip(values) {
                *sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), value, *sum);
            }
        }
        *held = sums;
    }
    if !rest.is_empty() {
        for (weight, row) in weights.iter().zip(rows.chunks_exact(size)) {
            for (sum, value) in rest.iter_mut().zip(&row[held.len()..]) {
                *sum += weight * value;
            }
        }
    }
}
