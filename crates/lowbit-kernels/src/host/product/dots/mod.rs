//! Rows times a layer's weight, as in generating tokens, with the same bits for any number of rows.
//!
//! Each result is a dot product whose vectors run along the sum, so the weight needs no turning,
//! and one row is as efficient as many. The order of a sum follows its length alone.

mod lanes;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};
use pulp::{Scalar128b, Simd, WithSimd};
use rayon::prelude::*;

use super::{Product, Start};
use crate::host::{Aligned, Matrix, MatrixMut, ranges};
use lanes::{COLUMNS, Lanes, Widened};

/// The most 32-bit words of a column in one pass. [`COLUMNS`] of them stay in the L1 cache.
const BLOCK: usize = 768;
/// Without the spare line, the same step of every column would fall into one set of the cache.
const PITCH: usize = BLOCK + 16;
/// The rows of a task, which stay in the L2 cache.
const BAND: usize = 96;
/// The columns of a task, unless its sums are too short to be worth a thread.
const STRIPE: usize = 8 * COLUMNS;
const LEAST_WEIGHTS: usize = 1 << 14;

impl Product<'_> {
    /// Runs it on all cores. The rows of `lhs` and the columns of `rhs` must be dense, and not empty.
    pub fn run_as_dots(self) {
        #[cfg(target_arch = "x86_64")]
        if let Some(lanes) = x86::Avx512::detect() {
            return match self.rhs.data.dtype().and_then(|dtype| lanes.for_pairs_of(dtype)) {
                Some(pairs) => run(pairs, self),
                None => run(lanes, self),
            };
        }
        pulp::Arch::new().dispatch(Choose(self));
    }
}

struct Choose<'a>(Product<'a>);

impl WithSimd for Choose<'_> {
    type Output = ();

    fn with_simd<S: Simd>(self, simd: S) {
        if const { S::IS_SCALAR } {
            run(Widened(Scalar128b), self.0);
        } else {
            run(Widened(simd), self.0);
        }
    }
}

/// Cuts the sum into equal blocks of whole vectors.
fn blocks<L: Lanes>(depth: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let vectors = depth.div_ceil(L::TERMS);
    ranges(depth, vectors.div_ceil(vectors.div_ceil(BLOCK / L::WORDS)) * L::TERMS)
}

/// The rows that share registers: as many as fit, and then fewer for those that are left.
fn groups<L: Lanes>(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let from = move |first: usize| {
        (first < rows).then(|| first..first + L::ROWS.min(1 << (rows - first).ilog2()))
    };
    std::iter::successors(from(0), move |group| from(group.end))
}

fn run<L: Lanes>(lanes: L, Product { lhs, rhs, start, output }: Product) {
    let ([rows, depth], weight) = (lhs.shape(), rhs.transposed());
    let height = rows.div_ceil(rows.div_ceil(BAND)).next_multiple_of(L::ROWS);
    let bands: Vec<_> = ranges(rows, height).collect();
    let bands: Vec<_> = bands.into_par_iter().map(|band| pack::<L>(lhs.rows(band))).collect();
    let width = STRIPE.max((LEAST_WEIGHTS / depth).next_multiple_of(COLUMNS));
    let tiles: Vec<_> = output.tiles([height, width]).collect();
    // A thread's run of tiles is not cut further while another thread idles, so it is kept short.
    tiles.into_par_iter().with_max_len(2).for_each(|(output, [rows, columns])| {
        let (left, start) = (&bands[rows.start / height], start.part(rows, columns.clone()));
        WORKSPACE.with_borrow_mut(|workspace| {
            lanes.run(
                #[inline(always)]
                || workspace.run(lanes, left, weight, columns, start, output),
            );
        });
    });
}

