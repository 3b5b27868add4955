//! Where a sample's gradients lie in FP16's range.

use half::f16;
use serde::{Deserialize, Serialize};

use super::Sample;

/// A zero is judged by the values among this many neighbours.
const NEIGHBOURS: usize = 32;
/// The two smallest magnitudes are the edge of the range. Where values are spread evenly about
/// zero, four times as many land there as are rounded to zero.
const EDGE: f32 = 2.0 * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
/// Two more doublings would overflow.
const HIGH: f32 = 16_384.0;

/// Counts of gradients, as they are with their loss scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fp16Range {
    /// Those that are not zero.
    pub nonzero: usize,
    /// Zeros that look rounded from something else, because their neighbours are at the edge of the
    /// range. Those of dead units have larger neighbours.
    pub flushed: usize,
    /// Zeros among nothing but zeros: an unused row, or one that is all below the range.
    pub blank: usize,
    /// Those below 2⁻¹⁴ and not zero, which have lost some digits.
    pub subnormal: usize,
    /// Those of 2¹⁴ or more.
    pub near_overflow: usize,
    /// The largest magnitude.
    pub largest: f32,
}

impl Sample {
    /// Sorts its gradients, which were computed in FP16.
    pub fn fp16_range(&self) -> Fp16Range {
        let mut range = Fp16Range::default();
        for neighbours in self.grad.chunks(NEIGHBOURS) {
            let below = |bound: f32| neighbours.iter().filter(|x| x.abs() < bound).count();
            let zeros = below(f32::MIN_POSITIVE);
            let (nonzero, at_edge) = (neighbours.len() - zeros, below(EDGE.next_up()) - zeros);
            // One small value among large ones vouches for one zero, not for a dead unit's many.
            range.flushed += if 2 * at_edge > nonzero { zeros } else { zeros.min(at_edge) };
            range.blank += if nonzero == 0 { zeros } else { 0 };
            range.nonzero += nonzero;
            range.subnormal += below(f16::MIN_POSITIVE.to_f32_const()) - zeros;
            range.near_overflow += neighbours.len() - below(HIGH);
        }
        range.largest = self.grad.iter().fold(0.0, |largest, x| x.abs().max(largest));
        range
    }
}
