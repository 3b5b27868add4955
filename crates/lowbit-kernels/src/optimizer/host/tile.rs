//! A tile: a few blocks whose FP32 values fit in the L1 cache, and the loops over its moments that
//! formats share. Each rule gets its own loops, in which the moments that it lacks fold away.

use std::ops::Range;

use lowbit_spec::BLOCK_SIZES;
use lowbit_spec::rules::{ConstFormula, Factors};

use crate::host::math::lanes;
use crate::host::{CACHE_LINE, prefetch};
use crate::optimizer::layout::GROUP;

/// The length of a tile: a whole number of blocks of any size.
pub const TILE: usize = *BLOCK_SIZES.end();

/// The values that the loops take at a time.
pub type Group<T> = [T; GROUP];

/// Asks for what stands in the place of `group` in the next tile. Each loop reads one tensor in a
/// burst, which defeats the CPU's own prefetching.
#[inline(always)]
pub fn prefetch_next<T>(group: &T) {
    let next = std::ptr::from_ref(group).wrapping_add(TILE / GROUP).cast::<u8>();
    (0..size_of::<T>()).step_by(CACHE_LINE).for_each(|line| prefetch(next.wrapping_add(line)));
}

/// The same for some `groups` of a whole tile, given as bytes.
#[inline(always)]
pub fn prefetch_next_block(tile: &[u8], groups: &Range<usize>) {
    let size = tile.len() / (TILE / GROUP);
    let next = tile.as_ptr_range().end.wrapping_add(groups.start * size);
    for lines in 0..groups.len() * size / (4 * CACHE_LINE) {
        (0..4).for_each(|line| prefetch(next.wrapping_add((4 * lines + line) * CACHE_LINE)));
    }
}

/// One tile, on its way through the rule.
pub struct Tile<'a> {
    pub k: Factors,
    /// Of one stored moment.
    pub bits: u32,
    /// The moments that there are, in order, as values or codes.
    pub stored: [&'a mut [u8]; 3],
    pub scales: &'a mut [f32],
    pub blocks: Blocks,
    /// The rounding noise of the other moments, and of the slow one.
    pub offsets: [&'a [Group<f32>]; 2],
    /// Comes in as the gradient, and goes out as the direction of the update.
    pub drive: &'a mut [Group<f32>],
    /// Room for the new moments.
    pub new: [&'a mut [Group<f32>]; 3],
    /// As they are stored. The longest loops prefetch what follows these.
    pub grad: &'a [u8],
    pub weight: &'a [u8],
}

/// How a tile divides into blocks.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub groups: usize,
    pub groups_per_block: usize,
}

impl Blocks {
    /// The groups of each block, with its `count` scales.
    #[inline(always)]
    pub fn with(
        self,
        scales: &mut [f32],
        count: usize,
    ) -> impl Iterator<Item = (Range<usize>, &mut [f32])> {
        let start = move |block: usize| self.groups.min(block * self.groups_per_block);
        let blocks = scales.chunks_exact_mut(count).enumerate();
        blocks.map(move |(block, scales)| (start(block)..start(block + 1), scales))
    }
}

impl Tile<'_> {
    /// Advances FP32 moments.
    #[inline(always)]
    pub fn float<R: ConstFormula>(self) {
        // An absent moment is empty, and not aligned.
        let values = |bytes| bytemuck::try_cast_slice_mut(bytes).unwrap_or_default();
        apply::<R>(&self.k, self.drive, self.stored.map(values));
    }

    /// Advances moments that have a byte for each code and a scale for each block. The codecs are
    /// told whether a block is the second moment's; `encode` returns its new scale.
    #[inline(always)]
    pub fn blockwise<R: ConstFormula>(
        self,
        decode: impl Fn(bool, &[u8], f32, &mut [f32]),
        encode: impl Fn(bool, &[f32], &mut [u8]) -> f32,
    ) {
        let Self { k, stored, scales, blocks, drive, mut new, .. } = self;
        for (groups, scales) in blocks.with(scales, R::SIGNED + usize::from(R::HAS_SECOND)) {
            let bytes = || groups.start * GROUP..groups.end * GROUP;
            let mut new = new.each_mut().map(|values| &mut values[groups.clone()]);
            for (at, &scale) in scales.iter().enumerate() {
                decode(at == R::SIGNED, &stored[at][bytes()], scale, new[at].as_flattened_mut());
            }
            apply::<R>(&k, &mut drive[groups.clone()], new.each_mut().map(|values| &mut **values));
            for (at, scale) in scales.iter_mut().enumerate() {
                *scale = encode(at == R::SIGNED, new[at].as_flattened(), &mut stored[at][bytes()]);
            }
        }
    }
}

/// Where the first, slow and second moment are stored, for those that there are.
#[inline(always)]
fn places<R: ConstFormula>() -> [Option<usize>; 3] {
    [(R::SIGNED > 0).then_some(0), (R::SIGNED > 1).then_some(1), R::HAS_SECOND.then_some(R::SIGNED)]
}

/// Advances FP32 moments in place.
#[inline(always)]
fn apply<R: ConstFormula>(k: &Factors, drive: &mut [Group<f32>], moments: [&mut [Group<f32>]; 3]) {
    let places = places::<R>();
    for (index, drive) in drive.iter_mut().enumerate() {
        let mut values: [Group<f32>; 3] =
            lanes(|moment| places[moment].map_or([0.0; GROUP], |at| moments[at][index]));
        let [first, slow, second] = &mut values;
        *drive = lanes(|i| {
            let numerator;
            (numerator, first[i], slow[i], second[i]) =
                R::FORMULA.apply(k, drive[i], [first[i], slow[i], second[i]]);
            if R::HAS_SECOND { numerator / (second[i].sqrt() + k.epsilon) } else { numerator }
        });
        for (place, values) in places.into_iter().zip(values) {
            if let Some(at) = place {
                moments[at][index] = values;
            }
        }
    }
}
