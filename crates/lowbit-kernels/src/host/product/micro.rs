//! The innermost loop of a product, which keeps a tile of sums in registers.

use std::sync::LazyLock;

use burn::tensor::DType;
use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use pulp::{Scalar128b, Simd, WithSimd};

use super::arithmetic::{Arithmetic, Floats};
use super::pack::pack;
use super::{PANEL_ROWS, PITCH, STEPS};
use crate::host::prefetch::{CACHE_LINE, Prefetch, prefetch};
use crate::host::{Matrix, MatrixMut};

/// One panel of the left operand, to be multiplied by every panel of a block of the right.
pub struct Panels<'a> {
    pub left: LeftPanel<'a>,
    pub right: RightPanels<'a>,
    /// The terms of each sum.
    pub depth: usize,
    /// `PANEL_ROWS` rows, as wide as the right panels together.
    pub sums: &'a mut [f32],
    /// As a [`Place`] it is as wide as the sums, and as a source it is FP32.
    pub output: MatrixMut<'a>,
    /// What the product is added to.
    pub source: Option<Place>,
    pub target: Place,
    /// Whether each term is added to the source, and not to a sum of the block's own. That is less exact,
    /// by far less than BF16 can tell, but gives the same bits for blocks of any depth.
    pub is_chained: bool,
    pub upcoming: &'a mut Upcoming,
}

pub enum LeftPanel<'a> {
    /// The bytes of each row's words, which may be the operand's own.
    ByRows([&'a [u8]; PANEL_ROWS]),
    /// As `[step][row]`.
    BySteps(&'a [f32]),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Sums,
    Output,
}

/// A packed right operand, as `[panel][step][column]`.
#[derive(Clone, Copy)]
pub struct RightPanels<'a> {
    pub words: &'a [f32],
    /// The steps that a panel has room for.
    pub pitch: usize,
}

impl RightPanels<'_> {
    /// The part that starts at a term and a column, which start a word and a panel.
    pub fn from(self, kernel: &dyn MicroKernel, [term, column]: [usize; 2]) -> Self {
        let first = column * self.pitch + term / kernel.terms() * kernel.columns();
        Self { words: &self.words[first..], ..self }
    }
}

/// The memory that comes next. Each part advances once for every tile of sums.
#[derive(Default)]
pub struct Upcoming {
    pub left: Prefetch,
    pub right: Prefetch,
    pub start: Prefetch,
    pub output: Prefetch,
}

pub trait MicroKernel: Send + Sync {
    /// The width of a right panel.
    fn columns(&self) -> usize;
    /// That of a term. It can store sums in that type, and in FP32.
    fn dtype(&self) -> DType;
    fn pack_left(&self, band: Matrix, dtype: DType, panels: &mut [f32]);
    fn pack_right(&self, block: Matrix, dtype: DType, panels: &mut [f32], pitch: usize);
    fn multiply(&self, panels: Panels);

    /// Those of a sum that one word holds.
    fn terms(&self) -> usize {
        size_of::<f32>() / self.dtype().size()
    }

    /// The terms that are summed in one pass over a tile. Every CPU that pairs them has a large L2 cache.
    fn depth(&self) -> usize {
        if self.terms() == 1 { STEPS / 2 } else { 2 * STEPS }
    }
}

/// The usual tile, and one for as few columns as an adapter has.
type Shapes = [Box<dyn MicroKernel>; 2];

/// The fastest kernel that this CPU has for so many `columns` of `dtype`. All that have FMA give the
/// same sums, unless a BF16 number is subnormal.
pub fn best_kernel(dtype: DType, columns: usize) -> &'static dyn MicroKernel {
    static WIDENING: LazyLock<Shapes> = LazyLock::new(|| pulp::Arch::new().dispatch(Choose));
    let [wide, narrow] = PAIRING.as_ref().filter(|_| dtype == DType::BF16).unwrap_or(&WIDENING);
    if 2 * columns <= wide.columns() { narrow.as_ref() } else { wide.as_ref() }
}

/// Whether this CPU multiplies BF16 faster than FP16 or FP32.
pub fn host_favors_bf16() -> bool {
    PAIRING.is_some()
}

static PAIRING: LazyLock<Option<Shapes>> = LazyLock::new(|| {
    cfg_select! {
        target_arch = "x86_64" => {
            let pairs = super::x86::Pairs::detect().filter(|pairs| pairs.beats_fma())?;
            Some([Box::new(Registers::<_, 4, 2>(pairs)), Box::new(Registers::<_, 1, 2>(pairs))])
        }
        _ => None,
    }
});

