//! Multiplying and adding 8-bit codes in 32-bit lanes, on each instruction set.

use std::array::from_fn;

use bytemuck::Pod;

/// An instruction set's dot product. A lane starts as a word of four codes, and is split into
/// `PARTS`: 1 where an instruction multiplies four bytes, and 2 where it takes 16-bit halves.
///
/// A product may come with an excess, which is what it gives when the other operand is zero. Sums
/// wrap, so taking that away leaves the exact result.
pub trait Dot<const PARTS: usize>: Copy + Send + Sync + 'static {
    type Vector: Pod;
    const NAME: &str;

    /// Calls `body`, compiled for this instruction set. Only what is inlined into it gains.
    fn run(self, body: impl FnOnce());
    fn splat(self, lane: i32) -> Self::Vector;
    fn left(self, words: Self::Vector) -> [Self::Vector; PARTS];
    fn right(self, words: Self::Vector) -> [Self::Vector; PARTS];

    /// Adds left · right to `sums`, with an excess of the left operand's alone.
    fn dot(
        self,
        sums: Self::Vector,
        left: [Self::Vector; PARTS],
        right: [Self::Vector; PARTS],
    ) -> Self::Vector;

    /// The same with an excess of each, for a tile, where those are worked out once for many sums.
    #[inline(always)]
    fn tile_dot(
        self,
        sums: Self::Vector,
        left: [Self::Vector; PARTS],
        right: [Self::Vector; PARTS],
    ) -> Self::Vector {
        self.dot(sums, left, right)
    }
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Dot<1> for Portable {
    type Vector = [i32; 4];
    const NAME: &str = "portable";

    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    fn splat(self, lane: i32) -> [i32; 4] {
        [lane; 4]
    }

    #[inline(always)]
    fn left(self, words: [i32; 4]) -> [[i32; 4]; 1] {
        [words]
    }

    #[inline(always)]
    fn right(self, words: [i32; 4]) -> [[i32; 4]; 1] {
        [words]
    }

    #[inline(always)]
    fn dot(self, sums: [i32; 4], [left]: [[i32; 4]; 1], [right]: [[i32; 4]; 1]) -> [i32; 4] {
        let code = |word: i32, byte: u32| word << (8 * byte) >> 24;
        from_fn(|lane| {
            let terms = (0..4).map(|byte| code(left[lane], byte) * code(right[lane], byte));
            terms.fold(sums[lane], i32::wrapping_add)
        })
    }
}
