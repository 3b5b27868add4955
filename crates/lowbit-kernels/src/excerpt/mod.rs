//! Runs of elements from many tensors, brought to the host in one read.
//!
//! Burn's own `select` would need flat tensors, and flattening copies one that is transposed or has
//! padded rows.

#[cfg(feature = "cubecl")]
mod cube;
mod host;
mod read;

pub(crate) use read::{Excerpt, read};

/// Which elements of a tensor to take, counted in row-major order.
///
/// The tensor is `planes` planes that start `pitch` apart, each with `blocks` blocks of `run`
/// elements. From each plane, `count` blocks are taken: `first`, and then every `stride`th, going
/// round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Picks {
    pub planes: usize,
    pub pitch: usize,
    pub blocks: usize,
    pub run: usize,
    pub count: usize,
    pub first: usize,
    pub stride: usize,
}

impl Picks {
    /// All of a tensor of `len` elements.
    pub fn all(len: usize) -> Self {
        Self { planes: 1, pitch: len, blocks: 1, run: len, count: 1, first: 0, stride: 1 }
    }

    /// Where in its plane each element stands that is taken from one.
    pub fn places(self) -> impl Iterator<Item = usize> {
        let start = move |index| (self.first + index * self.stride) % self.blocks * self.run;
        (0..self.count).map(start).flat_map(move |start| start..start + self.run)
    }

    fn len(&self) -> usize {
        self.planes * self.count * self.run
    }
}
