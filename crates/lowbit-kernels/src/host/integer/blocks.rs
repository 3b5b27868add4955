//! The loops of an integer product. They are those of the FP32 one, with a word for each float.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Zeroable, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::dot::Dot;
use crate::host::prefetch::Prefetch;
use crate::host::{Aligned, CACHE_LINE, prefetch, ranges, turn_words};

/// The lanes that a row or column has in one pass over a tile, all parts together.
const STEPS: usize = 256;
/// Up to this many rows, packing the right operand would cost more than the sums.
pub const FEW_ROWS: usize = 3;
/// With so few, the right operand is asked for this many bytes before it is needed.
const AHEAD: usize = 4096;
/// Those of the widest vector.
const MOST_LANES: usize = 16;

/// Rows of codes, four to a word. A row's length is a multiple of the widest vector.
#[derive(Clone, Copy)]
pub struct Codes<'a> {
    pub words: &'a [i32],
    /// Words per row.
    pub pitch: usize,
}

impl<'a> Codes<'a> {
    pub fn count(self) -> usize {
        self.words.len() / self.pitch
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        Self { words: &self.words[range.start * self.pitch..range.end * self.pitch], ..self }
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [i32] {
        &self.words[index * self.pitch..][..self.pitch]
    }
}

pub trait Kernel: Send + Sync {
    /// That of its instruction set.
    fn name(&self) -> &'static str;

    /// How many rows of the right operand it takes at once.
    fn columns(&self) -> usize;

    /// The words of a row that it sums in one pass.
    fn depth(&self) -> usize;

    /// Hands `finish` each row of `lhs × rhsᵀ` with its index. `rhs` should have a few hundred
    /// rows at most, to stay in the cache.
    fn multiply(&self, lhs: Codes, rhs: Codes, finish: &mut dyn FnMut(usize, &[i32]));
}

/// The sums in the registers: `ROWS` of `VECTORS` each.
#[derive(Clone, Copy)]
pub struct Tile<D, const ROWS: usize, const VECTORS: usize, const PARTS: usize>(pub D);

/// All are padded to whole panels. The padding holds leftovers, which reach only that of the sums.
#[derive(Default)]
struct Workspace {
    sums: Aligned<i32>,
    left: Aligned<i32>,
    right: Aligned<i32>,
    excess: Aligned<i32>,
}

/// A block of the right operand as `[panel][step][part][column]`, and each column's excess.
struct Packed<'a> {
    panels: &'a mut [i32],
    excess: &'a mut [i32],
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

impl<D: Dot<PARTS>, const ROWS: usize, const VECTORS: usize, const PARTS: usize> Kernel
    for Tile<D, ROWS, VECTORS, PARTS>
{
    fn name(&self) -> &'static str {
        D::NAME
    }

    fn columns(&self) -> usize {
        Self::COLUMNS
    }

    fn depth(&self) -> usize {
        Self::BLOCK
    }

    fn multiply(&self, lhs: Codes, rhs: Codes, finish: &mut dyn FnMut(usize, &[i32])) {
        assert!(lhs.pitch == rhs.pitch && lhs.pitch.is_multiple_of(Self::LANES));
        WORKSPACE.with_borrow_mut(|workspace| match lhs.count() <= FEW_ROWS {
            true => self.by_rows(lhs, rhs, workspace, finish),
            false => self.by_blocks(lhs, rhs, workspace, finish),
        });
    }
}

