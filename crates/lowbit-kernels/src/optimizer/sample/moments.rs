//! A sample's moments: decoded, and advanced by the kernel itself.

use burn::tensor::{DType, Device, Tensor, TensorData};
use lowbit_spec::rules::RuleConfig;
use lowbit_spec::{StateFormat, WeightFormat};

use super::Sample;
use crate::optimizer::layout::{Moment, Part, holds_ratios, scales_per_block};
use crate::optimizer::{Gate, Layout, ParameterState, StateTensor, Step, formats, muon};

/// The first, slow and second moment of each element. One that the rule lacks is zeros.
pub type Decoded = [Vec<f32>; 3];

impl Sample {
    /// `epsilon` is that of the update which stored them.
    pub(super) fn moments(&self, epsilon: f32) -> Decoded {
        let Layout { len, state, .. } = self.layout;
        if state != StateFormat::Float32 {
            return decode(
                &self.layout,
                &self.codes(),
                &self.parts[Part::Scales as usize],
                epsilon,
            );
        }
        let values = &self.parts[Part::Moments as usize];
        planes(&self.layout, |plane| values[plane * self.layout.padded_len()..][..len].to_vec())
    }

    /// The quantised moments that `step` would store. `grads` are as the rule gets them.
    pub(super) fn stored_after(&self, step: &Step, grads: &[f32], epsilon: f32) -> Decoded {
        let layout = Layout { dtype: DType::F32, weights: WeightFormat::Master, ..self.layout };
        let (codes, scales) = (self.codes(), &self.parts[Part::Scales as usize][..]);
        let device = Device::flex();
        let parts = [TensorData::from(&codes[..]), TensorData::from(scales)];
        let state = ParameterState::from_tensors(
            layout,
            parts.map(|it| StateTensor::from_data(it, &device)),
        );
        let grad = Tensor::<1>::from_data(grads, (&device, DType::F32));
        let step = Step { gradient_factor: 1.0, ..*step };
        // Only the moments are wanted, and a sample is no matrix.
        let step = match step.rule {
            RuleConfig::Muon(rule) => Step { rule: muon::summing(rule), ..step },
            _ => step,
        };
        let (_, state) = Gate::default().step(grad.zeros_like(), grad, state, &step);
        let parts: Vec<_> = state.tensors().map(|(_, tensor)| tensor.to_data()).collect();
        let scales = parts[1].as_slice().expect("scales are FP32");
        decode(&layout, parts[0].as_bytes(), scales, epsilon)
    }

    fn codes(&self) -> Vec<u8> {
        self.parts[Part::Codes as usize].iter().map(|&code| code as u8).collect()
    }
}

/// Puts each stored plane in the place of its moment.
fn planes(layout: &Layout, read: impl Fn(usize) -> Vec<f32>) -> Decoded {
    let moments = layout.moments;
    [(moments.first, 0), (moments.slow, 1), (moments.second, moments.signed())]
        .map(|(present, plane)| if present { read(plane) } else { vec![0.0; layout.len] })
}

fn decode(layout: &Layout, codes: &[u8], scales: &[f32], epsilon: f32) -> Decoded {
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
