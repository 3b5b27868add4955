//! Counter-based randomness: a draw depends on a key and a position, and on nothing else.

/// Names one stream of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RandomKey(u64);

impl RandomKey {
    /// The root key of a seed.
    pub fn new(seed: u64) -> Self {
        Self(0).child(seed)
    }

    /// The key of an independent stream, such as that of one step or one layer.
    #[must_use]
    pub fn child(self, index: u64) -> Self {
        Self(self.bits(index))
    }

    /// The stream's 64 bits at `position`, by SplitMix64.
    #[inline]
    pub fn bits(self, position: u64) -> u64 {
        let offset = position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let z = self.0.wrapping_add(offset);
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
}

/// A dropout mask over a matrix. It is never stored: each kernel that needs it draws it again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// An element is dropped when its 32 random bits are below this.
    pub(crate) threshold: u32,
    /// What a kept element is multiplied by.
    pub(crate) gain: f32,
    pub(crate) row_key: u32,
    pub(crate) column_key: u32,
}

impl Dropout {
    /// Keeps everything.
    pub const NONE: Self = Self { threshold: 0, gain: 1.0, row_key: 0, column_key: 0 };

    /// Drops each element with the given probability.
    ///
    /// # Panics
    /// If `probability` is not in `[0, 1)`.
    pub fn new(probability: f64, key: RandomKey) -> Self {
        assert!((0.0..1.0).contains(&probability), "dropout {probability} is not in [0, 1)");
        Self {
            threshold: (probability * 2f64.powi(32)) as u32,
            gain: (1.0 / (1.0 - probability)) as f32,
            row_key: key.0 as u32,
            column_key: (key.0 >> 32) as u32,
        }
    }

    pub(crate) fn is_active(&self) -> bool {
        self.threshold > 0
    }

    /// What the element at `row` and `column` is multiplied by: 0 or 1 / (1 - probability).
    #[inline(always)]
    pub fn factor(&self, row: u32, column: u32) -> f32 {
        // 32-bit arithmetic only: AVX2 and some GPUs have no 64-bit multiply.
        let bits =
            scramble(scramble(row ^ self.row_key) ^ (scramble(column ^ self.column_key) >> 1));
        if bits < self.threshold { 0.0 } else { self.gain }
    }

    /// Masks a row in place, from column `first` on.
    #[inline(always)]
    pub(crate) fn apply(&self, row: usize, first: usize, values: &mut [f32]) {
        if self.is_active() {
            for (index, value) in values.iter_mut().enumerate() {
                *value *= self.factor(row as u32, (first + index) as u32);
            }
        }
    }
}

/// MurmurHash3's finaliser.
#[inline(always)]
fn scramble(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

#[cfg(feature = "cubecl")]
pub(crate) mod cube {
    use cubecl::prelude::*;

    /// [`super::Dropout`] inside a kernel; it draws the same bits.
    #[derive(CubeLaunch, CubeType)]
    pub struct Mask {
        threshold: u32,
        gain: f32,
        row_key: u32,
        column_key: u32,
        #[cube(comptime)]
        active: bool,
    }

    pub fn mask(dropout: super::Dropout) -> MaskLaunch {
        let super::Dropout { threshold, gain, row_key, column_key } = dropout;
        MaskLaunch::new(threshold, gain, row_key, column_key, dropout.is_active())
    }

    #[cube]
    impl Mask {
        pub fn apply(&self, row: usize, column: usize, value: f32) -> f32 {
            if comptime![self.active] {
                let row_bits = scramble(row as u32 ^ self.row_key);
                let bits = scramble(row_bits ^ (scramble(column as u32 ^ self.column_key) >> 1));
                value * select(bits < self.threshold, 0.0f32, self.gain)
            } else {
                value
            }
        }
    }

    #[cube]
    fn scramble(x: u32) -> u32 {
        let x = (x ^ (x >> 16)) * 0x85eb_ca6bu32;
        let x = (x ^ (x >> 13)) * 0xc2b2_ae35u32;
        x ^ (x >> 16)
    }
}