struct Choose;

impl WithSimd for Choose {
    type Output = Shapes;

    /// Sums take three quarters of the registers: 6 × 16 with AVX2 or NEON, 6 × 64 with AVX-512.
    fn with_simd<S: Simd>(self, simd: S) -> Shapes {
        fn both(kernel: impl MicroKernel + Copy + 'static) -> Shapes {
            [Box::new(kernel), Box::new(kernel)]
        }
        let fused = Floats::<S, true>(simd);
        if const { S::IS_SCALAR } {
            // Plain arrays, which the compiler maps to whatever vectors the target always has.
            both(Registers::<_, 2, 1>(Floats::<_, false>(Scalar128b)))
        } else if const { S::REGISTER_COUNT < 32 } {
            both(Registers::<_, 2, 1>(fused))
        } else if const { S::F32_LANES < 16 } {
            both(Registers::<_, 4, 1>(fused))
        } else {
            [Box::new(Registers::<_, 4, 1>(fused)), Box::new(Registers::<_, 1, 1>(fused))]
        }
    }
}

/// A tile of [`PANEL_ROWS`] by `VECTORS` vectors, for words of `TERMS` terms.
#[derive(Clone, Copy)]
pub struct Registers<A, const VECTORS: usize, const TERMS: usize>(pub A);

type Vector<A, const TERMS: usize> = <<A as Arithmetic<TERMS>>::Simd as Simd>::f32s;
/// A row of a tile, or a step of a right panel.
type Run<A, const VECTORS: usize, const TERMS: usize> = [Vector<A, TERMS>; VECTORS];

impl<A: Arithmetic<TERMS>, const VECTORS: usize, const TERMS: usize> MicroKernel
    for Registers<A, VECTORS, TERMS>
{
    fn columns(&self) -> usize {
        VECTORS * A::Simd::F32_LANES
    }

    fn dtype(&self) -> DType {
        A::DTYPE
    }

    fn pack_left(&self, band: Matrix, dtype: DType, panels: &mut [f32]) {
        pack::<PANEL_ROWS, TERMS>(band, dtype, panels, PITCH);
    }

    fn pack_right(&self, block: Matrix, dtype: DType, panels: &mut [f32], pitch: usize) {
        // Stable Rust cannot compute a constant parameter.
        match const { VECTORS * A::Simd::F32_LANES } {
            8 => pack::<8, TERMS>(block, dtype, panels, pitch),
            16 => pack::<16, TERMS>(block, dtype, panels, pitch),
            64 => pack::<64, TERMS>(block, dtype, panels, pitch),
            other => unreachable!("no instruction set has panels of {other}"),
        }
    }

    fn multiply(&self, panels: Panels) {
        let registers = *self;
        self.0.run(
            #[inline(always)]
            move || registers.multiply_row(panels),
        );
    }
}

impl<A: Arithmetic<TERMS>, const VECTORS: usize, const TERMS: usize> Registers<A, VECTORS, TERMS> {
    #[inline(always)]
    fn multiply_row(self, panels: Panels) {
        let Panels { left, right, sums, mut output, source, target, upcoming, .. } = panels;
        let (simd, steps) = (self.0.simd(), panels.depth.div_ceil(TERMS));
        let is_chained = TERMS > 1 || panels.is_chained;
        let zeros = [simd.splat_f32s(0.0); VECTORS];
        let words: &[Run<A, VECTORS, TERMS>] = cast_slice(right.words).as_chunks().0;
        let sums: &mut [Run<A, VECTORS, TERMS>] = cast_slice_mut(sums).as_chunks_mut().0;
        let (count, rows) = (sums.len() / PANEL_ROWS, output.shape()[0]);
        for index in 0..count {
            upcoming.left.advance();
            upcoming.right.advance();
            upcoming.start.advance();
            upcoming.output.advance();
            if source == Some(Place::Sums) {
                // The next tile's, which after the last is in the next panel of rows.
                let next = if index + 1 < count { index + 1 } else { sums.len() };
                for row in 0..PANEL_ROWS {
                    let first = sums.as_ptr().wrapping_add(row * count + next).cast::<u8>();
                    (0..size_of_val(&zeros))
                        .step_by(CACHE_LINE)
                        .for_each(|it| prefetch(first.wrapping_add(it)));
                }
            }
            let mut tile = [zeros; PANEL_ROWS];
            if is_chained {
                self.load::<false>(&mut tile, source, sums, &mut output, index);
            }
            let right = &words[index * right.pitch..][..steps];
            // Equal lengths let the compiler drop the index checks.
            match left {
                LeftPanel::ByRows(rows) => {
                    let mut words: [&[[u8; 4]]; PANEL_ROWS] = Default::default();
                    for (words, row) in words.iter_mut().zip(rows) {
                        *words = &row.as_chunks().0[..steps];
                    }
                    self.add_steps(&mut tile, right, |row, step| {
                        f32::from_ne_bytes(words[row][step])
                    });
                }
                LeftPanel::BySteps(words) => {
                    let words = &words.as_chunks::<PANEL_ROWS>().0[..steps];
                    self.add_steps(&mut tile, right, |row, step| words[step][row]);
                }
            }
            if !is_chained {
                self.load::<true>(&mut tile, source, sums, &mut output, index);
            }
            for (row, run) in tile.into_iter().enumerate() {
                if target == Place::Sums {
                    sums[row * count + index] = run;
                } else if row < rows {
                    self.store(run, &mut output, row, index);
                }
            }
        }
    }

