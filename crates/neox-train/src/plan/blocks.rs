//! Sets of allocations, and the room that an allocator needs for them.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul};

pub(super) const MIB: f64 = (1 << 20) as f64;

/// mimalloc gives a block that is larger than this whole chunks of this size.
const CHUNK: f64 = 32.0 * MIB;

/// Allocations that exist together. Sizes are floats, as a config may ask for more than 2^64 bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Blocks {
    /// Their bytes.
    pub used: f64,
    /// The same with each rounded up as mimalloc does.
    pub rounded: f64,
    pub largest: f64,
}

impl Blocks {
    pub const NONE: Self = Self { used: 0.0, rounded: 0.0, largest: 0.0 };

    pub fn one(bytes: f64) -> Self {
        let rounded = if bytes > CHUNK { (bytes / CHUNK).ceil() * CHUNK } else { bytes };
        Self { used: bytes, rounded, largest: bytes }
    }

    /// Room for these at one time and for `other` at another.
    pub fn or(self, other: Self) -> Self {
        Self {
            used: self.used.max(other.used),
            rounded: self.rounded.max(other.rounded),
            largest: self.largest.max(other.largest),
        }
    }

    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    /// What stays resident under mimalloc.
    pub fn on_heap(self) -> f64 {
        self.rounded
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
        let (used, rounded) = (self.used * count as f64, self.rounded * count as f64);
        Self { used, rounded, ..self }.when(count > 0)
    }
}

impl Sum for Blocks {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::NONE, Add::add)
    }
}