/// The left operand as `[block][group][step][row]`.
fn pack<L: Lanes>(band: Matrix) -> Vec<L::Vector> {
    let [rows, depth] = band.shape();
    let mut packed = vec![L::Vector::zeroed(); rows * depth.div_ceil(L::TERMS)];
    let (mut rest, mut run) = (&mut packed[..], [0.0; BLOCK]);
    for block in blocks::<L>(depth) {
        let steps = block.len().div_ceil(L::TERMS);
        for group in groups::<L>(rows) {
            let out = rest.split_off_mut(..steps * group.len()).expect("each row has room");
            for (place, row) in group.clone().enumerate() {
                let run = &mut run[..steps * L::WORDS];
                L::load(band.columns(block.clone()), row, run);
                let out = out[place..].iter_mut().step_by(group.len());
                for (vector, words) in out.zip(run.chunks_exact(L::WORDS)) {
                    *vector = bytemuck::pod_read_unaligned(cast_slice(words));
                }
            }
        }
    }
    packed
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// The sums are padded to whole panels.
#[derive(Default)]
struct Workspace {
    sums: Aligned<f32>,
    panel: Aligned<f32>,
}

impl Workspace {
    /// Each panel of the weight meets all the rows, while the next one is fetched from memory.
    #[inline(always)]
    fn run<L: Lanes>(
        &mut self,
        lanes: L,
        mut left: &[L::Vector],
        weight: Matrix,
        columns: Range<usize>,
        start: Start,
        mut output: MatrixMut,
    ) {
        let ([rows, count], [all_columns, depth]) = (output.shape(), weight.shape());
        let width = count.next_multiple_of(COLUMNS);
        let sums = self.sums.get(rows * width);
        sums.fill(0.0);
        for (row, sums) in sums.chunks_exact_mut(width).enumerate() {
            start.load(&mut output, row, &mut sums[..count]);
        }
        let room = self.panel.get(COLUMNS * PITCH);
        let places = blocks::<L>(depth).flat_map(|block| {
            columns.clone().step_by(COLUMNS).map(move |first| (block.clone(), first))
        });
        let part = |(block, first): (Range<usize>, usize)| {
            weight.rows(first..all_columns.min(first + COLUMNS)).columns(block)
        };
        // The last panel is followed by the first of the next tile, which this thread may take.
        let next_tile = blocks::<L>(depth).take(1).map(|block| (block, columns.end));
        for (place, next) in places.clone().zip(places.skip(1).chain(next_tile)) {
            let (first, steps) = (place.1 - columns.start, place.0.len().div_ceil(L::TERMS));
            let (source, mut upcoming) = (part(place), part(next).lines());
            let panel = panel_of::<L>(source, room);
            let lines = upcoming.len().div_ceil(rows.div_ceil(L::ROWS));
            for group in groups::<L>(rows) {
                upcoming.fetch(lines);
                let left = &left[group.start * steps..group.end * steps];
                let sums = &mut sums[group.start * width + first..];
                match group.len() {
                    1 => add_dots::<L, 1>(lanes, left, panel, sums, width),
                    2 => add_dots::<L, 2>(lanes, left, panel, sums, width),
                    _ => add_dots::<L, 4>(lanes, left, panel, sums, width),
                }
            }
            if first + COLUMNS == width {
                left = &left[rows * steps..];
            }
        }
        for (row, sums) in sums.chunks_exact(width).enumerate() {
            output.row(row).narrow(0, &sums[..count]);
        }
    }
}

/// A vector that may lie anywhere, as a weight's do.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<V>(V);

// SAFETY: it is the bytes of one `Pod`.
unsafe impl<V: Pod> Zeroable for Unaligned<V> {}
// SAFETY: the same.
unsafe impl<V: Pod> Pod for Unaligned<V> {}

type Panel<'a, L> = [&'a [Unaligned<<L as Lanes>::Vector>]; COLUMNS];

/// The rows of `source`, of which the last stands in for any that are missing. They are copied to
/// `room` unless they are whole vectors of the right type already.
#[inline(always)]
fn panel_of<'a, L: Lanes>(source: Matrix<'a>, room: &'a mut [f32]) -> Panel<'a, L> {
    let [count, terms] = source.shape();
    if source.data.dtype() == Some(L::DTYPE) && terms.is_multiple_of(L::TERMS) {
        return from_fn(|column| cast_slice(source.row_bytes(column.min(count - 1))));
    }
    let (runs, words) = (room.as_chunks_mut::<PITCH>().0, terms.div_ceil(L::TERMS) * L::WORDS);
    for (column, run) in runs[..count].iter_mut().enumerate() {
        L::load(source, column, &mut run[..words]);
    }
    let runs = &*runs;
    from_fn(|column| cast_slice(&runs[column.min(count - 1)][..words]))
}

/// Adds the dot products of a group of rows and a panel to `sums`, whose rows are `width` apart.
#[inline(always)]
fn add_dots<L: Lanes, const ROWS: usize>(
    lanes: L,
    left: &[L::Vector],
    mut panel: Panel<L>,
    sums: &mut [f32],
    width: usize,
) {
    let left = left.as_chunks::<ROWS>().0;
    // Equal lengths let the compiler drop the index checks.
    for column in &mut panel {
        *column = &column[..left.len()];
    }
    let mut tile = [[L::Vector::zeroed(); COLUMNS]; ROWS];
    for (step, factors) in left.iter().enumerate() {
        for column in 0..COLUMNS {
            let weights = panel[column][step].0;
            for (sums, &factor) in tile.iter_mut().zip(factors) {
                sums[column] = lanes.multiply_add(factor, weights, sums[column]);
            }
        }
    }
    for (row, vectors) in tile.into_iter().enumerate() {
        lanes.add_totals(vectors, sums[row * width..].first_chunk_mut().expect("it is padded"));
    }
}