    /// Reads the tile that is number `index` in `source`, and `ADDS` it to `tile` or replaces that.
    #[inline(always)]
    fn load<const ADDS: bool>(
        self,
        tile: &mut [Run<A, VECTORS, TERMS>; PANEL_ROWS],
        source: Option<Place>,
        sums: &[Run<A, VECTORS, TERMS>],
        output: &mut MatrixMut,
        index: usize,
    ) {
        let Some(source) = source else { return };
        let (size, last) = (size_of::<Vector<A, TERMS>>(), output.shape()[0] - 1);
        for (row, run) in tile.iter_mut().enumerate() {
            let bytes = match source {
                Place::Sums => cast_slice(&sums[row * (sums.len() / PANEL_ROWS) + index]),
                Place::Output => &output.row(row.min(last)).into_bytes()[index * VECTORS * size..],
            };
            for (own, bytes) in run.iter_mut().zip(bytes[..VECTORS * size].chunks_exact(size)) {
                let earlier = pod_read_unaligned(bytes);
                *own = if ADDS { self.0.simd().add_f32s(earlier, *own) } else { earlier };
            }
        }
    }

    #[inline(always)]
    fn store(self, run: Run<A, VECTORS, TERMS>, output: &mut MatrixMut, row: usize, index: usize) {
        let (is_wide, size) = (output.dtype() == DType::F32, size_of::<Vector<A, TERMS>>());
        let bytes = output.row(row).into_bytes();
        if is_wide {
            let room = bytes[index * VECTORS * size..][..VECTORS * size].chunks_exact_mut(size);
            room.zip(run).for_each(|(room, sums)| room.copy_from_slice(bytes_of(&sums)));
        } else {
            let size = size / TERMS;
            let room = bytes[index * VECTORS * size..][..VECTORS * size].chunks_exact_mut(size);
            for (room, sums) in room.zip(run) {
                self.0.round(sums, room);
            }
        }
    }

    /// `vdpbf16ps` adds the later of two terms first, so to round alike, single terms go in that order too.
    #[inline(always)]
    fn add_steps(
        self,
        tile: &mut [Run<A, VECTORS, TERMS>; PANEL_ROWS],
        right: &[Run<A, VECTORS, TERMS>],
        left: impl Fn(usize, usize) -> f32,
    ) {
        let mut done = 0;
        while TERMS == 1 && done + 1 < right.len() {
            self.add_step(tile, right, &left, done + 1);
            self.add_step(tile, right, &left, done);
            done += 2;
        }
        for step in done..right.len() {
            self.add_step(tile, right, &left, step);
        }
    }

    #[inline(always)]
    fn add_step(
        self,
        tile: &mut [Run<A, VECTORS, TERMS>; PANEL_ROWS],
        right: &[Run<A, VECTORS, TERMS>],
        left: &impl Fn(usize, usize) -> f32,
        step: usize,
    ) {
        for (row, sums) in tile.iter_mut().enumerate() {
            let a = self.0.simd().splat_f32s(left(row, step));
            for (sum, &b) in sums.iter_mut().zip(&right[step]) {
                *sum = self.0.multiply_add(a, b, *sum);
            }
        }
    }
}
