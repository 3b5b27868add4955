//! Quantised moments as floats, on the host.

use super::layout::{Moment, holds_ratios, scales_per_block};
use super::{Layout, formats};

/// The first, slow and second moment of each element. One that the rule lacks is zeros.
pub type Decoded = [Vec<f32>; 3];

/// Puts each stored plane in the place of its moment.
pub fn planes(layout: &Layout, read: impl Fn(usize) -> Vec<f32>) -> Decoded {
    let moments = layout.moments;
    [(moments.first, 0), (moments.slow, 1), (moments.second, moments.signed())]
        .map(|(present, plane)| if present { read(plane) } else { vec![0.0; layout.len] })
}

/// `epsilon` is that of the update which stored them.
pub fn decode(layout: &Layout, codes: &[u8], scales: &[f32], epsilon: f32) -> Decoded {
    let (bits, moments) = (layout.state.bits(), layout.moments);
    let codes: Vec<u8> = match bits {
        4 => codes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect(),
        _ => codes.to_vec(),
    };
    let Layout { len, state, block_size, .. } = *layout;
    let mut decoded = planes(layout, |index| {
        let mut values = vec![0.0; len];
        let blocks = codes[index * layout.padded_len()..][..len].chunks(block_size);
        let scales = scales.chunks(scales_per_block(state, moments));
        for ((codes, scales), values) in blocks.zip(scales).zip(values.chunks_mut(block_size)) {
            formats::decode(Moment { state, moments, index }, codes, &scales[index..], values);
        }
        values
    });
    if holds_ratios(state, moments) {
        let [firsts, slows, roots] = &mut decoded;
        for ((first, slow), root) in firsts.iter_mut().zip(slows).zip(roots) {
            let denominator = *root + epsilon;
            (*first, *slow, *root) = (*first * denominator, *slow * denominator, *root * *root);
        }
    }
    decoded
}
