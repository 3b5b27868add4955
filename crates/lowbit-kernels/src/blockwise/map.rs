//! The dynamic maps of Dettmers et al., "8-bit Optimizers via Block-wise Quantization", and a
//! table that finds a value's nearest entry with one look-up.

use std::sync::LazyLock;

/// 256 ascending values, spread over seven decades, with twice as many in each decade as in the
/// one below. They equal bitsandbytes' bit for bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DynamicMap {
    /// From −0.993 to 1; there is no −1. Adam's first moment uses it.
    Signed,
    /// From 0 to 1. Adam's second moment uses it.
    Unsigned,
}

impl DynamicMap {
    /// What each code stands for.
    pub fn values(self) -> &'static [f32; 256] {
        &self.codec().values
    }

    /// The code of zero.
    pub(crate) const fn zero(self) -> u32 {
        match self {
            Self::Signed => 127,
            Self::Unsigned => 0,
        }
    }

    pub(crate) fn codec(self) -> &'static Codec {
        static SIGNED: LazyLock<Codec> = LazyLock::new(|| Codec::new(DynamicMap::Signed));
        static UNSIGNED: LazyLock<Codec> = LazyLock::new(|| Codec::new(DynamicMap::Unsigned));
        match self {
            Self::Signed => &SIGNED,
            Self::Unsigned => &UNSIGNED,
        }
    }
}

/// Every bit of a float but its sign.
pub(crate) const MAGNITUDE: u32 = 0x7fff_ffff;
/// The bits of 2⁻²⁴: every magnitude up to here is nearest to zero.
pub(crate) const SMALLEST: u32 = 103 << 23;
/// The bits of 1.
pub(crate) const LARGEST: u32 = 127 << 23;
/// Rounded up to a power of two, so that a mask can stand in for the index check.
const BUCKETS: usize = (((LARGEST - SMALLEST) >> 16) as usize + 1).next_power_of_two();

pub(crate) struct Codec {
    pub values: [f32; 256],
    /// Magnitudes that share their top 16 bits form a bucket, which is narrow enough to hold at
    /// most one midpoint between entries. With `bits` counted from [`SMALLEST`],
    /// `(ranks[bits >> 16] + bits) >> 16` is how far the nearest entry lies from zero's code:
    /// the low half of the sum carries just when the magnitude is past the midpoint.
    pub ranks: [u32; BUCKETS],
}

impl Codec {
    fn new(map: DynamicMap) -> Self {
        let mut values = vec![0.0, 1.0];
        for decade in 0..7 {
            let bins = if map == DynamicMap::Signed { 1 << decade } else { 2 << decade };
            for bin in 0..bins {
                let centre = (bin_edge(bin, bins) + bin_edge(bin + 1, bins)) / 2.0;
                let value = 10f64.powi(decade - 6) as f32 * centre;
                values.push(value);
                if map == DynamicMap::Signed {
                    values.push(-value);
                }
            }
        }
        values.sort_by(f32::total_cmp);

        let thresholds: Vec<u32> = values[map.zero() as usize..]
            .windows(2)
            .map(|pair| first_past_midpoint(pair[0], pair[1]) - SMALLEST)
            .collect();
        let ranks = std::array::from_fn(|bucket| {
            let start = (bucket as u32) << 16;
            let rank = thresholds.partition_point(|&threshold| threshold <= start);
            let to_next = thresholds.get(rank).map_or(1 << 16, |next| (next - start).min(1 << 16));
            ((rank as u32 + 1) << 16).wrapping_sub(to_next).wrapping_sub(start)
        });
        Self { values: values.try_into().expect("the decades hold 256 values"), ranks }
    }
}

/// Edge `index` of `bins` equal bins from 0.1 to 1. To match bitsandbytes' bits it is rounded as
/// `torch.linspace` rounds: one FP32 multiply-add from the nearer end.
fn bin_edge(index: u32, bins: u32) -> f32 {
    let width = (1.0 - 0.1f32) / bins as f32;
    if index < bins.div_ceil(2) {
        width.mul_add(index as f32, 0.1)
    } else {
        (-width).mul_add((bins - index) as f32, 1.0)
    }
}

/// The bits of the smallest float that is nearer to `upper` than to `lower`.
fn first_past_midpoint(lower: f32, upper: f32) -> u32 {
    let midpoint = (f64::from(lower) + f64::from(upper)) / 2.0;
    let rounded = midpoint as f32;
    rounded.to_bits() + u32::from(f64::from(rounded) <= midpoint)
}