impl<D: Dot<PARTS>, const ROWS: usize, const VECTORS: usize, const PARTS: usize>
    Tile<D, ROWS, VECTORS, PARTS>
{
    const LANES: usize = size_of::<D::Vector>() / size_of::<i32>();
    const COLUMNS: usize = VECTORS * Self::LANES;
    /// The words of a row in one pass.
    const BLOCK: usize = STEPS / PARTS;

    #[inline(always)]
    fn vectors(words: &[i32]) -> impl Iterator<Item = D::Vector> {
        words.chunks_exact(Self::LANES).map(|lanes| pod_read_unaligned(cast_slice(lanes)))
    }

    #[inline(always)]
    fn total(sums: D::Vector) -> i32 {
        cast_slice(bytes_of(&sums)).iter().copied().fold(0, i32::wrapping_add)
    }

    /// Reads the right operand where it lies, as in generating a token.
    fn by_rows(
        self,
        lhs: Codes,
        rhs: Codes,
        workspace: &mut Workspace,
        finish: &mut dyn FnMut(usize, &[i32]),
    ) {
        let (cpu, zero, sums) = (self.0, D::Vector::zeroed(), workspace.sums.get(rhs.count()));
        let left = cast_slice_mut::<_, D::Vector>(workspace.left.get(PARTS * lhs.pitch));
        let left = left.as_chunks_mut::<PARTS>().0;
        for row in 0..lhs.count() {
            cpu.run(
                #[inline(always)]
                || {
                    let mut excess = zero;
                    for (parts, words) in left.iter_mut().zip(Self::vectors(lhs.row(row))) {
                        *parts = cpu.left(words);
                        excess = cpu.dot(excess, *parts, cpu.right(zero));
                    }
                    let excess = Self::total(excess);
                    for (column, sum) in sums.iter_mut().enumerate() {
                        let ahead = rhs.row(column).as_ptr().cast::<u8>().wrapping_add(AHEAD);
                        for line in (0..size_of_val(rhs.row(column))).step_by(CACHE_LINE) {
                            prefetch(ahead.wrapping_add(line));
                        }
                        let mut lanes = zero;
                        for (&parts, words) in left.iter().zip(Self::vectors(rhs.row(column))) {
                            lanes = cpu.dot(lanes, parts, cpu.right(words));
                        }
                        *sum = Self::total(lanes).wrapping_sub(excess);
                    }
                },
            );
            finish(row, sums);
        }
    }

    /// For each block of depth, the packed right operand stays in the L2 cache while panels of the
    /// left pass through the L1.
    fn by_blocks(
        self,
        lhs: Codes,
        rhs: Codes,
        workspace: &mut Workspace,
        finish: &mut dyn FnMut(usize, &[i32]),
    ) {
        let width = rhs.count().next_multiple_of(Self::COLUMNS);
        // With a single block no sums outlive their panel of rows, so all use the same place.
        let sums_pitch = if lhs.pitch > Self::BLOCK { width } else { 0 };
        let all_sums = workspace.sums.get(lhs.count() * sums_pitch + ROWS * width);
        let left = workspace.left.get(ROWS * STEPS);
        let (panels, excess) = (workspace.right.get(width * STEPS), workspace.excess.get(width));
        let mut right = Packed { panels, excess };
        for block in ranges(lhs.pitch, Self::BLOCK) {
            self.0.run(
                #[inline(always)]
                || self.pack_right(rhs, block.clone(), &mut right),
            );
            // The next block, or the first of the next rows, which this thread is likely to take.
            let next = if block.end < lhs.pitch { block.end } else { rhs.words.len() };
            let first = rhs.words.as_ptr().wrapping_add(next).cast();
            let [bytes, pitch] = [block.len(), rhs.pitch].map(|words| words * size_of::<i32>());
            let mut upcoming =
                Prefetch::new(first, bytes, pitch, rhs.count(), lhs.count().div_ceil(ROWS));
            for rows in ranges(lhs.count(), ROWS) {
                upcoming.advance();
                let sums = &mut all_sums[rows.start * sums_pitch..][..ROWS * width];
                self.0.run(
                    #[inline(always)]
                    || self.add_panel(lhs.rows(rows.clone()), block.clone(), left, &right, sums),
                );
                if block.end == lhs.pitch {
                    for (row, sums) in rows.zip(sums.chunks_exact(width)) {
                        finish(row, &sums[..rhs.count()]);
                    }
                }
            }
        }
    }

    /// Lays a block of a row out as `[part][step]`, and returns its excess.
    #[inline(always)]
    fn pack_left(self, words: &[i32], packed: &mut [i32; STEPS]) -> i32 {
        let (cpu, zero) = (self.0, D::Vector::zeroed());
        let (packed, mut excess) = (cast_slice_mut::<_, D::Vector>(packed), zero);
        for (index, words) in Self::vectors(words).enumerate() {
            let parts = cpu.left(words);
            for part in 0..PARTS {
                packed[part * Self::BLOCK / Self::LANES + index] = parts[part];
            }
            excess = cpu.tile_dot(excess, parts, cpu.right(zero));
        }
        Self::total(excess)
    }

    /// Transposes a vector of each of a panel's rows at a time, and then splits the words.
    #[inline(always)]
    fn pack_right(self, rhs: Codes, block: Range<usize>, packed: &mut Packed) {
        let (cpu, zero) = (self.0, D::Vector::zeroed());
        let panels = cast_slice_mut::<_, D::Vector>(packed.panels).as_chunks_mut::<VECTORS>().0;
        let excesses = cast_slice_mut::<_, D::Vector>(packed.excess).as_chunks_mut::<VECTORS>().0;
        let mut slab = [[zero; VECTORS]; MOST_LANES];
        for ((panel, excess), columns) in
            panels.chunks_exact_mut(STEPS).zip(excesses).zip(ranges(rhs.count(), Self::COLUMNS))
        {
            *excess = [zero; VECTORS];
            let slabs = panel.as_chunks_mut::<PARTS>().0.chunks_exact_mut(Self::LANES);
            for (steps, first) in slabs.zip(block.clone().step_by(Self::LANES)) {
                let transposed = cast_slice_mut::<_, i32>(slab.as_flattened_mut());
                for column in columns.clone() {
                    // The same place in the next panel: these runs are too short to be foreseen.
                    let ahead = (column + Self::COLUMNS) * rhs.pitch + first;
                    prefetch(rhs.words.as_ptr().wrapping_add(ahead).cast());
                }
                let source = (&rhs.words[columns.start * rhs.pitch + first..], rhs.pitch);
                turn_words(source, [columns.len(), Self::LANES], (transposed, Self::COLUMNS));
                for (step, words) in steps.iter_mut().zip(&slab) {
                    for vector in 0..VECTORS {
                        let parts = cpu.right(words[vector]);
                        for part in 0..PARTS {
                            step[part][vector] = parts[part];
                        }
                        excess[vector] = cpu.tile_dot(excess[vector], cpu.left(zero), parts);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn add_panel(
        self,
        rows: Codes,
        block: Range<usize>,
        left: &mut [i32],
        right: &Packed,
        sums: &mut [i32],
    ) {
        let left: &mut [_; ROWS] = left.as_chunks_mut::<STEPS>().0.try_into().expect("one panel");
        let mut excess = [0; ROWS];
        for row in 0..rows.count() {
            let words = &rows.row(row)[block.clone()];
            excess[row] = self.pack_left(words, &mut left[row]);
            let ahead = words.as_ptr().wrapping_add(ROWS * rows.pitch).cast::<u8>();
            (0..size_of_val(words))
                .step_by(CACHE_LINE)
                .for_each(|it| prefetch(ahead.wrapping_add(it)));
        }
        let panels = cast_slice::<_, D::Vector>(right.panels).as_chunks::<VECTORS>().0;
        let width = sums.len() / ROWS;
        for (index, panel) in panels.as_chunks::<STEPS>().0.iter().enumerate() {
            let tile = self.multiply_panels(left, panel, block.len());
            // A copy, or the compiler fears that it overlaps the sums and does not vectorise.
            let theirs = cast_slice::<_, D::Vector>(right.excess).as_chunks::<VECTORS>().0[index];
            for (row, products) in tile.iter().enumerate() {
                let sums = &mut sums[row * width + index * Self::COLUMNS..][..Self::COLUMNS];
                let products = cast_slice::<_, i32>(products).iter().zip(cast_slice(&theirs));
                for (sum, (product, &theirs)) in sums.iter_mut().zip(products) {
                    let earlier = if block.start == 0 { 0 } else { *sum };
                    let exact = product.wrapping_sub(excess[row]).wrapping_sub(theirs);
                    *sum = earlier.wrapping_add(exact);
                }
            }
        }
    }

    #[inline(always)]
    fn multiply_panels(
        self,
        left: &[[i32; STEPS]; ROWS],
        right: &[[D::Vector; VECTORS]; STEPS],
        steps: usize,
    ) -> [[D::Vector; VECTORS]; ROWS] {
        let (cpu, mut tile) = (self.0, [[D::Vector::zeroed(); VECTORS]; ROWS]);
        // The redundant bound lets the compiler drop the index checks.
        for step in 0..steps.min(Self::BLOCK) {
            let columns = &right[PARTS * step..][..PARTS];
            for (sums, left) in tile.iter_mut().zip(left) {
                let left = from_fn(|part| cpu.splat(left[part * Self::BLOCK + step]));
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = cpu.tile_dot(*sum, left, from_fn(|part| columns[part][vector]));
                }
            }
        }
        tile
    }
}
