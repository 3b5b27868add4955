//! Sets of allocations, and the room that an allocator needs for them.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul};

pub(super) const MIB: f64 = (1 << 20) as f64;

/// mimalloc gives a block that is larger than this whole chunks of this size.
const CHUNK: f64 = 32.0 * MIB;
/// Smaller blocks share chunks, and the gaps that come and go among them stay resident. This share
/// and this much more are fitted to the runs of benches/memory_plan.py.
const GAPS: (f64, f64) = (0.25, 50.0 * MIB);
/// A block that is never freed leaves this share of another's gaps. It is fitted likewise.
const LASTING: f64 = 0.4;

/// Allocations that exist together. Sizes are floats, as a config may ask for more than 2^64 bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Blocks {
    /// Their bytes.
    pub used: f64,
    /// The same with each rounded up as mimalloc does.
    rounded: f64,
    /// The bytes of those that share chunks.
    small: f64,
    pub largest: f64,
}

impl Blocks {
    pub const NONE: Self = Self { used: 0.0, rounded: 0.0, small: 0.0, largest: 0.0 };

    pub fn one(bytes: f64) -> Self {
        let (rounded, small) =
            if bytes > CHUNK { ((bytes / CHUNK).ceil() * CHUNK, 0.0) } else { (bytes, bytes) };
        Self { used: bytes, rounded, small, largest: bytes }
    }

    /// Room for these at one time and for `other` at another.
    pub fn or(self, other: Self) -> Self {
        Self {
            used: self.used.max(other.used),
            rounded: self.rounded.max(other.rounded),
            small: self.small.max(other.small),
            largest: self.largest.max(other.largest),
        }
    }

    pub fn times(self, count: f64) -> Self {
        let [used, rounded, small] = [self.used, self.rounded, self.small].map(|n| n * count);
        Self { used, rounded, small, ..self }.when(count > 0.0)
    }

    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    /// The same, never moved: no other block touches the rest of their chunks.
    pub fn lasting(self) -> Self {
        Self { rounded: self.used, small: LASTING * self.small, ..self }
    }

    /// What stays resident under mimalloc. Earlier blocks have touched about half of the chunks' rest.
    pub fn on_heap(self) -> f64 {
        self.used.midpoint(self.rounded) + GAPS.0 * self.small + GAPS.1
    }

    /// What CubeCL's pool reserves. Its pages are as large as the largest block, which needs one
    /// to itself, and the last page of the others is half empty on average.
    pub fn in_pool(self) -> f64 {
        let page = self.largest + MIB;
        self.used + page
    }
}

impl Add for Blocks {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            used: self.used + other.used,
            rounded: self.rounded + other.rounded,
            small: self.small + other.small,
            largest: self.largest.max(other.largest),
        }
    }
}

impl AddAssign for Blocks {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<usize> for Blocks {
    type Output = Self;

    fn mul(self, count: usize) -> Self {
        self.times(count as f64)
    }
}

impl Sum for Blocks {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::NONE, Add::add)
    }
}
